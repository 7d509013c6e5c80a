"""Advantages and value targets. Every tensor is [batch, time].

Two inputs distinguish termination from truncation. `discount` is γ, or 0 where the step terminated, so a
truncated step still bootstraps from `next_value`. `trace` is λ, or 0 where the next step starts an episode.
"""

import torch
from torch import Tensor


def _discounted_cumsum(td_errors: Tensor, decay: Tensor) -> Tensor:
    total, totals = torch.zeros_like(td_errors[:, 0]), []
    for td_error, factor in zip(reversed(td_errors.unbind(1)), reversed(decay.unbind(1)), strict=True):
        total = torch.addcmul(td_error, factor, total)
        totals.append(total)
    return torch.stack(totals[::-1], 1)


def compute_gae(reward: Tensor, value: Tensor, next_value: Tensor, discount: Tensor, trace: Tensor) -> Tensor:
    """Generalized advantage estimates (Schulman et al., 2016). Adding `value` gives λ-returns."""
    return _discounted_cumsum(reward + discount * next_value - value, discount * trace)


def compute_leave_one_out_baseline(advantage: Tensor, group_size: int) -> Tensor:
    """The mean advantage of the other rollouts in each rollout's group. The batch is [group_size × groups].

    It does not depend on the rollout's own actions, so subtracting it reduces variance without bias.
    """
    grouped = advantage.unflatten(0, (group_size, -1))
    return ((grouped.sum(0) - grouped) / max(group_size - 1, 1)).flatten(0, 1)


def compute_vtrace_targets(
    reward: Tensor, value: Tensor, next_value: Tensor, discount: Tensor, trace: Tensor, log_ratio: Tensor
) -> Tensor:
    """Off-policy λ-returns (Espeholt et al., 2018). `log_ratio` is log(target policy / behavior policy)."""
    rho = log_ratio.clamp_max(0).exp()
    return value + _discounted_cumsum(rho * (reward + discount * next_value - value), rho * discount * trace)
