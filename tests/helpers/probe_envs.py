"""Probe envs: tasks whose optimal policy or value function is known in closed form."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class TabularMDPEnv(gym.Env):
    """A finite MDP that starts in state 0.

    `transitions[state][action]` lists equally likely (reward, next_state) pairs, and a next_state of None
    terminates the episode. The state is observed as a Discrete, or as a Box if `use_box_observation`.
    """

    def __init__(self, transitions, time_limit=None, use_box_observation=False):
        self.transitions, self.time_limit = transitions, time_limit
        self.use_box_observation = use_box_observation
        state_count = len(transitions)
        self.observation_space = (
            spaces.Box(0, state_count, (1,)) if use_box_observation else spaces.Discrete(state_count)
        )
        self.action_space = spaces.Discrete(len(transitions[0]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.episode_step = 0
        return self.get_observation(), {}

    def step(self, action):
        outcomes = self.transitions[self.state][action]
        reward, next_state = outcomes[self.np_random.integers(len(outcomes))]
        terminated = next_state is None
        if not terminated:
            self.state = next_state
        self.episode_step += 1
        return self.get_observation(), reward, terminated, self.episode_step == self.time_limit, {}

    def get_observation(self):
        return np.array([self.state], np.float32) if self.use_box_observation else self.state


class StepCounterEnv(gym.Env):
    """Observes (episode index, episode step), and the reward is `episode index + episode step / 100`.

    Episode lengths cycle through `episode_lengths`. Even episodes terminate and odd ones are truncated.
    """

    observation_space = spaces.Box(0, np.inf, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, episode_lengths):
        self.episode_lengths, self.episode_index = episode_lengths, -1

    def reset(self, *, seed=None, options=None):
        self.episode_index, self.episode_step = self.episode_index + 1, 0
        return np.array([self.episode_index, 0], np.float32), {}

    def step(self, action):
        self.episode_step += 1
        done = self.episode_step == self.episode_lengths[self.episode_index % len(self.episode_lengths)]
        terminated = done and self.episode_index % 2 == 0
        observation = np.array([self.episode_index, self.episode_step], np.float32)
        reward = self.episode_index + self.episode_step / 100
        return observation, reward, terminated, done and not terminated, {}


class BanditEnv(gym.Env):
    """One-step episodes whose reward is `reward_fn(action)`."""

    observation_space = spaces.Discrete(1)

    def __init__(self, action_space, reward_fn, action_mask=None):
        self.action_space, self.reward_fn = action_space, reward_fn
        self.info = {} if action_mask is None else {"action_mask": action_mask}

    def reset(self, *, seed=None, options=None):
        return 0, self.info

    def step(self, action):
        return 0, float(self.reward_fn(action)), True, False, {}


class DelayedRecallEnv(gym.Env):
    """Observes a cue (0 or 1), then the constant 2. The third action earns 0.02 if it equals the cue."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.episode_step = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.episode_step += 1
        terminated = self.episode_step == 3
        return 2, 0.02 * (terminated and action == self.cue), terminated, False, {}
