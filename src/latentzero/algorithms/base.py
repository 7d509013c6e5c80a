"""The interface of a policy improvement algorithm."""

from typing import Protocol

from torch import Tensor

from latentzero.algorithms.optimizer import Optimizer
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.data.rollout import PolicyOutput, Rollout
from latentzero.losses.metrics import Metrics
from latentzero.model.world_model import LatentState


class Algorithm(Protocol):
    """All that the learner knows of an algorithm. It trains the actor and the critic, and never the trunk."""

    optimizer: Optimizer

    def set_schedules(self, step: int, is_actor_frozen: bool) -> None:
        """Move the algorithm's own schedules to `step`. If `is_actor_frozen`, only the critic has a loss."""

    def act(self, state: LatentState, action_mask: Tensor | None) -> PolicyOutput:
        """Select exploratory actions."""

    def update_from_rollout(self, rollout: Rollout) -> Metrics:
        """Learn from the rollout that `act` has just produced."""

    def update_from_model(self, replay: ReplayBuffer, num_batches: int) -> Metrics:
        """Learn from model-generated data, starting from replayed contexts."""
