"""The novelty bonus applies while the rewards say nothing about states, and then it finds a distant goal."""

from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers.loops import make_tiny_loop, train_loop
from helpers.probe_envs import TabularMDPEnv
from torch.nn.utils import parameters_to_vector

from latentzero.algorithms.exploration import CRITIC_ONLY_ITERATIONS, MAX_INFORMATIVE_STEPS
from latentzero.model.novelty import REFERENCE_COUNT, NoveltyBonus


class SlopeEnv(gym.Env):
    """Action 0 climbs one step, and the others descend two. A random policy never climbs 12 in an episode."""

    observation_space = gym.spaces.Box(0, 12, (1,))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.height = self.step_count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.height, self.step_count = max(self.height + (-2 if action else 1), 0), self.step_count + 1
        is_goal = self.height == 12
        return np.float32([self.height]), float(is_goal), is_goal, self.step_count == 20, {}


def get_bonus_weight(env):
    loop = make_tiny_loop(env, rollout_steps=40)
    return [loop.run_iteration()["novelty_weight"] for _ in range(2)][-1]


@pytest.mark.parametrize(
    ("env", "expected"), [(SlopeEnv, 0.2), ("MountainCar-v0", 0.2), ("MountainCarContinuous-v0", 4)]
)
def test_bonus_applies_if_rewards_depend_on_actions_alone(env, expected):
    assert get_bonus_weight(env) == pytest.approx(expected)


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1", "examples.inventory:Inventory-v0"])
def test_bonus_ends_if_rewards_or_terminations_distinguish_states(env):
    assert get_bonus_weight(env) == 0


def test_bonus_ends_if_an_action_earns_a_reward():
    assert get_bonus_weight(lambda: TabularMDPEnv([[[(0, 0)], [(1, 1)]]] * 2, time_limit=9)) == 0


@pytest.mark.parametrize(("reward_scale", "expected"), [(1, 4 * (1 - 1 / 300)), (1000, 0)])
def test_bonus_outweighs_costs_that_depend_on_the_state_only_if_they_are_tiny(reward_scale, expected):
    def make_env():
        env = gym.make("examples.deep_sea:DeepSea-v0")
        return gym.wrappers.TransformReward(env, lambda reward: reward_scale * reward)

    assert get_bonus_weight(make_env) == pytest.approx(expected)


def test_actor_is_frozen_only_while_the_reset_critic_is_refitted(policy):
    loop = make_tiny_loop("MountainCarContinuous-v0", policy, warmup_steps=0, **{"model.replay_ratio": 0})
    exploration, actor = loop.learner.exploration, loop.learner.model.actor
    with patch.object(exploration, "_count_informative_steps", return_value=MAX_INFORMATIVE_STEPS + 1):
        exploration.progress.zero_()  # The first rollout then ends a large bonus.
        exploration.has_tiny_costs.fill_(True)
        initial = parameters_to_vector(actor.parameters()).clone()
        for _ in range(CRITIC_ONLY_ITERATIONS):
            loop.run_iteration()
    assert torch.equal(parameters_to_vector(actor.parameters()), initial)
    assert loop.learner.model.critic.linears[-1].weight.any()
    loop.run_iteration()
    assert not torch.equal(parameters_to_vector(actor.parameters()), initial)


def test_snapped_bonus_does_not_reward_a_latent_between_real_ones():
    latents = torch.zeros(2 * REFERENCE_COUNT, 2)
    latents[::2, 0], latents[-1, 1] = 4, 9  # Two common states, and a rare one.
    bonus = NoveltyBonus(snap_to_replay=True)
    bonus.is_enabled = True
    bonus.update(latents, weight=1)
    common, between, rare = bonus(torch.zeros(3), torch.tensor([[0.0, 0], [1.9, 0], [0, 9]]))
    assert common == between < 0 < rare


def test_count_bonus_distinguishes_rare_from_very_rare_and_has_mean_zero():
    bonus, latents, counts = NoveltyBonus(), torch.eye(3), torch.tensor([1340.0, 100, 60])
    bonus.is_enabled = True
    bonus.update_from_counts(latents, counts, weight=2, unit=1)
    rewards = bonus(torch.zeros(3), 0.8 * latents)
    torch.testing.assert_close(rewards, 2 * (500 / counts - 1))
    assert rewards @ counts == pytest.approx(0, abs=1e-2)


@pytest.mark.parametrize(
    ("env", "uses_counts"),
    [
        (SlopeEnv, True),
        ("MountainCar-v0", False),
        (lambda: TabularMDPEnv([[[(0, 0), (0, 1)]] * 2] * 2), False),
    ],
)
def test_visits_are_counted_only_if_observations_repeat_and_some_are_rare(env, uses_counts):
    loop = make_tiny_loop(env, rollout_steps=200)
    for _ in range(2):
        loop.run_iteration()
    assert loop.learner.model.novelty.is_snapped == uses_counts


def test_bonus_has_mean_zero_on_replay_and_grows_with_distance():
    bonus, latents = NoveltyBonus(), torch.randn(2 * REFERENCE_COUNT, 2, generator=torch.manual_seed(0))
    bonus.is_enabled = True
    bonus.update(latents, weight=2)
    assert bonus(torch.zeros(()), latents[REFERENCE_COUNT:]).mean() == pytest.approx(0, abs=1e-5)
    center, edge, outside = bonus(torch.zeros(3), torch.tensor([[0.0, 0], [3, 0], [6, 0]]))
    assert center < 0 < edge < outside


@pytest.mark.usefixtures("training_seed")
def test_distant_goal_is_found_only_with_the_bonus(policy):
    def count_goals(**overrides):
        replay = train_loop(SlopeEnv, policy, 2800, **overrides).replay
        indices = [
            replay.to_flat_indices(env, np.arange(count)) for env, count in enumerate(replay.write_counts)
        ]
        return replay.read_rows(np.concatenate(indices)).reward.sum()

    assert count_goals() > 20
    if policy == "unizero_ppo":
        assert count_goals(novelty_weight=0) == 0


def test_bonus_is_zero_if_there_is_only_one_state():
    bonus, latents = NoveltyBonus(), torch.ones(2 * REFERENCE_COUNT, 2)
    bonus.is_enabled = True
    bonus.update(latents, weight=4)
    assert bonus(torch.zeros(()), latents[0]).item() == pytest.approx(0, abs=1e-4)
