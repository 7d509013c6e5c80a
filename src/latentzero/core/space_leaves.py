"""Access to the leaves of nested observations and actions, and their descriptions in error messages."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

LeafPath = tuple[str | int, ...]  # Dict keys and Tuple indices from the root to a leaf
MAX_LISTED_BOUNDS = 8


def get_leaf(tree: Any, path: LeafPath) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def reshape_batch(name: str, batch: np.ndarray, shape: tuple[int, ...], is_batch: bool) -> np.ndarray:
    """Return `batch` as [B, *shape], or raise ValueError. A single number may have any shape.

    Without `is_batch`, the caller added the leading dimension, so the error message omits it.
    """
    if batch.ndim and (batch.shape[1:] == shape or math.prod(batch.shape[1:]) == math.prod(shape) == 1):
        return batch.reshape(len(batch), *shape)
    if is_batch:
        raise ValueError(f"{name} has shape {batch.shape}, expected a batch of arrays of shape {shape}")
    raise ValueError(f"{name} has shape {batch.shape[1:]}, expected {shape}")


def format_name(root: str, path: LeafPath) -> str:
    return ".".join(map(str, (root, *path)))


def format_range(low: Sequence[float], high: Sequence[float]) -> str:
    def format_bounds(bounds: Sequence[float]) -> str:
        texts = [f"{bound:.8g}" for bound in bounds[:MAX_LISTED_BOUNDS]]
        suffix = ", ..." if len(bounds) > MAX_LISTED_BOUNDS else ""
        return texts[0] if len(set(bounds)) == 1 else f"[{', '.join(texts)}{suffix}]"

    return f"from {format_bounds(low)} to {format_bounds(high)}"
