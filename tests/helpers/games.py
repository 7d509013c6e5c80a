"""Two-player games whose values are known."""

from typing import ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Game(AECEnv):
    """Subclasses implement `start`, `move` and `get_observation`, with players as the indices 0 and 1."""

    metadata: ClassVar = {"name": "game"}
    num_observations, num_actions = 2, 2

    def __init__(self):
        self.possible_agents = ["first", "second"]
        self.spaces = spaces.Discrete(self.num_observations), spaces.Discrete(self.num_actions)

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.agents, self.rng = list(self.possible_agents), np.random.default_rng(seed)
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos, self.agent_selection = {agent: {} for agent in self.agents}, self.agents[0]
        self.start()

    def observe(self, agent):
        return self.get_observation(self.possible_agents.index(agent))

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self._clear_rewards()
        self._cumulative_rewards[self.agent_selection] = 0
        next_player = self.move(self.possible_agents.index(self.agent_selection), action)
        self.agent_selection = self.possible_agents[next_player]
        self._deads_step_first()
        return self._accumulate_rewards()

    def finish(self, player, reward):
        self.rewards = {agent: reward * (1 if i == player else -1) for i, agent in enumerate(self.agents)}
        self.terminations = dict.fromkeys(self.agents, True)


class ExtraTurnGame(Game):
    """Both first actions lead to a last move that can win. Only action 1 keeps the turn."""

    num_observations = 3

    def start(self):
        self.state = 0

    def get_observation(self, player):
        return self.state

    def move(self, player, action):
        if self.state:
            self.finish(player, 1 if action == self.state - 1 else -1)
            return 1 - player
        self.state = 1 + action
        return player if action else 1 - player


class CoinGame(ExtraTurnGame):
    """After the first action, a coin decides both the state and whose turn it is. The mover then wins."""

    def move(self, player, action):
        if self.state:
            self.finish(player, 1 if self.state == 2 else -1)
            return 1 - player
        return super().move(player, int(self.rng.random() < 0.5))


class SecretGame(Game):
    """The first player sees a secret bit and acts. The second sees neither, and guesses the bit."""

    num_observations = 3

    def start(self):
        self.secret = int(self.rng.integers(2))

    def get_observation(self, player):
        return 2 if player else self.secret

    def move(self, player, action):
        if player:
            self.finish(player, 1 if action == self.secret else -1)
        return 1 - player


class NimGame(Game):
    """Take 1 or 2 of 5 stones. The last stone wins. The mask is in `info`, and an illegal move raises."""

    num_observations = 8

    def __init__(self, stones=5):
        super().__init__()
        self.initial_stones = stones

    def start(self):
        self.set_stones(self.initial_stones)

    def set_stones(self, stones):
        self.stones = stones
        self.infos = {agent: {"action_mask": np.int8([stones > 0, stones > 1])} for agent in self.agents}

    def get_observation(self, player):
        return self.stones

    def move(self, player, action):
        assert action < self.stones
        self.set_stones(self.stones - 1 - action)
        if not self.stones:
            self.finish(player, 1)
        return 1 - player


def play_nim_perfectly(stones, action_mask):
    return max(stones % 3 - 1, 0)


class LineGame(Game):
    """A 4 x 4 board has three stones in one row. Completing it wins, and any other move passes."""

    def __init__(self):
        super().__init__()
        self.spaces = spaces.Box(0, 1, (4, 4), np.int8), spaces.Discrete(16)

    def start(self):
        self.line, self.board = self.rng.choice(np.arange(16).reshape(4, 4)), np.zeros(16, np.int8)
        self.board[self.rng.permutation(self.line)[:3]] = 1
        self.move_count = 0

    def get_observation(self, player):
        return self.board.reshape(4, 4).copy()

    def move(self, player, action):
        self.board[action] = 1
        self.move_count += 1
        if (has_won := self.board[self.line].all()) or self.move_count == 2:
            self.finish(player, int(has_won))
        return 1 - player
