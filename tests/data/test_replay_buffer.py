"""Sampling from the replay buffer, and the world model targets that are computed from its batches."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers.loops import make_tiny_loop, perturb_weights
from helpers.probe_envs import StepCounterEnv

from latentzero.core.pytree import tree_index
from latentzero.data.sum_tree import SumTree
from latentzero.data.visit_counter import VisitCounter

CONTEXT = 4
EPISODE_LENGTHS = [1, CONTEXT - 1, CONTEXT, CONTEXT + 1, 3 * CONTEXT]
CAPACITY_PER_ENV = 41  # With the first step of each episode, the ring wraps after 34 env steps.


def make_filled_loop(num_steps, **overrides):
    overrides |= {"context": CONTEXT, "replay.capacity": 2 * CAPACITY_PER_ENV}
    loop = make_tiny_loop(lambda: StepCounterEnv(EPISODE_LENGTHS), **overrides)
    loop.collector.collect(loop.learner.algorithm.act, num_steps)
    return loop


@pytest.mark.parametrize("priority_exponent", [0.0, 0.6])
@pytest.mark.parametrize("num_steps", [3, 30, 34, 97])
def test_sampled_sequences_mask_episode_boundaries(num_steps, priority_exponent):
    replay = make_filled_loop(num_steps, **{"replay.priority_exponent": priority_exponent}).replay
    step_count = int(replay.write_counts[0])
    expected = [(episode, step) for episode in range(40) for step in range(EPISODE_LENGTHS[episode % 5] + 1)]
    expected = expected[:step_count]
    (steps, valid, _), _ = replay.sample_sequences(600, 8)
    starts = set()
    for row, observations in enumerate(steps.observation[0].long().tolist()):
        start = expected.index(tuple(observations[CONTEXT - 1]))
        starts.add(start)
        for column, position in enumerate(range(start - CONTEXT + 1, start + 9)):
            if 0 <= position < step_count:
                assert tuple(observations[column]) == expected[position]
                assert steps.episode_step[row, column] == expected[position][1]
        for t, position in enumerate(range(start + 1, start + 9)):
            episode, episode_step = expected[position] if position < step_count else (0, 0)
            assert valid[row, t] == (episode_step > 0)
            if episode_step:
                assert steps.reward[row, CONTEXT + t].item() == pytest.approx(episode + episode_step / 100)
                terminated = episode_step == EPISODE_LENGTHS[episode % 5] and episode % 2 == 0
                assert steps.terminated[row, CONTEXT + t] == terminated
    first_start = step_count - CAPACITY_PER_ENV + CONTEXT - 1 if step_count > CAPACITY_PER_ENV else 0
    assert starts == set(range(first_start, step_count))


@torch.no_grad()
def test_value_targets_equal_unbatched_vtrace_reference():
    loop = make_filled_loop(97)
    updater, config = loop.learner.model_updater, loop.config
    model = updater.target
    perturb_weights(model)
    batch, _ = loop.replay.sample_sequences(12, 8)
    actual = updater.compute_targets(batch).value
    for row in range(12):
        contexts = [tree_index(batch.steps, np.s_[row : row + 1, t : t + CONTEXT]) for t in range(9)]
        features = [model.prefill(context).features for context in contexts]
        values = [model.value(step_features).item() for step_features in features]
        for t in range(8):
            expected, trace = values[t], 1.0
            for u in range(t, 8):
                if not batch.valid[row, u]:
                    break
                step = tree_index(batch.steps, np.s_[row, CONTEXT + u])
                log_prob = model.policy(features[u], None).log_prob(step.action[None])
                trace *= min(1, (log_prob - step.log_prob).exp().item())
                discount = 0 if step.terminated else config.gamma
                expected += trace * (step.reward.item() + discount * values[u + 1] - values[u])
                trace *= discount * config.model.value_lambda
            assert actual[row, t].item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("capacity", [5, 32, 33, 40_000])
def test_sum_tree_samples_in_proportion_to_priority(capacity):
    tree, nonzero_indices = SumTree(capacity), np.array([0, 3, capacity - 1])
    tree.update(np.arange(capacity), 1e12)
    tree.update(np.arange(capacity), 0.0)
    tree.update(nonzero_indices, np.array([1.0, 3.0, 6.0]))
    sampled_indices, counts = np.unique(tree.sample(20_000, np.random.default_rng(0)), return_counts=True)
    assert sampled_indices.tolist() == nonzero_indices.tolist()
    assert counts / 20_000 == pytest.approx([0.1, 0.3, 0.6], abs=0.015)


def test_importance_weights_with_exponent_one_cancel_prioritization():
    overrides = {"replay.priority_exponent": 1.0, "replay.importance_exponent": 1.0}
    replay = make_filled_loop(20, **overrides).replay
    replay.update_priorities(np.arange(5), torch.full((5,), 10.0))
    batch, indices = replay.sample_sequences(20_000, 8)
    weight_fraction = batch.weight[indices < 5].sum() / batch.weight.sum()
    assert (indices < 5).mean() > 0.5
    assert weight_fraction.item() == pytest.approx(5 / replay.write_counts.sum(), rel=0.05)


def test_model_update_with_importance_weights_equals_repeated_sequences():
    def take_step(batch):
        updater = make_filled_loop(20).learner.model_updater
        return updater.take_step(batch, updater.compute_targets(batch))

    batch, _ = make_filled_loop(20).replay.sample_sequences(3, 8)
    weighted, repeated = batch._replace(weight=torch.tensor([2.0, 0, 1])), tree_index(batch, [0, 0, 2])
    torch.testing.assert_close(take_step(weighted), take_step(repeated))


@pytest.mark.parametrize("recency", [1, 2])
@pytest.mark.parametrize("num_steps", [30, 97], ids=["filling", "wrapped"])
def test_recency_sets_median_sample_offset(recency, num_steps):
    replay = make_filled_loop(num_steps, **{"replay.recency": recency}).replay
    indices = replay.sample_sequences(4000, 8)[1]
    offsets = (replay.write_counts[0] - 1 - indices) % replay.capacity_per_env  # From the newest step.
    valid_count = replay.write_counts[0] if num_steps == 30 else replay.capacity_per_env - CONTEXT + 1
    assert valid_count - recency <= offsets.max() < valid_count
    assert np.mean(offsets < valid_count / 2**recency) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("num_steps", [30, 97])
def test_focus_oversamples_the_episode_before_a_positive_reward(num_steps):
    replay = make_filled_loop(num_steps).replay
    replay.storage.reward.zero_()
    positions = np.arange(replay.write_counts[0] - 30, replay.write_counts[0])
    indices = replay.to_flat_indices(np.array(0), positions)
    goal_index = indices[replay.storage.episode_step[indices] == CONTEXT + 1][-1]
    replay.storage.reward[goal_index] = 1
    preceding_indices = replay.to_flat_indices(np.array(0), goal_index - np.arange(1, CONTEXT + 2))

    def measure_share():
        return np.isin(replay.sample_sequences(4000, 1)[1], preceding_indices).mean()

    uniform_share = measure_share()
    replay.set_focus(replay.find_positive_rewards())
    assert measure_share() == pytest.approx(0.25 + 0.75 * uniform_share, abs=0.02)
    replay.clear_focus()
    assert measure_share() == pytest.approx(uniform_share, abs=0.02)


def test_visit_counts_follow_the_stored_observations_as_the_ring_wraps():
    loop = make_tiny_loop("FrozenLake-v1", **{"replay.capacity": 2 * CAPACITY_PER_ENV})
    replay, counter = loop.replay, VisitCounter(loop.replay)
    for num_steps in (3, 20, 20, 97):
        loop.collector.collect(loop.learner.algorithm.act, num_steps)
        observations = replay.storage.observation[0].flatten().numpy()
        indices, counts = counter.count_visits()
        assert dict(zip(observations[indices], counts, strict=True)) == Counter(
            observations[replay.list_indices()]
        )
