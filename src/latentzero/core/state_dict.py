"""Flat state dicts: each value is a tensor or JSON data, under a dotted key."""

from collections.abc import Mapping
from typing import Any, Never

from torch import Tensor

from latentzero.core.errors import RunError

StateDict = dict[str, Any]


def add_prefix(prefix: str, state: Mapping[str, Any]) -> StateDict:
    return {f"{prefix}.{key}": value for key, value in state.items()}


class PrefixedStateDict(dict[str, Any]):
    """A component's part of a state dict. It keeps the removed prefix, so that errors name the stored key."""

    prefix = ""

    def __missing__(self, key: str) -> Never:
        raise _make_missing_key_error(self, key)


def select_prefix(prefix: str, state: Mapping[str, Any]) -> StateDict:
    """The inverse of `add_prefix`. Entries without the prefix are dropped."""
    start = f"{prefix}."
    selected = PrefixedStateDict(
        (key.removeprefix(start), state[key]) for key in state if key.startswith(start)
    )
    selected.prefix = _get_stored_key(state, start)
    return selected


def copy_tensors(destination: Mapping[str, Tensor], source: Mapping[str, Any]) -> None:
    """Restore each tensor of `destination` in place, so that views and CUDA graphs keep pointing at it."""
    for key, tensor in destination.items():
        if key not in source:
            raise _make_missing_key_error(source, key)
        if tensor.shape != source[key].shape:
            raise RunError(
                f"cannot restore {_get_stored_key(source, key)!r}: expected shape {tuple(tensor.shape)}, "
                f"got {tuple(source[key].shape)}"
            )
        tensor.copy_(source[key])


def _get_stored_key(state: Mapping[str, Any], key: str) -> str:
    return state.prefix + key if isinstance(state, PrefixedStateDict) else key


def _make_missing_key_error(state: Mapping[str, Any], key: str) -> RunError:
    return RunError(f"cannot restore {_get_stored_key(state, key)!r}: the stored state has no such key")
