"""Statistics over seeds (Agarwal et al., 2021). The sampling unit is the seed, never the episode."""

from typing import NamedTuple

import numpy as np

NUM_RESAMPLES = 2000


class ConfidenceInterval(NamedTuple):
    point_estimate: np.ndarray
    low: np.ndarray | None  # Both bounds are None for a single seed.
    high: np.ndarray | None


def compute_interquartile_mean(values: np.ndarray) -> ConfidenceInterval:
    """[seeds, ...] -> [...]: the mean of the middle 50% of seeds, with a 95% bootstrap interval."""
    num_seeds, sorted_values = len(values), np.sort(values, axis=0)
    interquartile = slice(num_seeds // 4, num_seeds - num_seeds // 4)
    if num_seeds == 1:
        return ConfidenceInterval(sorted_values[0], None, None)
    # Resampling ranks makes each resample a weighting of `sorted_values`, so one matrix product covers
    # every point of a curve.
    ranks = np.sort(np.random.default_rng(0).integers(num_seeds, size=(NUM_RESAMPLES, num_seeds)))
    ranks = ranks[:, interquartile]
    weights = np.zeros((NUM_RESAMPLES, num_seeds))
    np.add.at(weights, (np.arange(NUM_RESAMPLES)[:, None], ranks), 1 / ranks.shape[1])
    low, high = np.percentile(weights @ sorted_values, [2.5, 97.5], axis=0)
    return ConfidenceInterval(sorted_values[interquartile].mean(0), low, high)


def find_first_crossing(x: np.ndarray, mean_returns: np.ndarray, threshold: float) -> float:
    """Return the smallest `x` at which `mean_returns` reaches `threshold`.

    The result is infinite if there is none, so that a median over seeds counts the unsolved ones.
    """
    return float(x[mean_returns >= threshold].min(initial=np.inf))
