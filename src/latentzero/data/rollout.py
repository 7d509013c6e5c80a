"""On-policy experience, as the collector hands it to the learner."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from latentzero.core.pytree import tree_map
from latentzero.core.step_batch import ObservationBatch, StepBatch
from latentzero.envs.timestep import TimeStep


class PolicyOutput(NamedTuple):
    action: Tensor
    log_prob: Tensor
    extras: Any = None  # A pytree that the algorithm gets back with the rollout.


class Rollout(NamedTuple):
    """Transitions [num_envs, time]."""

    features: Tensor  # The features that each action was sampled from.
    steps: StepBatch
    policy_output: PolicyOutput
    next_steps: StepBatch  # Where `done`, the true final step.
    next_features: Tensor  # Of `next_steps`, in the context of its own episode.
    done: Tensor

    @property
    def valid(self) -> Tensor:
        """False where a vector env spent the step on a reset."""
        return self.next_steps.episode_step > 0


def collate_observations(
    timesteps: list[TimeStep], device: torch.device
) -> tuple[ObservationBatch, Tensor | None]:
    """The observations and the action masks of `timesteps`, as batches."""

    def collate(*arrays: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(arrays)).to(device)

    trees: list[Any] = [(timestep.observation, timestep.action_mask) for timestep in timesteps]
    return tree_map(collate, *trees)
