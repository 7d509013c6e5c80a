"""Envs and overrides with which keypoints are fitted in a fraction of a second."""

import contextlib
from unittest import mock

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from latentzero.model.keypoints import fitting, updater


@contextlib.contextmanager
def use_short_fits():
    """Fit at env steps 16, 32, 64 and so on, with few frames and updates."""
    with (
        mock.patch.object(updater.KeypointUpdater, "start_step", 16),
        mock.patch.multiple(fitting, UPDATE_COUNT=4, FRAME_COUNT=32),
    ):
        yield


class TwoCameraEnv(gym.Env):
    """A dot on a random walk in two images of different formats, beside a vector and a categorical."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (17, 20, 3), np.uint8),
        column=spaces.Discrete(17),
        depth=spaces.Box(0, 1, (16, 16), np.float32),
        row=spaces.Box(0, 16, (1,), np.float32),
    )

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.integers(4, 12, 2)
        return self._draw_observation(), {}

    def step(self, action):
        self.position += self.np_random.integers(-1, 2, 2)
        terminated = bool((abs(self.position - 8) > 5).any())
        return self._draw_observation(), float(self.position[0]), terminated, False, {}

    def _draw_observation(self):
        (row, column), depth = self.position, np.zeros((16, 16), np.float32)
        camera = np.zeros((17, 20, 3), np.uint8)
        camera[row : row + 2, column : column + 2], depth[column, row] = (200, 0, 50), 1
        return {"camera": camera, "column": column, "depth": depth, "row": np.float32([row])}
