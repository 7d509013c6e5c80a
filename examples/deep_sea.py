"""DeepSea, a test of exploration (Osband et al., "Behaviour Suite for Reinforcement Learning", 2020).

    latentzero train examples.deep_sea:DeepSea-v0 --policy unizero_ppo

The agent starts in the top left cell of a grid, and descends one row in each step, to the left or the right.
A move to the right has a small cost. Only moving right in every step earns the reward of 1, so the optimal
return is 0.99, and a uniformly random policy finds it in one of 2 ** size episodes.
"""

import gymnasium as gym
import numpy as np


class DeepSea(gym.Env):
    """`mapping_seed` determines which action moves right in each cell. It is the same in all episodes."""

    def __init__(self, size: int = 16, mapping_seed: int = 0) -> None:
        self.size = size
        self.right_actions = np.random.default_rng(mapping_seed).integers(2, size=(size, size))
        self.observation_space = gym.spaces.Box(0, 1, (size, size), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.column = 0
        return self._get_observation(), {}

    def step(self, action):
        moves_right = bool(action == self.right_actions[self.row, self.column])
        is_success = moves_right and self.column == self.size - 1
        reward = is_success - moves_right * 0.01 / self.size
        self.row += 1
        self.column = self.column + 1 if moves_right else max(self.column - 1, 0)
        return self._get_observation(), reward, self.row == self.size, False, {"is_success": is_success}

    def _get_observation(self) -> np.ndarray:
        """Return the one-hot position, which is all zeros after the last step."""
        grid = np.zeros((self.size, self.size), np.float32)
        if self.row < self.size:
            grid[self.row, self.column] = 1
        return grid


gym.register("DeepSea-v0", DeepSea)
