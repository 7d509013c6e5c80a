"""Agents with random weights, for each kind of space."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from helpers.loops import make_agent, make_tiny_loop

NESTED_OBSERVATION_SPACE = spaces.Dict(
    image=spaces.Box(0, 255, (12, 12, 3), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (), np.float64)]),
    flags=spaces.MultiBinary(3),
)
HYBRID_ACTION_SPACE = spaces.Dict(
    valve=spaces.Discrete(3, start=1),
    pair=spaces.Tuple([spaces.Box(-2, 2, (2,)), spaces.Box(0, 5000, (1,), np.int64)]),
    gear=spaces.Box(-1, 1, (2,), np.int32),
)
SPACE_PAIRS = {
    "Discrete": (spaces.Discrete(9, start=4), spaces.Discrete(5, start=-2)),
    "MultiDiscrete": (
        NESTED_OBSERVATION_SPACE,
        spaces.MultiDiscrete([[2, 9], [3, 2]], np.int32, start=[[1, -1], [0, 5]]),
    ),
    "MultiBinary": (spaces.Box(0, 1, (2, 16, 16)), spaces.MultiBinary(3)),
    "Box": (
        spaces.Box(-9, 9, (3,)),
        spaces.Box(np.float32([-0.1, 2, -np.inf, -np.inf]), np.float32([3, np.inf, 1, np.inf])),
    ),
    "hybrid": (spaces.Box(-9, 9, (1,), np.float64), HYBRID_ACTION_SPACE),
}


class RandomObservationEnv(gym.Env):
    def __init__(self, observation_space, action_space):
        # A space holds a generator, which instances must not share.
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def make_random_agent(observation_space, action_space, action_rule="greedy", policy="unizero_ppo"):
    """Briefly trained weights ignore the context, so they would not expose errors in the agent's state."""
    env_fn = partial(RandomObservationEnv, observation_space, action_space)
    agent = make_agent(make_tiny_loop(env_fn, policy, **{"model.layers": 2}))
    agent.action_rule, generator = action_rule, torch.Generator().manual_seed(0)
    for weight in agent.model.requires_grad_(False).parameters():
        std = weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.1
        weight.copy_(torch.randn(weight.shape, generator=generator) * std)
    return agent


def assert_actions_close(action_space, actual, expected):
    assert action_space.contains(actual)
    np.testing.assert_allclose(
        *(spaces.flatten(action_space, action) for action in (actual, expected)), atol=1e-3
    )
