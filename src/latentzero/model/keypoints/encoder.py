"""Images as keypoints, beside the observation's other leaves.

The latent holds the other leaves' normalized vectors, then the images' features, then the one-hot
categoricals. The features are fixed between fits, so the world model learns from them as from vectors.
"""

import math
from dataclasses import replace

import torch
from torch import Generator, Tensor, nn

from latentzero.config.schema import ModelConfig
from latentzero.core.distributed import all_reduce_max
from latentzero.core.specs import ObservationSpec
from latentzero.core.step_batch import ObservationBatch
from latentzero.data.replay_buffer import FrameCacheSpec, ReplayBuffer
from latentzero.model.dynamics import Dynamics
from latentzero.model.encoders.base import LATENT_CLIP, Encoder, EncoderUpdater, OptimizerFactory
from latentzero.model.encoders.leafwise import LeafwiseEncoder
from latentzero.model.keypoints.dynamics import MaskedMixtureDynamics
from latentzero.model.keypoints.features import (
    ImageFeatures,
    combine_frames,
    get_encoding_dim,
    get_feature_dim,
)
from latentzero.model.keypoints.updater import KeypointUpdater
from latentzero.model.normalizers import RunningMeanStd

MIN_DELTA_RMS = 0.5  # In units of a feature's resolution. It keeps aliasing out of the next-latent loss.


class KeypointEncoder(Encoder):
    is_fitted: Tensor
    observed_range: Tensor  # [2, feature_dim]: the minimum and maximum of each image feature.

    def __init__(self, specs: tuple[ObservationSpec, ...], config: ModelConfig) -> None:
        super().__init__()
        self.keypoint_count = config.keypoints
        self.image_specs = [spec for spec in specs if spec.kind == "image"]
        self.images = nn.ModuleList(
            ImageFeatures(replace(spec, shape=spec.stored_shape), config.keypoints, config.channels)
            for spec in self.image_specs
        )
        self.others = LeafwiseEncoder(tuple(spec for spec in specs if spec.kind != "image"), config, None)
        self.frame_cache_spec = FrameCacheSpec((len(self.images), get_encoding_dim(config.keypoints)), 2)
        feature_dim = len(self.images) * get_feature_dim(config.keypoints)
        self.latent_dim = self.others.latent_dim + feature_dim
        self.continuous_dim = self.others.fixed_dim + feature_dim
        self.statistics, self.delta_statistics = RunningMeanStd(feature_dim), RunningMeanStd(feature_dim)
        self.register_buffer("is_fitted", torch.tensor(False))
        self.register_buffer("observed_range", torch.tensor([[math.inf], [-math.inf]]).repeat(1, feature_dim))

    @torch.no_grad()
    def encode_frame(self, *images: Tensor) -> Tensor:
        """Of a frame stack it reads only the newest frame: the earlier ones are in the context."""
        frames = [
            image[:, -1] if spec.is_frame_stack else image
            for spec, image in zip(self.image_specs, images, strict=True)
        ]
        return torch.stack([features(frame) for features, frame in zip(self.images, frames, strict=True)], 1)

    def forward(self, observation: ObservationBatch) -> Tensor:
        features = self._normalize(combine_frames(observation[0]))
        return (
            self._insert_features(self.others(observation[1:]), features) if self.others.specs else features
        )

    def _normalize(self, features: Tensor) -> Tensor:
        """A variation below a feature's resolution, which is 1, is not amplified."""
        return (features - self.statistics.shift) / self.statistics.scale.clamp_min(1)

    def _insert_features(self, others: Tensor, features: Tensor) -> Tensor:
        index = self.others.fixed_dim
        return torch.cat([others[..., :index], features, others[..., index:]], -1)

    def make_dynamics(self, input_dim: int, config: ModelConfig, num_bins: int) -> Dynamics:
        return MaskedMixtureDynamics(
            self.continuous_dim, self.others.layout, input_dim, config, num_bins, self.others.fixed_dim
        )

    def get_input_scale(self) -> Tensor:
        return self._insert_features(self.others.get_input_scale(), torch.ones_like(self.statistics.scale))

    def get_skip_dim(self, action_input_dim: int) -> int:
        return self.continuous_dim - self.others.fixed_dim + self.others.get_skip_dim(action_input_dim)

    def compute_skip_features(self, latent: Tensor, previous_action: Tensor) -> list[Tensor]:
        continuous = latent[..., : self.continuous_dim].clamp(-LATENT_CLIP, LATENT_CLIP)
        return [
            continuous,
            *self.others.compute_categorical_skip_features(latent[..., self.continuous_dim :]),
        ]

    def make_updater(
        self, replay: ReplayBuffer, generator: Generator, make_optimizer: OptimizerFactory
    ) -> EncoderUpdater:
        return KeypointUpdater(
            self.images, self.is_fitted, self.encode_frame, replay, generator, make_optimizer
        )

    def update_normalizers(
        self,
        observation: ObservationBatch,
        next_observation: ObservationBatch,
        terminated: Tensor,
        dynamics: Dynamics,
    ) -> None:
        assert isinstance(dynamics, MaskedMixtureDynamics)
        self.others.update_normalizers(observation[1:], next_observation[1:], terminated, dynamics)
        if not self.is_fitted:
            return
        features, next_features = combine_frames(observation[0]), combine_frames(next_observation[0])
        self.statistics.update(values := torch.cat([features, next_features]))
        self.delta_statistics.update(next_features - features)
        low, high = self.observed_range
        low.copy_(-all_reduce_max(-torch.cat([low[None], values]).amin(0)))
        high.copy_(all_reduce_max(torch.cat([high[None], values]).amax(0)))
        delta_rms = (self.delta_statistics.variance + self.delta_statistics.mean.square()).sqrt()
        index = slice(self.others.fixed_dim, None)
        dynamics.delta_scale[index] = delta_rms.clamp_min(MIN_DELTA_RMS) / self.statistics.scale.clamp_min(1)
        dynamics.latent_range[:, index] = self._normalize(self.observed_range)
        dynamics.is_varying[index] = high - low > 1

    def describe(self) -> str:
        text = f"up to {self.keypoint_count} keypoints in each of {len(self.images)} image(s)"
        return f"{text}, {self.others.describe()}" if self.others.specs else text
