"""Running statistics that make learning invariant to the units of observations and rewards."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from latentzero.core.distributed import all_reduce_max, all_reduce_sum
from latentzero.model.histogram import Buckets, MomentHistogram, compute_weighted_median, get_fraction_limit

RESOLUTION = {torch.float32: 1e-7, torch.float64: 1e-13}  # Smaller relative variation is rounding error.

MAX_OUTLIER_FRACTION = 0.4  # Below a half, since distances are measured from the median.
# In standard deviations of the inliers:
MIN_INLIER_RANGE = 4.0  # The distance from the mean up to which normalization is always linear.
MEDIAN_OUTLIER_EXCESS = 2.0  # How far beyond the inlier range the median outlier is mapped.
MAX_OUTLIER_EXCESS = 6.0
# A sentinel is one repeated value. Distant values that vary are a signal, unless they are this rare.
MAX_VARYING_OUTLIER_FRACTION = 0.02
MAX_SENTINEL_VARIATION = 0.05  # Its standard deviation, relative to its distance from the median.

MAX_OUTLIER_REWARD_FRACTION = 0.75  # Of the nonzero rewards. A good policy makes them frequent.
MIN_OUTLIER_REWARD = 300.0  # Relative to the mean magnitude of the other rewards.
MAX_ORDINARY_REWARD = 100.0  # In units of the reward scale. Returns of such rewards fit in the default bins.
MAX_OUTLIER_REWARD = 1e12  # In the same units. The square of a return must be finite in float32.


class RunningMeanStd(nn.Module):
    """Normalizes each element by the mean and standard deviation of all batches so far."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, *shape: int, shared_dims: tuple[int, ...] = ()) -> None:
        """Elements along `shared_dims` share one standard deviation."""
        super().__init__()
        self.shared_dims = shared_dims
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.shift).div_(self.scale)

    def update(self, batch: Tensor) -> None:
        """batch: [B, *shape]"""
        offset = batch - self.mean
        batch_size = all_reduce_sum(self.count.new_tensor(len(batch)))
        count = (self.count + batch_size).clamp_min(1)
        mean_change = all_reduce_sum(offset.sum(0)) / count
        sum_of_squares = self.count * self.variance + all_reduce_sum(offset.square_().sum(0))
        self.variance.copy_((sum_of_squares / count - mean_change.square()).clamp_min(0))
        self.mean += mean_change
        self.count += batch_size
        std = (
            self.variance.mean(self.shared_dims, keepdim=True) if self.shared_dims else self.variance
        ).sqrt()
        self.shift.copy_(self.mean)
        self.scale.copy_(_get_scale(self.mean, std, RESOLUTION[torch.float32]))


class RobustNormalizer(nn.Module):
    """Normalizes each feature by the mean and standard deviation of its inliers.

    Outliers are compressed, not clipped, so a rare signal that is taken for one keeps its information.
    """

    shift: Tensor
    scale: Tensor
    inlier_range: Tensor  # [2, features]: values between these bounds are not compressed.
    clip_range: Tensor  # [2, features]
    outlier_slope: Tensor

    def __init__(self, num_features: int, dtype: torch.dtype = torch.float32) -> None:
        """The mean is subtracted in `dtype`."""
        super().__init__()
        self.histogram = MomentHistogram(num_features, center_on_median=True)
        unbounded = torch.tensor([[-math.inf], [math.inf]], dtype=dtype).repeat(1, num_features)
        self.register_buffer("shift", torch.zeros(num_features, dtype=dtype))
        self.register_buffer("scale", torch.ones(num_features))
        self.register_buffer("inlier_range", unbounded)
        self.register_buffer("clip_range", unbounded.clone())
        self.register_buffer("outlier_slope", torch.ones(num_features, dtype=dtype))

    @property
    def has_outliers(self) -> Tensor:
        return self.inlier_range[1].isfinite()

    def forward(self, x: Tensor) -> Tensor:
        """[..., features] -> float32"""
        return (self.compress_outliers(x) - self.shift).float().div_(self.scale)

    def compress_outliers(self, x: Tensor) -> Tensor:
        """The result is in the units of `x`. Inliers are unchanged."""
        inlier = x.clamp(*self.inlier_range)
        return inlier + (x.clamp(*self.clip_range) - inlier) * self.outlier_slope

    def invert(self, normalized: Tensor) -> Tensor:
        x = self.shift + normalized * self.scale
        inlier = x.clamp(*self.inlier_range)
        return (inlier + (x - inlier) / self.outlier_slope).clamp(*self.clip_range)

    def update(self, batch: Tensor) -> None:
        """batch: [B, features]"""
        resolution = RESOLUTION[self.shift.dtype]
        buckets = self.histogram.update(batch, resolution)
        is_outlier = self._find_outliers(buckets)
        mean, variance = buckets.compute_moments(~is_outlier)
        deviation = variance.sqrt().maximum(buckets.compute_min_scale(~is_outlier))
        scale, has_outliers = _get_scale(mean, deviation, resolution), is_outlier.any(1)
        # A bucket's values extend beyond its RMS distance.
        radius = (1.5 * (buckets.distance * ~is_outlier).amax(1)).maximum(MIN_INLIER_RANGE * scale)
        median_distance = compute_weighted_median(buckets.distance, buckets.size * is_outlier)
        slope = torch.where(has_outliers, MEDIAN_OUTLIER_EXCESS * scale / median_distance, 1.0)
        radius, sides = radius.masked_fill(~has_outliers, math.inf), torch.tensor([[-1], [1]])
        self.shift.copy_(mean)
        self.scale.copy_(scale)
        self.inlier_range.copy_(mean + sides * radius)
        self.clip_range.copy_(mean + sides * (radius + MAX_OUTLIER_EXCESS * scale / slope))
        self.outlier_slope.copy_(slope)

    def _find_outliers(self, buckets: Buckets) -> Tensor:
        is_outlier = buckets.find_outliers(MAX_OUTLIER_FRACTION, self.has_outliers)
        is_varying = buckets.variance.sqrt() > MAX_SENTINEL_VARIATION * buckets.distance
        varying_size = (buckets.size * (is_outlier & is_varying)).sum(1)
        limit = get_fraction_limit(MAX_VARYING_OUTLIER_FRACTION, self.has_outliers)
        return is_outlier & (varying_size <= limit * buckets.size.sum(1)).unsqueeze(1)


class RewardOutliers(NamedTuple):
    abs_max: float  # The largest reward, in units of the reward scale.
    range_factor: float  # By how much the range of returns must grow to cover the outliers. 1 without any.
    outlier_count: float
    step_count: float
    age: int  # The number of updates since outliers appeared, including that one. 0 without any.


class RewardNormalizer(nn.Module):
    """Divides rewards by the mean magnitude of the nonzero inliers.

    All rewards, outliers too, are divided by one number. That leaves the optimal policy unchanged.
    """

    step_count: Tensor
    abs_max: Tensor
    outlier_age: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.histogram = MomentHistogram(1)
        for name in ("step_count", "abs_max"):
            self.register_buffer(name, torch.zeros((), dtype=torch.float64))
        self.register_buffer("outlier_age", torch.zeros(1, dtype=torch.long))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, reward: Tensor) -> Tensor:
        return reward / self.scale

    def get_density(self) -> float:
        """The mean magnitude of a step's reward, in units of `scale`: the share of nonzero rewards."""
        return float(self.histogram.moments[0].sum() / self.step_count.clamp_min(1))

    def update(self, reward: Tensor) -> RewardOutliers:
        magnitude = reward.abs().double()
        self.step_count += all_reduce_sum(self.step_count.new_tensor(reward.numel()))
        self.abs_max.copy_(self.abs_max.maximum(all_reduce_max(magnitude.max())))
        buckets = self.histogram.update(magnitude[magnitude > 0].unsqueeze(1))
        is_outlier = buckets.find_outliers(
            MAX_OUTLIER_REWARD_FRACTION, self.outlier_age > 0, MIN_OUTLIER_REWARD
        )
        abs_max, outlier_count = float(self.abs_max), float(buckets.size[is_outlier].sum())
        overall_mean = float(buckets.compute_moments(buckets.size > 0)[0])
        scale = overall_scale = max(overall_mean, abs_max / MAX_ORDINARY_REWARD) or 1.0
        if outlier_count:
            scale = max(float(buckets.compute_moments(~is_outlier)[0]), abs_max / MAX_OUTLIER_REWARD)
        self.outlier_age.add_(1).mul_(outlier_count > 0)
        self.scale.fill_(scale)
        return RewardOutliers(
            abs_max / scale,
            overall_scale / scale,
            outlier_count,
            float(self.step_count),
            int(self.outlier_age),
        )


def _get_scale(mean: Tensor, std: Tensor, resolution: float) -> Tensor:
    """The standard deviation, or 1 for a constant feature."""
    return torch.where(std <= resolution * mean.abs() + 1e-30, 1.0, std)
