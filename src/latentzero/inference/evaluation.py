"""Evaluation: episodes on fixed seeds, under the agent's action rule."""

import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from latentzero.config import parsing, secrets
from latentzero.config.schema import Config
from latentzero.core import hardware
from latentzero.core.errors import SettingError
from latentzero.core.pytree import tree_index
from latentzero.core.seeding import derive_evaluation_seeds
from latentzero.core.specs import EnvSpecs, get_observation_kinds
from latentzero.envs.episode_stats import EpisodeStats, summarize_episodes
from latentzero.envs.factory import EnvFactory, EnvLike, get_env_name
from latentzero.envs.instances import open_eval_envs
from latentzero.envs.registry import import_stored_env_module
from latentzero.envs.timestep import BatchedEnv
from latentzero.inference.agent import Agent
from latentzero.inference.agent_file import LoadedAgent, load
from latentzero.inference.matches import MoveFunction, Player, make_player, play_match

MAX_EVAL_ENVS = 64
OpponentLike = Agent | MoveFunction | str | os.PathLike[str]


class Evaluation(NamedTuple):
    returns: list[float]  # the sum of raw rewards of each episode
    capped: int  # the number of episodes truncated at `eval_step_limit`
    lengths: list[int]  # the number of actions of each episode
    success_rate: float | None = None  # if the env gives `is_success`
    info: dict[str, float] | None = None  # each numeric `info` value at the last step, averaged over episodes
    info_mean: dict[str, float] | None = None  # the same for its mean over an episode's steps
    # Only in a game: the number of games with a positive, zero and negative return.
    wins: int | None = None
    draws: int | None = None
    losses: int | None = None
    # Only in a game, during training:
    matches: dict[str, dict[str, int]] | None = None  # the same counts against each kind of opponent
    rating: float | None = None  # Elo, with random play at 0

    @property
    def mean(self) -> float:
        return fmean(self.returns)

    @property
    def score(self) -> float:
        """The number by which a run's best agent is chosen."""
        return self.mean if self.rating is None else self.rating

    def to_record(self) -> dict[str, Any]:
        """Return the fields that have a value, as `eval.jsonl` has them."""
        return {name: value for name, value in self._asdict().items() if value is not None}


def evaluate(
    agent: Agent | str | os.PathLike[str],
    env: EnvLike | None = None,
    *,
    env_kwargs: Mapping[str, Any] | str | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    opponent: OpponentLike | None = None,
) -> Evaluation:
    """Run episodes. By default they are the episodes of the evaluations during training.

    Args:
        agent: An agent, an agent file or a run directory.
        env: The env to evaluate on. Default: the run's `eval_env`, or else the id that it was trained on.
        env_kwargs: Keyword arguments for the env, over those of the run. Credentials must be given again.
        episodes: The number of episodes. Default: the run's `n_evaluator_episode`.
        seed: The seed from which the episode seeds are derived. Default: the run's `seed`.
        opponent: In a game, an agent, its path, or a function of (observation, action_mask) that returns an
            action. Default: random play. The agent's seat alternates between games.
    """
    agent = agent if isinstance(agent, Agent) else load(agent)
    overrides = parsing.filter_applicable(agent.config, {"n_evaluator_episode": episodes, "seed": seed})
    config = parsing.validate_config(parsing.to_flat_config(agent.config) | overrides)
    opponent_player = make_opponent(agent.specs, opponent)
    num_envs = min(config.n_evaluator_episode, MAX_EVAL_ENVS)
    with (
        secrets.redact_errors(parse_env_kwargs(agent, env_kwargs)),
        secrets.redact_errors(config.env_kwargs),
    ):
        factory = make_env_factory(agent, env, env_kwargs)
        with (
            closing(open_eval_envs(factory, config.n_envs, num_envs, config.threads_per_operation)) as envs,
            hardware.limit_torch_threads(config.threads_per_operation),
        ):
            arguments = (envs, config.n_evaluator_episode, config.seed, config.eval_step_limit)
            if agent.specs.is_game:
                return summarize_match(
                    *play_match(make_player(agent.specs, agent), opponent_player, *arguments)
                )
            return run_episodes(agent, *arguments)


def make_opponent(specs: EnvSpecs, opponent: OpponentLike | None) -> Player:
    """Validate a user's `opponent` for an env with `specs`. None is random play."""
    if opponent is not None and not specs.is_game:
        raise SettingError("opponent: applies only to a two-player game, got an env with one player")
    if isinstance(opponent, (str, os.PathLike)):
        opponent = load(opponent)
    if isinstance(opponent, Agent):
        if not opponent.specs.is_compatible(specs):
            raise SettingError(
                f"opponent: expected an agent for {specs.describe()}, got one for {opponent.specs.describe()}"
            )
    elif opponent is not None and not callable(opponent):
        raise SettingError(
            f"opponent: expected an agent, a path or a function, got {type(opponent).__name__}"
        )
    return make_player(specs, opponent)


def summarize_match(games: list[EpisodeStats], capped_count: int) -> Evaluation:
    summary = summarize_episodes(games)
    wins, losses = (sum(sign * value > 0 for value in summary["returns"]) for sign in (1, -1))
    return Evaluation(
        capped=capped_count, wins=wins, draws=len(games) - wins - losses, losses=losses, **summary
    )


def parse_env_kwargs(agent: Agent, env_kwargs: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """These are never stored, so a mapping may hold any object."""
    if isinstance(env_kwargs, Mapping):
        return dict(env_kwargs)
    config = agent.config
    return parsing.parse_config(
        {"env": config.env, "policy": config.policy, "env_kwargs": env_kwargs}
    ).env_kwargs


def select_run_kwargs(config: Config, env: EnvLike) -> dict[str, Any]:
    """Return the run's `env_kwargs` that apply to `env`: none for another env, and none that `env` binds."""
    if get_env_name(env) != config.env:
        return {}
    if isinstance(env, str):
        return config.env_kwargs
    # A different lambda has the same name, and a partial's positional arguments leave its signature.
    parameters = inspect.signature(env).parameters
    has_var_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    bound_names = env.keywords if isinstance(env, partial) else {}
    return {
        name: value
        for name, value in config.env_kwargs.items()
        if name not in bound_names and (has_var_keyword or name in parameters)
    }


def make_env_factory(
    agent: Agent, env: EnvLike | None, env_kwargs: Mapping[str, Any] | str | None = None
) -> EnvFactory:
    """Return a factory for the env of the run's evaluations, or for another `env` with the same spaces."""
    if env is None:
        env = agent.config.eval_env or agent.config.env
        if isinstance(agent, LoadedAgent):
            import_stored_env_module(env, agent.source_directory)
    merged_kwargs = secrets.merge_env_kwargs(
        select_run_kwargs(agent.config, env), parse_env_kwargs(agent, env_kwargs)
    )
    secrets.check_secrets_given(merged_kwargs, merged_kwargs)
    factory = EnvFactory(env, merged_kwargs, get_observation_kinds(agent.specs))
    factory.check_specs(agent.specs)
    return factory


def run_episodes(
    agent: Agent,
    envs: BatchedEnv,
    num_episodes: int,
    seed: int,
    step_limit: int,
    on_step: Callable[[], None] | None = None,
) -> Evaluation:
    """Run exactly `num_episodes` episodes. Counting the first ones to finish would favor short episodes."""
    seeds, episodes, capped_count = derive_evaluation_seeds(seed, num_episodes), [], 0
    for start in range(0, num_episodes, envs.num_envs):
        batch_seeds = seeds[start : start + envs.num_envs]
        env_indices, batch_episodes = list(range(len(batch_seeds))), [EpisodeStats() for _ in batch_seeds]
        timesteps = envs.reset(env_indices, batch_seeds)
        state = agent.initial_state(len(batch_seeds), batch_seeds)
        for _ in range(step_limit):
            if on_step:
                on_step()
            state, _ = agent.step_timesteps(state, timesteps)
            timesteps = envs.step(env_indices, state.action.cpu().numpy())
            for env_index, timestep in zip(env_indices, timesteps, strict=True):
                batch_episodes[env_index].add_step(timestep)
            active_indices = [i for i, timestep in enumerate(timesteps) if not timestep.done]
            if len(active_indices) < len(env_indices):
                env_indices = [env_indices[i] for i in active_indices]
                timesteps = [timesteps[i] for i in active_indices]
                state = tree_index(state, active_indices)
            if not env_indices:
                break
        episodes += batch_episodes
        capped_count += len(env_indices)
    return Evaluation(capped=capped_count, **summarize_episodes(episodes))
