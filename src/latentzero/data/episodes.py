"""Logged episodes, as dicts with Minari's field names, and their validation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch

from latentzero.core.errors import SettingError
from latentzero.core.pytree import tree_index, tree_map
from latentzero.core.space_leaves import LeafPath, get_leaf
from latentzero.core.specs import MASK_KEY, EnvSpecs
from latentzero.core.step_batch import StepBatch
from latentzero.envs.timestep import MAX_ABS_REWARD

UNKNOWN_LOG_PROB = np.inf  # The `log_prob` of a logged action. It makes any importance ratio 0.


class Episode(TypedDict):
    """n actions. For a Dict or Tuple space, a field is a dict or tuple of arrays, or a list of steps."""

    observations: Any  # n + 1
    actions: Any
    rewards: Any
    terminations: Any
    truncations: Any
    infos: NotRequired[Mapping[str, Any]]  # Only "action_mask" is read, with n + 1 masks.


def check_single_player(specs: EnvSpecs) -> None:
    if specs.is_game:  # An episode has no field for whose turn it is.
        raise SettingError(f"env: datasets need an env with 1 player, got {specs.num_players}")


def parse_episode(specs: EnvSpecs, episode: Any) -> StepBatch:
    """Return the n + 1 steps. Raise ValueError, naming the field, if `episode` is malformed."""
    if not isinstance(episode, Mapping) and not hasattr(episode, "rewards"):
        raise ValueError(
            f"expected a dict with the keys {sorted(Episode.__required_keys__)}, got {episode!r:.60}"
        )
    fields = episode if isinstance(episode, Mapping) else vars(episode)  # Minari's EpisodeData
    if missing_names := sorted(Episode.__required_keys__ - fields.keys()):
        raise ValueError(f"{missing_names[0]}: the field is missing; got the keys {list(fields)}")
    with _prefix_errors("rewards"):
        reward = _parse_rewards(fields["rewards"])
    length, flags = len(reward), {}
    for name in ("terminations", "truncations"):
        with _prefix_errors(name):
            flags[name] = _parse_flags(fields[name], length)
    with _prefix_errors("observations"):
        leaves = [(spec.path, spec.shape) for spec in specs.observations]
        observation = specs.parse_observations(_to_batch(fields["observations"], leaves, length + 1))
    with _prefix_errors("actions"):
        leaves = [(leaf.path, leaf.spec.shape) for leaf in specs.actions.leaves]
        action = specs.actions.from_env_actions(_to_batch(fields["actions"], leaves, length))
    arrays: dict[str, Any] = {
        "observation": observation,
        "action_mask": _parse_action_masks(specs, fields, action) if specs.mask_source else None,
        "action": _prepend_zero(action),
        "log_prob": np.full(length + 1, UNKNOWN_LOG_PROB, np.float32),
        "reward": _prepend_zero(reward),
        "terminated": _prepend_zero(flags["terminations"]),
        "episode_step": np.arange(length + 1),
    }
    return StepBatch(**tree_map(torch.from_numpy, arrays))


@contextmanager
def _prefix_errors(field_name: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{field_name}: {error}") from None


def _prepend_zero(array: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros_like(array[:1]), array])


def _parse_rewards(values: Any) -> np.ndarray:
    rewards = np.asarray(values, np.float64)
    if rewards.shape[1:] not in ((), (1,)) or not rewards.ndim or not len(rewards):
        raise ValueError(f"expected shape (n,) for n >= 1 actions, got {rewards.shape}")
    rewards = rewards.ravel()
    if not (is_valid := abs(rewards) <= MAX_ABS_REWARD).all():
        index = is_valid.argmin()
        raise ValueError(
            f"expected finite values within ±{MAX_ABS_REWARD:g}, got {rewards[index]} at index {index}"
        )
    return rewards.astype(np.float32)


def _parse_flags(values: Any, length: int) -> np.ndarray:
    flags = np.asarray(values)
    if flags.shape not in ((length,), (length, 1)):
        raise ValueError(f"expected shape ({length},) for {length} rewards, got {flags.shape}")
    if not (is_valid := (flags == 0) | (flags == 1)).all():
        raise ValueError(f"expected bools, got {flags[~is_valid].tolist()[0]!r}")
    flags = flags.astype(bool).ravel()
    if flags[:-1].any():
        raise ValueError(
            f"expected True only at the last index, {length - 1}, got it at {flags.argmax()}. "
            "Start a new episode there."
        )
    return flags


def _to_batch(values: Any, leaves: list[tuple[LeafPath, tuple[int, ...]]], length: int) -> Any:
    """Return a Gymnasium-style batch, in which each of the (path, shape) `leaves` has `length` rows."""
    root: dict[Any, Any] = {}
    for path, shape in leaves:
        label = f"leaf {'.'.join(map(str, path))}: " if path else ""
        expected = f"{label}expected shape {(length, *shape)}"
        try:
            is_list_of_steps = bool(path) and isinstance(values, list)
            leaf = np.asarray(
                [get_leaf(step, path) for step in values] if is_list_of_steps else get_leaf(values, path)
            )
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{expected}, got {error!r}") from None
        is_scalar_leaf = leaf.size == length and np.prod(shape) == 1
        if leaf.shape[:1] != (length,) or (leaf.shape[1:] != shape and not is_scalar_leaf):
            raise ValueError(f"{expected}, got {leaf.shape}")
        node, (*parent_keys, leaf_key) = root, (None, *path)
        for key in parent_keys:
            node = node.setdefault(key, {})
        node[leaf_key] = leaf
    return root[None]


def _parse_action_masks(specs: EnvSpecs, fields: Mapping[str, Any], action: np.ndarray) -> np.ndarray:
    """[n + 1, mask_size]. As in collection, the last step allows every action, since none follows it."""
    field_name, length = "observations" if specs.mask_source == "observation" else "infos", len(action)
    with _prefix_errors(f'{field_name}["{MASK_KEY}"]'):
        values, expected = fields.get(field_name, {}), f"expected shape {(length + 1, specs.mask_size)}"
        try:
            masks = [step[MASK_KEY] for step in values] if isinstance(values, list) else values[MASK_KEY]
        except LookupError, TypeError:
            raise ValueError(f"{expected}, because the env has action masks, got none") from None
        if isinstance(masks, dict | tuple):  # One array for each leaf of the action space.
            masks = [tree_index(masks, index) for index in range(length)]
        if len(masks) not in (length, length + 1):
            raise ValueError(f"{expected}, got {len(masks)} masks")
        is_legal = np.ones((length + 1, specs.mask_size), bool)
        for index in range(length):
            is_legal[index] = specs.actions.parse_action_mask(masks[index])
    columns = specs.actions.offsets + action[:, : len(specs.actions.offsets)].astype(np.int64)
    if not (is_allowed := np.take_along_axis(is_legal[:-1], columns, 1).all(1)).all():
        raise ValueError(f"actions: expected legal actions, got a masked one at index {is_allowed.argmin()}")
    return is_legal
