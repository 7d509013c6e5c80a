"""The targets that `unizero` fits its actor to, against Gumbel search's improved policy in closed form.

The model is patched so that every action terminates with a known reward, which is then its exact Q-value.
"""

import math

import pytest
import torch
from gymnasium import spaces
from helpers.loops import compute_state, make_tiny_loop
from helpers.probe_envs import BanditEnv
from torch.testing import assert_close

from latentzero.algorithms.unizero import sample_distinct_rows

# Sequential halving spends 8 simulations on 4 candidates in rounds of 4, 2 and 2, so the best gets 3 visits.
NUM_CANDIDATES, NUM_SIMULATIONS, MAX_VISIT_COUNT = 4, 8, 3
Q_SCALE = (50 + MAX_VISIT_COUNT) * 0.1  # (c_visit + max visits) * c_scale in Danihelka et al. (2022)

PRIOR_LOGITS = torch.tensor([1.5, -1.0, 3.0, 0.0, -2.0])
REWARDS = torch.tensor([0.0, 0.8, 9.0, 0.5, 1.0])
ACTION_MASK = torch.tensor([True, True, False, True, True])  # Excludes the likeliest and best action.
PRIOR_MEAN, OPTIMAL_ACTION = -0.5, 1.0


def get_discrete_reward(action):
    return REWARDS[action[..., 0]]


def compute_continuous_reward(action):
    return -(action[..., 0] - OPTIMAL_ACTION).square()


def make_bandit_loop(action_space, reward_fn, action_mask=None, **overrides):
    """Return a one-env loop whose model predicts `reward_fn(action)` and certain termination."""
    config = {
        "n_envs": 1,
        "learning_rate": 0.01,
        "search.entropy_weight": 0,
        "search.simulations": NUM_SIMULATIONS,
        "search.reanalysis_simulations": NUM_SIMULATIONS,
    }
    loop = make_tiny_loop(
        lambda: BanditEnv(action_space, lambda action: 0, action_mask), "unizero", **config | overrides
    )
    model, pending_rewards = loop.learner.model, []
    predict_transition = model.predict_transition

    def record_reward_and_predict(features, action):
        pending_rewards.append(reward_fn(action))
        return predict_transition(features, action)

    def predict_reward_continuation(prediction, latent, next_latent):
        reward = pending_rewards.pop()
        return reward, torch.zeros_like(reward)

    model.predict_transition = record_reward_and_predict
    model.predict_reward_continuation = predict_reward_continuation
    return loop


def make_discrete_loop(action_mask=ACTION_MASK, **overrides):
    mask_list = None if action_mask is None else action_mask.tolist()
    loop = make_bandit_loop(spaces.Discrete(5), get_discrete_reward, mask_list, **overrides)
    loop.learner.model.actor.output_bias.data.copy_(PRIOR_LOGITS)
    return loop


def make_continuous_loop(**overrides):
    overrides |= {"search.candidates": NUM_CANDIDATES}
    loop = make_bandit_loop(spaces.Box(-math.inf, math.inf, (1,)), compute_continuous_reward, **overrides)
    loop.learner.model.actor.output_bias.data[0] = PRIOR_MEAN
    return loop


def collect_rollout(loop, num_steps):
    return loop.collector.collect(loop.learner.algorithm.act, num_steps)[0]


@torch.no_grad()
def compute_policy(loop, action_mask=None):
    return loop.learner.model.policy(compute_state(loop, 0).features, action_mask)


def compute_improved_policy(prior_logits, q_values):
    """Return softmax(prior_logits + Q_SCALE * min-max normalized q_values) over the last dimension."""
    min_q, max_q = q_values.aminmax(dim=-1, keepdim=True)
    return (prior_logits + Q_SCALE * (q_values - min_q) / (max_q - min_q)).softmax(-1)


def compute_masked_improved_policy():
    probs = compute_improved_policy(PRIOR_LOGITS[ACTION_MASK], REWARDS[ACTION_MASK])
    return torch.zeros(5).masked_scatter(ACTION_MASK, probs)


def test_targets_over_all_legal_actions_equal_reference():
    action, log_prob, targets = collect_rollout(make_discrete_loop(), 6).policy_output
    expected = compute_masked_improved_policy()
    assert_close(targets.actions[..., 0], torch.arange(5).expand(1, 6, 5))
    assert_close(targets.action_weights, expected.expand(1, 6, 5))
    assert_close(targets.value, (expected @ REWARDS).expand(1, 6))
    assert not targets.log_importance_correction.any()
    assert_close(log_prob, expected[action[..., 0]].log())


def test_targets_over_action_subset_equal_reference():
    loop = make_discrete_loop(None, **{"search.candidates": NUM_CANDIDATES})
    targets = collect_rollout(loop, 12).policy_output.extras
    actions = targets.actions[..., 0]
    assert len(actions.unique()) == 5  # The subset varies between roots.
    expected = compute_improved_policy(PRIOR_LOGITS[actions], REWARDS[actions])
    assert_close(targets.action_weights, expected)
    assert_close(targets.value, (expected * REWARDS[actions]).sum(-1))
    subset_prob = PRIOR_LOGITS.softmax(0)[actions].sum(-1, keepdim=True)
    assert_close(targets.log_importance_correction, -subset_prob.log().expand_as(expected))


def test_targets_over_sampled_continuous_actions_equal_reference():
    loop = make_continuous_loop()
    prior = torch.distributions.Normal(PRIOR_MEAN, compute_policy(loop).log_std.exp().item())
    targets = collect_rollout(loop, 6).policy_output.extras
    q_values = compute_continuous_reward(targets.actions)
    expected = compute_improved_policy(0, q_values)  # Samples of the policy have a uniform prior.
    assert_close(targets.action_weights, expected)
    assert_close(targets.value, (expected * q_values).sum(-1))
    expected_correction = -math.log(NUM_CANDIDATES) - prior.log_prob(targets.actions[..., 0])
    assert_close(targets.log_importance_correction, expected_correction)


@pytest.mark.parametrize("source", ["rollout", "reanalysis"])
def test_categorical_actor_converges_to_improved_policy(source):
    loop = make_discrete_loop(**{"search.epochs": 300, "search.reanalysis_roots": 16})
    algorithm, expected = loop.learner.algorithm, compute_masked_improved_policy()
    assert (compute_policy(loop, ACTION_MASK).log_probs.exp() - expected).abs().max() > 0.5
    rollout = collect_rollout(loop, 4)
    if source == "rollout":
        algorithm.update_from_rollout(rollout)
    else:
        algorithm.update_from_model(loop.replay, 1)
    assert_close(compute_policy(loop, ACTION_MASK).log_probs.exp().flatten(), expected, atol=0.005, rtol=0)
    value = loop.learner.model.value(compute_state(loop, 0).features)
    assert value.item() == pytest.approx((expected @ REWARDS).item(), abs=0.02)


def test_normal_actor_converges_to_improved_policy():
    loop = make_continuous_loop(**{"search.epochs": 500})
    prior_precision = (-2 * compute_policy(loop).log_std).exp().item()
    rollout = collect_rollout(loop, 1)
    loop.learner.algorithm.update_from_rollout(rollout)

    # The improved policy is proportional to prior * exp(Q_SCALE * Q / range of Q). Since Q is quadratic, that
    # is a product of two normal densities: the precisions add, and the mean is their weighted average.
    q_values = compute_continuous_reward(rollout.policy_output.extras.actions)
    q_precision = 2 * Q_SCALE / (q_values.max() - q_values.min()).item()
    precision = prior_precision + q_precision
    expected_mean = (prior_precision * PRIOR_MEAN + q_precision * OPTIMAL_ACTION) / precision
    policy = compute_policy(loop)
    assert policy.mean.item() == pytest.approx(expected_mean, abs=0.02)
    assert policy.log_std.exp().item() == pytest.approx(precision**-0.5, abs=0.02)


def test_sample_distinct_rows_is_uniform_over_values_however_often_they_repeat():
    labels = torch.arange(3).repeat_interleave(torch.tensor([90, 9, 1]))
    rows, generator = torch.eye(3)[labels], torch.Generator().manual_seed(0)
    indices = torch.cat([sample_distinct_rows(rows, 1, generator) for _ in range(900)])
    assert labels[indices].bincount().tolist() == pytest.approx([300] * 3, abs=50)
