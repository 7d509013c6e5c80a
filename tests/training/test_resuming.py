"""Resuming, evaluating and checkpointing do not change a run's weights or logs."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.envs import RandomWalkEnv
from helpers.runs import drop_timing_metrics, have_equal_weights, train_tiny
from torch import nn

import latentzero
from latentzero.core.errors import SettingError


class SimulatedCrashError(Exception):
    pass


def make_crash_callback(crash_step):
    def callback(event):
        if event.env_step >= crash_step:
            raise SimulatedCrashError

    return callback


def assert_equal_runs(expected, actual):
    assert have_equal_weights(expected, actual)
    assert drop_timing_metrics(expected.evaluations) == drop_timing_metrics(actual.evaluations)
    assert drop_timing_metrics(expected.metrics) == drop_timing_metrics(actual.metrics)
    best_agents = [latentzero.load(run.path / "best.safetensors") for run in (expected, actual)]
    assert all(map(torch.equal, *[agent.model.parameters() for agent in best_agents], strict=True))


CASES = {
    "default": ("Walk-v0", {}),
    "action masks": ("Masked-v0", {}),
    "priorities in a full buffer": ("Walk-v0", {"replay.capacity": 48, "replay.priority_exponent": 0.6}),
    "LunarLander": ("LunarLander-v3", {"rollout_steps": 40, "model.replay_ratio": 0.025}),
}


@pytest.mark.parametrize("case", CASES)
def test_crashed_run_resumes_to_equal_weights_and_logs(case, policy, tmp_path, capsys):
    env, overrides = CASES[case]
    if case == "LunarLander":
        pytest.importorskip("Box2D")
    iteration_steps = 2 * overrides.get("rollout_steps", 8)
    overrides = overrides | {
        "max_env_step": 6 * iteration_steps,
        "checkpoint_every": 2 * iteration_steps,
        "eval_every": 3 * iteration_steps,
    }
    uninterrupted_run = train_tiny(env, tmp_path / "uninterrupted", policy, **overrides)
    # The first crash follows an evaluation that is logged but is newer than the checkpoint.
    for crash_step in (4 * iteration_steps, 5 * iteration_steps):
        with pytest.raises(SimulatedCrashError):
            train_tiny(
                env, tmp_path / "resumed", policy, callback=make_crash_callback(crash_step), **overrides
            )
    assert_equal_runs(uninterrupted_run, train_tiny(env, tmp_path / "resumed", policy, **overrides))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Taxi-v4"])
def test_search_with_imagination_resumes_to_equal_weights_and_logs(env_id, tmp_path):
    overrides = {f"search.reanalysis_{name}": None for name in ("rounds", "roots", "simulations")}
    overrides["eval_every"] = 16
    expected = train_tiny(env_id, tmp_path / "whole", "unizero", **overrides)
    train_tiny(env_id, tmp_path / "resumed", "unizero", max_env_step=16, **overrides)
    assert_equal_runs(expected, train_tiny(env_id, tmp_path / "resumed", "unizero", **overrides))
    assert "imagined_entropy" in expected.metrics[-1]


def test_weights_depend_on_the_seed_and_not_on_evaluations_or_checkpoints(policy, tmp_path):
    rng_state = torch.get_rng_state()
    reference_run = train_tiny(RandomWalkEnv, tmp_path / "reference", policy)
    assert torch.equal(torch.get_rng_state(), rng_state)
    torch.rand(1)
    overrides = {"eval_every": 1, "checkpoint_every": 1, "n_evaluator_episode": 5, "quiet": False}
    assert have_equal_weights(reference_run, train_tiny(RandomWalkEnv, tmp_path / "run", policy, **overrides))
    other_seed_run = train_tiny(RandomWalkEnv, tmp_path / "other_seed", policy, seed=1)
    assert not have_equal_weights(reference_run, other_seed_run)


def test_stored_config_reproduces_the_run(policy, tmp_path):
    run = train_tiny("Walk-v0", tmp_path / "first", policy, seed=3, env_kwargs={"bonus": 2})
    assert_equal_runs(run, latentzero.train(config=run.path / "config.toml", out=tmp_path / "second"))


@pytest.mark.parametrize("varying_field", ["observation", "reward"])
def test_nondeterministic_episode_is_truncated_with_a_warning(varying_field, policy, tmp_path, capsys):
    step_counter = itertools.count()

    class NondeterministicEnv(RandomWalkEnv):
        def step(self, action):
            observation, reward, *_ = super().step(action)
            offset = next(step_counter)
            return observation + offset * (varying_field == "observation"), reward + offset, False, False, {}

    train_tiny(NondeterministicEnv, tmp_path, policy, max_env_step=16)
    assert train_tiny(NondeterministicEnv, tmp_path, policy).evaluations[-1]["env_step"] == 48
    assert "2 episode(s) in progress could not be restored" in capsys.readouterr().err


def make_custom_encoder(width=6):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Dropout(0.5), nn.Tanh())


def test_custom_encoder_is_trained_saved_and_resumed(policy, tmp_path):
    encoder = make_custom_encoder()
    uninterrupted_run = train_tiny(RandomWalkEnv, tmp_path / "uninterrupted", policy, encoder=encoder)
    train_tiny(RandomWalkEnv, tmp_path / "resumed", policy, encoder=encoder, max_env_step=16)
    resumed_run = train_tiny(RandomWalkEnv, tmp_path / "resumed", policy, encoder=encoder)
    assert have_equal_weights(uninterrupted_run, resumed_run)
    agent = latentzero.load(uninterrupted_run, encoder=encoder)
    assert latentzero.evaluate(agent, RandomWalkEnv).returns == uninterrupted_run.evaluations[-1]["returns"]
    assert torch.equal(encoder[0].weight, make_custom_encoder()[0].weight)
    assert not torch.equal(encoder[0].weight, agent.model.get_parameter("encoder.custom.module.0.weight"))


def test_missing_or_different_encoder_is_rejected(tmp_path):
    run = train_tiny(RandomWalkEnv, tmp_path / "run", encoder=make_custom_encoder(), max_env_step=16)
    for encoder, expected_message in [
        (None, "same architecture"),
        (make_custom_encoder(7), "does not match"),
    ]:
        with pytest.raises(SettingError, match=expected_message):
            latentzero.load(run, encoder=encoder)
    with pytest.raises(SettingError, match="same architecture"):
        train_tiny(RandomWalkEnv, run)
    for keyword, value in [("encoder", nn.Linear(3, 3)), ("encoder", nn.Linear), ("callback", 1)]:
        with pytest.raises(SettingError, match=f"^{keyword}: "):
            train_tiny(RandomWalkEnv, tmp_path / "new", **{keyword: value})
    assert not (tmp_path / "new").exists()


def test_callback_receives_every_record_and_only_true_stops_the_run(policy, tmp_path):
    events = []

    def callback(event):
        events.append(event)
        return np.True_ if event.env_step == 48 else "a truthy value"

    run = train_tiny(RandomWalkEnv, tmp_path, policy, callback=callback, max_env_step=1000, eval_every=32)
    assert [event.line for event in events if event.kind == "cycle"] == run.metrics
    assert [event.line for event in events if event.kind == "evaluation"] == run.evaluations
    assert [record["env_step"] for record in run.evaluations] == [32, 48]


def test_killed_process_resumes_to_an_identical_run(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "crash_recovery.py"
    command = [sys.executable, script, "--kills", "6", "--steps", "240", "--out", tmp_path / "kills.csv"]
    subprocess.run(command, check=True)
    rows = np.genfromtxt(tmp_path / "kills.csv", delimiter=",", names=True, dtype=None, encoding="utf-8")
    assert set(rows["policy"]) == {"unizero_ppo", "unizero"}
    assert rows["kills"].sum() == 12 and rows["kills_in_saves"].sum() >= 6
    assert rows["identical"].all()
