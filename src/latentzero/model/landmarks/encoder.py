"""A frame stack as a short vector of landmarks."""

import torch
from torch import Generator, Tensor

from latentzero.config.schema import LandmarksConfig, ModelConfig
from latentzero.core.specs import ObservationSpec
from latentzero.core.step_batch import ObservationBatch
from latentzero.data.replay_buffer import FrameCacheSpec, ReplayBuffer
from latentzero.model.dynamics import Dynamics
from latentzero.model.encoders.base import LATENT_CLIP, Encoder, EncoderUpdater, OptimizerFactory
from latentzero.model.landmarks.detector import LandmarkDetector
from latentzero.model.landmarks.dynamics import LandmarkDynamics
from latentzero.model.landmarks.state import (
    FIELD_DIMS,
    POSITION_SCALE,
    PRESENCE_THRESHOLD,
    SIZE_SCALE,
    LandmarkState,
    encode_velocity,
)
from latentzero.model.landmarks.updater import LandmarkUpdater

NUM_LANDMARK_FRAMES = 3  # Per observation: enough for a position and two velocities.
PAIRWISE_LENGTH_SCALE = 0.25  # A sixteenth of the image's side.
PAIRWISE_FEATURE_DIM = 5


class LandmarkEncoder(Encoder):
    # The landmarks suffice, and a policy that reads only them does not drift as the transformer learns.
    heads_read_transformer = False
    pair_differences: Tensor

    def __init__(self, spec: ObservationSpec, config: LandmarksConfig, channels: int) -> None:
        super().__init__()
        self.config, count = config, config.count
        self.detector = LandmarkDetector(spec, count, channels)
        first, second = torch.eye(count)[torch.triu_indices(count, count, 1)]
        self.register_buffer("pair_differences", (first - second).T, persistent=False)  # [count, pairs]
        self.latent_dim = count * sum(FIELD_DIMS)
        self.frame_cache_spec = FrameCacheSpec((count, 3), NUM_LANDMARK_FRAMES)

    @torch.no_grad()
    def encode_frame(self, *images: Tensor) -> Tensor:
        return self.detector(*images)

    def forward(self, observation: ObservationBatch) -> Tensor:
        """Detections [B, NUM_LANDMARK_FRAMES, count, 3] -> [B, latent_dim]"""
        mass, centroid = observation[0].split([1, 2], -1)
        size = SIZE_SCALE * mass.log1p()
        position, is_present = POSITION_SCALE * centroid, size > PRESENCE_THRESHOLD
        velocities = encode_velocity(position.diff(dim=1) * (is_present[:, 1:] & is_present[:, :-1]))
        position, size = ((field * is_present)[:, -1] for field in (position, size))
        return LandmarkState(position, size, *velocities.unbind(1)).to_latent()

    def compute_pairwise_features(self, latent: Tensor) -> Tensor:
        """For each pair of landmarks, their offset, their alignment on each axis, and their proximity.

        A hit and a miss differ by a few pixels anywhere in the image. A network is slow to learn that from
        absolute positions alone.
        """
        offset = LandmarkState.from_latent(latent).position.mT @ (
            self.pair_differences / PAIRWISE_LENGTH_SCALE
        )
        axis_similarity = offset.square().clamp_max(20).neg().exp()
        proximity = axis_similarity[..., :1, :] * axis_similarity[..., 1:, :]
        both_active = self.detector.active_mask @ self.pair_differences.abs() == 2
        return (torch.cat([offset.tanh(), 2 * axis_similarity, 4 * proximity], -2) * both_active).flatten(-2)

    def get_skip_dim(self, action_input_dim: int) -> int:
        return self.latent_dim + PAIRWISE_FEATURE_DIM * self.pair_differences.shape[1] + action_input_dim

    def compute_skip_features(self, latent: Tensor, previous_action: Tensor) -> list[Tensor]:
        """They include the previous action, because a game may take a step to show its effect."""
        return [
            latent.clamp(-LATENT_CLIP, LATENT_CLIP),
            self.compute_pairwise_features(latent),
            previous_action,
        ]

    def get_input_scale(self) -> Tensor:
        return torch.ones(self.latent_dim)

    def make_dynamics(self, input_dim: int, config: ModelConfig, num_bins: int) -> Dynamics:
        return LandmarkDynamics(self.config.count, input_dim, config.hidden, num_bins)

    def make_updater(
        self, replay: ReplayBuffer, generator: Generator, make_optimizer: OptimizerFactory
    ) -> EncoderUpdater:
        return LandmarkUpdater(self.detector, replay, self.config, generator, make_optimizer)

    def update_normalizers(
        self,
        observation: ObservationBatch,
        next_observation: ObservationBatch,
        terminated: Tensor,
        dynamics: Dynamics,
    ) -> None:
        assert isinstance(dynamics, LandmarkDynamics)
        dynamics.update_position_bounds(self(next_observation))

    def describe(self) -> str:
        return f"up to {self.config.count} landmarks in the image"
