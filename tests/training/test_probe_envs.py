"""The whole training loop on probe envs, whose value function or optimal policy is known.

To run them on more seeds: pytest tests/training/test_probe_envs.py --seeds 0 1 2
"""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers.envs import ActionMaskEnv, ContextualBanditEnv
from helpers.loops import compute_state, compute_unscaled_value, make_agent, train_loop
from helpers.probe_envs import BanditEnv, DelayedRecallEnv, TabularMDPEnv

from latentzero.algorithms.imagination import imagine_trajectories
from latentzero.algorithms.unizero_ppo import UniZeroPPO
from latentzero.inference.evaluation import run_episodes

pytestmark = pytest.mark.usefixtures("training_seed")


def evaluate_mean_return(loop, simulations=None):
    return run_episodes(make_agent(loop, simulations), loop.collector.envs, 20, 0, 100).mean


@pytest.mark.parametrize(
    ("next_state", "expected_value"), [(0, 10), (None, 1)], ids=["truncation", "termination"]
)
def test_value_bootstraps_at_truncation_but_not_at_termination(policy, next_state, expected_value):
    overrides = {"ppo.gamma" if policy == "unizero_ppo" else "search.gamma": 0.9}
    transitions = [[[(1, next_state)]] * 2]
    loop = train_loop(lambda: TabularMDPEnv(transitions, time_limit=3), policy, 1200, **overrides)
    assert compute_unscaled_value(loop, 0) == pytest.approx(expected_value, rel=0.05)


@pytest.mark.parametrize("scale", [1e-4, 1, 1e6])
def test_learning_is_invariant_to_reward_scale(policy, scale):
    loop = train_loop(lambda: BanditEnv(spaces.Discrete(2), lambda arm: scale * (2, 10)[arm]), policy, 600)
    assert make_agent(loop).act(0) == 1
    assert compute_unscaled_value(loop, 0) == pytest.approx(10 * scale, rel=0.05)
    assert max(loop.run_iteration()["returns"]) == 10 * scale


def test_learning_is_invariant_to_observation_offset(policy):
    space, contexts = spaces.Box(-np.inf, np.inf, (2,)), np.array([[999, 5], [1001, 5]], np.float32)
    assert evaluate_mean_return(train_loop(lambda: ContextualBanditEnv(space, contexts), policy, 400)) == 1


def test_image_task_is_learned_with_model_updates(policy):
    space = spaces.Box(0, 255, (7, 7, 3), np.uint8)
    images = np.random.default_rng(0).integers(0, 9, (2, 7, 7, 3), np.uint8)
    assert evaluate_mean_return(train_loop(lambda: ContextualBanditEnv(space, images), policy, 1000)) == 1


@pytest.mark.parametrize("use_box", [False, True], ids=["categorical", "vector"])
@pytest.mark.parametrize(("certain_reward", "optimal_action"), [(0.4, 1), (0.75, 0)])
def test_stochastic_transition_value_equals_expectation(policy, use_box, certain_reward, optimal_action):
    # Action 1 leads to state 1 or 3. A model that averaged them would predict state 2, whose reward is 0.
    transitions = [
        [[(certain_reward, None)], [(0, 1), (0, 3)]],
        [[(0, None)]] * 2,
        [[(0, None)]] * 2,
        [[(1, None)]] * 2,
    ]
    # With a shorter warmup, the policy abandons action 1 before the model has enough samples of it.
    long_warmup_config = {"warmup_steps": 600, "model.batch_size": 256}
    loop = train_loop(
        lambda: TabularMDPEnv(transitions, use_box_observation=use_box), policy, 1600, **long_warmup_config
    )
    assert make_agent(loop).act(0) == make_agent(loop, 16).act(0) == optimal_action


def test_search_q_values_exclude_rewards_after_termination(policy):
    transitions = [[[(1, None)], [(0.5, 1)]], [[(0.5, 2)]] * 2, [[(0.5, None)]] * 2]
    loop = train_loop(lambda: TabularMDPEnv(transitions), policy, 800)
    assert make_agent(loop).act(0) == 1
    reward_scale = loop.learner.model.reward_normalizer.scale.item()
    for simulations in (4, 32, 128):
        plan = make_agent(loop, simulations).planner.plan(compute_state(loop, 0), None)
        assert plan.search_output.q_values[0] * reward_scale == pytest.approx([1, 1.485], abs=0.1)


def test_delayed_recall_is_learned_from_context(policy):
    assert evaluate_mean_return(train_loop(DelayedRecallEnv, policy, 1200, context=4)) == pytest.approx(0.02)


def test_masked_task_is_learned_without_illegal_actions(policy):
    loop = train_loop(ActionMaskEnv, policy, 600)  # The env raises on an illegal action.
    # The expected return is 0 for a random policy and 4 for the optimal one.
    assert min(evaluate_mean_return(loop, 0), evaluate_mean_return(loop, 8)) > 2


def test_imagined_actions_follow_learned_action_mask():
    class AlternatingMaskWrapper(gym.Wrapper):
        """Action 2 is illegal in state 0, and action 0 in state 1."""

        def reset(self, **kwargs):
            return self.env.reset(**kwargs)[0], {"action_mask": [1, 1, 0]}

        def step(self, action):
            state, reward, terminated, truncated, _ = self.env.step(action)
            return state, reward, terminated, truncated, {"action_mask": [1 - state, 1, state]}

    transitions = [[[(0, 1)]] * 3, [[(0, 0)]] * 3]
    loop = train_loop(lambda: AlternatingMaskWrapper(TabularMDPEnv(transitions)), "unizero_ppo", 400)
    contexts = loop.replay.sample_contexts(200)
    trajectory, *_ = imagine_trajectories(
        loop.learner.model, contexts, 4, 1, torch.Generator().manual_seed(0)
    )
    state = (contexts.observation[0][:, -1:] + torch.arange(4)) % 2
    assert (trajectory.action.squeeze(-1) == 2 - 2 * state).float().mean() < 0.01


def test_entropy_stays_high_without_rewards(policy):
    loop = train_loop(lambda: TabularMDPEnv([[[(0, 0), (0, 1)]] * 3] * 2, time_limit=9), policy, 800)
    assert loop.run_iteration()["entropy"] > 0.9 * np.log(3)


@pytest.mark.parametrize("optimum", [2.0, 4.9], ids=["interior", "near-bound"])
def test_continuous_bandit_converges_to_optimum(policy, optimum):
    space = spaces.Box(-1, 5, (1,))
    loop = train_loop(lambda: BanditEnv(space, lambda action: -abs(action[0] - optimum)), policy, 1200)
    assert make_agent(loop).act(0)[0] == pytest.approx(optimum, abs=0.25)


def test_search_with_imagination_finds_the_optimum_of_a_continuous_bandit():
    overrides = {
        "search.reanalysis_roots": None,
        "search.reanalysis_simulations": None,
        "search.reanalyze": False,
        "imagination.horizon": 2,
    }
    loop = train_loop(
        lambda: BanditEnv(spaces.Box(-1, 5, (1,)), lambda action: -abs(action[0] - 4)),
        "unizero",
        1200,
        **overrides,
    )
    assert not loop.config.uses_reanalysis
    assert make_agent(loop).act(0) == pytest.approx([4], abs=0.3)


def test_multi_discrete_mask_applies_per_dimension(policy):
    space, action_mask = spaces.MultiDiscrete([3, 4], start=[-1, 10]), ([1, 1, 0], [1, 0, 1, 0])
    loop = train_loop(lambda: BanditEnv(space, lambda action: action.sum() - 10, action_mask), policy, 400)
    assert make_agent(loop).act(0, action_mask).tolist() == [0, 12]
    assert max(loop.run_iteration()["returns"]) == 2


def test_box_with_float32_max_bounds_is_treated_as_unbounded(policy):
    float32_max = np.finfo(np.float32).max
    space = spaces.Box(-float32_max, float32_max, (1,))
    loop = train_loop(lambda: BanditEnv(space, lambda action: -abs(action[0] - 1)), policy, 1200)
    assert make_agent(loop).act(0)[0] == pytest.approx(1, abs=0.25)


def test_collection_without_search_learns_from_reanalysis():
    def make_env():
        return BanditEnv(spaces.Discrete(4), lambda arm: arm == 2)

    assert make_agent(train_loop(make_env, "unizero", 400, collect_with_pure_policy=True), 0).act(0) == 2


@pytest.mark.parametrize(
    "overrides",
    [{"search.algorithm": "puct"}, {"replay.priority_exponent": 0.6}],
    ids=["puct", "prioritized"],
)
def test_delayed_recall_is_learned_with_puct_or_prioritized_replay(overrides):
    loop = train_loop(DelayedRecallEnv, "unizero", 1200, context=4, **overrides)
    assert evaluate_mean_return(loop) == pytest.approx(0.02)


def test_policy_stays_optimal_with_further_training(policy):
    chain_transitions = [
        [[(0, max(state - 1, 0))], [(0, state + 1) if state < 3 else (1, None)]] for state in range(4)
    ]
    loop = train_loop(lambda: TabularMDPEnv(chain_transitions, time_limit=12), policy, 500)
    # Search resolves the value gaps of 1% later: at step 500 it is still wrong on about half of all seeds.
    for env_step in (500, 1500, 2500) if policy == "unizero_ppo" else (1500, 2500):
        while loop.env_step < env_step:
            loop.run_iteration()
        agent = make_agent(loop)
        assert [agent.act(state) for state in range(4)] == [1] * 4


def test_pathwise_gradient_finds_optimum_of_each_action_dimension(monkeypatch):
    space, optimum = spaces.Box(-1, 1, (2,)), np.array([0.4, -0.4])
    monkeypatch.setattr(UniZeroPPO, "update_from_rollout", lambda *_: {})  # No ratio trains the actor.
    overrides = {"imagination.pathwise_weight": 1, "warmup_steps": 600}
    loop = train_loop(
        lambda: BanditEnv(space, lambda action: -np.square(action - optimum).sum()),
        "unizero_ppo",
        1200,
        **overrides,
    )
    assert make_agent(loop).act(0) == pytest.approx(optimum, abs=0.2)
