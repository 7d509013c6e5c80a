"""The choice of the action rule, and the budget of evaluation."""

from statistics import fmean

import gymnasium as gym
import pytest
from helpers.runs import drop_timing_metrics, train_tiny

import latentzero
from latentzero.config import presets
from latentzero.training import eval_budget, evaluator
from latentzero.training.action_rule import ActionRuleSelector


class ConstantObservationEnv(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, length=None):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.target_action = 0, int(self.np_random.integers(self.action_space.n))
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return 0, float(action), self.step_count == self.length, False, {}


class AliasedEnv(ConstantObservationEnv):
    """One hidden action ends the episode, and every step costs 1. Greedy actions cycle, and often miss it."""

    action_space = gym.spaces.Discrete(6)

    def step(self, action):
        return 0, -1.0, action == self.target_action, False, {}


def test_agent_samples_where_greedy_actions_are_far_worse(policy, tmp_path):
    overrides = {"context": 1, "n_evaluator_episode": 20, "eval_step_limit": 50}
    if policy == "unizero":
        overrides |= {"search.algorithm": "puct", "search.simulations": 8}
    run = train_tiny(AliasedEnv, tmp_path, policy, **overrides)
    agent, record = latentzero.load(run), run.evaluations[-1]
    assert agent.action_rule == record["action_rule"] == "sample"
    assert latentzero.evaluate(agent, AliasedEnv).returns == record["returns"]
    assert latentzero.evaluate(agent, AliasedEnv, seed=1).mean > -12
    agent.action_rule = "greedy"
    assert latentzero.evaluate(agent, AliasedEnv).mean < -12


def test_agent_is_greedy_without_trials_where_that_is_better(policy, tmp_path, monkeypatch):
    trial_steps, update_rule = [], ActionRuleSelector.update_rule
    monkeypatch.setattr(
        ActionRuleSelector, "update_rule", lambda *args: trial_steps.append(args[1]) or update_rule(*args)
    )
    overrides = {
        "env_kwargs": {"length": 2},
        "n_evaluator_episode": 20,
        "max_env_step": 320,
        "eval_every": 160,
    }
    run = train_tiny(ConstantObservationEnv, tmp_path, policy, **overrides)
    assert latentzero.load(run).action_rule == "greedy"
    assert [fmean(record["returns"]) for record in run.evaluations] == [2, 2] and not trial_steps


@pytest.mark.parametrize("rule", ["greedy", "sample"])
def test_given_action_rule_is_used_without_a_trial(rule, tmp_path, monkeypatch):
    monkeypatch.delattr(ActionRuleSelector, "update_rule")
    run = train_tiny(AliasedEnv, tmp_path, action_rule=rule)
    assert latentzero.load(run).action_rule == run.evaluations[-1]["action_rule"] == rule


def test_selector_needs_evidence_to_sample_and_returns_to_greedy_on_a_tie():
    selector = ActionRuleSelector()
    selector.update_rule(100, [0, 0, 0, 0], [5, -4, 5, -4])
    assert selector.rule == "greedy"
    assert [selector.is_trial_due(step, [0, 0], [9, 9], False) for step in (120, 150)] == [False, True]
    selector.update_rule(150, [0, 0, 0, 0], [5, 4, 5, 4])
    assert selector.rule == "sample"
    assert [selector.is_trial_due(step, [0, 0], [0, 0], False) for step in (200, 300)] == [False, True]
    selector.update_rule(300, [5, 5], [5, 5])
    assert selector.rule == "greedy"


@pytest.fixture
def train_scaled(tmp_path, monkeypatch):
    """Train with the default interval and minimum step limit scaled down to 16 and 20 steps."""
    monkeypatch.setattr(eval_budget, "MIN_STEP_LIMIT", 20)
    monkeypatch.setitem(presets.PRESETS, "scaled", {"eval_every": 16})
    monkeypatch.setattr(presets, "select_presets", lambda *_: ["scaled"])

    def train(env=ConstantObservationEnv, name="run", **overrides):
        return train_tiny(env, tmp_path / name, **{"eval_step_limit": None, "max_env_step": 400} | overrides)

    return train


def list_steps(run):
    return [record["env_step"] for record in run.evaluations]


def test_endless_episodes_stay_within_the_budget_and_evaluate_repeats_them(train_scaled, monkeypatch):
    batch_counts, run_episodes = [], evaluator.run_episodes

    def count_batches(*args):
        batch_counts.append(max((evaluation := run_episodes(*args)).lengths))
        return evaluation

    monkeypatch.setattr(evaluator, "run_episodes", count_batches)
    run = train_scaled()
    assert len(run.evaluations) > 1 and list_steps(run)[-1] == 400
    assert all(record["lengths"] == [40, 40] for record in run.evaluations)
    assert sum(batch_counts) * sum(eval_budget.STEP_COSTS[False, False]) <= 400 / 4
    assert latentzero.evaluate(run, ConstantObservationEnv).returns == run.evaluations[-1]["returns"]


def test_adapted_schedule_survives_a_crash_and_the_stored_config(train_scaled, tmp_path):
    overrides = {"env_kwargs": {"length": 30}, "checkpoint_every": 32}
    expected = train_scaled(name="expected", **overrides)
    assert not any(record["capped"] for record in expected.evaluations[1:])
    with pytest.raises(ZeroDivisionError):
        train_scaled(callback=lambda event: event.env_step > 200 and 1 / 0, **overrides)
    config_path = expected.path / "config.toml"
    copied_run = latentzero.train(
        ConstantObservationEnv, config=config_path, out=tmp_path / "copy", quiet=True
    )
    for run in (train_scaled(**overrides), copied_run):
        assert drop_timing_metrics(run.evaluations) == drop_timing_metrics(expected.evaluations)
        assert run.config.eval_every == 16


def test_given_interval_and_step_limit_are_obeyed_exactly(train_scaled):
    run = train_scaled(eval_every=16, eval_step_limit=90, n_evaluator_episode=3, max_env_step=48)
    assert list_steps(run) == [16, 32, 48]
    assert all(record["lengths"] == [90] * 3 for record in run.evaluations)


def test_declared_time_limit_is_played_in_full(train_scaled):
    run = train_scaled(lambda: gym.wrappers.TimeLimit(ConstantObservationEnv(), 70), max_env_step=32)
    assert [(record["lengths"], record["capped"]) for record in run.evaluations] == [([70, 70], 0)]


def test_long_episodes_without_a_time_limit_are_played_in_full(train_scaled, policy):
    run = train_scaled(policy=policy, env_kwargs={"length": 70}, max_env_step=32)
    assert [(record["lengths"], record["capped"]) for record in run.evaluations] == [([70, 70], 0)]


def test_final_evaluation_plays_episodes_that_are_far_longer_than_in_training(train_scaled):
    run = train_scaled(env_kwargs={"length": 2}, eval_env=lambda: ConstantObservationEnv(70), max_env_step=32)
    assert (run.evaluations[-1]["lengths"], run.evaluations[-1]["capped"]) == ([70, 70], 0)
    assert latentzero.evaluate(run, lambda: ConstantObservationEnv(70)).lengths == [70, 70]


def test_stop_value_is_checked_at_the_first_interval(train_scaled):
    assert list_steps(train_scaled(env_kwargs={"length": 20}, stop_value=0)) == [16]
