"""The unit of experience."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentzero.core.pytree import tree_leaves
from latentzero.core.specs import EnvSpecs, ObservationSpec

ObservationBatch = tuple[Tensor, ...]  # One tensor per observation leaf: [..., *leaf shape].


class StepBatch(NamedTuple):
    """Time steps, each with the action and reward that led to it. All fields share their leading dimensions.

    An episode of n actions is n + 1 steps. The first has `episode_step` 0, and its action and reward are
    placeholders. The last holds the true final observation. So steps t and t + 1 form a transition unless
    step t + 1 has `episode_step` 0.
    """

    observation: ObservationBatch
    action_mask: Tensor | None  # The legal actions at this step.
    action: Tensor  # The action that led to this step.
    log_prob: Tensor  # Of `action`, under the behavior policy.
    reward: Tensor  # Unnormalized.
    terminated: Tensor  # Later rewards do not count towards the return of earlier steps.
    episode_step: Tensor
    # Only in a game: whether the player to move is not the one who took `action` and received `reward`.
    has_turn_changed: Tensor | None = None

    @property
    def continuation(self) -> Tensor:
        """The factor, beside the discount, by which this step's value counts for the previous step.

        A value is that of the player to move, so the factor is -1 where the turn has changed.
        """
        continuation = (~self.terminated).float()
        return (
            continuation if self.has_turn_changed is None else continuation * (1 - 2 * self.has_turn_changed)
        )


def split_images[Leaf](
    specs: tuple[ObservationSpec, ...], leaves: tuple[Leaf, ...]
) -> tuple[tuple[Leaf, ...], tuple[Leaf, ...]]:
    """The image leaves, and the other leaves."""
    pairs = list(zip(specs, leaves, strict=True))
    return (
        tuple(leaf for spec, leaf in pairs if spec.kind == "image"),
        tuple(leaf for spec, leaf in pairs if spec.kind != "image"),
    )


def allocate_steps(specs: EnvSpecs, capacity: int, device: str | torch.device) -> StepBatch:
    """Uninitialized storage for `capacity` steps. A frame stack gets room for its newest frame only."""

    def allocate(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(capacity, *shape, dtype=dtype, device=device)  # Untouched pages cost no memory.

    action_dtype = torch.float32 if specs.actions.has_continuous else torch.long
    return StepBatch(
        observation=tuple(
            allocate(getattr(torch, spec.dtype), *spec.stored_shape) for spec in specs.observations
        ),
        action_mask=allocate(torch.bool, specs.mask_size) if specs.mask_size else None,
        action=allocate(action_dtype, specs.actions.action_dim),
        log_prob=allocate(torch.float32),
        reward=allocate(torch.float32),
        terminated=allocate(torch.bool),
        episode_step=allocate(torch.long),
        has_turn_changed=allocate(torch.bool) if specs.is_game else None,
    )


def get_bytes_per_step(specs: EnvSpecs) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(allocate_steps(specs, 1, "meta")))
