"""`play`: a game between a person in the terminal and an agent."""

import json
import os
import secrets
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from latentzero.config.secrets import redact_errors
from latentzero.core.errors import SettingError
from latentzero.core.specs import MASK_KEY, EnvSpecs
from latentzero.envs.factory import EnvLike
from latentzero.envs.game import GameEnv
from latentzero.envs.timestep import TimeStep
from latentzero.inference.agent import Agent
from latentzero.inference.agent_file import load
from latentzero.inference.evaluation import make_env_factory, parse_env_kwargs
from latentzero.inference.matches import parse_move

PLANE_SYMBOLS = "XO"  # of a board's first and second plane
MAX_LISTED_ACTIONS = 100


def play(
    agent: Agent | str | os.PathLike[str],
    env: EnvLike | None = None,
    *,
    env_kwargs: Mapping[str, Any] | str | None = None,
    seat: int = 0,
    seed: int | None = None,
) -> float | None:
    """Play one game against an agent in the terminal. Return your return, or None if you quit.

    Args:
        agent: An agent, an agent file or a run directory.
        env: As for `evaluate`.
        env_kwargs: As for `evaluate`. With `render_mode` "ansi", the env's text replaces your observation.
        seat: Your index in the env's `possible_agents`: 0 or 1.
        seed: The seed of the game. Default: a random one.
    """
    agent = agent if isinstance(agent, Agent) else load(agent)
    if not agent.specs.is_game:
        raise SettingError(f"play: expected an agent for a two-player game, got one for {agent.config.env}")
    if seat not in (0, 1):
        raise SettingError(f"seat: expected 0 or 1, got {seat!r}")
    if seed is not None and seed < 0:
        raise SettingError(f"seed: expected an integer of at least 0, got {seed}")
    seed = secrets.randbits(31) if seed is None else seed
    with redact_errors(parse_env_kwargs(agent, env_kwargs)), redact_errors(agent.config.env_kwargs):
        factory = make_env_factory(agent, env, env_kwargs)
        game = factory.make()
        with closing(factory.adapt([game])) as envs:
            print(f"You are {game.players[seat]}. Enter an action on each of your turns, or q to quit.")
            (timestep,), state, total = envs.reset([0], [seed]), agent.initial_state(1, [seed]), 0.0
            while not timestep.done:
                if game.player == seat:
                    _print_position(game, seat, timestep.action_mask)
                    if (action := _read_action(agent.specs, timestep)) is None:
                        return None
                else:
                    state, _ = agent.step_timesteps(state, [timestep])
                    action = state.action[0].cpu().numpy()
                (timestep,) = envs.step([0], action[None])
                total += -timestep.raw_reward if seat else timestep.raw_reward
            _print_position(game, seat, None)
    print(
        "You win." if total > 0 else "The agent wins." if total < 0 else "Draw.", f"Your return is {total:g}."
    )
    return total


def _print_position(game: GameEnv, seat: int, action_mask: np.ndarray | None) -> None:
    """Print only what `seat` observes. The agent's move may be a secret."""
    if game.render_mode == "ansi":
        print(f"\n{game.render()}")
    else:
        print(f"\n{format_observation(game.game.observe(game.players[seat]), action_mask)}")


def format_observation(observation: Any, action_mask: np.ndarray | None) -> str:
    if isinstance(observation, Mapping):
        texts = {
            key: format_observation(value, action_mask)
            for key, value in observation.items()
            if key != MASK_KEY
        }
        return "\n".join(text if len(texts) == 1 else f"{key}:\n{text}" for key, text in texts.items())
    is_board = isinstance(observation, np.ndarray) and observation.shape[2:] == (len(PLANE_SYMBOLS),)
    if is_board and np.isin(observation, (0, 1)).all() and observation.sum(2).max() <= 1:
        return _format_board(observation, action_mask)
    return str(observation)


def _format_board(planes: np.ndarray, action_mask: np.ndarray | None) -> str:
    """Draw one-hot planes [rows, columns, 2], with the actions if they are evidently cells or columns."""
    is_empty = ~planes.any(2)
    cells = np.where(is_empty, ".", np.array(list(PLANE_SYMBOLS))[planes.argmax(2)])
    if action_mask is not None and np.array_equal(action_mask, is_empty.ravel()):
        cells = np.where(is_empty, np.arange(cells.size).reshape(cells.shape).astype(str), cells)
    elif action_mask is not None and np.array_equal(action_mask, is_empty.any(0)):
        cells = np.vstack([cells, np.arange(cells.shape[1]).astype(str)])
    width = max(map(len, cells.flat))
    return "\n".join(" ".join(cell.rjust(width) for cell in row) for row in cells)


def _read_action(specs: EnvSpecs, timestep: TimeStep) -> np.ndarray | None:
    """Prompt until the input is a legal action in JSON. Return None if the person quits."""
    actions, mask = specs.actions, timestep.action_mask
    choices = actions.describe()
    if actions.action_dim == 1 and actions.has_discrete:
        indices = np.arange(actions.discrete_sizes[0]) if mask is None else np.flatnonzero(mask)
        if len(indices) <= MAX_LISTED_ACTIONS:
            choices = " ".join(str(actions.to_env_action(np.array([index]))) for index in indices)
    while True:
        try:
            if (text := input(f"Your action ({choices}): ").strip()) == "q":
                return None
            return parse_move(specs, json.loads(text), mask)
        except EOFError:
            return None
        except json.JSONDecodeError:
            print(f"Expected an action or q, got {text!r}.")
        except ValueError as error:
            print(f"Invalid action: {error}.")
