"""Tree search on the world model."""

import pytest
import torch
from gymnasium import spaces
from helpers.envs import ActionValidatingEnv
from helpers.loops import make_agent, make_tiny_loop, perturb_weights
from helpers.probe_envs import StepCounterEnv
from helpers.runs import train_tiny
from torch.testing import assert_close

import latentzero
from latentzero.core.graphs import GraphWrapper
from latentzero.core.pytree import tree_index, tree_map
from latentzero.search.mcts import gumbel_search
from latentzero.search.node_store import NodeStore


@pytest.mark.parametrize("num_layers", [1, 2])
@torch.no_grad()
def test_node_features_match_uncached_features_of_context_and_path(num_layers):
    loop = make_tiny_loop(lambda: StepCounterEnv([7]), "unizero", context=3, **{"model.layers": num_layers})
    model = loop.learner.model
    perturb_weights(model)
    loop.collector.collect(loop.learner.algorithm.act, 9)
    contexts = loop.replay.sample_contexts(6)
    state = model.prefill(contexts)
    original_state = tree_map(torch.clone, state)
    store = NodeStore(make_agent(loop, 30).planner, state, 30, GraphWrapper())
    _, roots = store.set_roots(state, None, torch.Generator(), explore=False)
    latents = model.encoder((contexts.observation[0].flatten(0, 1),)).unflatten(0, (6, 3))
    paths = {
        (index, 0): list(
            zip(latents[index], contexts.action[index], contexts.episode_step[index], strict=True)
        )
        for index in range(6)
    }

    def expand_and_check_leaves(leaves):
        output = store.expand_leaves(leaves)
        for batch_index, parent, action_index, node in leaves.T.tolist():
            actual, parent_path = tree_index(store.states, node * 6 + batch_index), paths[batch_index, parent]
            path = [*parent_path, (actual.latent, torch.tensor([action_index]), parent_path[-1][2] + 1)]
            paths[batch_index, node] = path
            latent, action, episode_step = (torch.stack(field)[None] for field in zip(*path, strict=True))
            expected_features = model.compute_features(latent, action, episode_step)[0, -1]
            assert_close(actual.features, expected_features, atol=1e-4, rtol=0)
        return output

    gumbel_search(roots, expand_and_check_leaves, 30, None)
    assert max(map(len, paths.values())) > 3 + 3  # Some node's context holds only simulated steps.
    assert_close(state, original_state, atol=0, rtol=0)


@pytest.mark.parametrize(
    "space", [spaces.Discrete(3), spaces.Discrete(40), spaces.MultiDiscrete([3, 4]), spaces.Box(-1, 1, (2,))]
)
@torch.no_grad()
def test_greedy_plan_is_independent_of_other_batch_elements(space):
    loop = make_tiny_loop(lambda: ActionValidatingEnv(space), "unizero")
    perturb_weights(loop.learner.model)
    loop.collector.collect(loop.learner.algorithm.act, 4)
    planner, state = make_agent(loop, 12).planner, loop.learner.model.prefill(loop.replay.sample_contexts(5))
    for _ in range(2):  # The second time, single roots use the arrays of the batch.
        unbatched_actions = [planner.plan(tree_index(state, [index]), None).action for index in range(5)]
        assert_close(planner.plan(state, None).action, torch.cat(unbatched_actions), atol=1e-4, rtol=0)


@pytest.mark.parametrize("slope", [-10, 0, 10])
@torch.no_grad()
def test_continuous_plan_leaves_the_mode_only_toward_higher_reward(slope, monkeypatch):
    loop = make_tiny_loop(lambda: ActionValidatingEnv(spaces.Box(-1, 1, (1,))), "unizero")
    loop.collector.collect(loop.learner.algorithm.act, 4)
    model = loop.learner.model
    monkeypatch.setattr(model, "add_disagreement_reward", lambda _, __, action: slope * action[:, 0])
    state = model.prefill(loop.replay.sample_contexts(1))
    shift = make_agent(loop, 8).planner.plan(state, None).action - model.policy(state.features, None).mode()
    assert float(shift.round(decimals=3).sign()) == slope / 10


@pytest.mark.parametrize(("continuation", "expected_discount"), [(0.01, 0), (0.9, 0.9)])
@torch.no_grad()
def test_probable_termination_does_not_bootstrap_from_an_outlier(
    continuation, expected_discount, monkeypatch
):
    loop = make_tiny_loop(lambda: ActionValidatingEnv(spaces.Discrete(2)), "unizero")
    loop.collector.collect(loop.learner.algorithm.act, 4)
    model = loop.learner.model
    model.bins.support[-1] = outlier = 1e6
    model.critic.output_bias[-1] = 100
    monkeypatch.setattr(
        model,
        "predict_reward_continuation",
        lambda _, latent, __: (torch.zeros(len(latent)), torch.full((len(latent),), continuation)),
    )
    planner = make_agent(loop, 2).planner
    q_values = planner.plan(model.prefill(loop.replay.sample_contexts(1)), None).search_output.q_values
    assert q_values.max() == pytest.approx(planner.gamma * expected_discount * outlier, rel=1e-3)


def test_loaded_agent_supports_search_for_both_policies(policy, tmp_path):
    run = train_tiny("Masked-v0", tmp_path, policy)
    assert latentzero.load(run).simulations == (2 if policy == "unizero" else 0)
    agent, action_mask = latentzero.load(run, simulations=5), [0, 0, 0, 1, 0]
    assert (agent.planner.num_simulations, agent.act(0, action_mask)) == (5, 1)
    with pytest.raises(latentzero.LatentZeroError, match="simulations"):
        latentzero.load(run, simulations=-1)
