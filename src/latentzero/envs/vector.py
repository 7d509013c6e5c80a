"""An adapter for Gymnasium vector envs in any autoreset mode."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers import TransformObservation

from latentzero.core.errors import EnvError
from latentzero.core.specs import MASK_KEY, EnvSpecs
from latentzero.envs.sync import call_env, validate_result
from latentzero.envs.timestep import TimeStep, parse_timestep, select_info_keys
from latentzero.envs.worker_lifetime import detach_worker, make_worker_killer


def get_action_mask_fn(env: VectorEnv) -> Callable[[], Any] | None:
    """Return a function that yields one mask per env, from `action_masks` of the sub-envs or of `env`."""
    base_env = env.unwrapped
    if (
        isinstance(base_env, (SyncVectorEnv, AsyncVectorEnv))
        and base_env.call("has_wrapper_attr", "action_masks")[0]
    ):
        return partial(base_env.call, "action_masks")
    return getattr(env, "action_masks", None) or getattr(base_env, "action_masks", None)


def _select_mask(masks: Any, env_index: int) -> Any:
    """Gymnasium batches a dict of masks as a dict of arrays, with a `_key` of flags beside each key."""
    if not isinstance(masks, dict):
        return masks[env_index]
    return {
        key: _select_mask(value, env_index)
        for key, value in masks.items()
        if f"_{key}" in masks and masks[f"_{key}"][env_index]
    }


class VectorEnvAdapter:
    """A `BatchedEnv` over a Gymnasium vector env."""

    is_deterministic = False
    is_interrupted = False

    def __init__(self, env: VectorEnv, specs: EnvSpecs, use_per_env_seeds: bool = False) -> None:
        """`use_per_env_seeds` applies only to vector envs whose `reset` accepts a list of seeds."""
        self.env, self.specs, self.num_envs = env, specs, env.num_envs
        base_env = env.unwrapped
        self.use_per_env_seeds = use_per_env_seeds and isinstance(base_env, (SyncVectorEnv, AsyncVectorEnv))
        # The attribute takes precedence, because some vector envs write their mode into shared metadata.
        metadata_mode = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.autoreset_mode = AutoresetMode(getattr(base_env, "autoreset_mode", metadata_mode))
        if self.autoreset_mode == AutoresetMode.SAME_STEP and isinstance(base_env, SyncVectorEnv):
            # Gymnasium does not copy a final observation, and an env that reuses a buffer would overwrite it.
            base_env.envs = [TransformObservation(sub_env, copy.deepcopy, None) for sub_env in base_env.envs]
        self.action_mask_fn = get_action_mask_fn(env)
        self.cached_action_masks: Any = None  # result of `action_mask_fn`, cleared by each reset or step
        self.last_timesteps: list[TimeStep] = []
        self.step_count = 0
        self.async_env = base_env if isinstance(base_env, AsyncVectorEnv) else None
        if self.async_env:
            self.async_env.set_attr("detach_worker", detach_worker)
            self.async_env.call("detach_worker")
            self.kill_workers = make_worker_killer(self, self.async_env.processes)
        self.is_call_pending = False

    def reset(self, env_indices: Sequence[int], seeds: Sequence[int]) -> list[TimeStep]:
        """Reset all envs. By default only `seeds[0]` is used: not all vector envs accept a list of seeds."""
        env_seeds = [int(seeds[env_index % len(seeds)]) for env_index in range(self.num_envs)]
        batch, info = self._call_method("reset", seed=env_seeds if self.use_per_env_seeds else env_seeds[0])
        self.last_timesteps = [
            self._parse_timestep(env_index, observation, info)
            for env_index, observation in enumerate(self._unbatch_observations(batch))
        ]
        return [self.last_timesteps[env_index] for env_index in env_indices]

    def reset_done(self, env_indices: Sequence[int], seeds: Sequence[int]) -> list[TimeStep]:
        if self.autoreset_mode == AutoresetMode.NEXT_STEP:
            return []
        return [self.last_timesteps[env_index] for env_index in env_indices]

    def step(self, env_indices: Sequence[int], actions: np.ndarray) -> list[TimeStep]:
        self.step_count += 1
        action_batch = self._batch_actions(env_indices, actions)
        batch, rewards, terminated, truncated, info = self._call_method("step", action_batch)
        timesteps, observations = [], self._unbatch_observations(batch)
        is_same_step = self.autoreset_mode == AutoresetMode.SAME_STEP
        for env_index, observation in enumerate(observations):
            result = (rewards[env_index], terminated[env_index], truncated[env_index])
            if self.last_timesteps[env_index].done:  # This step was a NEXT_STEP autoreset.
                timesteps.append(self._parse_timestep(env_index, observation, info))
            elif is_same_step and (terminated[env_index] or truncated[env_index]):
                final_observation, final_info = info["final_obs"][env_index], info.get("final_info", {})
                timesteps.append(self._parse_timestep(env_index, final_observation, final_info, result))
            else:
                timesteps.append(self._parse_timestep(env_index, observation, info, result))
        self.last_timesteps = list(timesteps)
        done = np.array([timestep.done for timestep in timesteps])
        if self.autoreset_mode != AutoresetMode.NEXT_STEP and done.any():
            if self.autoreset_mode == AutoresetMode.DISABLED:
                batch, info = self._call_method("reset", options={"reset_mask": done.copy()})
                observations = self._unbatch_observations(batch)
            for index in np.flatnonzero(done).tolist():
                self.last_timesteps[index] = self._parse_timestep(index, observations[index], info)
        return [timesteps[env_index] for env_index in env_indices]

    def _call_method(self, method_name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        self.cached_action_masks = None
        error_context = f"the vector env at step {self.step_count}"
        try:
            self.is_call_pending = True
            result = call_env(error_context, getattr(self.env, method_name), *args, **kwargs)
            self.is_call_pending = False
            return validate_result(result, method_name)
        except EnvError as error:
            if self.async_env and isinstance(error.__cause__, (EOFError, ConnectionError)):
                raise EnvError(f"a worker process exited, so {error}") from error.__cause__
            raise
        except ValueError as error:
            raise EnvError(f"{error_context} returned an invalid result: {error}") from None

    def _batch_actions(self, env_indices: Sequence[int], actions: np.ndarray) -> Any:
        """A vector env steps all of its envs, so those not in `env_indices` get a placeholder action."""
        actions_by_env = dict(zip(env_indices, actions, strict=True))
        all_actions = [
            actions_by_env[index]
            if index in actions_by_env
            else self.specs.actions.make_placeholder_action(timestep.action_mask)
            for index, timestep in enumerate(self.last_timesteps)
        ]
        return self.specs.actions.to_env_actions(np.array(all_actions))

    def _unbatch_observations(self, batch: Any) -> list[Any]:
        return list(iterate(self.env.observation_space, batch))

    def _unbatch_info(self, info: dict[str, Any], env_index: int) -> dict[str, Any]:
        """Gymnasium batches each key as an array, and flags the envs that gave it under `_key`."""
        env_info = {
            key: info[key][env_index]
            for key in select_info_keys(info)
            if isinstance(info[key], np.ndarray)
            and info[key].shape[:1] == (self.num_envs,)
            and not str(key).startswith("_")
            and (f"_{key}" not in info or info[f"_{key}"][env_index])
        }
        return env_info | ({MASK_KEY: _select_mask(info[MASK_KEY], env_index)} if MASK_KEY in info else {})

    def _parse_timestep(
        self, env_index: int, observation: Any, info: dict[str, Any], step_result: Any = None
    ) -> TimeStep:
        env_info = self._unbatch_info(info, env_index)
        try:
            return parse_timestep(
                self.specs, observation, env_info, lambda: self._get_action_masks()[env_index], step_result
            )
        except ValueError as error:
            raise EnvError(
                f"env {env_index} at vector env step {self.step_count} returned an invalid result: {error}"
            ) from None

    def _get_action_masks(self) -> Any:
        if self.cached_action_masks is None and self.action_mask_fn:
            error_context = f"action_masks() at vector env step {self.step_count}"
            self.cached_action_masks = call_env(error_context, self.action_mask_fn)
        return self.cached_action_masks

    def close(self) -> None:
        if not self.async_env:
            self.env.close()
            return
        try:
            if not self.is_call_pending:  # Otherwise Gymnasium would wait for a dead or hung worker.
                with suppress(EOFError, ConnectionError):
                    self.env.close()
        finally:
            self.kill_workers()
            self.async_env.closed = True
