"""A small image env with known object positions, and a training loop that detects its landmarks."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from helpers.loops import make_loop_from_factory
from helpers.runs import make_tiny_config

from latentzero.core.specs import ObservationSpec
from latentzero.envs.factory import EnvFactory

FRAME_SIZE = 24


class BouncingBallEnv(gym.Env):
    """A one-pixel ball bounces below a scoreboard, and the actions move a paddle.

    Observations are stacks of four frames, as in Atari. `has_scored` adds a static mark to the scoreboard.
    """

    observation_space = spaces.Box(0, 255, (4, FRAME_SIZE, FRAME_SIZE), np.uint8)
    action_space = spaces.Discrete(3)

    def __init__(self, episode_length=30, has_scored=False):
        self.episode_length, self.has_scored = episode_length, has_scored

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball, self.paddle = self.np_random.integers(6, 18, 2), self.np_random.integers(20)
        self.velocity, self.episode_step = self.np_random.choice([-1, 1], 2), 0
        self.frames = np.zeros((4, FRAME_SIZE, FRAME_SIZE), np.uint8)
        return self.render_frames(), {}

    def step(self, action):
        next_ball = self.ball + self.velocity
        self.velocity *= np.where((next_ball < 5) | (next_ball > 19), -1, 1)
        self.ball, self.episode_step = self.ball + self.velocity, self.episode_step + 1
        self.paddle = np.clip(self.paddle + 2 * (action - 1), 0, 20)
        return self.render_frames(), 0.0, False, self.episode_step == self.episode_length, {}

    def render_frames(self):
        """Append the current frame to the stack and return the stack."""
        frame = np.full((FRAME_SIZE, FRAME_SIZE), 60, np.uint8)
        frame[:3, 2:8:2] = frame[3] = frame[tuple(self.ball)] = 230
        frame[:3, 16] = 230 if self.has_scored else 60
        frame[22, self.paddle : self.paddle + 4] = 140
        self.frames = np.concatenate([self.frames[1:], frame[None]])
        return self.frames


def make_landmark_loop(policy="unizero_ppo", episode_length=30, **overrides):
    """Return a tiny loop on `BouncingBallEnv` that fits its landmark detector after 16 env steps."""
    # A stored spec, because some tests replace the frames with ones that no probe would recognize.
    spec = ObservationSpec((), "image", BouncingBallEnv.observation_space.shape, "uint8", is_frame_stack=True)
    factory = EnvFactory(BouncingBallEnv, {"episode_length": episode_length}, {"observation": spec})
    defaults = {"env": "BouncingBall", "max_env_step": 10**6}
    defaults |= {"landmarks.count": 6, "landmarks.start": 16, "landmarks.updates": 4}
    return make_loop_from_factory(factory, make_tiny_config(policy, **defaults | overrides))
