"""Matches between two players of a game."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from latentzero.core.errors import SettingError
from latentzero.core.seeding import derive_evaluation_seeds
from latentzero.core.specs import EnvSpecs
from latentzero.envs.episode_stats import EpisodeStats
from latentzero.envs.probe import sample_action
from latentzero.envs.shared_rngs import seed_global_rngs
from latentzero.envs.sync import call_env
from latentzero.envs.timestep import BatchedEnv, TimeStep
from latentzero.inference.agent import Agent

# Maps a batch of time steps, and the random generator of each one's game, to actions [B, action_dim].
Player = Callable[[list[TimeStep], list[random.Random]], np.ndarray]
# A user's player: maps the env's observation and the flat action mask, or None, to the env's action.
MoveFunction = Callable[[Any, np.ndarray | None], Any]


def make_player(specs: EnvSpecs, source: Agent | MoveFunction | None) -> Player:
    """None plays uniformly random legal moves."""
    if source is None:
        return partial(_select_random_actions, specs)
    if isinstance(source, Agent):
        return partial(_select_agent_actions, source)
    return partial(_select_function_actions, specs, source)


def _select_random_actions(
    specs: EnvSpecs, timesteps: list[TimeStep], rngs: list[random.Random]
) -> np.ndarray:
    pairs = zip(timesteps, rngs, strict=True)
    return np.array([sample_action(specs, timestep.action_mask, rng) for timestep, rng in pairs])


def _select_agent_actions(agent: Agent, timesteps: list[TimeStep], rngs: list[random.Random]) -> np.ndarray:
    """In a game, the context is the current observation, so no state carries over between turns."""
    state = agent.initial_state(len(timesteps), [rng.getrandbits(31) for rng in rngs])
    return agent.step_timesteps(state, timesteps)[0].action.cpu().numpy()


def _select_function_actions(
    specs: EnvSpecs, function: MoveFunction, timesteps: list[TimeStep], rngs: list[random.Random]
) -> np.ndarray:
    actions = []
    for timestep, rng in zip(timesteps, rngs, strict=True):
        assert timestep.turn
        mask = None if timestep.action_mask is None else timestep.action_mask.copy()
        with seed_global_rngs(rng.getrandbits(31)):  # Its draws are repeatable, and do not affect training.
            env_action = call_env("the opponent", function, timestep.turn.env_observation, mask)
        try:
            actions.append(parse_move(specs, env_action, timestep.action_mask))
        except ValueError as error:
            raise SettingError(f"opponent: {error}") from None
    return np.array(actions)


def parse_move(specs: EnvSpecs, env_action: Any, action_mask: np.ndarray | None) -> np.ndarray:
    """Return the model's form of `env_action`. Raise ValueError if it is invalid or illegal."""
    action, offsets = specs.actions.from_env_action(env_action), specs.actions.offsets
    if action_mask is not None and not action_mask[offsets + action[: len(offsets)].astype(int)].all():
        raise ValueError(f"expected an action that the mask allows, got {env_action!r}")
    return action


def play_match(
    player: Player,
    opponent: Player,
    envs: BatchedEnv,
    num_games: int,
    seed: int,
    step_limit: int,
    on_step: Callable[[], None] | None = None,
    max_opening_moves: int = 0,
) -> tuple[list[EpisodeStats], int]:
    """Return each game with the return of `player`, and the number of games that reached `step_limit`.

    `player` has seat `i % 2` in game i. Games 2k and 2k + 1 share their seed and their opening of up to
    `max_opening_moves` random moves, without which two deterministic players would repeat one game.
    """
    pair_seeds = derive_evaluation_seeds(seed, (num_games + 1) // 2)
    players = [player, opponent, make_player(envs.specs, None)]
    games, capped_count = [EpisodeStats() for _ in range(num_games)], 0

    def get_player_index(game_index: int, timestep: TimeStep) -> int:
        assert timestep.turn
        is_opening = games[game_index].length < (game_index // 2) % (max_opening_moves + 1)
        return 2 if is_opening else (timestep.turn.player + game_index) % 2

    for start in range(0, num_games, envs.num_envs):
        seeds = [pair_seeds[index // 2] for index in range(start, min(start + envs.num_envs, num_games))]
        rngs = [random.Random(game_seed) for game_seed in seeds]
        timesteps = dict(enumerate(envs.reset(range(len(seeds)), seeds)))  # by env index, of unfinished games
        for _ in range(step_limit):
            if on_step:
                on_step()
            movers = {index: get_player_index(start + index, one) for index, one in timesteps.items()}
            for player_index in sorted(set(movers.values())):
                indices = [index for index, mover in movers.items() if mover == player_index]
                actions = players[player_index]([timesteps[i] for i in indices], [rngs[i] for i in indices])
                for index, timestep in zip(indices, envs.step(indices, actions), strict=True):
                    games[start + index].add_step(timestep)
                    timesteps[index] = timestep
            if not (timesteps := {index: one for index, one in timesteps.items() if not one.done}):
                break
        capped_count += len(timesteps)
    for game in games[1::2]:
        game.episode_return = 0.0 - game.episode_return
    return games, capped_count
