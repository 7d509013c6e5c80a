"""Two-player, turn-based, zero-sum PettingZoo envs, adapted to one sequence of moves."""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from latentzero.core.errors import SettingError
from latentzero.envs.timestep import TimeStep, Turn, parse_reward

# PettingZoo's names for the functions that make an env.
GAME_FUNCTION_NAMES = ("env", "raw_env", "parallel_env")
ZERO_SUM_TOLERANCE = 1e-5  # relative to the sum of a game's absolute rewards
SUPPORTED_GAMES = "Self-play supports two-player, turn-based, zero-sum PettingZoo AEC envs."


def is_aec_class(value: Any) -> bool:
    """PettingZoo is optional, so its base class is recognized by a method."""
    return isinstance(value, type) and hasattr(value, "agent_iter")


def find_game_function(env_id: str) -> Callable[..., Any] | None:
    """Return the function or AEC class that `module:name` names, if the module has been imported.

    An id may come from someone else's agent file, so no other callable is accepted.
    """
    module_name, _, name = env_id.rpartition(":")
    value = vars(sys.modules[module_name]).get(name) if module_name in sys.modules else None
    return value if is_aec_class(value) or (name in GAME_FUNCTION_NAMES and callable(value)) else None


def adapt_game(env: Any) -> Any:
    """Return a `GameEnv` for a PettingZoo AEC env, and a single-agent env unchanged."""
    if is_aec_class(type(env)):
        return GameEnv(env)
    if not isinstance(env, gym.Env) and hasattr(env, "possible_agents"):
        raise SettingError(
            f"env: expected an AEC env, got the parallel env {env}, whose agents act simultaneously. "
            + SUPPORTED_GAMES
        )
    return env


def _check_players(game: Any) -> None:
    players = getattr(game, "possible_agents", [])
    if len(players) != 2:
        raise SettingError(
            f"env: expected 2 players in possible_agents, got {len(players)}. {SUPPORTED_GAMES}"
        )
    for name in ("observation_space", "action_space"):
        first, second = map(getattr(game, name), players)
        if first != second:
            raise SettingError(
                f"env: one network plays both sides, so expected the same {name} for both players, "
                f"got {first} for {players[0]} and {second} for {players[1]}"
            )


class GameEnv(gym.Env):
    """Each step returns the reward of the player who moved, and the observation of the player to move."""

    def __init__(self, game: Any) -> None:
        _check_players(game)
        self.game, self.players = game, list(game.possible_agents)
        self.observation_space = game.observation_space(self.players[0])
        self.action_space = game.action_space(self.players[0])
        self.metadata = getattr(game, "metadata", {})
        self.render_mode = getattr(game.unwrapped, "render_mode", None)

    @property
    def unwrapped(self) -> Any:
        return self.game.unwrapped

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.game.reset(seed=seed)
        self.returns, self.reward_magnitude = [0.0, 0.0], 0.0
        observation, info = self._observe()
        self.previous_player = self.player
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        game, mover = self.game, self.player
        self.previous_player = mover
        game.step(action)
        rewards = [parse_reward(game.rewards.get(name, 0)) for name in self.players]
        self.returns = [total + reward for total, reward in zip(self.returns, rewards, strict=True)]
        self.reward_magnitude += sum(map(abs, rewards))
        if done := all(map(self._has_finished, self.players)):
            self._check_zero_sum()
        elif self._has_finished(game.agent_selection):
            game.step(None)  # PettingZoo removes a finished player in a step of its own.
        terminated = done and all(game.terminations.values())
        observation, info = self._observe()
        # Only the totals must be opposite. Half the difference keeps them, and is zero-sum at each step.
        return (
            observation,
            (rewards[mover] - rewards[1 - mover]) / 2,
            terminated,
            done and not terminated,
            info,
        )

    def add_turn(self, timestep: TimeStep) -> TimeStep:
        """Complete the `timestep` that was parsed from the latest reset or step."""
        return timestep._replace(
            raw_reward=0.0 - timestep.raw_reward if self.previous_player else timestep.raw_reward,
            turn=Turn(self.player, self.player != self.previous_player, self.observation),
        )

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        name = self.game.agent_selection
        self.player, self.observation = self.players.index(name), self.game.observe(name)
        return self.observation, self.game.infos.get(name, {})

    def _has_finished(self, name: Any) -> bool:
        return bool(self.game.terminations.get(name, True) or self.game.truncations.get(name, True))

    def _check_zero_sum(self) -> None:
        if abs(sum(self.returns)) > ZERO_SUM_TOLERANCE * self.reward_magnitude:
            raise SettingError(
                f"env: expected a zero-sum game, got the returns {self.returns[0]:g} for {self.players[0]} "
                f"and {self.returns[1]:g} for {self.players[1]}. {SUPPORTED_GAMES}"
            )

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()
