"""The schedule of the keypoints' fits.

They are fitted at `start_step`, and again whenever the env step has doubled. In between they are frozen, so
replay can cache each frame's encoding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Generator, Tensor, nn

from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.losses.metrics import Metrics, average_metrics
from latentzero.model.encoders.base import OptimizerFactory
from latentzero.model.keypoints.features import ImageFeatures
from latentzero.model.keypoints.fitting import fit_features


@dataclass
class KeypointUpdater:
    name, start_name, start_step = "tracking", "the first fit of the keypoints", 500

    images: nn.ModuleList  # One `ImageFeatures` per image leaf.
    is_fitted: Tensor  # The encoder's flag, which is set in place.
    encode_frame: Callable[..., Tensor]
    replay: ReplayBuffer
    generator: Generator
    make_optimizer: OptimizerFactory

    def update(self, start: int, stop: int) -> Metrics:
        if (start // self.start_step).bit_length() == (stop // self.start_step).bit_length():
            return {}
        history, is_first_fit = [], not self.is_fitted
        indices = [index for index, spec in enumerate(self.replay.observation_specs) if spec.kind == "image"]
        for features, index in zip(self.images, indices, strict=True):
            assert isinstance(features, ImageFeatures)
            sample = partial(self.replay.sample_leaf, leaf_index=index)
            history.append(fit_features(features, sample, self.generator, self.make_optimizer, is_first_fit))
        self.is_fitted.fill_(True)
        self.replay.refresh_frame_cache(self.encode_frame)
        return average_metrics(history)
