"""A short run of an env with fixed seeds and actions, which is the same for every training seed."""

import math
import random
import time
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from latentzero.core.errors import EnvError, SettingError
from latentzero.core.specs import EnvSpecs
from latentzero.envs.fingerprint import Trace
from latentzero.envs.shared_rngs import SharedRngs, seed_global_rngs
from latentzero.envs.timestep import BatchedEnv, TimeStep

MAX_EPISODE_STEPS = 32  # Over more steps, chaotic dynamics would amplify rounding.
TIMEOUT_SECONDS = 0.5  # A slow env gets a shorter trace,
MIN_ROW_COUNT = 4  # but at least this many rows.
GAME_CHECK_STEPS = 256


class Recorder:
    """Plays the probe. An exception from the env ends a recording, and is kept in `error`."""

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count  # of resets and steps in each recording
        self.error: EnvError | None = None

    def record(self, timesteps: Iterator[TimeStep]) -> list[TimeStep]:
        rows: list[TimeStep] = []
        try:
            for timestep in islice(timesteps, self.row_count):
                if not rows:  # The first reset may wait for a simulator or a worker to start.
                    deadline = time.monotonic() + TIMEOUT_SECONDS
                rows.append(timestep)
                if len(rows) >= MIN_ROW_COUNT and time.monotonic() > deadline:
                    break
        except EnvError as error:
            self.error = self.error or error
        return rows


def run_probe[Result](probe: Callable[[Recorder], Result], row_count: int) -> Result:
    """Call `probe`, which opens new instances, and raise an exception from the env unless it repeats.

    One that repeats may be the probe's doing, as when a short dataset runs out. If it is a fault, training
    reports it.
    """
    result = probe(recorder := Recorder(row_count))
    if recorder.error:
        probe(second_recorder := Recorder(row_count))
        if not second_recorder.error:
            raise recorder.error
    return result


def make_trace(timesteps: list[TimeStep]) -> Trace:
    trace: Trace = {"reward": [], "done": [], "observation": []}
    weights = None
    for timestep in timesteps:
        features = np.concatenate(timestep.observation, axis=None, dtype=np.float64)
        if weights is None:  # They have no period, and reduce an observation to one number.
            weights = np.sin(np.arange(1, 1 + len(features)) ** 1.5) + 1.5
        # arcsinh keeps a large feature from hiding the others.
        values = (timestep.raw_reward, timestep.done, np.arcsinh(features) @ weights)
        for column, value in zip(trace.values(), values, strict=True):
            column.append(float(f"{value:.7g}"))
    return trace


def iter_interleaved_timesteps(envs: BatchedEnv, shared_rngs: SharedRngs) -> Iterator[TimeStep]:
    """Yield the timesteps of env 0. Env 1 moves after each of them."""
    other_timesteps = iter_timesteps(envs, 1)
    for index, timestep in enumerate(iter_timesteps(envs)):
        yield timestep
        with shared_rngs.preserve_state(seed=index):
            next(other_timesteps)


def detect_chance(envs: BatchedEnv) -> bool:
    """Return whether the same random moves give different games under different seeds.

    Playing them also refuses a game that is not zero-sum, before a run starts.
    """

    def record_games(seed: int) -> Trace:
        with seed_global_rngs(seed):
            return make_trace(list(islice(iter_timesteps(envs, 0, GAME_CHECK_STEPS, seed), GAME_CHECK_STEPS)))

    try:
        return record_games(0) != record_games(1)
    except EnvError as error:
        if isinstance(error.__cause__, SettingError):
            raise error.__cause__ from None
        raise


def iter_timesteps(
    envs: BatchedEnv, env_index: int = 0, step_limit: int = MAX_EPISODE_STEPS, seed_offset: int = 0
) -> Iterator[TimeStep]:
    """Yield resets and steps without end, with the same seeds and random actions on each call."""
    rng = random.Random(env_index)  # `random()` gives the same sequence in every Python version.
    while True:
        (timestep,) = envs.reset([env_index], [int(rng.random() * 2**30) + seed_offset])
        yield timestep
        for _ in range(step_limit):
            (timestep,) = envs.step([env_index], sample_action(envs.specs, timestep.action_mask, rng)[None])
            yield timestep
            if timestep.done:
                break


def sample_action(specs: EnvSpecs, action_mask: np.ndarray | None, rng: random.Random) -> np.ndarray:
    """Return a legal action. Continuous values stay near the center of their range, to spare hardware."""
    action, sizes = specs.actions.make_placeholder_action(None), specs.actions.discrete_sizes
    for index, (offset, size) in enumerate(zip(specs.actions.offsets, sizes, strict=False)):
        legal = range(size) if action_mask is None else np.flatnonzero(action_mask[offset : offset + size])
        action[index] = legal[math.floor(rng.random() * len(legal))]
    action[len(sizes) :] = [2 * rng.random() - 1 for _ in action[len(sizes) :]]
    return action
