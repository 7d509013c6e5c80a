"""Scalars as categorical distributions, so that rare large targets do not dominate the gradient."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def make_support(limit: float, num_bins: int) -> Tensor:
    """`num_bins` values from -limit to limit, spaced linearly near 0 and geometrically far from it."""
    position = torch.linspace(-1, 1, num_bins, dtype=torch.float64) * math.log1p(limit)
    return (position.sign() * position.abs().expm1()).float()


def decode_two_hot(logits: Tensor, support: Tensor, min_probs: Tensor | float = 0.0) -> Tensor:
    """[..., num_bins] -> [...]: the expectation. A probability below its bin's `min_probs` counts as 0."""
    probs = logits.softmax(-1)
    return probs.masked_fill(probs < min_probs, 0) @ support


def encode_two_hot(target: Tensor, support: Tensor) -> Tensor:
    """[...] -> [..., num_bins]: probabilities on the two bins around `target`, with expectation `target`.

    Interpolating in the raw scale, not a compressed one, keeps the mean of a noisy target unbiased.
    """
    target = target.unsqueeze(-1).to(support.dtype)
    upper_index = torch.bucketize(target.contiguous(), support).clamp(1, len(support) - 1)
    low, high = support[upper_index - 1], support[upper_index]
    upper_weight = ((target - low) / (high - low)).clamp(0, 1)
    probs = target.new_zeros(*target.shape[:-1], len(support))
    return probs.scatter_(-1, upper_index, upper_weight).scatter_(-1, upper_index - 1, 1 - upper_weight)


def soft_cross_entropy(logits: Tensor, target_probs: Tensor) -> Tensor:
    """[..., num_bins] -> [...]"""
    return -(logits.log_softmax(-1) * target_probs).sum(-1)


def binary_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Elementwise. `target` may be boolean."""
    return F.binary_cross_entropy_with_logits(logits, target.float(), reduction="none")
