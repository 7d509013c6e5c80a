"""Gymnasium envs, stepped sequentially in the current process."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from latentzero.core.action_specs import ActionSpec, DiscreteActionSpec
from latentzero.core.errors import EnvError
from latentzero.core.specs import EnvSpecs
from latentzero.envs.game import GameEnv
from latentzero.envs.timestep import TimeStep, parse_timestep

RESULT_FIELDS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


def validate_result(result: Any, method_name: str) -> tuple[Any, ...]:
    """Return `result` if it is the tuple that Gymnasium specifies for `method_name`, or raise ValueError."""
    fields = RESULT_FIELDS[method_name]
    if not isinstance(result, tuple) or len(result) != len(fields) or not isinstance(result[-1], dict):
        actual = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise ValueError(f"{method_name}() returned {actual}, expected ({', '.join(fields)})")
    return result


def call_env(error_context: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call user env code. An exception is chained to an EnvError, which preserves its traceback."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise EnvError(f"{error_context} raised {type(error).__name__}: {error}") from error


def _split_env_actions(spec: ActionSpec, actions: np.ndarray) -> list[Any]:
    """Return `to_env_action` of each row. Decoding a batch takes about as long as decoding one action."""
    columns = []
    for leaf in spec.leaves:
        values = leaf.spec.decode(actions[:, leaf.columns])
        is_int = isinstance(leaf.spec, DiscreteActionSpec) and not (leaf.spec.shape or leaf.spec.is_box)
        columns.append(values.tolist() if is_int else [values[row, ...] for row in range(len(values))])
    return [spec.nest(iter(row)) for row in zip(*columns, strict=True)]


class SyncEnvs:
    """A `BatchedEnv` over a list of Gymnasium envs."""

    is_deterministic = True
    is_interrupted = False

    def __init__(self, envs: list[gym.Env], specs: EnvSpecs, env_ids: Sequence[int] | None = None) -> None:
        """`env_ids` identify the envs in error messages. The default is their indices."""
        self.envs, self.specs, self.num_envs = envs, specs, len(envs)
        self.env_ids = range(self.num_envs) if env_ids is None else env_ids
        self.episode_steps = [0] * self.num_envs

    def reset(self, env_indices: Sequence[int], seeds: Sequence[int]) -> list[TimeStep]:
        return [
            self._step_or_reset(env_index, int(seed), None)
            for env_index, seed in zip(env_indices, seeds, strict=True)
        ]

    reset_done = reset

    def step(self, env_indices: Sequence[int], actions: np.ndarray) -> list[TimeStep]:
        env_actions = _split_env_actions(self.specs.actions, np.asarray(actions))
        return [
            self._step_or_reset(env_index, None, env_action)
            for env_index, env_action in zip(env_indices, env_actions, strict=True)
        ]

    def _step_or_reset(self, env_index: int, seed: int | None, action: Any) -> TimeStep:
        """Reset the env with `seed` if `action` is None, and step it otherwise."""
        env = self.envs[env_index]
        self.episode_steps[env_index] = 0 if action is None else self.episode_steps[env_index] + 1
        error_context = f"env {self.env_ids[env_index]} at episode step {self.episode_steps[env_index]}"

        def get_action_mask() -> Any:
            return call_env(error_context, env.get_wrapper_attr("action_masks"))

        try:
            if action is None:
                observation, info = validate_result(call_env(error_context, env.reset, seed=seed), "reset")
                timestep = parse_timestep(self.specs, observation, info, get_action_mask)
            else:
                result = validate_result(call_env(error_context, env.step, action), "step")
                timestep = parse_timestep(self.specs, result[0], result[4], get_action_mask, result[1:4])
            return env.add_turn(timestep) if isinstance(env, GameEnv) else timestep
        except ValueError as error:
            raise EnvError(f"{error_context} returned an invalid result: {error}") from None

    def close(self) -> None:
        for env in self.envs:
            env.close()
