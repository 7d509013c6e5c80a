"""Learning with sentinel observations, large offsets and outlier rewards."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers.loops import compute_unscaled_value, make_agent, train_loop
from helpers.probe_envs import TabularMDPEnv


class NoisySensorEnv(gym.Env):
    """Action 1 earns 1 if the first reading is above `offset`, and action 0 if it is below."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, offset=0.0, sentinel=None):
        self.offset, self.sentinel = offset, sentinel

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode_step = 0
        return self.sample_observation(), {}

    def step(self, action):
        self.episode_step += 1
        reward = float(action == (self.reading > 0))
        return self.sample_observation(), reward, False, self.episode_step == 5, {}

    def sample_observation(self):
        self.reading = self.np_random.normal()
        observation = self.offset + np.array([self.reading, self.np_random.normal()])
        if self.sentinel:
            observation[self.np_random.random(2) < 0.1] = self.sentinel
        return observation


@pytest.mark.parametrize(("offset", "sentinel"), [(0, 1e30), (1.8e9, -9999)])
def test_sensor_is_learned_despite_sentinels_and_offset(policy, offset, sentinel):
    agent = make_agent(train_loop(lambda: NoisySensorEnv(offset, sentinel), policy, 1200))
    readings = [-1, 1, 1, -1, -0.7, 0.7]
    actions = [agent.act(offset + np.array([reading, 0.0])) for reading in readings]
    assert actions == [reading > 0 for reading in readings]


@pytest.mark.usefixtures("training_seed")
def test_small_rewards_are_learned_where_an_outlier_is_unreachable(policy):
    # State 0 leads at random to the outlier in state 3, or to two decisions that are each worth 1.
    transitions = [
        [[(0, 1)] * 9 + [(0, 3)]] * 2,
        [[(0, 2)], [(1, 2)]],
        [[(1, None)], [(0, None)]],
        [[(1e6, None)]] * 2,
    ]
    loop = train_loop(lambda: TabularMDPEnv(transitions), policy, 1200)
    agent = make_agent(loop)
    assert [agent.act(state) for state in range(3)][1:] == [1, 0]
    assert compute_unscaled_value(loop, 0, 1) < 100  # The true value is 2, and that of state 0 is 1e5.
    assert compute_unscaled_value(loop, 0, 3) == pytest.approx(1e6, rel=0.2)


@pytest.mark.parametrize(("outlier", "common_reward", "optimal_action"), [(1e6, 0, 1), (-1e6, 2, 0)])
def test_rare_outlier_reward_counts_by_its_expectation(policy, outlier, common_reward, optimal_action):
    transitions = [[[(1, None)], [(common_reward, None)] * 19 + [(outlier, None)]]]
    loop = train_loop(lambda: TabularMDPEnv(transitions), policy, 1000, rollout_steps=25)
    assert make_agent(loop).act(0) == optimal_action
