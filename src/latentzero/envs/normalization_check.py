"""Refusal of envs that normalize by running statistics.

Those statistics live in one instance of the env. Evaluation, a resumed run and a deployed agent would each
get other inputs than training did, and a normalized reward is no score.

Drift between episodes is no evidence, because a curriculum, an exploration bonus or a data cursor drifts too.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from latentzero.core.errors import EnvError, SettingError
from latentzero.envs.probe import iter_timesteps
from latentzero.envs.timestep import BatchedEnv, TimeStep

REMEDY = (
    "The statistics would differ in evaluation, after a resume and in deployment. "
    "Remove the normalization: latentzero normalizes observations and rewards, and the agent stores that."
)
MIN_STEP_COUNT = 16  # Fewer values could look standardized by chance.
MAX_FEATURE_COUNT = 256
MOMENT_TOLERANCE = 0.1  # around a mean of 0 and a standard deviation of 1
MAX_DRIFT_RATIO = 0.5  # of the second change between repetitions to the first
MEAN_NAME = re.compile(r"(?i)(^|[._])(mean|mu|avg|average)(_|$)")
SPREAD_NAME = re.compile(r"(?i)(^|[._])(var|variance|std|sigma|m2)(_|$)")


def iter_layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers from the outside in, the base env, and then the layers of its first sub-env."""
    yield env
    if isinstance(env, (gym.Wrapper, VectorWrapper)):
        yield from iter_layers(env.env)
    elif isinstance(env, SyncVectorEnv):
        yield from iter_layers(env.envs[0])


def check_gymnasium_wrappers(env: gym.Env | VectorEnv) -> None:
    """Gymnasium's normalizing wrappers have `update_running_mean`. With False, they are fixed functions."""
    for layer in iter_layers(env):
        name, is_updating = type(layer).__name__, getattr(layer, "update_running_mean", False)
        if isinstance(layer, AsyncVectorEnv) and layer.call("has_wrapper_attr", "update_running_mean")[0]:
            name, is_updating = (
                "NormalizeObservation or NormalizeReward",
                layer.call("update_running_mean")[0],
            )
        if is_updating is True:
            raise SettingError(f"env: {name} normalizes by running statistics. {REMEDY}")


def check_wrapper_statistics(env: Any, envs: BatchedEnv, may_be_hardware: bool) -> None:
    """Refuse a wrapper's mean and variance that a step updates, a reset keeps, and the results depend on.

    `envs` adapts `env`, which is unusable afterwards: the dependence is found by setting them to NaN.
    """
    if not _is_mean_and_spread(statistics := _find_statistics(env)):
        return
    timesteps = iter_timesteps(envs)
    next(timesteps)
    old_values = {name: np.array(fields[key]) for name, (fields, key) in statistics.items()}
    next(timesteps)
    updated = {
        name: (fields, key)
        for name, (fields, key) in statistics.items()
        if not np.array_equal(old_values[name], fields[key])
    }
    if not _is_mean_and_spread(updated):
        return
    originals = [(fields, key, fields[key]) for fields, key in updated.values()]
    try:
        for fields, key, value in originals:
            fields[key] = value * np.nan
        # Hardware is only reset, because a wrapper could pass NaN on in an action.
        list(islice(iter_timesteps(envs), 1 if may_be_hardware else 2))
    except EnvError as error:
        if "nan" in str(error).lower():
            names = " and ".join(sorted(updated))
            raise SettingError(f"env: {names} are running statistics. {REMEDY}") from None
    finally:
        for fields, key, value in originals:  # Other instances may share the object that holds them.
            fields[key] = value


def _is_mean_and_spread(names: Collection[str]) -> bool:
    return any(map(MEAN_NAME.search, names)) and any(map(SPREAD_NAME.search, names))


def _find_statistics(env: Any) -> dict[str, tuple[dict[str, Any], str]]:
    """Return the `__dict__` and key of each wrapper's floats that are named like a mean or a variance."""
    owners = {}
    for layer in iter_layers(env):
        if isinstance(layer, (gym.Wrapper, VectorWrapper)):
            owners[type(layer).__name__] = vars(layer)
            for name, value in vars(layer).items():
                if name != "env" and isinstance(getattr(value, "__dict__", None), dict):
                    owners[f"{type(layer).__name__}.{name}"] = vars(value)
    return {
        f"{owner_name}.{key}": (fields, key)
        for owner_name, fields in owners.items()
        for key, value in fields.items()
        if isinstance(value, (float, np.floating, np.ndarray))
        and (MEAN_NAME.search(key) or SPREAD_NAME.search(key))
    }


def check_standardization(env: Any, repetitions: Sequence[list[TimeStep]]) -> None:
    """Refuse values that converge to a mean of 0 and a variance of 1 in three repetitions of the probe."""
    observations = [[_get_features(timestep) for timestep in one] for one in repetitions]
    rewards = [[[timestep.raw_reward] for timestep in one if not timestep.is_first] for one in repetitions]
    for name, values in (("observation", observations), ("reward", rewards)):
        if (step_count := min(map(len, values))) < MIN_STEP_COUNT:
            continue
        first, second, third = (np.array(one[:step_count]) for one in values)  # (steps, features)
        drift = np.median(abs(second - first), axis=0)  # The median ignores an outlier.
        is_standardized = (
            ((third != second).mean(axis=0) > 0.5)  # Statistics never stop changing, but a transient does.
            & (np.median(abs(third - second), axis=0) < MAX_DRIFT_RATIO * drift)
            & (abs(third.mean(axis=0)) < MOMENT_TOLERANCE)
            & (abs(third.std(axis=0) - 1) < MOMENT_TOLERANCE)
        )
        if is_standardized.sum() > np.count_nonzero(drift) / 2:
            layer_names = " around ".join(type(layer).__name__ for layer in iter_layers(env))
            raise SettingError(
                f"env: for the same seeds and actions, the {name}s of {layer_names} converge to a mean of 0 "
                f"and a variance of 1, so they are normalized by running statistics. {REMEDY}"
            )


def _get_features(timestep: TimeStep) -> np.ndarray:
    return np.concatenate(timestep.observation, axis=None)[:MAX_FEATURE_COUNT].astype(np.float64)
