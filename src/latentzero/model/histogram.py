"""A summary of a stream of values, from which outliers can be removed at any later time.

Whether a value is an outlier is often clear only after more data: a sentinel can be a feature's first nonzero
value, and the first value of a new range looks like an outlier. Running moments cannot revise that decision.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from latentzero.core.distributed import all_gather_object

NUM_LEVELS = 40  # Buckets on each side of the center. They cover distances from 2^-40 to 2^40.
LEVEL_RATIO_LOG2 = 2  # Each bucket is 4 times as wide as the previous one.
NUM_BUCKETS = 2 * NUM_LEVELS + 1
MIN_GAP_RATIO = 16.0  # An outlier is at least this many times as far from the center as the farthest inlier.
# Multiplies the fraction limits of a feature that already has outliers, so that its scale does not alternate.
HYSTERESIS = 1.2
MAX_SPARSE_MAGNITUDE = 3.0  # The RMS of a normalized sparse feature, where it is nonzero.


class Buckets(NamedTuple):
    """Each field is [features, buckets], in order of `distance`."""

    size: Tensor
    mean: Tensor
    variance: Tensor
    distance: Tensor  # The RMS distance of the bucket's values from the center. 0 if it is empty.

    def find_outliers(self, max_fraction: float, had_outliers: Tensor, min_ratio: float = 0.0) -> Tensor:
        """A mask of the buckets beyond the first gap that leaves out at most `max_fraction` of the values.

        Heavy tails and drift leave no gap. Neither does a sparse feature, since the distance from the center
        to the nearest other value is not one. `min_ratio` is a lower bound on an outlier's distance,
        relative to the mean distance of the inliers.
        """
        inner_size = F.pad(self.size.cumsum(1), (1, -1))
        inner_mean_distance = F.pad((self.size * self.distance).cumsum(1), (1, -1)) / inner_size
        inner_max_distance = F.pad(self.distance, (1, -1))
        outer_fraction = 1 - inner_size / self.size.sum(1, keepdim=True)
        follows_gap = (
            (inner_max_distance > 0)
            & (self.distance > MIN_GAP_RATIO * inner_max_distance)
            & (self.distance > min_ratio * inner_mean_distance)
            & (outer_fraction <= get_fraction_limit(max_fraction, had_outliers).unsqueeze(1))
        )
        return follows_gap.cumsum(1) > 0

    def compute_moments(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the values in the selected buckets. Both are 0 if there are none."""
        weight = F.normalize(self.size * mask, p=1)
        # Relative to one bucket's mean, a constant feature has no rounding error.
        origin = self.mean.gather(1, weight.argmax(1, keepdim=True))
        mean = origin + (weight * (self.mean - origin)).sum(1, keepdim=True)
        return mean.squeeze(1), (weight * (self.variance + (self.mean - mean).square())).sum(1)

    def compute_min_scale(self, mask: Tensor) -> Tensor:
        """A lower bound on the unit of each feature, from its selected values that are off the center.

        The standard deviation of a feature that is rarely nonzero would magnify it beyond all others.
        """
        weight = F.normalize(self.size * mask * (self.distance > 0), p=1)
        return (weight * self.distance.square()).sum(1).sqrt() / MAX_SPARSE_MAGNITUDE


class MomentHistogram(nn.Module):
    """For each feature, the count, mean and variance of its values by their log distance from a center."""

    moments: Tensor  # [3, features, buckets]

    def __init__(self, num_features: int, center_on_median: bool = False) -> None:
        """Without `center_on_median`, the center is 0."""
        super().__init__()
        self.center_on_median = center_on_median
        self.register_buffer("moments", torch.zeros(3, num_features, NUM_BUCKETS, dtype=torch.float64))

    def update(self, batch: Tensor, resolution: float = 0.0) -> Buckets:
        """Add every rank's `batch` [B, features], and return the buckets, on the CPU.

        A distance below `resolution` times the center is rounding error, and is returned as 0.
        """
        # CUDA's scatter_add is not deterministic, and all ranks must get equal results.
        values = torch.cat(all_gather_object(batch.cpu())).double().T
        # The median moves, so each earlier bucket is assigned again, as one weighted value.
        new_moments = torch.stack([torch.ones_like(values), values, torch.zeros_like(values)])
        size, mean, variance = torch.cat([self.moments.cpu(), new_moments], 2)
        center = (
            compute_weighted_median(mean, size) if self.center_on_median else mean.new_zeros(len(mean))
        ).unsqueeze(1)
        moments = _merge_into_buckets(size, torch.where(size > 0, mean, center), variance, center)
        self.moments.copy_(moments)
        size, mean, variance = moments
        distance = ((mean - center).square() + variance).sqrt()
        distance, order = (distance * (size > 0) * (distance > resolution * center.abs())).sort(stable=True)
        return Buckets(size.gather(1, order), mean.gather(1, order), variance.gather(1, order), distance)


def get_fraction_limit(limit: float, had_outliers: Tensor) -> Tensor:
    return torch.where(had_outliers.cpu(), HYSTERESIS * limit, limit)


def compute_weighted_median(values: Tensor, weight: Tensor) -> Tensor:
    """[features, N] -> [features]"""
    values, order = values.sort(stable=True)
    cumulative = weight.gather(1, order).cumsum(1)
    return values.gather(1, (cumulative < cumulative[:, -1:] / 2).sum(1, keepdim=True)).squeeze(1)


def _merge_into_buckets(size: Tensor, mean: Tensor, variance: Tensor, center: Tensor) -> Tensor:
    """Three times [features, N] -> [3, features, NUM_BUCKETS]"""
    offset = mean - center
    level = ((offset.square() + variance).log2() / (2 * LEVEL_RATIO_LOG2) + NUM_LEVELS / 2).ceil()
    index = (level.clamp(0, NUM_LEVELS).copysign(offset) + NUM_LEVELS).long()
    zeros = size.new_zeros(len(size), NUM_BUCKETS)
    bucket_size = zeros.scatter_add(1, index, size)
    weight = size / bucket_size.gather(1, index).clamp_min(1)
    # Relative to one of its values, a bucket of equal values has an exact mean and a variance of 0.
    origin = zeros.scatter_reduce(1, index, mean, "amax", include_self=False)
    bucket_mean = origin + zeros.scatter_add(1, index, weight * (mean - origin.gather(1, index)))
    squared_error = variance + (mean - bucket_mean.gather(1, index)).square()
    return torch.stack([bucket_size, bucket_mean, zeros.scatter_add(1, index, weight * squared_error)])
