"""Small general-purpose test envs. Importing this module registers Walk-v0 and Masked-v0."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class RandomWalkEnv(gym.Env):
    """A noisy 1-D walk whose reward is its position plus `bonus`.

    Episodes terminate or are truncated after 2 to 7 steps.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, bonus=0.0):
        self.bonus = bonus

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.episode_step = self.np_random.uniform(-0.5, 0.5), 0
        return self.get_observation(), {}

    def step(self, action):
        self.position += 0.4 * (action - 1) + 0.1 * self.np_random.normal()
        self.episode_step += 1
        terminated = self.episode_step > 1 and abs(self.position) > 1
        return self.get_observation(), self.position + self.bonus, terminated, self.episode_step == 7, {}

    def get_observation(self):
        return np.array([self.position, self.episode_step], np.float32)


class ContextualBanditEnv(gym.Env):
    """One-step episodes that show one of two `contexts`. The reward is 1 if the action is its index."""

    action_space = spaces.Discrete(2)

    def __init__(self, observation_space, contexts):
        self.observation_space, self.contexts = observation_space, contexts

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context_index = int(self.np_random.integers(2))
        return self.contexts[self.context_index], {}

    def step(self, action):
        return self.contexts[self.context_index], float(action == self.context_index), True, False, {}


class ActionValidatingEnv(gym.Env):
    """Three-step episodes that assert the bounds, dtype and shape of each action."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_step = 0
        return self.get_observation(), {}

    def step(self, action):
        space = self.action_space
        assert space.contains(action), f"expected an action in {space}, got {action!r}"
        if not isinstance(space, spaces.Discrete):
            assert (action.dtype, action.shape) == (space.dtype, space.shape)
        self.episode_step += 1
        reward = float(np.tanh(np.sum(action, dtype=float)))
        return self.get_observation(), reward, self.episode_step == 3, False, {}

    def get_observation(self):
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)


class ActionMaskEnv(gym.Env):
    """Two of five actions are legal at each step, and an illegal action raises.

    `source` selects how the mask is exposed: "info", "observation" or "method".
    """

    action_space = spaces.Discrete(5, start=-2)

    def __init__(self, source="info"):
        self.source, self.observation_space = source, spaces.Discrete(5)
        if source == "observation":
            # Stored agent files hold the key "age" in their specs.
            self.observation_space = spaces.Dict(age=spaces.Discrete(5), action_mask=spaces.MultiBinary(5))
        if source == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_step = 0
        return self.sample_observation_and_info()

    def step(self, action):
        assert self.mask[action + 2], f"illegal action {action}"
        self.episode_step += 1
        observation, info = self.sample_observation_and_info()
        return observation, float(action), self.episode_step == 4, False, info

    def sample_observation_and_info(self):
        self.mask = np.zeros(5, np.int8)
        if self.episode_step < 4:  # The terminal state has no legal action.
            self.mask[self.np_random.choice(5, 2, replace=False)] = 1
        if self.source == "observation":
            return {"age": self.episode_step, "action_mask": self.mask}, {}
        return self.episode_step, {"action_mask": self.mask} if self.source == "info" else {}


gym.register("Walk-v0", RandomWalkEnv)
gym.register("Masked-v0", ActionMaskEnv)
