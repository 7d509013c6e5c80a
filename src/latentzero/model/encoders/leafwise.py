"""The general encoder: each observation leaf is encoded by its kind, and the results are concatenated.

The latent holds the continuous values first, then the one-hot categoricals. Only images and the output of a
custom module get a learned latent. A vector's latent is the normalized vector, and a categorical's is its
one-hot. Those targets cannot drift or collapse while the model learns.
"""

import math
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentzero.config.schema import ModelConfig
from latentzero.core.distributed import all_reduce_max
from latentzero.core.specs import ObservationSpec
from latentzero.core.step_batch import ObservationBatch
from latentzero.model.dynamics import Dynamics
from latentzero.model.encoders.base import LATENT_CLIP, Encoder
from latentzero.model.encoders.custom import CustomEncoderWrapper
from latentzero.model.encoders.image import ImageEncoder
from latentzero.model.encoders.image_decoder import ImageDecoder
from latentzero.model.histogram import MomentHistogram
from latentzero.model.layers import MultiCategoricalLayout
from latentzero.model.mixture_dynamics import MixtureDynamics
from latentzero.model.normalizers import RobustNormalizer

MAX_OUTLIER_DELTA_FRACTION = 0.75  # Each outlier causes two jumps.
MAX_DELTA_RMS = 2.0  # That of a feature which alternates between -1 and 1 standard deviation.

ONE_HOT_SKIP_SCALE = 0.5


class LeafwiseEncoder(Encoder):
    observed_range: (
        Tensor  # [2, fixed_dim]: the minimum and maximum of each vector feature, in its own units.
    )
    is_integer: Tensor  # [fixed_dim]: whether all values of a vector feature so far were integers.

    def __init__(
        self, specs: tuple[ObservationSpec, ...], config: ModelConfig, custom_module: nn.Module | None
    ) -> None:
        """With a `custom_module`, that module encodes all leaves."""
        super().__init__()
        self.specs = specs
        self.has_custom_module = custom_module is not None
        self.custom = (
            None if custom_module is None else CustomEncoderWrapper(custom_module, specs, config.width)
        )
        self._vector_indices, self._categorical_indices, self._image_indices = (
            [index for index, spec in enumerate(specs) if spec.kind == kind and not self.has_custom_module]
            for kind in ("vector", "categorical", "image")
        )
        self.images = nn.ModuleList(
            ImageEncoder(specs[index], config.channels, config.width) for index in self._image_indices
        )
        self.decoders = nn.ModuleList(
            ImageDecoder(config.width, config.hidden, encoder.image_shape)
            for encoder in self._get_image_encoders()
            if config.reconstruction_weight
        )
        self.layout = MultiCategoricalLayout(
            [size for index in self._categorical_indices for size in specs[index].sizes]
        )
        self.fixed_dim = sum(specs[index].size for index in self._vector_indices)
        self.learned_dim = config.width * (len(self.images) + self.has_custom_module)
        self.continuous_dim = self.fixed_dim + self.learned_dim
        self.latent_dim = self.continuous_dim + self.layout.flat_size
        self.has_categorical_skip = config.categorical_skip and self.layout.num_variables > 0
        self.can_decode = not self.learned_dim
        # A large offset, as in a timestamp, must be subtracted before the cast to float32.
        vector_dtype = np.result_type(np.float32, *(specs[index].dtype for index in self._vector_indices))
        self._vector_dtype = getattr(torch, vector_dtype.name)
        self.normalizer = RobustNormalizer(self.fixed_dim, self._vector_dtype)
        self.delta_histogram = MomentHistogram(self.fixed_dim)  # Of the vectors' change in one step.
        empty_range = torch.tensor([[math.inf], [-math.inf]], dtype=self._vector_dtype)
        self.register_buffer("observed_range", empty_range.repeat(1, self.fixed_dim))
        self.register_buffer("is_integer", torch.ones(self.fixed_dim, dtype=torch.bool))

    def forward(self, observation: ObservationBatch) -> Tensor:
        learned = [
            encoder(observation[index])
            for index, encoder in zip(self._image_indices, self.images, strict=True)
        ]
        if self.custom is not None:
            learned.append(self.custom(observation))
        pieces = [F.layer_norm(latent, latent.shape[-1:]) for latent in learned]
        if self._vector_indices:
            pieces.insert(0, self.normalizer(self._concat_vectors(observation)))
        if self._categorical_indices:
            pieces.append(
                self.layout.one_hot(
                    _concat_leaves([observation[index] for index in self._categorical_indices])
                )
            )
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)

    def _get_image_encoders(self) -> list[ImageEncoder]:
        return cast(list[ImageEncoder], list(self.images))

    def compute_reconstruction_loss(self, latent: Tensor, observation: ObservationBatch) -> Tensor | None:
        if not self.decoders:
            return None
        latents = latent[..., self.fixed_dim : self.continuous_dim].flatten(0, 1).chunk(len(self.images), -1)
        losses = [
            decoder(image_latent, encoder.normalize(observation[index].flatten(0, 1)))
            for index, encoder, decoder, image_latent in zip(
                self._image_indices, self._get_image_encoders(), self.decoders, latents, strict=True
            )
        ]
        return torch.stack(losses).mean(0).view(latent.shape[:2])

    def decode(self, latent: Tensor) -> ObservationBatch:
        if not self.can_decode:
            return super().decode(latent)
        vector, one_hot = latent.split([self.fixed_dim, self.layout.flat_size], -1)
        vector_sizes = [self.specs[index].size for index in self._vector_indices]
        leaves = dict(
            zip(self._vector_indices, self.normalizer.invert(vector).split(vector_sizes, -1), strict=True)
        )
        if self._categorical_indices:
            classes = self.layout.merge_groups(
                [group.select(one_hot).argmax(-1) for group in self.layout.groups]
            )
            sizes = [self.specs[index].size for index in self._categorical_indices]
            leaves |= zip(self._categorical_indices, classes.split(sizes, -1), strict=True)
        return tuple(_restore_leaf(leaves[index], spec) for index, spec in enumerate(self.specs))

    def _concat_vectors(self, observation: ObservationBatch) -> Tensor:
        return _concat_leaves([observation[index].to(self._vector_dtype) for index in self._vector_indices])

    def make_dynamics(self, input_dim: int, config: ModelConfig, num_bins: int) -> Dynamics:
        return MixtureDynamics(self.continuous_dim, self.layout, input_dim, config, num_bins, self.fixed_dim)

    def get_input_scale(self) -> Tensor:
        one_hot_scale = (self.layout.flat_size / max(self.layout.num_variables, 1)) ** 0.5
        return F.pad(torch.ones(self.continuous_dim), (0, self.layout.flat_size), value=one_hot_scale)

    def get_skip_dim(self, action_input_dim: int) -> int:
        return self.fixed_dim + self.has_categorical_skip * self.layout.flat_size

    def compute_skip_features(self, latent: Tensor, previous_action: Tensor) -> list[Tensor]:
        features = [latent[..., : self.fixed_dim].clamp(-LATENT_CLIP, LATENT_CLIP)] if self.fixed_dim else []
        return features + self.compute_categorical_skip_features(latent[..., self.continuous_dim :])

    def compute_categorical_skip_features(self, one_hot: Tensor) -> list[Tensor]:
        return [ONE_HOT_SKIP_SCALE * self.layout.center(one_hot)] if self.has_categorical_skip else []

    def update_normalizers(
        self,
        observation: ObservationBatch,
        next_observation: ObservationBatch,
        terminated: Tensor,
        dynamics: Dynamics,
    ) -> None:
        if self._vector_indices:
            vector, next_vector = self._concat_vectors(observation), self._concat_vectors(next_observation)
            self.normalizer.update(vectors := torch.cat([vector, next_vector]))
            assert isinstance(dynamics, MixtureDynamics)
            # The step into a terminal state is not predicted, and a crash would inflate this scale.
            deltas = (next_vector.double() - vector)[~terminated]
            dynamics.delta_scale[: self.fixed_dim] = self._update_delta_rms(deltas)
            dynamics.latent_range[:, : self.fixed_dim] = self._update_observed_range(vectors)
            dynamics.grid_step[: self.fixed_dim] = self._update_grid_step(vectors)
        for index, encoder in zip(self._image_indices, self._get_image_encoders(), strict=True):
            encoder.update_normalizer(observation[index])

    def _update_observed_range(self, vectors: Tensor) -> Tensor:
        """Returns the range in normalized units. An infinite bound stays infinite."""
        low, high = self.observed_range
        low.copy_(-all_reduce_max(-torch.cat([low[None], vectors]).amin(0)))
        high.copy_(all_reduce_max(torch.cat([high[None], vectors]).amax(0)))
        return self.normalizer(self.observed_range).where(self.observed_range.isfinite(), self.observed_range)

    def _update_grid_step(self, vectors: Tensor) -> Tensor:
        """[fixed_dim]: the normalized size of 1 for an integer feature, and 0 for any other."""
        self.is_integer &= all_reduce_max((vectors != vectors.round()).sum(0)) == 0
        return (self.is_integer & ~self.normalizer.has_outliers) / self.normalizer.scale

    def _update_delta_rms(self, deltas: Tensor) -> Tensor:
        """[fixed_dim]: the RMS change of each normalized value in one step, without jumps to outliers."""
        buckets, has_outliers = self.delta_histogram.update(deltas), self.normalizer.has_outliers.cpu()
        # A rare jump within a feature's range, as when an angle wraps around, is part of its dynamics.
        is_outlier = buckets.find_outliers(MAX_OUTLIER_DELTA_FRACTION, has_outliers) & has_outliers.unsqueeze(
            1
        )
        mean, variance = buckets.compute_moments(~is_outlier)
        rms = (variance + mean.square()).sqrt().maximum(buckets.compute_min_scale(~is_outlier))
        return (rms / self.normalizer.scale.cpu()).clamp(1e-3, MAX_DELTA_RMS)

    def describe(self) -> str:
        descriptions = [
            (self.fixed_dim, f"a normalized vector of {self.fixed_dim}"),
            (self.layout.num_variables, f"{self.layout.num_variables} one-hot categorical(s)"),
            (len(self.images), f"convolutions over {len(self.images)} image(s)"),
            (self.has_custom_module, "the given module"),
        ]
        return ", ".join(text for is_present, text in descriptions if is_present)


def _restore_leaf(flat: Tensor, spec: ObservationSpec) -> Tensor:
    """[B, spec.size] -> [B, *spec.shape], in the spec's dtype."""
    dtype = getattr(torch, spec.dtype)
    if flat.is_floating_point() and not dtype.is_floating_point:
        flat = flat.round().clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return flat.to(dtype).reshape(len(flat), *spec.shape)


def _concat_leaves(leaves: list[Tensor]) -> Tensor:
    flat = [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in leaves]
    return flat[0] if len(flat) == 1 else torch.cat(flat, -1)
