"""`init_from`: a new run that starts from another run's agent."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from helpers.fixture_envs import CASES
from helpers.loops import SMALL_CONFIG, SMALL_CONFIG_BY_POLICY
from helpers.probe_envs import BanditEnv
from helpers.runs import drop_timing_metrics, have_equal_weights, make_tiny_config, to_cli_args, train_tiny

import latentzero
from latentzero.cli import main
from latentzero.core.errors import RunError, SettingError
from latentzero.training.source_agent import ARCHITECTURE_SETTINGS

FORMAT1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format1"
UNSET_ARCHITECTURE = dict.fromkeys(ARCHITECTURE_SETTINGS)


def fine_tune(source, output_directory, policy="unizero_ppo", env="Walk-v0", **overrides):
    return train_tiny(env, output_directory, policy, init_from=source, **UNSET_ARCHITECTURE | overrides)


def capture_initial_weights(weights):
    def callback(event):
        if not event.env_step:
            weights.update(event.agent.model.state_dict())

    return callback


@pytest.fixture
def source(tmp_path):
    return train_tiny("Walk-v0", tmp_path / "source", **{"model.layers": 2, "ppo.gamma": 0.9})


def test_new_run_starts_with_the_weights_and_architecture_of_its_source(source, policy, tmp_path):
    weights, expected = {}, latentzero.load(source).model.state_dict()
    run = fine_tune(
        source, tmp_path / "run", policy, env_kwargs={"bonus": 1}, callback=capture_initial_weights(weights)
    )
    torch.testing.assert_close(weights, dict(expected), rtol=0, atol=0)
    assert (run.config.model.layers, run.config.model.width, run.config.context) == (2, 16, 3)
    assert run.config.gamma == 0.9
    assert [record["env_step"] for record in run.evaluations] == [0, 48]
    assert not have_equal_weights(run, source)


@pytest.mark.parametrize("name", CASES)
def test_format_1_agent_is_fine_tuned(name, tmp_path):
    if name == "landmarks":
        pytest.importorskip("ale_py")
    source, weights, encoder = FORMAT1_DIRECTORY / name, {}, CASES[name].make_encoder()
    agent = latentzero.load(source, encoder=encoder)
    overrides = {"encoder": encoder, "callback": capture_initial_weights(weights), "max_env_step": 16}
    run = fine_tune(source / "agent.safetensors", tmp_path, env=agent.config.env, **overrides)
    torch.testing.assert_close(weights, dict(agent.model.state_dict()), rtol=0, atol=0)
    assert "policy_loss" in run.metrics[0]


def test_agent_adapts_when_the_best_action_changes(policy, tmp_path):
    config = (
        SMALL_CONFIG
        | SMALL_CONFIG_BY_POLICY[policy]
        | {"policy": policy, "quiet": True, "n_evaluator_episode": 1}
    )

    def make_env(best_action):
        return BanditEnv(spaces.Discrete(3), lambda action: action == best_action)

    source = latentzero.train(partial(make_env, 0), out=tmp_path / "source", max_env_step=240, **config)
    run = latentzero.train(
        partial(make_env, 2), init_from=source, out=tmp_path / "run", max_env_step=400, **config
    )
    assert [run.evaluations[index]["returns"] for index in (0, -1)] == [[0], [1]]


def test_mismatches_are_refused(source, tmp_path):
    with pytest.raises(SettingError, match=r"do not match .*expected .*\(2,\).*got .*\(4,\)"):
        fine_tune(source, tmp_path / "run", env="CartPole-v1")
    with pytest.raises(SettingError, match=r"model\.width: expected 16 as in init_from, got 32"):
        fine_tune(source, tmp_path / "run", **{"model.width": 32})
    with pytest.raises(SettingError, match="init_from: expected an agent file"):
        fine_tune(tmp_path / "absent", tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(SettingError, match="another directory than that of init_from"):
        fine_tune(source, source.path, overwrite=True)
    assert source.evaluations


def test_run_resumes_without_its_source_and_refuses_a_changed_one(source, policy, tmp_path):
    expected = fine_tune(source, tmp_path / "expected", policy, eval_every=16)
    fine_tune(source, tmp_path / "actual", policy, eval_every=16, max_env_step=16)
    train_tiny("Walk-v0", source.path, overwrite=True, seed=1, **{"model.layers": 2})
    with pytest.raises(RunError, match="another init_from"):
        fine_tune(source, tmp_path / "actual", policy)
    shutil.rmtree(source.path)
    actual = fine_tune(source, tmp_path / "actual", policy, eval_every=16)
    assert have_equal_weights(actual, expected)
    assert drop_timing_metrics(actual.evaluations) == drop_timing_metrics(expected.evaluations)


def test_offline_run_can_have_a_source_and_be_one(source, monkeypatch, tmp_path):
    logs = latentzero.collect_episodes(latentzero.load(source), "Walk-v0", steps=30)
    overrides = {"dataset": logs, "max_env_step": 0, "offline": {"cloning_iterations": 1, "iterations": 1}}
    offline = fine_tune(source, tmp_path / "offline", **overrides)
    monkeypatch.chdir(tmp_path)
    assert main(["train", "Walk-v0", *to_cli_args(make_tiny_config(init_from=offline.path))]) == 0
    assert latentzero.load("runs/Walk-v0-unizero_ppo-finetuned-seed0").config.model.layers == 2
