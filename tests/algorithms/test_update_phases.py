"""The invariants of each phase of a training iteration."""

import subprocess
import sys

import pytest
import torch
from gymnasium import spaces
from helpers.envs import ActionMaskEnv, ActionValidatingEnv, RandomWalkEnv
from helpers.loops import make_tiny_loop, perturb_weights
from helpers.probe_envs import BanditEnv, TabularMDPEnv
from helpers.runs import make_tiny_config, train_tiny

from latentzero.core.errors import RunError
from latentzero.core.specs import DiscreteActionSpec
from latentzero.model.distributions import make_action_adapter


def get_updated_modules(model, run_phase):
    """Return the names of the top-level modules whose parameters `run_phase` changes."""
    initial = {name: parameter.clone() for name, parameter in model.named_parameters()}
    run_phase()
    assert all(parameter.grad is None for parameter in model.parameters())
    return {
        name.partition(".")[0]
        for name, parameter in model.named_parameters()
        if not torch.equal(parameter, initial[name])
    }


def collect_rollout(loop, num_steps=8):
    return loop.collector.collect(loop.learner.algorithm.act, num_steps)[0]


def get_model_update_count(loop):
    state = loop.learner.model_updater.optimizer.state_dict()
    (count,) = {int(value) for key, value in state.items() if key.endswith(".step")}
    return count


@pytest.mark.parametrize(("early_update_steps", "expected"), [(0, [4, 80]), (42, [7, 90])])
def test_early_updates_add_those_of_the_given_steps(early_update_steps, expected):
    loop = make_tiny_loop(
        RandomWalkEnv, early_update_steps=early_update_steps, **{"model.replay_ratio": 0.25}
    )
    counts = []
    for _ in range(20):
        loop.run_iteration()
        counts.append(get_model_update_count(loop))
    assert [counts[0], counts[-1]] == expected


def test_each_phase_updates_only_its_own_modules(policy):
    loop = make_tiny_loop(ActionMaskEnv, policy, overlap_updates=False)
    model, algorithm, heads = loop.learner.model, loop.learner.algorithm, {"actor", "critic"}
    perturb_weights(model)
    rollout = collect_rollout(loop)
    assert get_updated_modules(model, lambda: algorithm.update_from_rollout(rollout)) == heads
    assert get_updated_modules(model, lambda: algorithm.update_from_model(loop.replay, 1)) == heads
    trunk = {"token_embedding", "transformer", "dynamics", "action_mask_head"}
    assert get_updated_modules(model, lambda: loop.learner.model_updater.update(2)) == trunk | heads


def test_model_update_without_value_and_kl_losses_excludes_actor_critic(policy):
    overrides = {"model.value_weight": 0, "model.anchor_weight": 0, "overlap_updates": False}
    loop = make_tiny_loop(RandomWalkEnv, policy, **overrides)
    perturb_weights(loop.learner.model)
    collect_rollout(loop)
    updated = get_updated_modules(loop.learner.model, lambda: loop.learner.model_updater.update(2))
    assert updated == {"token_embedding", "transformer", "dynamics"}


def test_model_update_kl_penalty_limits_policy_drift():
    def measure_drift(anchor_weight):
        loop = make_tiny_loop(RandomWalkEnv, overlap_updates=False, **{"model.anchor_weight": anchor_weight})
        perturb_weights(loop.learner.model)
        collect_rollout(loop, 40)
        return loop.learner.model_updater.update(40)["policy_drift"]

    assert measure_drift(10) < measure_drift(0) / 5


def test_ppo_rejects_off_policy_rollout_before_any_step():
    loop = make_tiny_loop(RandomWalkEnv)
    rollout = collect_rollout(loop)
    loop.learner.algorithm.update_from_rollout(rollout)

    def repeat_update():
        with pytest.raises(RunError, match="not on-policy"):
            loop.learner.algorithm.update_from_rollout(rollout)

    assert get_updated_modules(loop.learner.model, repeat_update) == set()


def test_ppo_on_policy_check_passes_at_min_std():
    loop = make_tiny_loop(
        lambda: ActionValidatingEnv(spaces.Box(-1, 1, (30,))), **{"ppo.fresh_ratio_tolerance": 1e-9}
    )
    perturb_weights(loop.learner.model)
    loop.learner.model.actor.output_bias.data[30:] = -20
    assert loop.learner.algorithm.update_from_rollout(collect_rollout(loop, 50))["ppo_steps"] == 1


@pytest.mark.parametrize(("target_kl", "expected_steps"), [(1e-12, 1), (100, 6)])
def test_ppo_checks_target_kl_before_each_step(target_kl, expected_steps):
    overrides = {"ppo.target_kl": target_kl, "ppo.epochs": 3, "ppo.minibatch_size": 8}
    loop = make_tiny_loop(RandomWalkEnv, **overrides)
    metrics = loop.learner.algorithm.update_from_rollout(collect_rollout(loop))
    assert (metrics["ppo_steps"], metrics["kl_stop"]) == (expected_steps, expected_steps == 1)


def test_model_update_count_follows_fixed_setting():
    overrides = {"model.replay_ratio": None, "ppo.world_model_update_per_collect": 3}
    loop = make_tiny_loop(RandomWalkEnv, **overrides)
    loop.run_iteration()
    assert get_model_update_count(loop) == 3


def test_model_update_count_follows_replay_ratio_below_one_per_iteration():
    loop = make_tiny_loop(RandomWalkEnv, **{"model.replay_ratio": 0.025})
    for _ in range(10):
        loop.run_iteration()
    assert get_model_update_count(loop) == 4


@pytest.mark.parametrize("sample_count", [1, 65])
def test_update_on_degenerate_batch_keeps_weights_finite(policy, sample_count):
    size_key = "ppo.minibatch_size" if policy == "unizero_ppo" else "search.minibatch_size"
    overrides = {"n_envs": 1, "rollout_steps": sample_count, size_key: 64}
    loop = make_tiny_loop(lambda: BanditEnv(spaces.Discrete(2), lambda action: 0.7), policy, **overrides)
    for _ in range(2):
        loop.run_iteration()
    assert all(parameter.isfinite().all() for parameter in loop.learner.model.parameters())


def test_masked_categorical_with_extreme_logits_samples_legal_actions_and_stays_finite():
    adapter = make_action_adapter(DiscreteActionSpec((), "int64", (5000,), (0,)))
    action_mask = torch.zeros(64, 5000, dtype=torch.bool)
    action_mask[:, [17, 4000]] = True
    logits = torch.full((64, 5000), 1e4)
    logits[:, 17], logits[:32, 4000] = -1e4, -1e4
    policy = adapter.make_distribution(logits.requires_grad_(), action_mask)
    action = policy.sample(torch.Generator().manual_seed(0))
    loss = (
        policy.log_prob(action) + policy.entropy() + policy.log_barrier() + policy.kl_divergence(policy)
    ).sum()
    loss.backward()
    assert set(action.flatten().tolist()) == {17, 4000}
    assert loss.isfinite()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("next_state", [None, 0], ids=["one-step", "non-terminating"])
def test_max_env_step_is_independent_of_episode_length(policy, next_state, tmp_path):
    run = train_tiny(lambda: TabularMDPEnv([[[(1, next_state)]] * 2]), tmp_path, policy, max_env_step=42)
    assert [record["env_step"] for record in run.metrics] == [16, 32, 42]
    assert sum(len(record["returns"]) for record in run.metrics) == (42 if next_state is None else 0)


def test_ppo_run_does_not_import_numba(tmp_path):
    program = f"""
import sys, latentzero
run = latentzero.train("CartPole-v1", out={str(tmp_path)!r}, quiet=True, **{make_tiny_config()!r})
latentzero.evaluate(run)
print("numba" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
