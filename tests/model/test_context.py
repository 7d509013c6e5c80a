"""Acting, training and imagination must all compute their features from the same context."""

import numpy as np
import pytest
import torch
from helpers.loops import make_tiny_loop, perturb_weights
from helpers.probe_envs import StepCounterEnv
from torch.testing import assert_close

from latentzero.core.pytree import tree_index

pytestmark = pytest.mark.parametrize("num_layers", [1, 2])


def compute_uncached_features(loop, steps):
    """Find each of `StepCounterEnv`'s steps [num_envs, time] in replay, and unroll its context separately."""
    replay, model = loop.replay, loop.learner.model
    features = torch.empty(*steps.episode_step.shape, model.feature_dim)
    for env_index, t in np.ndindex(*steps.episode_step.shape):
        positions = np.arange(replay.write_counts[env_index])
        observations = replay.read_rows(replay.to_flat_indices(np.array(env_index), positions)).observation[0]
        position = positions[(observations == steps.observation[0][env_index, t]).all(1).numpy()]
        features[env_index, t] = model.unroll(replay.read(np.array([env_index]), position))[0][0, 0]
    return features


@pytest.mark.parametrize("context", [1, 4])
@torch.no_grad()
def test_cached_features_equal_uncached_features(policy, num_layers, context):
    overrides = {"context": context, "model.layers": num_layers, "rollout_steps": 13}
    loop = make_tiny_loop(lambda: StepCounterEnv([1, 3, 4, 5, 12]), policy, **overrides)
    for seed in range(2):  # The second rollout starts mid-episode, with new weights.
        perturb_weights(loop.learner.model, seed)
        rollout, _ = loop.collector.collect(loop.learner.algorithm.act, 15)
        assert rollout.done.any()
        assert_close(rollout.features, compute_uncached_features(loop, rollout.steps), atol=1e-4, rtol=0)
        expected_next_features = compute_uncached_features(loop, rollout.next_steps)
        assert_close(rollout.next_features, expected_next_features, atol=1e-4, rtol=0)


@torch.no_grad()
def test_features_depend_on_exactly_the_context(num_layers):
    loop = make_tiny_loop(lambda: StepCounterEnv([9, 9]), context=4, **{"model.layers": num_layers})
    model = loop.learner.model
    perturb_weights(model)
    loop.collector.collect(loop.learner.algorithm.act, 18)
    steps = loop.replay.read(np.array([0]), np.array([3]), num_future_steps=12)  # Positions 0 to 15.
    features = model.unroll(steps)[0][0]
    for perturbed_position in range(16):
        observation = steps.observation[0].clone()
        observation[0, perturbed_position] -= 5
        has_changed = (model.unroll(steps._replace(observation=(observation,)))[0][0] != features).any(1)
        expected = [  # The second episode starts at position 10.
            (position < 10) == (perturbed_position < 10) and 0 <= position - perturbed_position < 4
            for position in range(3, 16)
        ]
        assert has_changed.tolist() == expected


@torch.no_grad()
def test_steps_after_prefill_match_unroll(num_layers):
    loop = make_tiny_loop(lambda: StepCounterEnv([20]), context=4, **{"model.layers": num_layers})
    model = loop.learner.model
    perturb_weights(model)
    loop.collector.collect(loop.learner.algorithm.act, 12)
    steps = loop.replay.read(np.array([0, 1]), np.array([1, 6]), num_future_steps=6)
    features, latents = model.unroll(steps)
    state = model.prefill(tree_index(steps, np.s_[:, :4]))
    for t in range(1, 7):
        state = model.step(state.kv_cache, latents[:, t], steps.action[:, 3 + t], state.episode_step + 1)
        assert_close(state.features, features[:, t], atol=1e-4, rtol=0)
