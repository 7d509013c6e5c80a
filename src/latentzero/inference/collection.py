"""Collecting episodes from any policy, in the format that `train` takes as a dataset."""

import copy
from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import count
from typing import Any

import gymnasium as gym
import numpy as np

from latentzero.config.secrets import redact_errors
from latentzero.core.errors import SettingError
from latentzero.core.seeding import SeedStream, derive_seed
from latentzero.core.specs import MASK_KEY, EnvSpecs, get_observation_kinds
from latentzero.data.episodes import Episode, check_single_player
from latentzero.envs.factory import EnvFactory, EnvLike
from latentzero.inference.agent import Agent


def collect_episodes(
    policy: Agent | Callable[..., Any],
    env: EnvLike,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    step_limit: int = 30_000,
) -> list[Episode]:
    """Run `policy` until either `episodes` or `steps` is reached, and return the episodes.

    Args:
        policy: An agent, or a function from an observation to an action. If the env gives action masks
            outside its observation, the function gets the mask as a second argument.
        env: A Gymnasium id, or a function that returns one env.
        steps: The total number of actions. The episode that reaches it is truncated.
        seed: The seed from which the episode seeds are derived. They differ from those of any run.
        step_limit: An episode is truncated after this many actions.
    """
    if not isinstance(policy, Agent) and not callable(policy):
        raise SettingError(f"policy: expected an agent or a function, got {type(policy).__name__}")
    if episodes is None and steps is None:
        raise SettingError("expected episodes or steps, got neither")
    counts = {"episodes": episodes, "steps": steps, "step_limit": step_limit, "seed": seed}
    for name, value in counts.items():
        minimum = int(name != "seed")
        if value is not None and not (isinstance(value, int | np.integer) and value >= minimum):
            raise SettingError(f"{name}: expected an integer of at least {minimum}, got {value!r}")
    with redact_errors(env_kwargs := dict(env_kwargs or {})):
        factory = _make_factory(env, env_kwargs, policy if isinstance(policy, Agent) else None)
        collected: list[Episode] = []
        remaining_steps = steps or np.inf
        with closing(factory.make()) as instance:
            while remaining_steps and len(collected) != episodes:
                episode_seed = derive_seed(seed, SeedStream.DATASET_EPISODES, len(collected))
                max_length = int(min(step_limit, remaining_steps))
                collected.append(_run_episode(policy, instance, factory.specs, episode_seed, max_length))
                remaining_steps -= len(collected[-1]["rewards"])
    return collected


def _make_factory(env: EnvLike, env_kwargs: dict[str, Any], agent: Agent | None) -> EnvFactory:
    factory = EnvFactory(env, env_kwargs, get_observation_kinds(agent.specs) if agent else None)
    if agent:
        factory.check_specs(agent.specs)
    if factory.vector_size:
        raise SettingError(f"env: expected one env, got a vector env of {factory.vector_size}")
    check_single_player(factory.specs)
    return factory


def _run_episode(
    policy: Agent | Callable[..., Any], env: gym.Env, specs: EnvSpecs, seed: int, max_length: int
) -> Episode:
    """Values are copied, because an env or a policy may reuse or modify its arrays."""
    if isinstance(policy, Agent):
        policy.reset(seed)
        policy = policy.act
    observation, info = env.reset(seed=seed)
    observations, actions, rewards, masks = [copy.deepcopy(observation)], [], [], []
    for length in count(1):
        if specs.mask_source in ("info", "method"):
            mask = info[MASK_KEY] if specs.mask_source == "info" else env.get_wrapper_attr("action_masks")()
            masks.append(specs.actions.parse_action_mask(mask))
            action = policy(observation, mask)
        else:
            action = policy(observation)
        actions.append(copy.deepcopy(action))
        try:
            specs.actions.from_env_action(action)
        except ValueError as error:
            raise SettingError(f"policy: {error}") from None
        observation, reward, terminated, truncated, info = env.step(action)
        observations.append(copy.deepcopy(observation))
        rewards.append(np.asarray(reward, np.float64).item())
        if terminated or truncated or length == max_length:
            break
    is_last = np.arange(length) == length - 1
    episode = Episode(
        observations=_stack_steps(env.observation_space, observations),
        actions=_stack_steps(env.action_space, actions),
        rewards=np.array(rewards),
        terminations=is_last & bool(terminated),
        truncations=is_last & bool(truncated or not terminated),
    )
    if masks:
        episode["infos"] = {MASK_KEY: np.stack([*masks, np.ones_like(masks[0])])}
    return episode


def _stack_steps(space: gym.Space, values: list[Any]) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _stack_steps(child, [value[key] for value in values]) for key, child in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_stack_steps(child, [value[i] for value in values]) for i, child in enumerate(space))
    if space.dtype is None or space.dtype.kind == "U":
        return values
    return np.stack([np.asarray(value, space.dtype).reshape(space.shape or ()) for value in values])
