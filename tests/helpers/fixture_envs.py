"""The envs and settings of the runs in `tests/fixtures`. Changing an env invalidates their actions."""

from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from helpers import envs  # noqa: F401 (registers Masked-v0)

import latentzero

RECORDED_STEP_COUNT = 48


class RandomObservationEnv(gym.Env):
    """Five-step episodes of random observations. The reward depends on the action and the step."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_step = 0
        return self.sample_observation(self.observation_space), {}

    def step(self, action):
        self.episode_step += 1
        reward = float(np.cos(np.sum(action) + self.episode_step))
        return self.sample_observation(self.observation_space), reward, self.episode_step == 5, False, {}

    def sample_observation(self, space):
        """Independent of `space.sample`, whose random stream may change between Gymnasium releases."""
        match space:
            case spaces.Dict():
                return {key: self.sample_observation(space[key]) for key in sorted(space.spaces)}
            case spaces.Tuple():
                return tuple(map(self.sample_observation, space.spaces))
            case spaces.Discrete():
                return int(space.start + self.np_random.integers(space.n))
            case spaces.MultiBinary():
                return self.np_random.integers(2, size=space.shape).astype(space.dtype)
            case spaces.Text():
                return "text"
        return self.np_random.uniform(space.low, space.high).astype(space.dtype)


VECTOR = spaces.Box(-1, 3, (3,))
SPACES = {
    "FixtureVector-v0": (VECTOR, spaces.Discrete(3)),
    "FixtureNested-v0": (
        spaces.Dict(
            name=spaces.Text(8),
            pair=spaces.Tuple([spaces.Discrete(5, start=-2), spaces.MultiBinary(2)]),
            position=VECTOR,
        ),
        spaces.MultiDiscrete([2, 3]),
    ),
    "FixtureImage-v0": (spaces.Box(0, 255, (12, 12, 1), np.uint8), spaces.Discrete(3)),
    "FixtureBox-v0": (VECTOR, spaces.Box(np.float32([-2, 0]), np.float32([1, np.inf]))),
}
for env_id, (observation_space, action_space) in SPACES.items():
    kwargs = {"observation_space": observation_space, "action_space": action_space}
    gym.register(env_id, RandomObservationEnv, kwargs=kwargs)


def make_custom_encoder():
    """Its parameters are registered out of alphabetical order, as files do not keep their order."""
    torch.manual_seed(0)
    encoder = torch.nn.Sequential()
    encoder.add_module("stem", torch.nn.Linear(3, 3))
    encoder.add_module("head", torch.nn.Linear(3, 3))
    return encoder


class Case(NamedTuple):
    env_id: str
    policy: str
    overrides: dict
    make_encoder: Callable = lambda: None


# Large learning rates give an agent whose actions depend on its observations after only two iterations.
SHARED_OVERRIDES = {
    "max_env_step": 32,
    "learning_rate": 0.1,
    "model.learning_rate": 0.05,
    "model.width": 4,
    "model.heads": 2,
    "model.hidden": 6,
    "replay.capacity": 64,
}
LANDMARK_OVERRIDES = {
    "n_envs": 1,
    "rollout_steps": 16,
    "max_env_step": 48,
    "landmarks.count": 2,
    "landmarks.start": 24,
    "landmarks.updates": 4,
    "model.channels": 2,
}
MASKED_OVERRIDES = {"checkpoint_every": 16, "replay.priority_exponent": 0.5}
CASES = {
    "vector": Case("FixtureVector-v0", "unizero_ppo", {"model.layers": 2}),
    "nested": Case("FixtureNested-v0", "unizero", {"model.value_weight": 0}),
    "image": Case("FixtureImage-v0", "unizero_ppo", {"model.channels": 2}),
    "box-unizero_ppo": Case("FixtureBox-v0", "unizero_ppo", {}),
    "box-unizero": Case("FixtureBox-v0", "unizero", {}),
    "custom-encoder": Case("FixtureVector-v0", "unizero_ppo", {}, make_custom_encoder),
    "landmarks": Case("PongNoFrameskip-v4", "unizero_ppo", LANDMARK_OVERRIDES),
    # In format 1, these two have other settings (see their config.toml) and no expected.json.
    "masked-unizero_ppo": Case("Masked-v0", "unizero_ppo", MASKED_OVERRIDES),
    "masked-unizero": Case("Masked-v0", "unizero", MASKED_OVERRIDES),
}


def record_actions(agent, env_id):
    """The actions that `agent` takes in the first `RECORDED_STEP_COUNT` steps from seed 0."""
    env, actions = latentzero.make_env(env_id), []
    observation, info = env.reset(seed=0)
    agent.reset()
    for _ in range(RECORDED_STEP_COUNT):
        action = agent.act(observation, info.get("action_mask"))
        actions.append(np.asarray(action).tolist())
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            observation, info = env.reset()
            agent.reset()
    return actions
