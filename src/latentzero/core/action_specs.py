"""Serializable descriptions of action spaces, and conversion between the model's actions and the env's.

The model's action is one vector: a zero-based index for each discrete dimension, then an unbounded real
number for each continuous dimension. An action mask is one vector with a flag for each discrete value.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from latentzero.core.space_leaves import format_name, format_range, get_leaf, reshape_batch

MASK_KEY = "action_mask"
MAX_EXACT_INTEGER = 2**53  # in float64
BOUND_MARGIN = 1e-6  # Squashing never reaches a bound, so its inverse moves a value this far inside.


class ActionLeaf(NamedTuple):
    """One leaf of the action space, and its position in the model's vectors."""

    path: tuple[str | int, ...]  # Dict keys and Tuple indices from the root to this leaf
    spec: DiscreteActionSpec | ContinuousActionSpec
    columns: slice  # in an action
    mask_columns: slice  # in an action mask; empty for a continuous leaf

    @property
    def name(self) -> str:
        return format_name("action", self.path)


class BaseActionSpec(ABC):
    """The interface of every action spec. A leaf spec is an action space with one leaf."""

    @abstractmethod
    def iter_leaf_specs(self) -> Iterator[tuple[tuple, DiscreteActionSpec | ContinuousActionSpec]]:
        """Yield (path, spec) for each leaf."""

    def nest(self, leaf_values: Iterator[Any]) -> Any:
        """Arrange one value per leaf in the dicts and tuples of the action space."""
        return next(leaf_values)

    @cached_property
    def discrete_sizes(self) -> tuple[int, ...]:
        """The number of values of each discrete dimension."""
        specs = [spec for _, spec in self.iter_leaf_specs() if isinstance(spec, DiscreteActionSpec)]
        return tuple(size for spec in specs for size in spec.sizes)

    @cached_property
    def continuous_bounds(self) -> tuple[tuple[float, float], ...]:
        """(low, high) for each continuous dimension."""
        specs = [spec for _, spec in self.iter_leaf_specs() if isinstance(spec, ContinuousActionSpec)]
        return tuple(bounds for spec in specs for bounds in zip(spec.low, spec.high, strict=True))

    @property
    def has_discrete(self) -> bool:
        return bool(self.discrete_sizes)

    @property
    def has_continuous(self) -> bool:
        return bool(self.continuous_bounds)

    @property
    def action_dim(self) -> int:
        return len(self.discrete_sizes) + len(self.continuous_bounds)

    @cached_property
    def leaves(self) -> tuple[ActionLeaf, ...]:
        leaves, discrete_start, continuous_start, mask_start = [], 0, len(self.discrete_sizes), 0
        for path, spec in self.iter_leaf_specs():
            start = discrete_start if spec.has_discrete else continuous_start
            mask_columns = slice(mask_start, mask_start + sum(spec.discrete_sizes))
            leaves.append(ActionLeaf(path, spec, slice(start, start + spec.action_dim), mask_columns))
            discrete_start += len(spec.discrete_sizes)
            continuous_start += len(spec.continuous_bounds)
            mask_start = mask_columns.stop
        return tuple(leaves)

    def describe(self) -> str:
        return "; ".join(f"{leaf.name}: {leaf.spec.describe_values()}" for leaf in self.leaves)

    def to_env_action(self, action: np.ndarray) -> Any:
        """[action_dim] -> an element of the env's action space.

        Leading dimensions carry over to each leaf, so [B, action_dim] gives a Gymnasium-style batch.
        """
        return self.nest(leaf.spec.decode(action[..., leaf.columns]) for leaf in self.leaves)

    to_env_actions = to_env_action

    def from_env_action(self, env_action: Any) -> np.ndarray:
        """The inverse of `to_env_action`. Raise ValueError if `env_action` is outside the action space."""
        return self._encode_leaves(env_action, is_batch=False)[0]

    def from_env_actions(self, env_actions: Any) -> np.ndarray:
        """A Gymnasium-style batch -> [B, action_dim]"""
        return self._encode_leaves(env_actions, is_batch=True)

    def _encode_leaves(self, env_action: Any, is_batch: bool) -> np.ndarray:
        pieces = []
        for leaf in sorted(self.leaves, key=lambda leaf: leaf.columns.start):
            try:
                values = np.asarray(get_leaf(env_action, leaf.path), np.float64)
            except (LookupError, TypeError, ValueError) as error:
                raise ValueError(f"{leaf.name} cannot be converted to numbers: {error!r}") from None
            values = reshape_batch(leaf.name, values if is_batch else values[None], leaf.spec.shape, is_batch)
            values = values.reshape(len(values), leaf.spec.action_dim)
            if not (is_valid := leaf.spec.contains(values)).all():
                expected = leaf.spec.describe_values()
                raise ValueError(f"{leaf.name} contains {values[~is_valid][0]:g}, expected {expected}")
            pieces.append(leaf.spec.encode(values))
        if len(batch_sizes := {len(piece) for piece in pieces}) > 1:
            raise ValueError(f"the action's leaves have batch sizes {sorted(batch_sizes)}, expected one size")
        return np.concatenate(pieces, -1).astype(np.float32 if self.has_continuous else np.int64)

    def parse_action_mask(self, mask: Any) -> np.ndarray:
        """Return a bool array [sum(discrete_sizes)]. `mask` is flat, or nested like the action space."""
        if not self.has_discrete:
            raise ValueError(f"{MASK_KEY} cannot be used with Box actions that are all continuous")
        is_legal = self.flatten_mask(mask).astype(bool)
        if len(is_legal) != sum(self.discrete_sizes):
            counts = [(leaf.name, sum(leaf.spec.discrete_sizes)) for leaf in self.leaves]
            detail = ", ".join(f"{count} for {name}" for name, count in counts)
            raise ValueError(
                f"{MASK_KEY} has {len(is_legal)} entries, expected {sum(self.discrete_sizes)}"
                + (f" ({detail})" if len(counts) > 1 else "")
            )
        if not np.logical_or.reduceat(is_legal, self.offsets).all():
            raise ValueError(f"{MASK_KEY} has no legal action, expected at least one per action dimension")
        return is_legal

    def flatten_mask(self, mask: Any) -> np.ndarray:
        if isinstance(mask, Mapping):
            raise ValueError(f"{MASK_KEY} is a dict, expected flags for {self.describe()}")
        if isinstance(mask, (tuple, list)) and len(mask) > 0 and np.iterable(mask[0]):
            return np.concatenate([BaseActionSpec.flatten_mask(self, part) for part in mask])
        return np.ravel(mask)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The start index of each discrete dimension in a flat mask."""
        return np.cumsum((0, *self.discrete_sizes[:-1]))

    def make_placeholder_action(self, action_mask: np.ndarray | None) -> np.ndarray:
        """[action_dim]: the first legal value of each discrete dimension, and 0 in each continuous one."""
        action = np.zeros(self.action_dim, np.float32 if self.has_continuous else np.int64)
        if action_mask is not None:
            indices = [is_legal.argmax() for is_legal in np.split(action_mask, self.offsets[1:])]
            action[: len(indices)] = indices
        return action


@dataclass(frozen=True)
class DiscreteActionSpec(BaseActionSpec):
    """A Discrete, MultiDiscrete or MultiBinary action space, or an integer Box with few values."""

    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...]  # number of values per dimension
    starts: tuple[int, ...]  # minimum value per dimension
    is_box: bool = False  # A Box's element is an array even if its shape is (). A Discrete's is an int.

    def iter_leaf_specs(self) -> Iterator[tuple[tuple, DiscreteActionSpec]]:
        yield (), self

    def decode(self, indices: np.ndarray) -> Any:
        values = (indices.astype(np.int64) + self.starts).reshape(indices.shape[:-1] + self.shape)
        return values.astype(self.dtype) if values.ndim or self.is_box else int(values)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return values - self.starts

    def contains(self, values: np.ndarray) -> np.ndarray:
        indices = self.encode(values)
        return (indices >= 0) & (indices < self.sizes) & (indices == indices.round())

    def describe_values(self) -> str:
        stops = tuple(start + size - 1 for start, size in zip(self.starts, self.sizes, strict=True))
        return f"discrete {self.dtype} of shape {self.shape} {format_range(self.starts, stops)}"


@dataclass(frozen=True)
class ContinuousActionSpec(BaseActionSpec):
    """A Box of floats, or a Box of integers with many values, whose actions are rounded."""

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]

    def iter_leaf_specs(self) -> Iterator[tuple[tuple, ContinuousActionSpec]]:
        yield (), self

    @cached_property
    def is_integer(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    @cached_property
    def squash_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Before rounding. Each integer, including a bound, is the center of an interval of width 1."""
        return np.array(self.low) - self.is_integer / 2, np.array(self.high) + self.is_integer / 2

    @cached_property
    def clip_range(self) -> tuple[np.ndarray, np.ndarray]:
        """The bounds, limited to finite values that `dtype` can hold."""
        if self.is_integer:
            info = np.iinfo(self.dtype)
            minimum, maximum = (
                float(max(info.min, -MAX_EXACT_INTEGER)),
                float(min(info.max, MAX_EXACT_INTEGER)),
            )
        else:
            minimum, maximum = float(np.finfo(self.dtype).min), float(np.finfo(self.dtype).max)
        return np.maximum(self.low, minimum), np.minimum(self.high, maximum)

    def decode(self, unbounded: np.ndarray) -> np.ndarray:
        """Map unbounded values into [low, high]: by tanh for two finite bounds, by softplus for one."""
        (low, high), raw = self.squash_range, unbounded.astype(np.float64)
        has_low, has_high, fraction = np.isfinite(low), np.isfinite(high), (np.tanh(raw) + 1) / 2
        with np.errstate(invalid="ignore"):  # The unselected branches compute inf - inf.
            values = np.where(
                has_low,
                np.where(has_high, low * (1 - fraction) + high * fraction, low + np.logaddexp(0, raw)),
                np.where(has_high, high - np.logaddexp(0, -raw), raw),
            )
        values = (values.round() if self.is_integer else values).clip(*self.clip_range)
        return values.astype(self.dtype).reshape(raw.shape[:-1] + self.shape)

    def encode(self, values: np.ndarray) -> np.ndarray:
        low, high = self.squash_range
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        with np.errstate(all="ignore"):  # The unselected branches are undefined.
            centered = np.where(low == high, 0, 2 * (values - low) / (high - low) - 1)
            inverse_tanh = np.arctanh(centered.clip(BOUND_MARGIN - 1, 1 - BOUND_MARGIN))
            distance = np.where(has_low, values - low, high - values).clip(min=BOUND_MARGIN)
            inverse_softplus = distance + np.log(-np.expm1(-distance))
        return np.select(
            [has_low & has_high, has_low, has_high],
            [inverse_tanh, inverse_softplus, -inverse_softplus],
            values,
        )

    def contains(self, values: np.ndarray) -> np.ndarray:
        low, high = self.clip_range
        if self.is_integer:
            return (values >= low) & (values <= high) & (values == values.round())
        with np.errstate(over="ignore"):  # The bounds were rounded to `dtype`, so the values must be too.
            values = values.astype(self.dtype)
        return (values >= low) & (values <= high)

    def describe_values(self) -> str:
        return f"{self.dtype} of shape {self.shape} {format_range(self.low, self.high)}"


@dataclass(frozen=True)
class CompositeActionSpec(BaseActionSpec):
    """A Dict or Tuple action space."""

    keys: tuple[str | int, ...]  # sorted Dict keys, or Tuple indices
    children: tuple[ActionSpec, ...]
    is_dict: bool
    # An env may iterate over an action, so its dict has the order of the env's space.
    env_key_order: tuple[str | int, ...] = field(compare=False)

    def iter_leaf_specs(self) -> Iterator[tuple[tuple, DiscreteActionSpec | ContinuousActionSpec]]:
        for key, child in zip(self.keys, self.children, strict=True):
            for path, spec in child.iter_leaf_specs():
                yield (key, *path), spec

    def nest(self, leaf_values: Iterator[Any]) -> Any:
        values = {key: child.nest(leaf_values) for key, child in zip(self.keys, self.children, strict=True)}
        return {key: values[key] for key in self.env_key_order} if self.is_dict else tuple(values.values())

    def flatten_mask(self, mask: Any) -> np.ndarray:
        """In a nested mask, a child that is None or absent is unrestricted."""
        is_parallel = not self.is_dict and isinstance(mask, (tuple, list)) and len(mask) == len(self.keys)
        if is_parallel and all(part is None or np.iterable(part) for part in mask):
            mask = dict(enumerate(mask))
        if not isinstance(mask, Mapping):
            return super().flatten_mask(mask)
        if unknown_keys := [key for key in mask if key not in self.keys]:
            raise ValueError(f"{MASK_KEY} has the key {unknown_keys[0]!r}, expected keys from {self.keys}")
        pieces = []
        for key, child in zip(self.keys, self.children, strict=True):
            size, part = sum(child.discrete_sizes), mask.get(key)
            pieces.append(np.ones(size, bool) if part is None else child.flatten_mask(part))
            if len(pieces[-1]) != size:
                raise ValueError(f"{MASK_KEY}[{key!r}] has {len(pieces[-1])} entries, expected {size}")
        return np.concatenate(pieces)


ActionSpec = DiscreteActionSpec | ContinuousActionSpec | CompositeActionSpec
