"""Atari on ale-py's native vector env, with the standard preprocessing.

A step is 4 frames, the last two max-pooled; an observation is the last 4 such frames, grayscale and 64 × 64.
An episode starts with FIRE if the game has it, then up to 30 no-ops.
The env id determines the sticky action probability.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from latentzero.core.errors import SettingError
from latentzero.core.specs import EnvSpecs
from latentzero.envs.definition import record_constructor_calls
from latentzero.envs.registry import find_spec
from latentzero.envs.sync import SyncEnvs
from latentzero.envs.timestep import TimeStep, parse_timestep
from latentzero.envs.vector import VectorEnvAdapter

PREPROCESSING_KWARGS: dict[str, Any] = {
    "img_height": 64,
    "img_width": 64,
    "stack_num": 4,
    "frameskip": 4,
    "noop_max": 30,
}
# Supported env_kwargs: name -> (description of the valid values, predicate).
KWARG_VALIDATORS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "repeat_action_probability": (
        "a number in [0, 1]",
        lambda value: type(value) in (int, float) and 0 <= value <= 1,
    ),
    "full_action_space": ("true or false", lambda value: type(value) is bool),
    "max_num_frames_per_episode": (
        "an integer in [200, 2**31)",
        lambda value: type(value) is int and 200 <= value < 2**31,
    ),
    "render_mode": ('"rgb_array"', lambda value: value in (None, "rgb_array")),
}
# The values of a registered id's other options with which the preprocessing agrees.
COMPATIBLE_OPTIONS: dict[str, tuple[Any, ...]] = {
    "obs_type": ("rgb", "grayscale"),
    "frameskip": (1, 4, (2, 5)),
    "continuous": (False,),
}
DEFAULT_MAX_FRAMES = 108_000  # ale-py's
MAX_START_ATTEMPTS = 100


def get_ale_kwargs(env_id: str, env_kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Return the emulator's keyword arguments, or None if `env_id` is not an Atari env."""
    spec = find_spec(env_id)
    if spec is None or spec.entry_point != "ale_py.env:AtariEnv":
        return None
    if spec.kwargs.get("obs_type") == "ram" or spec.kwargs.get("continuous"):
        return (
            None  # The preprocessing is for frames and discrete actions, so this env is made as registered.
        )
    options = {
        "max_episode_steps": spec.max_episode_steps,
        "additional_wrappers": spec.additional_wrappers or None,
    }
    for name, value in (spec.kwargs | options).items():
        if name not in ("game", *KWARG_VALIDATORS) and value not in (None, *COMPATIBLE_OPTIONS.get(name, ())):
            raise SettingError(
                f"env: {spec.id} is registered with {name}={value!r}, which Atari preprocessing cannot "
                f"apply. It supports {', '.join(KWARG_VALIDATORS)}. To use the env as registered, pass a "
                "function that calls gymnasium.make."
            )
    for name, value in env_kwargs.items():
        if name not in KWARG_VALIDATORS:
            raise SettingError(
                f"env_kwargs: expected one of {', '.join(KWARG_VALIDATORS)} for an Atari env, got {name}"
            )
        expected, is_valid = KWARG_VALIDATORS[name]
        if not is_valid(value):
            raise SettingError(f"env_kwargs: {name} must be {expected}, got {value!r}")
    spec_kwargs = {key: value for key, value in spec.kwargs.items() if key in {"game", *KWARG_VALIDATORS}}
    return {name: value for name, value in (spec_kwargs | env_kwargs).items() if name != "render_mode"}


def check_raw_rewards(env: Any, make: Callable[[], Any]) -> None:
    """Refuse ale-py's vector env if it clips rewards. It does so by default, and keeps no record of it."""
    if type(env.unwrapped).__module__ == "ale_py.vector_env":
        second_env, arguments_by_class = record_constructor_calls(make)
        second_env.close()
        if arguments_by_class.get(type(env.unwrapped), {}).get("reward_clipping"):
            raise SettingError(
                "env: expected raw scores, got an AtariVectorEnv with reward_clipping=True. Pass the id "
                "of the game, which clips rewards only for training, or pass reward_clipping=False."
            )


def _make_ale_vector_env(ale_kwargs: dict[str, Any], num_envs: int, num_threads: int) -> Any:
    from ale_py import AtariVectorEnv

    class IsolatedAtariVectorEnv(AtariVectorEnv):
        metadata = {}  # noqa: RUF012 (ale-py writes to this dict, which it inherits from every vector env.)

    return IsolatedAtariVectorEnv(
        num_envs=num_envs,
        num_threads=num_threads,
        autoreset_mode="SameStep",
        reward_clipping=False,
        **PREPROCESSING_KWARGS,
        **ale_kwargs,
    )


class AtariEnv(gym.Env):
    """Full-game episodes with unclipped rewards. Used by evaluation and returned by `make_env`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(self, ale_kwargs: dict[str, Any], render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        max_frames = ale_kwargs.get("max_num_frames_per_episode", DEFAULT_MAX_FRAMES)
        self._max_episode_steps = math.ceil(max_frames / PREPROCESSING_KWARGS["frameskip"])  # as in TimeLimit
        self.emulator = _make_ale_vector_env(ale_kwargs, num_envs=1, num_threads=1)
        self.observation_space = self.emulator.single_observation_space
        self.action_space = self.emulator.single_action_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        frames, info = self.emulator.reset(seed=seed)
        self.frames, self.start_frame = frames[0], int(info["episode_frame_number"][0])
        return self.frames, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.step_async(action)
        return self.step_wait()

    def step_async(self, action: Any) -> None:
        """Start a step on the emulator's thread."""
        self.emulator.send(np.array([action], np.int64))

    def step_wait(self) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        frames, reward, terminated, truncated, info = self.emulator.recv()
        self.frames = (info["final_obs"] if terminated[0] or truncated[0] else frames)[0]
        return self.frames, float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}

    def render(self) -> Any:
        """Return the latest preprocessed frame as an RGB array."""
        return np.repeat(self.frames[-1, :, :, None], 3, axis=2)


class AtariEvalEnvs(SyncEnvs):
    """One emulator per env, so envs that are done are not stepped. `num_threads` envs step concurrently."""

    def __init__(self, ale_kwargs: dict[str, Any], specs: EnvSpecs, num_envs: int, num_threads: int) -> None:
        self.atari_envs = [AtariEnv(ale_kwargs) for _ in range(num_envs)]
        self.num_threads = num_threads
        super().__init__([*self.atari_envs], specs)

    def reset(self, env_indices: Sequence[int], seeds: Sequence[int]) -> list[TimeStep]:
        """Give each game another number of no-ops, while one is left: equal starts would repeat a game."""
        timesteps, start_frames = [], set[int]()
        for env_index, first_seed in zip(env_indices, seeds, strict=True):
            if len(start_frames) == PREPROCESSING_KWARGS["noop_max"]:
                start_frames.clear()
            for seed in range(first_seed, first_seed + MAX_START_ATTEMPTS):
                (timestep,) = super().reset([env_index], [seed % 2**31])
                if self.atari_envs[env_index].start_frame not in start_frames:
                    break
            start_frames.add(self.atari_envs[env_index].start_frame)
            timesteps.append(timestep)
        return timesteps

    def step(self, env_indices: Sequence[int], actions: np.ndarray) -> list[TimeStep]:
        results = []
        for start in range(0, len(env_indices), self.num_threads):
            chunk = slice(start, start + self.num_threads)
            for env_index, action in zip(env_indices[chunk], actions[chunk], strict=True):
                self.atari_envs[env_index].step_async(action.item())
            results += [self.atari_envs[env_index].step_wait() for env_index in env_indices[chunk]]
        return [parse_timestep(self.specs, result[0], {}, lambda: None, result[1:4]) for result in results]


class AtariTrainEnvs(VectorEnvAdapter):
    """Clips rewards to their sign, and reports a lost life as `terminated` without ending the episode."""

    def __init__(self, ale_kwargs: dict[str, Any], specs: EnvSpecs, num_envs: int, num_threads: int) -> None:
        super().__init__(_make_ale_vector_env(ale_kwargs, num_envs, min(num_threads, num_envs)), specs)
        self.lives = np.zeros(num_envs, np.int64)

    def _call_method(self, method_name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        result = super()._call_method(method_name, *args, **kwargs)
        lives = result[-1]["lives"]
        self.lost_life, self.lives = lives < self.lives, lives.copy()
        return result

    def _unbatch_info(self, info: dict[str, Any], env_index: int) -> dict[str, Any]:
        return {}  # The emulator's counters say nothing about an episode.

    def step(self, env_indices: Sequence[int], actions: np.ndarray) -> list[TimeStep]:
        return [
            timestep._replace(
                reward=float(np.sign(timestep.raw_reward)),
                terminated=timestep.terminated or (bool(self.lost_life[env_index]) and not timestep.done),
            )
            for env_index, timestep in zip(env_indices, super().step(env_indices, actions), strict=True)
        ]
