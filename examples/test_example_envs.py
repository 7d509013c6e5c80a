"""The example envs against values that are computed by hand or published."""

import gymnasium as gym
import numpy as np
import pytest

from examples import deep_sea, inventory, noise_features


def run_deep_sea_episode(env, moves_right):
    """Return the episode's return and last info. `moves_right` has one boolean per step."""
    observation, _ = env.reset()
    total_reward = 0.0
    for step, should_move_right in enumerate(moves_right, 1):
        right_action = env.right_actions[observation == 1].item()
        observation, reward, terminated, _, info = env.step(right_action ^ (not should_move_right))
        total_reward += reward
        assert terminated == (step == env.size)
    return total_reward, info


def test_deep_sea_rewards_only_moving_right_in_every_step():
    env = deep_sea.DeepSea(size=4)
    assert run_deep_sea_episode(env, [True] * 4) == (pytest.approx(0.99), {"is_success": True})
    assert run_deep_sea_episode(env, [False] * 4) == (0, {"is_success": False})
    for left_step in range(4):
        episode_return, _ = run_deep_sea_episode(env, [step != left_step for step in range(4)])
        assert episode_return == pytest.approx(-0.0075)


def test_no_constant_action_solves_deep_sea():
    assert set(deep_sea.DeepSea().right_actions.diagonal()) == {0, 1}


@pytest.mark.parametrize(("demand", "next_state", "cost"), [(4, [3, 2, 3, 7], 2), (8, [1, 2, 3, 7], 18)])
def test_inventory_period_has_the_expected_state_and_cost(demand, next_state, cost):
    actual = inventory.Inventory(penalty=9).simulate_period(np.array([6, 1, 2, 3]), np.array(7), demand)
    assert (actual[0].tolist(), actual[1]) == (next_state, cost)


@pytest.mark.parametrize(("penalty", "optimal_cost"), [(9, 6.84), (39, 10.79)])  # per period, from Zipkin
def test_tuned_capped_base_stock_is_near_the_published_optimum(penalty, optimal_cost):
    env = inventory.Inventory(penalty)
    policy = inventory.tune_capped_base_stock(env)
    observation, _ = env.reset(seed=0)
    costs = []
    for _ in range(20_000):
        observation, reward, *_ = env.step(policy(observation))
        costs.append(-reward)
    assert np.mean(costs) == pytest.approx(optimal_cost, rel=0.04)


def test_noise_features_are_seeded_and_leave_the_episode_unchanged():
    env = noise_features.NoiseFeatures(gym.make("CartPole-v1"), 20)
    first, second, other = (env.reset(seed=seed)[0] for seed in (1, 1, 2))
    assert first.shape == (24,) and np.array_equal(first, second) and not np.isin(first, other).any()
    assert np.array_equal(first[:4], gym.make("CartPole-v1").reset(seed=1)[0])
