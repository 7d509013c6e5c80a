"""Conversion of Gymnasium spaces to `EnvSpecs`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from latentzero.core.action_specs import (
    MASK_KEY,
    ActionSpec,
    CompositeActionSpec,
    ContinuousActionSpec,
    DiscreteActionSpec,
)
from latentzero.core.errors import SettingError
from latentzero.core.space_leaves import LeafPath, format_name
from latentzero.core.specs import EnvSpecs, MaskSource, ObservationKind, ObservationKinds, ObservationSpec

MAX_CATEGORIES = 65_536  # total classes of all discrete elements, in an observation or in an action
MAX_VECTOR_SIZE = 65_536
MAX_IMAGE_SIZE = 4_194_304
MAX_INTEGER_BOX_CLASSES = (
    32  # Per action dimension. With more, a rounded continuous action generalizes better.
)
MAX_BOARD_CLASSES, MAX_BOARD_CATEGORIES = 32, 16_384  # per element, and in total
MAX_FLOAT32_INTEGER = 2**24
DISCRETE_SPACE_TYPES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
KIND_HINT = ". The observation_kinds setting changes how a leaf is read."


def convert_spaces(
    observation_space: spaces.Space,
    action_space: spaces.Space,
    info: dict[str, Any],
    has_mask_method: bool,
    observation_kinds: ObservationKinds | None = None,
    num_players: int = 1,
) -> EnvSpecs:
    """Return the specs of an env, or raise SettingError if it is unsupported. `info` is from a reset."""
    mask_source: MaskSource | None = None
    if isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces:
        mask_source = "observation"
    elif MASK_KEY in info:
        mask_source = "info"
    elif has_mask_method:
        mask_source = "method"
    leaves = dict(_iter_leaf_spaces(observation_space, ()))
    ignored_keys = tuple(".".join(map(str, path)) for path, space in leaves.items() if _is_text(space))
    leaves = {
        path: space for path, space in leaves.items() if not _is_text(space) and 0 not in _get_shape(space)
    }
    # The action mask is a model input only if the observation has no other leaf.
    leaves = {path: space for path, space in leaves.items() if path[:1] != (MASK_KEY,)} or leaves
    if not leaves:
        raise SettingError(f"expected a non-empty numeric leaf in observation space {observation_space}")
    default_kinds: dict[str, ObservationKind | ObservationSpec] = {
        format_name("observation", path): "categorical"
        for path, space in leaves.items()
        if num_players > 1 and _is_board(space)
    }
    observations = _convert_observation_leaves(leaves, {**default_kinds, **(observation_kinds or {})})
    actions = _convert_action_space(action_space, bool(mask_source))
    return EnvSpecs(observations, actions, mask_source, ignored_keys, num_players)


def _iter_leaf_spaces(space: spaces.Space, path: LeafPath) -> Iterator[tuple[LeafPath, spaces.Space]]:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, subspace in _get_subspaces(space).items():
            yield from _iter_leaf_spaces(subspace, (*path, key))
    else:
        yield path, space


def _get_subspaces(space: spaces.Dict | spaces.Tuple) -> dict[Any, spaces.Space]:
    if isinstance(space, spaces.Dict):
        return {key: space[key] for key in sorted(space.spaces, key=str)}
    return dict(enumerate(space.spaces))


def _is_text(space: spaces.Space) -> bool:
    # MiniGrid's MissionSpace is not a Text space, so it is identified by its dtype.
    return isinstance(space, spaces.Text) or (space.dtype is not None and space.dtype.kind == "U")


def _get_bounds(name: str, space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat, inclusive float64 bounds of a leaf. Raise SettingError for an unsupported space."""
    if isinstance(space, spaces.Box):
        bounds = np.array([space.low.ravel(), space.high.ravel()], np.float64)
        # Many envs use the extreme values of the dtype to mean unbounded.
        is_unbounded = ~np.array([space.bounded_below.ravel(), space.bounded_above.ravel()]) | (
            abs(bounds) > 1e30
        )
        if space.dtype.kind in "iu" and space.dtype.itemsize >= 4:
            is_unbounded |= abs(bounds) >= np.iinfo(space.dtype).max
        low, high = np.where(is_unbounded, [[-np.inf], [np.inf]], bounds)
        return (low.clip(min=0) if space.dtype.kind == "u" else low), high
    if not isinstance(space, DISCRETE_SPACE_TYPES):
        raise SettingError(
            f"{name} is a {type(space).__name__} space, which is not supported. "
            "Use Box, Discrete, MultiDiscrete or MultiBinary, nested in Dict or Tuple."
        )
    sizes: Any = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
    low = np.broadcast_to(getattr(space, "start", 0), _get_shape(space)).astype(np.float64)
    return low.ravel(), np.ravel(low + sizes - 1)


def _get_ranges(low: np.ndarray, high: np.ndarray) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return (sizes, starts): the number of values and the minimum of each element."""
    return tuple(map(int, high - low + 1)), tuple(map(int, low))


def _get_shape(space: spaces.Space) -> tuple[int, ...]:
    return tuple(map(int, space.shape or ()))


def _check_size_limit(size: int, max_size: int, description: str, hint: str = "") -> None:
    if size > max_size:
        raise SettingError(f"the env has {size:,} {description}; the limit is {max_size:,}{hint}")


# Observations


def _convert_observation_leaves(
    leaves: dict[LeafPath, spaces.Space], kinds: ObservationKinds
) -> tuple[ObservationSpec, ...]:
    names = [format_name("observation", path) for path in leaves]
    for name, kind in kinds.items():
        if isinstance(kind, str) and name not in names:
            raise SettingError(f"observation_kinds: expected a leaf name from {names}, got {name!r}")
    specs = tuple(
        _make_observation_spec(path, space, kinds.get(name))
        for name, (path, space) in zip(names, leaves.items(), strict=True)
    )
    category_count = sum(sum(spec.sizes) for spec in specs)
    _check_size_limit(category_count, MAX_CATEGORIES, "categorical classes in the observation", KIND_HINT)
    vector_size = sum(spec.size for spec in specs if spec.kind == "vector")
    _check_size_limit(vector_size, MAX_VECTOR_SIZE, "vector elements in the observation", KIND_HINT)
    return specs


def _make_observation_spec(
    path: LeafPath, space: spaces.Space, override: ObservationKind | ObservationSpec | None
) -> ObservationSpec:
    name, shape, dtype = format_name("observation", path), _get_shape(space), cast(np.dtype, space.dtype)
    low, high = _get_bounds(name, space)
    kind = override.kind if isinstance(override, ObservationSpec) else override
    if kind and (requirement := _find_unmet_requirement(kind, shape, low, high)):
        if isinstance(override, str):
            raise SettingError(
                f"observation_kinds: {name} cannot be {kind!r}: expected {requirement}, got {space}"
            )
        kind = None  # The stored spec is of another space, which the caller's comparison of specs reports.
    if kind is None and isinstance(space, spaces.Box):
        kind = "image" if _is_image(shape, dtype, low, high) else "vector"
    if kind == "image":
        storage_dtype = "uint8" if dtype in (np.uint8, np.bool_) else "float32"
        spec = ObservationSpec(path, kind, shape, storage_dtype, channels_last=_is_channels_last(shape))
        _check_size_limit(spec.size, MAX_IMAGE_SIZE, f"values in {name}")
        if isinstance(override, ObservationSpec):
            names = ("is_frame_stack", "repeats_first_frame", "has_fixed_scene")
            return replace(spec, **{name: getattr(override, name) for name in names})
        return spec
    if kind == "vector":
        if isinstance(override, ObservationSpec) and override.kind == kind:
            return ObservationSpec(path, kind, shape, override.dtype)
        is_wide = dtype.itemsize > 4 if dtype.kind == "f" else np.abs([low, high]).max() > MAX_FLOAT32_INTEGER
        return ObservationSpec(path, kind, shape, "float64" if is_wide else "float32")
    return ObservationSpec(path, "categorical", shape, "int64", *_get_ranges(low, high))


def _find_unmet_requirement(
    kind: ObservationKind, shape: tuple[int, ...], low: np.ndarray, high: np.ndarray
) -> str | None:
    bounds = np.array([low, high])
    if kind == "image" and not 2 <= len(shape) <= 4:
        return "2 to 4 axes"
    if kind == "categorical" and not (np.isfinite(bounds) & (bounds == bounds.round())).all():
        return "finite integer bounds"
    return None


def _is_board(space: spaces.Space) -> bool:
    """Whether a game's leaf is a Box of few integers. As categoricals, its predictions are exact boards."""
    if not isinstance(space, spaces.Box) or space.dtype.kind not in "biu":
        return False
    low, high = _get_bounds("observation", space)
    return (high - low).max() < MAX_BOARD_CLASSES and (high - low + 1).sum() <= MAX_BOARD_CATEGORIES


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    return len(shape) > 2 and (shape[-3] == shape[-2] or shape[-2] != shape[-1] <= shape[-3])


def _is_image(shape: tuple[int, ...], dtype: np.dtype, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether a Box is an image. A table is not: its columns differ in meaning, and often in scale.

    The less that the dtype and the bounds suggest pixels, the more the shape must.
    """
    if not 2 <= len(shape) <= 4:
        return False
    channels, height, width = (shape[-1], *shape[-3:-1]) if _is_channels_last(shape) else (1, *shape)[-3:]
    side, has_channel_axis = min(height, width), len(shape) > 2
    if dtype in (np.uint8, np.bool_):
        return side >= 5
    if dtype.kind == "f":
        has_pixel_range = (low == 0).all() and ((high == 1).all() or (high == 255).all())
    else:
        has_pixel_range = low.min() >= -128 and high.max() <= 255
    if not has_pixel_range:
        return has_channel_axis and channels <= 4 and side >= 48
    if height == width:
        return side >= (5 if has_channel_axis else 16)
    return side >= (16 if has_channel_axis and channels <= 4 else 48)


# Actions


def _convert_action_space(space: spaces.Space, has_masks: bool) -> ActionSpec:
    # A mask over a lone integer Box can only refer to its values, however many there are.
    is_masked_box = has_masks and isinstance(space, spaces.Box)
    spec = _make_action_spec((), space, MAX_CATEGORIES if is_masked_box else MAX_INTEGER_BOX_CLASSES)
    if has_masks and not spec.has_discrete:
        raise SettingError(
            "the env provides action masks, which cannot be used with Box actions that are all continuous: "
            f"expected a discrete leaf, got {space}"
        )
    _check_size_limit(sum(spec.discrete_sizes), MAX_CATEGORIES, "actions")
    _check_size_limit(len(spec.continuous_bounds), MAX_VECTOR_SIZE, "action dimensions")
    return spec


def _make_action_spec(path: LeafPath, space: spaces.Space, max_box_classes: int) -> ActionSpec:
    name, shape, dtype = format_name("action", path), _get_shape(space), str(space.dtype)
    if 0 in shape or (isinstance(space, (spaces.Dict, spaces.Tuple)) and not space.spaces):
        raise SettingError(f"{name} is empty: expected at least one element, got {space}")
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        subspaces, is_dict = _get_subspaces(space), isinstance(space, spaces.Dict)
        children = tuple(
            _make_action_spec((*path, key), child, max_box_classes) for key, child in subspaces.items()
        )
        env_key_order: Any = space.spaces if is_dict else subspaces
        return CompositeActionSpec(tuple(subspaces), children, is_dict, tuple(env_key_order))
    low, high = _get_bounds(name, space)
    is_box = isinstance(space, spaces.Box)
    if is_box and (np.dtype(dtype).kind == "f" or (high - low).max() >= max_box_classes):
        return ContinuousActionSpec(shape, dtype, tuple(low.tolist()), tuple(high.tolist()))
    return DiscreteActionSpec(shape, dtype, *_get_ranges(low, high), is_box)
