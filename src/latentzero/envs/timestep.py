"""The interface that all env adapters implement, and the validation of env results."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from latentzero.core.specs import MASK_KEY, EnvSpecs, Observation

MAX_ABS_REWARD = 1e38  # Rewards are stored as float32.
SUCCESS_KEY = "is_success"
# These bound the time per step and the size of the logs, whatever an env puts in `info`.
MAX_INFO_ENTRIES_READ = 256
MAX_INFO_KEYS = 64
MAX_INFO_KEY_LENGTH = 100
NUMBER_TYPES = (float, int, np.floating, np.integer, np.bool_)


class Turn(NamedTuple):
    """Whose move it is in a two-player game."""

    player: int  # an index into `possible_agents`
    has_changed: bool  # whether the other player made the previous move
    env_observation: Any  # as the env gave it, for a player that is not an agent


class TimeStep(NamedTuple):
    """The result of a reset or a step in one env."""

    observation: Observation
    action_mask: np.ndarray | None
    is_first: bool = True  # first step of an episode
    reward: float = 0.0  # training reward, which may be clipped; in a game, of the player who moved
    raw_reward: float = 0.0  # the env's reward, for reported returns; in a game, of player 0
    terminated: bool = False  # Value targets do not bootstrap from this step.
    done: bool = False  # The episode has ended, by termination or truncation.
    info: dict[str, float] = {}  # noqa: RUF012 (never mutated) The numeric scalars of a step's `info`.
    turn: Turn | None = None  # only in a two-player game


class BatchedEnv(Protocol):
    """Several instances of an env. `env_indices` selects a subset, and results are in the same order."""

    specs: EnvSpecs
    num_envs: int

    @property
    def is_deterministic(self) -> bool:
        """Whether each episode can be determined by its own seed and actions."""

    @property
    def is_interrupted(self) -> bool:
        """Whether an evaluation has used these instances since their last reset."""

    def reset(self, env_indices: Sequence[int], seeds: Sequence[int]) -> list[TimeStep]: ...

    def step(self, env_indices: Sequence[int], actions: np.ndarray) -> list[TimeStep]: ...

    def reset_done(self, env_indices: Sequence[int], seeds: Sequence[int]) -> list[TimeStep]:
        """Start new episodes in envs that are done. An empty result means that the next `step` does so."""

    def close(self) -> None: ...


def parse_timestep(
    specs: EnvSpecs,
    observation: Any,
    info: dict[str, Any],
    action_mask_fn: Callable[[], Any],
    step_result: tuple[Any, Any, Any] | None = None,
) -> TimeStep:
    """Validate and copy an env's result. `step_result` is (reward, terminated, truncated), None on reset."""
    leaves = specs.parse_observation(observation)
    if step_result is None:
        return TimeStep(leaves, _parse_action_mask(specs, observation, info, action_mask_fn))
    reward, terminated = parse_reward(step_result[0]), bool(step_result[1])
    done = terminated or bool(step_result[2])
    # No action follows the last step of an episode, so its mask may be all false or missing.
    all_legal_mask = np.ones(specs.mask_size, bool) if specs.mask_size else None
    action_mask = all_legal_mask if done else _parse_action_mask(specs, observation, info, action_mask_fn)
    return TimeStep(leaves, action_mask, False, reward, reward, terminated, done, _parse_info(info))


def select_info_keys(info: dict[Any, Any]) -> list[Any]:
    """Return the keys that are searched for numbers, `SUCCESS_KEY` first."""
    keys = list(islice(info, MAX_INFO_ENTRIES_READ))
    return [SUCCESS_KEY, *keys] if SUCCESS_KEY in info else keys


def _parse_info(info: dict[Any, Any]) -> dict[str, float]:
    """Return the finite numbers and bools of `info`, including arrays with one element."""
    numbers: dict[str, float] = {}
    for key in select_info_keys(info) if info else ():
        value = info[key]
        if isinstance(value, np.ndarray) and value.size == 1 and key != MASK_KEY:
            value = value.item()
        if not (isinstance(value, NUMBER_TYPES) and isinstance(key, str) and len(key) <= MAX_INFO_KEY_LENGTH):
            continue
        number = value if isinstance(value, int) else float(value)  # An int may overflow a float.
        if abs(number) <= MAX_ABS_REWARD:  # False for NaN.
            numbers[key] = float(number)
            if len(numbers) == MAX_INFO_KEYS:
                break
    return numbers


def parse_reward(reward: Any) -> float:
    try:
        value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except TypeError, ValueError:
        raise ValueError(f"reward is {reward!r}, expected a number") from None
    if not math.isfinite(value) or abs(value) > MAX_ABS_REWARD:
        raise ValueError(f"reward is {value}, expected a finite value within ±{MAX_ABS_REWARD:g}")
    return value


def _parse_action_mask(
    specs: EnvSpecs, observation: Any, info: dict[str, Any], action_mask_fn: Callable[[], Any]
) -> np.ndarray | None:
    match specs.mask_source:
        case "observation" if MASK_KEY in observation:
            return specs.actions.parse_action_mask(observation[MASK_KEY])
        case "observation":
            raise ValueError(f"observation has no {MASK_KEY}, but the observation space declares one")
        case "method":
            return specs.actions.parse_action_mask(action_mask_fn())
        case "info" if MASK_KEY in info:
            return specs.actions.parse_action_mask(info[MASK_KEY])
        case "info":
            raise ValueError(f"info has no {MASK_KEY}, but reset() returned one")
    if MASK_KEY in info:
        raise ValueError(f"info has an {MASK_KEY}, but reset() returned none")
    return None
