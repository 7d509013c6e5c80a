"""Creation of training and evaluation envs from an env id or a factory function."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from latentzero.core.errors import EnvError, SettingError
from latentzero.core.specs import EnvSpecs, ObservationKinds, ObservationSpec
from latentzero.envs import atari
from latentzero.envs.frame_stacks import can_be_frame_stack, mark_frame_stacks
from latentzero.envs.game import GameEnv, adapt_game, find_game_function
from latentzero.envs.normalization_check import check_gymnasium_wrappers, iter_layers
from latentzero.envs.probe import detect_chance
from latentzero.envs.registry import find_spec, translate_make_errors
from latentzero.envs.space_conversion import convert_spaces
from latentzero.envs.subprocess_envs import SubprocessEnvs
from latentzero.envs.sync import SyncEnvs, call_env, validate_result
from latentzero.envs.timestep import BatchedEnv
from latentzero.envs.vector import VectorEnvAdapter, get_action_mask_fn

EnvLike = (
    str | Callable[..., Any]
)  # A function returns a Gymnasium env or vector env, or a PettingZoo AEC env.
FACTORY_NAME_PREFIX = "function "  # prefix of `config.env` when the env is made by a Python function


def get_env_name(env: EnvLike) -> str:
    """Return the value that `config.env` stores for `env`."""
    if isinstance(env, str):
        return env
    if not callable(env):
        raise SettingError(f"env: expected an id or a function that makes an env, got {type(env).__name__}")
    # One of PettingZoo's own games is stored as an id, so that commands can make it again.
    game_id = f"{getattr(env, '__module__', '')}:{getattr(env, '__name__', '')}"
    if game_id.startswith("pettingzoo.") and find_game_function(game_id) is env:
        return game_id
    function = env.func if isinstance(env, partial) else env
    return FACTORY_NAME_PREFIX + getattr(function, "__name__", type(function).__name__)


def make_env(env_id: str, /, **env_kwargs: Any) -> Any:
    """Make one env for an agent trained on `env_id`: `gymnasium.make`, plus the Atari preprocessing.

    For a game, it is the PettingZoo env.
    """
    if env_id.startswith(FACTORY_NAME_PREFIX):
        raise SettingError(
            f"env: this run's env came from the Python {env_id}; pass that function or an env id"
        )
    if ale_kwargs := atari.get_ale_kwargs(env_id, env_kwargs):
        return atari.AtariEnv(ale_kwargs, env_kwargs.get("render_mode"))
    game_function = None if find_spec(env_id) else find_game_function(env_id)
    with translate_make_errors(env_id):
        if game_function:
            return game_function(**env_kwargs)
        # The adapters' errors name the env and step. Gymnasium's checker would run first, and only once.
        return gym.make(env_id, **{"disable_env_checker": True, **env_kwargs})


def _make_adapted_env(make: Callable[..., Any], /, **env_kwargs: Any) -> Any:
    return adapt_game(make(**env_kwargs))


def _make_in_worker(spec: EnvSpec | None, env_fn: Callable[[], gym.Env]) -> gym.Env:
    """Register `spec` first: a spawned process lacks the ids that a script or notebook registered."""
    if spec:
        gym.registry.setdefault(spec.id, spec)
    return env_fn()


def _get_space(env: gym.Env | VectorEnv, name: str) -> gym.Space:
    if not isinstance(space := getattr(env, name, None), gym.Space):
        raise SettingError(f"env: {name} must be a Gymnasium space, got {space!r}")
    return space


def _get_time_limit(env: gym.Env | VectorEnv) -> int | None:
    """Return the shortest limit on an episode's steps that a layer of `env` declares."""
    limits = []
    for layer in iter_layers(env):
        if isinstance(layer, AsyncVectorEnv) and layer.call("has_wrapper_attr", "_max_episode_steps")[0]:
            limits.append(layer.call("_max_episode_steps")[0])
        # TimeLimit has no public attribute for its limit, and a spec only if its env has one.
        limits += [getattr(layer, "_max_episode_steps", None), getattr(layer.spec, "max_episode_steps", None)]
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


def _has_stored_specs(observation_kinds: ObservationKinds | None) -> bool:
    return any(isinstance(kind, ObservationSpec) for kind in (observation_kinds or {}).values())


class EnvFactory:
    """Makes instances of one env. The constructor makes a temporary instance to determine `specs`."""

    def __init__(
        self, env: EnvLike, env_kwargs: dict[str, Any], observation_kinds: ObservationKinds | None = None
    ) -> None:
        is_env_id = isinstance(env, str) and not env.startswith(FACTORY_NAME_PREFIX)
        self.spec = find_spec(str(env)) if is_env_id else None
        self.ale_kwargs = atari.get_ale_kwargs(str(env), env_kwargs) if is_env_id else None
        make = (
            partial(make_env, env, **env_kwargs)
            if isinstance(env, str)
            else partial(call_env, "the env factory function", env, **env_kwargs)
        )
        self.make: Callable[..., Any] = partial(_make_adapted_env, make)
        probe_env = self.make()
        if not isinstance(probe_env, (gym.Env, VectorEnv)):
            raise SettingError(
                "env: the function must return a Gymnasium env or a PettingZoo AEC env, "
                f"got {type(probe_env).__name__}"
            )
        # Weak, because an env may release its device only when it is deleted.
        self.get_first_instance = weakref.ref(probe_env.unwrapped)
        self.sub_env_fn = (
            probe_env.unwrapped.env_fns[0] if isinstance(probe_env.unwrapped, SyncVectorEnv) else None
        )
        with contextlib.closing(probe_env):
            check_gymnasium_wrappers(probe_env)
            atari.check_raw_rewards(probe_env, self.make)
            try:
                _, info = validate_result(call_env("env.reset()", probe_env.reset, seed=0), "reset")
            except ValueError as error:
                raise EnvError(f"the env returned an invalid result: {error}") from None
            self.vector_size: int | None = None  # `num_envs` of a user-supplied vector env
            if isinstance(probe_env, VectorEnv):
                self.vector_size = probe_env.num_envs
                has_mask_method = get_action_mask_fn(probe_env) is not None
            else:
                has_mask_method = probe_env.has_wrapper_attr("action_masks")
            prefix = "single_" if self.vector_size else ""
            self.observation_space = _get_space(probe_env, f"{prefix}observation_space")
            self.action_space = _get_space(probe_env, f"{prefix}action_space")
            num_players = 2 if isinstance(probe_env, GameEnv) else 1
            specs = convert_spaces(
                self.observation_space,
                self.action_space,
                info,
                has_mask_method,
                observation_kinds,
                num_players,
            )
            self.specs = dataclasses.replace(specs, time_limit=_get_time_limit(probe_env))
            if self.specs.is_game:
                self.specs = dataclasses.replace(
                    self.specs, has_chance=detect_chance(self.adapt([probe_env]))
                )
            elif not _has_stored_specs(observation_kinds) and any(
                map(can_be_frame_stack, self.specs.observations)
            ):
                observations = mark_frame_stacks(self.adapt([probe_env]))
                self.specs = dataclasses.replace(self.specs, observations=observations)

    def check_specs(self, agent_specs: EnvSpecs) -> None:
        """Raise SettingError unless an agent that has `agent_specs` can act in this env."""
        if not self.specs.is_compatible(agent_specs):
            raise SettingError(
                f"env: its spaces do not match the agent: expected {agent_specs.describe()}, "
                f"got {self.specs.describe()}"
            )

    def adapt(self, instances: list[Any]) -> BatchedEnv:
        """Wrap results of `make`: single envs, or one vector env."""
        return (
            VectorEnvAdapter(instances[0], self.specs)
            if self.vector_size
            else SyncEnvs(instances, self.specs)
        )

    def make_train_envs(self, num_envs: int, num_workers: int, num_threads: int) -> BatchedEnv:
        if num_workers and (self.ale_kwargs or self.vector_size):
            raise SettingError(f"workers: expected 0 for an Atari env or a vector env, got {num_workers}")
        if self.vector_size not in (None, num_envs):
            raise SettingError(
                f"n_envs: expected the vector env's num_envs ({self.vector_size}), got {num_envs}"
            )
        if self.ale_kwargs:
            return atari.AtariTrainEnvs(self.ale_kwargs, self.specs, num_envs, num_threads)
        if num_workers:
            env_fn = partial(_make_in_worker, self.spec, self.make)
            return SubprocessEnvs(env_fn, self.specs, num_envs, num_workers)
        return self.adapt(self._make_instances(1 if self.vector_size else num_envs))

    def make_eval_envs(self, num_envs: int, num_threads: int) -> BatchedEnv:
        """Make `num_envs` envs. A user-supplied vector env keeps its own size."""
        if self.ale_kwargs:
            return atari.AtariEvalEnvs(self.ale_kwargs, self.specs, num_envs, num_threads)
        if self.vector_size:
            return VectorEnvAdapter(self._make_instances(1)[0], self.specs, use_per_env_seeds=True)
        return SyncEnvs(self._make_instances(num_envs), self.specs)

    def _make_instances(self, num_instances: int) -> list[Any]:
        """Make distinct instances. With a shared one, evaluation would interrupt training episodes."""
        with contextlib.ExitStack() as stack:
            envs = [stack.enter_context(contextlib.closing(self.make())) for _ in range(num_instances)]
            stack.pop_all()
        if len({id(self.get_first_instance()), *(id(env.unwrapped) for env in envs)}) <= num_instances:
            raise SettingError("env: the function must return a new env on each call, got the same instance")
        return envs
