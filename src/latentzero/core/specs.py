"""Serializable descriptions of an env's observations and actions.

An observation is a tuple of arrays, one per leaf of the env's observation space.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from pydantic import TypeAdapter

from latentzero.core.action_specs import MASK_KEY as MASK_KEY
from latentzero.core.action_specs import ActionSpec
from latentzero.core.action_specs import ContinuousActionSpec as ContinuousActionSpec
from latentzero.core.action_specs import DiscreteActionSpec as DiscreteActionSpec
from latentzero.core.space_leaves import LeafPath, format_name, format_range, get_leaf, reshape_batch

Observation = tuple[np.ndarray, ...]
ObservationKind = Literal["vector", "categorical", "image"]
MaskSource = Literal["info", "observation", "method"]
MIN_BOARD_SIDE = 4
MAX_ABS_OBSERVATION = float(np.finfo(np.float32).max)  # The networks compute in float32.


@dataclass(frozen=True)
class ObservationSpec:
    """One leaf of the observation space."""

    path: LeafPath
    kind: ObservationKind
    shape: tuple[int, ...]
    dtype: str  # storage dtype
    sizes: tuple[int, ...] = ()  # categorical: number of classes per element
    starts: tuple[int, ...] = ()  # categorical: minimum value per element
    channels_last: bool = False  # image
    is_frame_stack: bool = False  # image: axis 0 holds the latest frames
    repeats_first_frame: bool = False  # frame stack: it is padded with that frame, and not with zeros
    # frame stack: only a few moving objects vary. It selects the defaults of a new run, and nothing else.
    has_fixed_scene: bool = field(default=False, compare=False)

    @property
    def name(self) -> str:
        return format_name("observation", self.path)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Replay stores only the newest frame of a stack."""
        return self.shape[self.is_frame_stack :]

    @property
    def board_shape(self) -> tuple[int, ...] | None:
        """The height and width of a grid of equal-sized categoricals. Its planes may come first or last."""
        if len(self.shape) not in (2, 3) or len(set(self.sizes)) != 1:
            return None
        has_planes_first = len(self.shape) == 3 and self.shape[0] < min(self.shape[1:])
        sides = self.shape[1:] if has_planes_first else self.shape[:2]
        return sides if min(sides) >= MIN_BOARD_SIDE else None

    def describe(self) -> str:
        text = f"{self.name}: {self.kind}, {self.dtype} of shape {self.shape}"
        stops = [start + size - 1 for start, size in zip(self.starts, self.sizes, strict=True)]
        return f"{text} {format_range(self.starts, stops)}" if stops else text

    def parse(self, observation: Any, is_batch: bool = False) -> np.ndarray:
        """Return a validated copy of this leaf. Copying allows the env to reuse its buffers."""
        try:
            raw = np.asarray(get_leaf(observation, self.path))
            with np.errstate(invalid="ignore", over="ignore"):  # Lossy casts are detected below.
                value = raw.astype(self.dtype)
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{self.name} cannot be converted to {self.dtype}: {error!r}") from None
        if value.dtype.kind != "f" and raw.dtype != value.dtype and (value != raw).any():
            raise ValueError(f"{self.name} contains {raw[value != raw][0]}, expected {self.dtype} values")
        if is_batch:
            value = reshape_batch(self.name, value, self.shape, is_batch)
        elif value.shape != self.shape:
            value = reshape_batch(self.name, value[None], self.shape, is_batch).reshape(self.shape)
        if self.kind == "categorical":
            starts, sizes = self._starts_and_sizes
            value -= starts
            if (is_out_of_range := (value < 0) | (value >= sizes)).any():
                start, size = (np.broadcast_to(x, value.shape)[is_out_of_range][0] for x in (starts, sizes))
                raise ValueError(
                    f"{self.name} contains {value[is_out_of_range][0] + start}, "
                    f"expected a value in [{start}, {start + size - 1}]"
                )
        elif value.dtype.kind == "f" and not (abs(value) <= MAX_ABS_OBSERVATION).all():
            raise ValueError(
                f"{self.name} contains NaN or infinity, "
                f"expected finite values within ±{MAX_ABS_OBSERVATION:.2g}"
            )
        return value

    @cached_property
    def _starts_and_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        return np.reshape(self.starts, self.shape), np.reshape(self.sizes, self.shape)


@dataclass(frozen=True)
class EnvSpecs:
    """The observation leaves, action space and action mask source of one env."""

    observations: tuple[ObservationSpec, ...]
    actions: ActionSpec
    mask_source: MaskSource | None = None
    ignored_keys: tuple[str, ...] = ()  # dotted paths of text leaves
    num_players: int = 1
    time_limit: int | None = field(default=None, compare=False)  # in steps, if the env declares one
    # game: whether a short probe found that the same moves can give different observations
    has_chance: bool = field(default=False, compare=False)

    @property
    def is_game(self) -> bool:
        """Whether two players take turns, with opposite rewards."""
        return self.num_players > 1

    def is_compatible(self, other: EnvSpecs) -> bool:
        """Whether an agent for one can act in the other."""
        names = ("observations", "actions", "num_players")
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def parse_observation(self, observation: Any) -> Observation:
        return tuple([spec.parse(observation) for spec in self.observations])

    def parse_observations(self, batch: Any) -> Observation:
        """Parse a Gymnasium-style batch, in which each leaf has a leading batch dimension."""
        leaves = tuple([spec.parse(batch, is_batch=True) for spec in self.observations])
        if len(batch_sizes := {len(leaf) for leaf in leaves}) > 1:
            raise ValueError(
                f"the observation's leaves have batch sizes {sorted(batch_sizes)}, expected one size"
            )
        return leaves

    def describe(self) -> str:
        masks = f"action masks from {self.mask_source}" if self.mask_source else "no action masks"
        parts = [*(spec.describe() for spec in self.observations), self.actions.describe(), masks]
        return "; ".join([*parts, f"{self.num_players} players"] if self.is_game else parts)

    @property
    def supports_landmarks(self) -> bool:
        """Whether the observation is one stack of gray frames with even sides, as landmarks require."""
        spec, *others = self.observations
        is_gray_stack = spec.is_frame_stack and len(spec.shape) == 3 and not others
        return is_gray_stack and not any(side % 2 for side in spec.shape[1:])

    @property
    def mask_size(self) -> int:
        """The length of a flat action mask, or 0 if the env provides no masks."""
        return sum(self.actions.discrete_sizes) if self.mask_source else 0


# By leaf name: the kind that a user chose, or a stored spec whose kind and dtype are to be kept.
ObservationKinds = Mapping[str, ObservationKind | ObservationSpec]


def get_observation_kinds(specs: EnvSpecs) -> ObservationKinds:
    """Return the `observation_kinds` with which the env that `specs` came from converts to `specs` again."""
    return {spec.name: spec for spec in specs.observations}


def deserialize_specs(serialized: dict[str, Any]) -> EnvSpecs:
    """The inverse of `dataclasses.asdict`, also after a round trip through JSON."""
    return TypeAdapter(EnvSpecs).validate_python(serialized)
