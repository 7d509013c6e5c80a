import json
import os
import tempfile
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
from helpers.envs import RandomWalkEnv
from helpers.runs import drop_timing_metrics, have_equal_weights, make_tiny_config, to_cli_args, train_tiny

import latentzero
from latentzero.cli import main
from latentzero.config import presets
from latentzero.core.errors import RunError, SettingError
from latentzero.runs.status import get_failure_path, read_last_record
from latentzero.sweeps import subprocess_runner
from latentzero.sweeps.grid import expand_grid

ENV_ID = "helpers.envs:Walk-v0"


def find_paths_with(text, directory):
    """Return the paths under `directory` that have `text` in their name or content."""
    return [
        path
        for path in directory.rglob("*")
        if text in path.name or (path.is_file() and text.encode() in path.read_bytes())
    ]


@pytest.fixture
def started_run_names(monkeypatch):
    """The names of the jobs started. Jobs run in this process, to avoid a subprocess's import time."""
    names = []

    def run_in_process(job, stop_event, warn):
        names.append(job.path.name)
        subprocess_runner.train_job(job, job.path)

    monkeypatch.setattr(subprocess_runner, "run_in_subprocess", run_in_process)
    return names


def test_expand_grid_varies_setting_only_for_applicable_policy():
    overrides = {
        "env": ENV_ID,
        "policy": ["unizero_ppo", "unizero"],
        "seed": range(2),
        "ppo.clip_ratio": ["1e-1", 0.2],
    }
    jobs = expand_grid(overrides, Path("out"))
    assert [job.path.name for job in jobs] == [
        f"{name}-seed{seed}"
        for seed in (0, 1)
        for name in ("unizero_ppo-ppo.clip_ratio=0.1", "unizero_ppo-ppo.clip_ratio=0.2", "unizero")
    ]
    assert [job.config.ppo.clip_ratio for job in jobs[:2]] == [0.1, 0.2]


@pytest.mark.parametrize(
    "overrides", [{"policy": "unizero"}, {"policy": ["unizero_ppo", "unizero"], "search.reanalyze": False}]
)
def test_expand_grid_varies_imagination_under_unizero(overrides):
    jobs = expand_grid({"env": ENV_ID, "imagination.horizon": [3, 4]} | overrides, Path("out"))
    assert [job.config.imagination.horizon for job in jobs if job.config.policy == "unizero"] == [3, 4]


def test_expand_grid_separates_values_with_equal_sanitized_names():
    env_kwargs = [{"bonus": "../a"}, {"bonus": "..:a"}]
    jobs = expand_grid({"env": ENV_ID, "policy": "unizero", "env_kwargs": env_kwargs}, Path("out"))
    assert len(jobs) == 2
    assert {job.path.parent for job in jobs} == {Path("out")}


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"policies": ["unizero"], "ppo.epochs": [1, 2]}, "ppo.epochs: .*does not apply to policy unizero"),
        ({"contxt": [1, 2]}, "Did you mean context"),
        ({"context": [4, 0]}, "context: .*greater"),
        ({"seeds": []}, "seed: expected at least one value"),
        ({"seeds": [0], "seed": 1}, "seed: specified twice"),
        ({"jobs": 0}, "jobs"),
        ({"model.heads": [2, 7]}, "model.heads"),
    ],
)
def test_sweep_rejects_invalid_arguments_before_any_run(tmp_path, overrides, expected_message):
    with pytest.raises(SettingError, match=expected_message):
        latentzero.sweep(ENV_ID, out=tmp_path / "out", **overrides)
    assert not (tmp_path / "out").exists()


def test_repeated_sweep_runs_only_unfinished_jobs(tmp_path, started_run_names):
    config_args = to_cli_args(make_tiny_config())
    command = ["sweep", ENV_ID, "--jobs=1", "--out", str(tmp_path), *config_args, "--seeds", "0"]
    assert main(command) == main([*command, "1"]) == main([*command, "1"]) == 0
    assert started_run_names == ["unizero_ppo-seed0", "unizero_ppo-seed1"]
    assert main([*command, "--max-env-step", "64"]) == 0
    evaluations = latentzero.Run(tmp_path / started_run_names[0]).evaluations
    assert [record["env_step"] for record in evaluations] == [48, 64]
    with pytest.raises(RunError, match="context was 3 and is now 4"):
        latentzero.sweep(ENV_ID, out=tmp_path, **make_tiny_config(context=4))


def test_sweep_rejects_finished_run_when_previous_override_is_omitted(tmp_path, started_run_names):
    latentzero.sweep(ENV_ID, seeds=[0], out=tmp_path, **make_tiny_config())
    with pytest.raises(RunError, match="context was 3 and is now"):
        latentzero.sweep(ENV_ID, seeds=[0], out=tmp_path, **make_tiny_config(context=None))
    assert started_run_names == ["unizero_ppo-seed0"]


def test_sweep_resumes_with_stored_config_after_defaults_change(tmp_path, started_run_names, monkeypatch):
    overrides = make_tiny_config(**{"replay.capacity": None})
    (run,) = latentzero.sweep(ENV_ID, seeds=[0], out=tmp_path, **overrides)
    stored_capacity = run.config.replay.capacity
    monkeypatch.setattr(presets, "MAX_DEFAULT_REPLAY_BYTES", 10**5)
    (job,) = expand_grid(overrides | {"env": ENV_ID}, tmp_path)
    assert job.config.replay.capacity != stored_capacity
    latentzero.sweep(ENV_ID, seeds=[0], out=tmp_path, **overrides | {"max_env_step": 64})
    assert run.config.replay.capacity == stored_capacity
    assert run.evaluations[-1]["env_step"] == 64


class ScaledRewardEnv(RandomWalkEnv):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.scale, *rest


def test_sweep_refuses_changed_env_unless_overwrite_is_set(tmp_path, started_run_names):
    arguments = {"seeds": [0], "out": tmp_path, **make_tiny_config()}
    (run,) = latentzero.sweep(lambda: ScaledRewardEnv(1.0), **arguments)
    latentzero.sweep(lambda: ScaledRewardEnv(1.0), **arguments)
    with pytest.raises(RunError, match=r"another env: .* was 1 and is -1.*overwrite"):
        latentzero.sweep(lambda: ScaledRewardEnv(-1.0), **arguments | {"seeds": [1, 0]})
    assert len(started_run_names) == 1
    latentzero.sweep(lambda: ScaledRewardEnv(-1.0), overwrite=True, **arguments)
    assert max(value for record in run.evaluations for value in record["returns"]) < 0


def test_sweep_evaluates_on_eval_env(tmp_path, started_run_names):
    env, eval_env = (partial(ScaledRewardEnv, scale) for scale in (1.0, -1.0))
    (run,) = latentzero.sweep(env, eval_env=eval_env, seeds=[0], out=tmp_path, **make_tiny_config())
    assert min(value for record in run.metrics for value in record["returns"]) > 0
    assert max(run.evaluations[-1]["returns"]) < 0


def test_sweep_skips_run_that_callback_ended_until_budget_is_raised(tmp_path, started_run_names):
    run = train_tiny(ENV_ID, tmp_path / "unizero_ppo-seed0", seed=0, callback=lambda _: True)
    latentzero.sweep(ENV_ID, seeds=[0], out=tmp_path, **make_tiny_config())
    assert (started_run_names, run.evaluations[-1]["env_step"]) == ([], 16)
    latentzero.sweep(ENV_ID, seeds=[0], out=tmp_path, **make_tiny_config(max_env_step=64))
    assert run.evaluations[-1]["env_step"] == 64


def test_sweep_run_matches_standalone_run_when_other_jobs_fail(tmp_path):
    def make_env(fault):
        env = RandomWalkEnv()
        if fault:
            env.step = lambda _: os._exit(9) if fault == "exit" else 1 / 0
        return env

    gym.register("ParentProcessOnly-v0", make_env)
    env_kwargs = [{"fault": fault} for fault in ("raise", "exit", "")]
    with pytest.raises(latentzero.SweepError, match="2 of 3 runs failed") as exc_info:
        latentzero.sweep(
            "ParentProcessOnly-v0",
            seeds=[5],
            jobs=2,
            out=tmp_path / "sweep",
            env_kwargs=env_kwargs,
            **make_tiny_config(),
        )
    (raising_run, error_message), (_, exit_message) = exc_info.value.failures.items()
    assert "ZeroDivisionError" in error_message
    assert "status 9" in exit_message
    assert "Traceback" in json.loads(get_failure_path(raising_run.path).read_text())["output"]
    (run,) = exc_info.value.runs
    reference_run = train_tiny(RandomWalkEnv, tmp_path / "reference", seed=5)
    assert have_equal_weights(run, reference_run)
    assert drop_timing_metrics(run.metrics) == drop_timing_metrics(reference_run.metrics)


def test_sweep_writes_credentials_to_no_file_or_name(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def make_env(api_key, level):
        def fail(_):
            assert not find_paths_with("DUMMY", tmp_path)  # It includes any temporary file.
            print(f"connecting with {api_key}", flush=True)
            raise ConnectionError(f"rejected {api_key}")

        env = RandomWalkEnv()
        env.step = fail
        return env

    env_kwargs = [{"api_key": "DUMMY-KEY-123", "level": level} for level in range(2)]
    with pytest.raises(latentzero.SweepError, match="rejected <redacted>"):
        latentzero.sweep(make_env, seeds=[0], out=tmp_path, env_kwargs=env_kwargs, **make_tiny_config())
    assert len(list(tmp_path.glob("*.failed.json"))) == 2
    assert find_paths_with("DUMMY", tmp_path) == []
    assert "DUMMY" not in capsys.readouterr().err


def test_expand_grid_rejects_env_kwargs_that_differ_only_in_credentials():
    overrides = {"env": lambda api_key: RandomWalkEnv(), "policy": "unizero"}
    with pytest.raises(SettingError, match=r"differ in more than their credentials, got .*<redacted>"):
        expand_grid(overrides | {"env_kwargs": [{"api_key": "DUMMY-1"}, {"api_key": "DUMMY-2"}]}, Path("out"))


def test_read_last_record_returns_long_record_before_incomplete_line(tmp_path):
    log_path, long_record = tmp_path / "log", {"returns": [1.5] * 5000}
    assert read_last_record(log_path) is None
    log_path.write_text('{"a": 1}\n' + json.dumps(long_record) + '\n{"b"')
    assert read_last_record(log_path) == long_record
