"""PPO's clipped surrogate (Schulman et al., 2017). A weight of 0 masks a sample."""

from typing import NamedTuple

import torch
from torch import Tensor

from latentzero.losses.metrics import weighted_mean, weighted_variance

LOG_RATIO_LIMIT = 20.0  # Keeps exp() and its gradient finite in float32.


class PPOLossOutput(NamedTuple):
    loss: Tensor
    approx_kl: Tensor
    clip_fraction: Tensor


def normalize_advantages(advantage: Tensor, weight: Tensor, epsilon: float = 0.0) -> Tensor:
    """Shift to mean 0, and divide by the standard deviation plus `epsilon`. Equal advantages become 0."""
    # Subtracting one sample first keeps the rounding error of the mean from being scaled up to 1.
    advantage = advantage - advantage.take(weight.argmax())
    centered = advantage - weighted_mean(advantage, weight)
    return centered / (weighted_variance(advantage, weight).sqrt() + epsilon + 1e-8)


def compute_ppo_loss(
    log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, weight: Tensor, clip_ratio: float
) -> PPOLossOutput:
    """The loss to minimize, and two measures of how far the policy has moved. All inputs share one shape."""
    log_ratio = (log_prob - old_log_prob).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    ratio = log_ratio.exp()
    objective = torch.minimum(ratio * advantage, ratio.clamp(1 - clip_ratio, 1 + clip_ratio) * advantage)
    with torch.no_grad():
        approx_kl = weighted_mean(log_ratio.expm1() - log_ratio, weight)
        clip_fraction = weighted_mean((ratio - 1).abs() > clip_ratio, weight)
    return PPOLossOutput(-weighted_mean(objective, weight), approx_kl, clip_fraction)
