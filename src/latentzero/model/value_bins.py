"""The two-hot bins of the reward and value heads, in units of the reward scale."""

import math

import torch
from torch import Tensor, nn

from latentzero.losses.two_hot import decode_two_hot, encode_two_hot, make_support
from latentzero.model.normalizers import MAX_ORDINARY_REWARD, RewardOutliers

NUM_BINS = 41
NUM_OUTER_BINS = 5  # On each side. They move outwards to cover outlier rewards.
# A moved bin's probability counts as 0 if it would have given fewer outliers than both of these limits in all
# steps so far. The data cannot distinguish such a probability from 0, and the threshold falls as data grows.
NEGLIGIBLE_OUTLIER_COUNT = 5
NEGLIGIBLE_OUTLIER_FRACTION = 0.25  # Of the observed outliers.
REWARD_PRIOR_FRACTION = 0.5  # Of that threshold.
# The heads need this many iterations to learn which states lead to outliers. Until then, every state is
# assumed to, so that the ordinary rewards do not end exploration.
NUM_ADAPTATION_UPDATES = 5
# An imagined state is slightly wrong, and an outlier magnifies that error beyond all other rewards. So only a
# real state may predict a larger reward than this. Elsewhere, imagination and search stop at the critic.
MAX_IMAGINED_REWARD = 2 * MAX_ORDINARY_REWARD
MIN_OUTLIER_CONTINUATION = 0.2


class ValueBins(nn.Module):
    """Outlier rewards get the outer bins, so that ordinary rewards keep the resolution of the inner ones."""

    support: Tensor
    logit_bias: Tensor
    reward_logit_bias: Tensor
    min_probs: Tensor
    min_outlier_scale: Tensor
    base_support: Tensor

    def __init__(self, gamma: float) -> None:
        super().__init__()
        support = make_support(max(3000, 10 / max(1 - gamma, 1e-5)), NUM_BINS)
        self.register_buffer("base_support", support.clone(), persistent=False)
        self.register_buffer("support", support)
        self.register_buffer("logit_bias", _compute_logit_bias(support))
        self.register_buffer("reward_logit_bias", _compute_logit_bias(support))
        self.register_buffer("min_probs", torch.zeros(NUM_BINS))
        self.register_buffer("min_outlier_scale", torch.ones(()))

    def encode(self, target: Tensor) -> Tensor:
        return encode_two_hot(target, self.support)

    def decode(self, logits: Tensor) -> Tensor:
        """The expectation.

        A softmax never reaches 0, and a probability of 1e-5 on a bin at 1e6 would outweigh a reward of 1.
        """
        return decode_two_hot(logits, self.support, self.min_probs)

    def compute_outlier_scale(self, logits: Tensor) -> Tensor:
        """The factor by which outlier rewards enlarge the predicted quantity. 1 where they cannot occur."""
        displacement = (self.support - self.base_support).abs()
        return self.min_outlier_scale + decode_two_hot(logits, displacement, self.min_probs)

    def update(self, outliers: RewardOutliers) -> None:
        self.support.copy_(_stretch_support(self.base_support.double(), outliers))
        self.logit_bias.copy_(_compute_logit_bias(self.support))
        negligible_count = min(NEGLIGIBLE_OUTLIER_COUNT, NEGLIGIBLE_OUTLIER_FRACTION * outliers.outlier_count)
        min_probs = (self.support != self.base_support) * negligible_count / outliers.step_count
        # The reward head must learn an outlier from a few samples, before the policy abandons its action. So
        # its bins start just below the threshold. The critic's stay low: bootstrapping amplifies its errors.
        prior = REWARD_PRIOR_FRACTION * min_probs * (self.support.abs() <= outliers.abs_max)
        self.reward_logit_bias.copy_(self.logit_bias.maximum(prior.log()))
        is_adapting = 0 < outliers.age <= NUM_ADAPTATION_UPDATES
        self.min_probs.copy_(min_probs * (not is_adapting))
        self.min_outlier_scale.fill_(outliers.abs_max / MAX_ORDINARY_REWARD if is_adapting else 1)


def mask_spurious_continuation(continuation: Tensor, next_outlier_scale: Tensor) -> Tensor:
    """Return 0 for a step that probably terminates, if an outlier reward enlarges its next value.

    The state after a termination is arbitrary, and a small probability of an outlier's value is not small.
    """
    return continuation * ~((continuation.abs() < MIN_OUTLIER_CONTINUATION) & (next_outlier_scale > 1))


def _stretch_support(support: Tensor, outliers: RewardOutliers) -> Tensor:
    """Three geometric steps from the last inner bin to the largest reward, and two more to the new limit."""
    inner, largest = float(support[-NUM_OUTER_BINS - 1]), outliers.abs_max
    limit = float(support[-1]) * outliers.range_factor
    below = [math.cbrt(inner**2 * largest), math.cbrt(inner * largest**2)]
    outer = support.new_tensor([*below, largest, math.sqrt(largest * limit), limit])
    outer = outer.maximum(support[-NUM_OUTER_BINS:])
    return torch.cat([-outer.flip(0), support[NUM_OUTER_BINS:-NUM_OUTER_BINS], outer])


def _compute_logit_bias(support: Tensor) -> Tensor:
    """Distant bins start with low probability. Otherwise their noise would dominate the expectation."""
    return -1.5 * support.abs().log1p()
