"""One-step envs with nested and integer actions. Each shows one of two contexts, and validates the action."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class TwoContextEnv(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context = int(self.np_random.integers(2))
        return np.float32([self.context]), self.get_info()

    def step(self, action):
        assert self.action_space.contains(action), (
            f"expected an action in {self.action_space}, got {action!r}"
        )
        self.last_action = action
        return np.float32([self.context]), float(self.compute_reward(action)), True, False, {}

    def get_info(self):
        return {}


class HybridBanditEnv(TwoContextEnv):
    """Each of three action leaves earns 1 if it suits the context. With masks, valve 7 is illegal."""

    action_space = spaces.Dict(
        valve=spaces.Discrete(3, start=5), dose=spaces.Tuple([spaces.Box(0, 4, (1,)), spaces.MultiBinary(1)])
    )

    def __init__(self, use_masks=False):
        self.use_masks = use_masks

    def get_info(self):
        return {"action_mask": {"valve": np.int8([1, 1, 0])}} if self.use_masks else {}

    def compute_reward(self, action):
        assert not (self.use_masks and action["valve"] == 7), "illegal valve 7"
        (amount,), (flag,) = action["dose"]
        is_amount_correct = amount > 2.5 if self.context else amount < 1.5
        return sum(map(int, [action["valve"] == 5 + self.context, flag != self.context, is_amount_correct]))


class OrderQuantityEnv(TwoContextEnv):
    """The reward is 1 within `tolerance` of `high` / 3 in context 0, and of twice that in context 1."""

    def __init__(self, high, tolerance):
        self.action_space, self.high, self.tolerance = spaces.Box(0, high, (1,), np.int32), high, tolerance

    def compute_reward(self, action):
        return abs(action[0] - (1 + self.context) * self.high // 3) <= self.tolerance
