"""How an env is defined: its constructors' arguments, and the constants and code of the user's classes."""

import dataclasses
import inspect
import math
import re
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from datetime import date
from enum import Enum
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from latentzero.config.secrets import redact_secrets, to_snake_case
from latentzero.envs.code_reader import CodeReader, compute_digest, is_table
from latentzero.envs.game import GameEnv, is_aec_class
from latentzero.envs.normalization_check import iter_layers

MAX_ITEMS = 64  # of each container
MAX_DEPTH = 3
# These two patterns are searched in a name that has been converted to snake_case.
SEED_NAME = re.compile(r"(^|_)(seeds?|random_state)(_|$)")
# Values under these names commonly differ between runs of one env.
INCIDENTAL_NAME = re.compile(
    r"(^|_)(render|gui|headless|show|plot|display|verbose|verbosity|quiet|debug|print|log|logging|dir"
    r"|port|host|device|threads|timeout|pid|rank|worker|env_id|run)(_|$)"
)
# A word or a date. Any other string may be a credential, an address or a temporary path.
OPTION_STRING = re.compile(r"[A-Za-z][A-Za-z_ -]{0,15}\d?|\d{4}-\d\d-\d\d")
# Any other object may be a simulator or a client, whose attributes are state.
CONFIG_CLASS_NAME = re.compile(r"(?i)(config|cfg|params|parameters|settings|options|args|namespace)$")


class Definition(NamedTuple):
    arguments: dict[str, Any]
    constants: dict[str, Any]
    code: dict[str, str]


def record_constructor_calls[Result](make: Callable[[], Result]) -> tuple[Result, dict[type, dict[str, Any]]]:
    """Call `make`. Also return the arguments, by parameter name, of the first instance of each env class.

    Watching the calls finds the same values whether they come from a lambda, a partial, a closure, a default
    or the registry.
    """
    arguments_by_class: dict[type, dict[str, Any]] = {}

    def record_call(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code.co_name == "__init__" and frame.f_code.co_argcount:
            names, varargs, keywords, values = inspect.getargvalues(frame)
            env_class = type(values[names[0]])
            if is_aec_class(env_class) or (
                issubclass(env_class, (gym.Env, VectorEnv)) and env_class is not GameEnv
            ):
                arguments = {name: values[name] for name in (*names[1:], varargs) if name}
                arguments |= values[keywords] if keywords else {}
                arguments_by_class[env_class] = arguments | arguments_by_class.get(env_class, {})

    previous_function = sys.getprofile()
    sys.setprofile(record_call)
    try:
        env = make()
    finally:
        sys.setprofile(previous_function)
    for layer in iter_layers(env):
        if not isinstance(layer, GameEnv):
            arguments_by_class.setdefault(type(layer), {})  # The class may have no constructor.
    return env, arguments_by_class


def has_seed_argument(arguments_by_class: dict[type, dict[str, Any]]) -> bool:
    return any(
        SEED_NAME.search(to_snake_case(name)) and leaf is not None
        for arguments in arguments_by_class.values()
        for name, leaf in _iter_leaves("", arguments, None)
    )


def describe_definition(env: Any, arguments_by_class: dict[type, dict[str, Any]]) -> Definition:
    reader = CodeReader()
    for env_class, values in arguments_by_class.items():
        reader.read(env_class.__name__, env_class)
        for name, value in values.items():
            reader.read(f"{env_class.__name__}.{name}", value)
    arguments: dict[str, Any] = {}
    for env_class, values in arguments_by_class.items():
        used_names = reader.used_names if env_class in reader.visited else None
        arguments |= _flatten({f"{env_class.__name__}.{name}": values[name] for name in values}, used_names)
    # A name that the code assigns to is state, not a constant.
    constants = {
        name: value
        for name, value in reader.values.items()
        if name.removesuffix(".shape").split(".")[-1] not in reader.assigned
    }
    constants |= {  # The probe sees only the first rows of the data that a constructor loads.
        f"{type(layer).__name__}.{name}.shape": value.shape
        for layer in iter_layers(env)
        for name, value in vars(layer).items()
        if type(layer) in reader.visited and is_table(value) and math.prod(value.shape) > MAX_ITEMS
    }
    class_names = " ".join(sorted(env_class.__name__ for env_class in arguments_by_class))
    code = reader.digests | {"its classes": class_names}
    return Definition(arguments, _flatten(constants, reader.used_names), code)


def _flatten(values: dict[str, Any], used_names: Container[str] | None) -> dict[str, Any]:
    """Return the numbers, flags and option names in `values` by dotted name, without credentials."""
    return {
        # A digest, because a word may be a password that its name does not reveal.
        name: f"a text with digest {compute_digest(leaf)[:4]}" if isinstance(leaf, str) else leaf
        for key, value in values.items()
        for name, leaf in _iter_leaves(key, value, used_names)
        if not _is_incidental(name.partition(".")[2] or name)
        and all(redact_secrets({part: leaf}) == {part: leaf} for part in name.split("."))
    }


def _is_incidental(name: str) -> bool:
    return any(pattern.search(to_snake_case(name)) for pattern in (SEED_NAME, INCIDENTAL_NAME))


def _iter_leaves(
    name: str, value: Any, used_names: Container[str] | None, depth: int = MAX_DEPTH
) -> Iterator[tuple[str, Any]]:
    """Skip the keys that are not in `used_names`, because a config often holds a script's other options."""
    children: Mapping[Any, Any] = {}
    match value:
        case Enum():
            yield name, value.name
        case np.generic() | np.ndarray() if value.size <= MAX_ITEMS and value.dtype.kind in "biuf":
            yield from _iter_leaves(name, value.tolist(), used_names, depth)
        case float():
            yield name, float(f"{value:.6g}") if math.isfinite(value) else str(value)
        case None | int():
            yield name, value
        case str() | date() if OPTION_STRING.fullmatch(str(value)):
            yield name, str(value)
        case Mapping():
            children = value
        case list() | tuple():
            if not any(isinstance(item, str) for item in value[:MAX_ITEMS]):
                children = dict(enumerate(value[:MAX_ITEMS]))
        case _ if is_table(value):
            yield from _iter_leaves(f"{name}.shape", tuple(value.shape), used_names)
        case _ if dataclasses.is_dataclass(type(value)) or CONFIG_CLASS_NAME.search(type(value).__name__):
            children = getattr(value, "__dict__", {})
    for key, item in islice(children.items(), MAX_ITEMS if depth else 0):
        is_used_name = (
            isinstance(key, str) and key.isidentifier() and (used_names is None or key in used_names)
        )
        if is_used_name or isinstance(key, int):
            yield from _iter_leaves(f"{name}.{key}", item, used_names, depth - 1)
