"""Lookup of env ids in the Gymnasium registry."""

import importlib
import os
import re
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from latentzero.core.errors import EnvError, MissingExtraError, SettingError
from latentzero.core.extras import require_extra

# Substring of Gymnasium's DependencyNotInstalled message -> the extra that provides the dependency.
EXTRAS_BY_KEYWORD = {"box2d": "box2d", "mujoco": "mujoco"}


@contextmanager
def translate_make_errors(env_id: str) -> Iterator[None]:
    """Raise SettingError for an invalid id or keyword, and a chained EnvError for a bug in the env."""
    try:
        with warnings.catch_warnings(record=True):  # Suppresses "...-v0 is out of date".
            yield
    except MissingExtraError:
        raise
    except Exception as error:
        message = str(error)
        if isinstance(error, gym.error.DependencyNotInstalled):
            for keyword, extra in EXTRAS_BY_KEYWORD.items():
                if keyword in message.lower():
                    raise MissingExtraError(env_id, extra) from None
        if type(error) in (gym.error.NameNotFound, gym.error.NamespaceNotFound) and ":" not in env_id:
            message += f" If a module registers it, use module:{env_id}."
            if re.fullmatch(r"[\w./]+_v\d+", env_id):
                message += (
                    " For a PettingZoo game, use module:env, as in pettingzoo.classic.tictactoe_v3:env."
                )
        has_invalid_kwargs = isinstance(error, TypeError) and re.search(
            "keyword argument|required .*argument", message
        )
        if has_invalid_kwargs or isinstance(error, (gym.error.Error, ModuleNotFoundError)):
            raise SettingError(f"cannot make env {env_id!r}: {message}") from None
        raise EnvError(f"making env {env_id!r} raised {type(error).__name__}: {error}") from error


def find_spec(env_id: str) -> EnvSpec | None:
    """Import the code that registers `env_id` and return its spec. The default version is the latest."""
    module_name, _, name = env_id.rpartition(":")
    if module_name and (
        module_name.endswith(".py") or not all(map(str.isidentifier, module_name.split(".")))
    ):
        raise SettingError(f"env: expected a module name, as in my_env:{name}, got a path in {env_id!r}")
    if module_name.partition(".")[0] == "pettingzoo":
        require_extra("pettingzoo", env_id)
    with translate_make_errors(env_id):
        if module_name and module_name != "ale_py":
            _import_user_module(module_name)
        if _get_registered_spec(name) is None:
            _load_entry_points(name)
        if _get_registered_spec(name) is None and module_name in ("", "ale_py"):
            _register_atari(name)
        return _get_registered_spec(name)


def _get_registered_spec(env_id: str) -> EnvSpec | None:
    namespace, name, version = parse_env_id(env_id)
    version = find_highest_version(namespace, name) if version is None else version
    return gym.registry.get(get_env_id(namespace, name, version))


def _import_user_module(module_name: str) -> None:
    # The directory stays in sys.path, as with `python -m`, because an env may import sibling modules lazily.
    if module_name not in sys.modules and (working_directory := os.getcwd()) not in sys.path:
        sys.path.insert(0, working_directory)
    importlib.import_module(module_name)


def import_stored_env_module(env_id: str, agent_directory: Path) -> None:
    """Import the module of an `env_id` that only an agent file names, but never from `agent_directory`.

    Whoever sent the agent file may have put code beside it.
    """
    module_name = env_id.rpartition(":")[0]
    if module_name in ("", "ale_py") or module_name in sys.modules:
        return

    def is_untrusted(path: Path) -> bool:
        is_inside = path.absolute().is_relative_to(agent_directory.absolute())
        return (is_inside or path.resolve().is_relative_to(agent_directory.resolve())) and not is_installed(
            path
        )

    for path in _locate_module(module_name, [os.getcwd(), *sys.path]):
        if is_untrusted(path):
            raise SettingError(
                f"env: the agent file names the module {module_name}, and {path} is in the agent file's "
                f"directory, so it is not imported. If you trust it, name the env: --env {env_id}"
            )
    if is_untrusted(Path.cwd()):  # It stays out of sys.path, where it could shadow the module's own imports.
        with translate_make_errors(env_id):
            importlib.import_module(module_name)


def _locate_module(module_name: str, search_path: list[str]) -> Iterator[Path]:
    """Yield the files that importing `module_name` would run first. Unlike `find_spec`, it runs none."""
    for name in module_name.split("."):
        if (spec := PathFinder.find_spec(name, search_path)) is None:
            return
        if spec.origin:
            yield Path(spec.origin)
        # A namespace package has no origin. Its own list of directories would be recomputed from sys.path.
        directories = [str(Path(directory, name)) for directory in search_path]
        search_path = list(spec.submodule_search_locations or ()) if spec.origin else directories


@cache
def is_installed(path: Path) -> bool:
    """Return whether `path` belongs to the standard library or to an installed package."""
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(path.resolve().is_relative_to(Path(directory).resolve()) for directory in directories)


def _load_entry_points(env_id: str) -> None:
    """Some packages, such as MinAtar, register only through an entry point that Gymnasium no longer calls."""
    for entry_point in entry_points(group="gymnasium.envs", name=parse_env_id(env_id)[0] or "__root__"):
        if callable(register := entry_point.load()):
            register()


def _register_atari(env_id: str) -> None:
    try:
        import ale_py  # noqa: F401
    except ImportError:
        if re.match(r"ALE/|\w+NoFrameskip\b", env_id):
            raise MissingExtraError(env_id, "atari") from None
