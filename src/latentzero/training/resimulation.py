"""Repeating a stored episode's seed and actions in an env, and comparing the results with replay."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from latentzero.core.pytree import tree_index, tree_map
from latentzero.core.step_batch import StepBatch
from latentzero.data.replay_buffer import ReplayBuffer
from latentzero.envs.fingerprint import TOLERANCE
from latentzero.envs.timestep import BatchedEnv, TimeStep


def read_steps(replay: ReplayBuffer, env_index: int, start: int, stop: int) -> StepBatch:
    """Return the steps of one env at positions [start, stop), as NumPy arrays."""
    steps = replay.read_rows(replay.to_flat_indices(np.array(env_index), np.arange(start, stop)))
    return tree_map(lambda leaf: leaf.cpu().numpy(), steps)


def resimulate(
    envs: BatchedEnv, env_index: int, seed: int, steps: StepBatch
) -> Iterator[tuple[StepBatch, TimeStep]]:
    """Yield each of `steps`, which start an episode, beside what the env gives now. Stops at its end."""
    for index in range(len(steps.reward)):
        if index == 0:
            (timestep,) = envs.reset([env_index], [seed])
        else:
            (timestep,) = envs.step([env_index], np.asarray(steps.action[index : index + 1]))
        yield tree_index(steps, index), timestep
        if timestep.done:
            return


def is_identical(stored: StepBatch, timestep: TimeStep) -> bool:
    expected: list[Any] = [*stored.observation, stored.action_mask, stored.reward, stored.terminated]
    actual: list[Any] = [
        *timestep.observation,
        timestep.action_mask,
        np.float32(timestep.reward),
        timestep.terminated,
    ]
    return all(map(np.array_equal, actual, expected, strict=True))


def describe_mismatch(envs: BatchedEnv, env_index: int, seed: int, steps: StepBatch) -> str | None:
    """Return the first difference from `steps`, unless it is rounding, which chaos would amplify."""
    for index, (stored, timestep) in enumerate(resimulate(envs, env_index, seed, steps)):
        if bool(stored.terminated) != timestep.terminated or (
            timestep.done and index + 1 < len(steps.reward)
        ):
            return f"the end of the episode at step {index} differs"
        if is_identical(stored, timestep):
            continue
        if not _is_close(stored.reward, timestep.reward, steps.reward):
            return f"the reward at step {index} was {float(stored.reward):g} and is {timestep.reward:g}"
        if not all(map(_is_close, stored.observation, timestep.observation, steps.observation, strict=True)):
            return f"the observation at step {index} differs"
        return None
    return None


def _is_close(expected: Any, actual: Any, episode_values: Any) -> bool:
    scale = abs(np.asarray(episode_values, np.float64)).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=TOLERANCE * scale)
