"""TensorBoard, W&B in offline mode and MLflow on a local store. No test uses the network."""

import select
import socket
import sys
from statistics import fmean

import pytest
from helpers.envs import RandomWalkEnv
from helpers.runs import train_tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from latentzero.core import extras
from latentzero.core.errors import MissingExtraError, RunError
from latentzero.runs import loggers

SECRET = "dummy-s3cr3t"


class InfoEnv(RandomWalkEnv):
    def __init__(self, api_key=None):
        super().__init__()

    def step(self, action):
        return *super().step(action)[:4], {"is_success": True, "cost (€)": 2.5}


def train_with_a_crash(output_directory, **overrides):
    """Crash at step 48, and resume from step 32 with a larger budget."""
    overrides |= {"env_kwargs": {"api_key": SECRET}, "checkpoint_every": 32}
    with pytest.raises(ZeroDivisionError):
        train_tiny(
            InfoEnv, output_directory, callback=lambda event: event.env_step == 48 and 1 / 0, **overrides
        )
    return train_tiny(InfoEnv, output_directory, max_env_step=64, **overrides)


def assert_no_secret(directory):
    assert not [
        path for path in directory.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


def test_tensorboard_scalars_match_the_logs_after_a_crash_and_a_resume(tmp_path):
    run = train_with_a_crash(tmp_path, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    expected = [(record["env_step"], pytest.approx(record["entropy"])) for record in run.metrics]
    assert [(scalar.step, scalar.value) for scalar in events.Scalars("cycle/entropy")] == expected
    (record,) = run.evaluations
    for name, value in {
        "return": fmean(record["returns"]),
        "length": fmean(record["lengths"]),
        "success_rate": 1,
        "info/cost (€)": 2.5,
    }.items():
        assert [scalar.value for scalar in events.Scalars(f"evaluation/{name}")] == [pytest.approx(value)]


@pytest.fixture
def server_socket():
    """A local socket that stands in for every server that W&B knows."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def test_wandb_resume_continues_one_run_without_credentials(tmp_path, monkeypatch, server_socket):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{server_socket.getsockname()[1]}")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["latentzero", "--env-kwargs", SECRET])
    wandb = pytest.importorskip("wandb")
    try:
        run = train_with_a_crash(tmp_path / "run", wandb=True)
    finally:
        wandb.teardown()
    assert not select.select([server_socket], [], [], 0)[0]
    paths = list(tmp_path.glob("wandb/offline-run-*/run-*.wandb"))
    assert {path.name for path in paths} == {f"run-{(run.path / 'tracking_id').read_text()}.wandb"}
    content = b"".join(path.read_bytes() for path in paths)
    assert repr(fmean(run.evaluations[0]["returns"])).encode() in content
    assert b"evaluation/success_rate" in content and b"<redacted>" in content
    assert_no_secret(tmp_path)


def test_mlflow_resume_continues_one_run_without_credentials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    client = pytest.importorskip("mlflow").MlflowClient()
    run = train_with_a_crash(tmp_path / "run", mlflow=True)
    (tracked_run,) = client.search_runs([client.get_experiment_by_name("latentzero").experiment_id])
    history = client.get_metric_history(tracked_run.info.run_id, "cycle/entropy")
    expected = {record["env_step"]: record["entropy"] for record in run.metrics}
    assert {metric.step: metric.value for metric in history} == expected
    assert tracked_run.data.metrics["evaluation/return"] == fmean(run.evaluations[0]["returns"])
    assert (tracked_run.info.status, tracked_run.data.tags["max_env_step"]) == ("FINISHED", "64")
    assert tracked_run.data.params["policy"] == "unizero_ppo"
    assert_no_secret(tmp_path)


def test_logger_failure_stops_a_run_only_before_training(tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise ConnectionError("service unavailable")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="tensorboard: cannot start logging"):
        patch.setattr(loggers.TensorBoardLogger, "__init__", fail)
        train_tiny(RandomWalkEnv, tmp_path, tensorboard=True)
    monkeypatch.setattr(loggers.TensorBoardLogger, "write", fail)
    assert len(train_tiny(RandomWalkEnv, tmp_path, tensorboard=True).metrics) == 3
    assert capsys.readouterr().err.count("logging to tensorboard has stopped: service unavailable") == 1


@pytest.mark.parametrize("name", loggers.LOGGER_TYPES)
def test_missing_extra_is_reported_before_the_run_directory_is_created(name, tmp_path, monkeypatch):
    monkeypatch.setitem(extras.MODULES_BY_EXTRA, name, ["not_installed"])
    with pytest.raises(MissingExtraError, match=rf"\.\[{name}\]"):
        train_tiny(RandomWalkEnv, tmp_path / "run", **{name: True})
    assert not (tmp_path / "run").exists()
