import os
import signal
import time
from pathlib import Path

import pytest
from helpers.envs import RandomWalkEnv
from helpers.runs import drop_timing_metrics, have_equal_weights, make_tiny_config, train_tiny
from helpers.training_steps import StepCountingEnv

import latentzero
from latentzero.core.errors import RunError
from latentzero.runs.run_directory import CONFIG_FILE, EVAL_LOG_FILE, RUN_INFO_FILE
from latentzero.sweeps.directory_sync import ChangeTracker, apply_changes


@pytest.fixture
def ray_address(monkeypatch):
    """The address of a one-CPU cluster that uses only the loopback interface."""
    # Despite its name, this variable restricts Ray to loopback on every platform.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    from ray._private import ray_constants
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before it was restricted to loopback"
    # The API server queries cloud metadata services even with usage statistics and the dashboard disabled.
    monkeypatch.setattr(Node, "start_api_server", lambda *_, **__: None)
    cluster = Cluster()
    try:
        cluster.add_node(
            num_cpus=1,
            node_ip_address="127.0.0.1",
            include_dashboard=False,
            no_monitor=True,
            object_store_memory=10**8,
        )
        assert cluster.address.startswith("127.0.0.1:")
        yield cluster.address
    finally:
        cluster.shutdown()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_ray_sweep_after_worker_loss_matches_local_run(ray_address, tmp_path, capsys):
    output_directory = tmp_path / "sweep"
    kill_marker_path, resumed_steps_path = tmp_path / "killed", tmp_path / "steps"

    class WorkerKillingEnv(StepCountingEnv):
        """Kills its worker once, after the checkpoint of step 32 has been synced to the driver."""

        def on_training_step(self):
            if kill_marker_path.exists():
                if self.step_count > 14:  # Excludes evaluation envs, which take at most 14 steps.
                    resumed_steps_path.write_text(str(self.step_count))
            elif self.step_count == 26:
                for _ in range(600):
                    if list(output_directory.glob("*/checkpoints/state-*32.safetensors")):
                        break
                    time.sleep(0.1)
                kill_marker_path.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    overrides = {"max_env_step": 96, "checkpoint_every": 32}
    (run,) = latentzero.sweep(
        WorkerKillingEnv, seeds=[1], ray=ray_address, out=output_directory, **make_tiny_config(**overrides)
    )
    reference_run = train_tiny(RandomWalkEnv, tmp_path / "reference", seed=1, **overrides)
    assert capsys.readouterr().err.count("worker was lost") == 1
    assert 32 <= int(resumed_steps_path.read_text()) < 48  # A restart from step 0 would take 48 per env.
    assert have_equal_weights(run, reference_run)
    assert drop_timing_metrics(run.metrics + run.evaluations) == drop_timing_metrics(
        reference_run.metrics + reference_run.evaluations
    )
    assert (run.path / RUN_INFO_FILE).exists()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
def test_ray_actor_hides_gpus_and_saves_when_sweep_is_stopped(ray_address, tmp_path):
    driver_pid = os.getpid()

    class SignalingEnv(StepCountingEnv):
        def on_training_step(self):
            assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
            if self.step_count == 40 and not (tmp_path / "signaled").exists():
                (tmp_path / "signaled").touch()
                os.kill(driver_pid, signal.SIGTERM)

    overrides = make_tiny_config(max_env_step=10**6, checkpoint_every=10**6, device="auto")
    with pytest.raises(SystemExit):
        latentzero.sweep(SignalingEnv, seeds=[0], ray=ray_address, out=tmp_path, **overrides)
    run = latentzero.Run(tmp_path / "unizero_ppo-seed0")
    assert (env_step := run.metrics[-1]["env_step"]) >= 80
    assert (run.path / "checkpoints" / f"state-{env_step:012d}.safetensors").exists()


def test_ray_version_mismatch_raises_run_error(ray_address, tmp_path, monkeypatch):
    import ray

    monkeypatch.setattr(ray, "__version__", "0.0.1")
    with pytest.raises(RunError, match=r"(?s)cannot connect to Ray at .*Version mismatch.*Ray: 0\.0\.1"):
        latentzero.sweep(RandomWalkEnv, ray=ray_address, out=tmp_path, **make_tiny_config())
    assert not ray.is_initialized()


def test_sync_appends_to_event_file_that_reader_has_open(tmp_path):
    source_path, replica_path = (tmp_path / name / "tensorboard/events.out.tfevents.1" for name in "ab")
    source_path.parent.mkdir(parents=True)
    source_path.write_bytes(b"first")
    tracker = ChangeTracker(tmp_path / "a")
    apply_changes(tracker.collect_changes(), tmp_path / "b")
    with replica_path.open("rb") as reader:
        source_path.write_bytes(b"first, second")
        apply_changes(tracker.collect_changes(), tmp_path / "b")
        assert reader.read() == b"first, second"


def test_synced_directory_matches_source_and_is_resumable(tmp_path):
    tracker, replica = ChangeTracker(tmp_path / "run"), tmp_path / "replica"
    replica.mkdir()

    def sync_replica(_=None):
        apply_changes(tracker.collect_changes(), replica)

    run = train_tiny(RandomWalkEnv, tracker.directory, checkpoint_every=16, callback=sync_replica)
    sync_replica()
    assert tracker.collect_changes().chunks == []
    assert ChangeTracker(replica).collect_changes() == ChangeTracker(run.path).collect_changes()
    resumed_runs = [train_tiny(RandomWalkEnv, path, max_env_step=64) for path in (replica, run.path)]
    assert have_equal_weights(*resumed_runs)


def test_sync_sends_config_and_run_info_first_and_eval_log_last(tmp_path):
    run = train_tiny(RandomWalkEnv, tmp_path / "run")
    names = [name for name, _, _ in ChangeTracker(run.path).collect_changes().chunks]
    assert names[:2] == [CONFIG_FILE, RUN_INFO_FILE]
    assert names[-1] == EVAL_LOG_FILE
