"""The encoder interface. An encoder defines the latent, and so also supplies its dynamics and its losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from torch import Generator, Tensor, nn

from latentzero.config.schema import ModelConfig
from latentzero.core.step_batch import ObservationBatch
from latentzero.data.replay_buffer import FrameCacheSpec, ReplayBuffer
from latentzero.losses.metrics import Metrics
from latentzero.model.dynamics import Dynamics
from latentzero.model.layers import MLP

LATENT_CLIP = 10.0  # Normalized latent values are clamped to ±10 standard deviations.


class LossMinimizer(Protocol):
    """What an encoder needs of an optimizer."""

    learning_rate: Tensor

    def step(self, loss: Tensor) -> Tensor: ...


OptimizerFactory = Callable[[dict[str, nn.Parameter], float], LossMinimizer]


class EncoderUpdater(Protocol):
    """Trains an encoder on losses of its own, in a phase of its own."""

    name: str  # Of the phase, in the logs.
    start_step: int  # Before this env step the latent is meaningless, so nothing else is trained.
    start_name: str  # What messages call `start_step`.

    def update(self, start: int, stop: int) -> Metrics:
        """Run the updates that are due between the env steps `start` and `stop`."""


class Encoder(nn.Module, ABC):
    """`forward` maps an observation batch to latents [B, latent_dim]."""

    latent_dim: int
    heads_read_transformer = True  # If False, the actor and the critic read only the skip features.
    has_custom_module = False
    can_decode = False
    # If set, `forward` takes the recent outputs of `encode_frame`, which replay caches, followed by the
    # leaves that are not images.
    frame_cache_spec: FrameCacheSpec | None = None

    @abstractmethod
    def make_dynamics(self, input_dim: int, config: ModelConfig, num_bins: int) -> Dynamics: ...

    @abstractmethod
    def get_input_scale(self) -> Tensor:
        """[latent_dim]: the factors that give each latent value about unit power as a network input."""

    @abstractmethod
    def get_skip_dim(self, action_input_dim: int) -> int:
        """The total size of the tensors that `compute_skip_features` returns."""

    @abstractmethod
    def compute_skip_features(self, latent: Tensor, previous_action: Tensor) -> list[Tensor]:
        """Features that bypass the transformer, so that the heads have an input that does not drift.

        `previous_action` is encoded, and zero at an episode's start.
        """

    @abstractmethod
    def update_normalizers(
        self,
        observation: ObservationBatch,
        next_observation: ObservationBatch,
        terminated: Tensor,
        dynamics: Dynamics,
    ) -> None:
        """Add a batch of transitions to the running statistics of this encoder and its `dynamics`."""

    @abstractmethod
    def describe(self) -> str: ...

    def make_head(self, *dims: int) -> MLP:
        """An actor or a critic with these layer sizes. Its input ends with the skip features."""
        return MLP(*dims, zero_init_output=True)

    def decode(self, latent: Tensor) -> ObservationBatch:
        """The inverse of `forward`, if `can_decode`."""
        raise TypeError(f"the latent of this {type(self).__name__} cannot be decoded")

    def compute_reconstruction_loss(self, latent: Tensor, observation: ObservationBatch) -> Tensor | None:
        """[B, T], from latents and observations [B, T, ...]. None if no latent is learned by decoding it."""
        return None

    def encode_frame(self, *images: Tensor) -> Tensor:
        """The image leaves -> [B, *frame_cache_spec.shape]. A frame stack has at least 2 frames."""
        raise TypeError(f"{type(self).__name__} has no frame cache")

    def make_updater(
        self, replay: ReplayBuffer, generator: Generator, make_optimizer: OptimizerFactory
    ) -> EncoderUpdater | None:
        """None if the encoder is trained by the world model's loss. Otherwise that loss leaves it alone."""
        return None
