"""Weighted statistics, and named scalars that stay tensors so that updates never wait for the device."""

from functools import partial

import torch
from torch import Tensor

from latentzero.core.pytree import tree_map, tree_stack

Metrics = dict[str, Tensor]


def weighted_mean(values: Tensor, weight: Tensor) -> Tensor:
    return (values * weight).sum() / weight.sum().clamp_min(1e-8)


def weighted_variance(values: Tensor, weight: Tensor) -> Tensor:
    return weighted_mean((values - weighted_mean(values, weight)).square(), weight)


def compute_explained_variance(predicted: Tensor, actual: Tensor, weight: Tensor) -> Tensor:
    """1 for a perfect prediction, 0 for one that is no better than a constant."""
    residual_variance = weighted_variance(actual - predicted, weight)
    return 1 - residual_variance / weighted_variance(actual, weight).clamp_min(1e-12)


def average_metrics(history: list[Metrics], weights: Tensor | None = None) -> Metrics:
    """`weights` has one element per entry of `history`. By default they are equal."""
    mean = torch.mean if weights is None else partial(weighted_mean, weight=weights)
    return tree_map(mean, tree_stack(history)) if history else {}


def prefix_metrics(prefix: str, metrics: Metrics) -> Metrics:
    return {f"{prefix}_{name}": value for name, value in metrics.items()}
