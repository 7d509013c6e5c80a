"""Stopping a sweep saves its runs and leaves no process."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import psutil
import pytest
from helpers.runs import make_tiny_config, to_cli_args

from latentzero.runs.status import read_last_record

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

# The env's `step` never returns, and holds the GIL, so no thread of its process can run.
HUNG_ENV_SOURCE = """
import ctypes, pathlib, gymnasium
from helpers.training_steps import StepCountingEnv

class HungEnv(StepCountingEnv):
    def on_training_step(self):
        pathlib.Path(__file__).with_name("hung").touch()
        while True:
            ctypes.PyDLL(None).sleep(600)

gymnasium.register("Hung-v0", HungEnv)
"""


def wait_until(predicate):
    deadline = time.monotonic() + 120
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def have_exited(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


@contextmanager
def start_sweep(env_id, directory, is_ready):
    """Yield the sweep's process and its descendants once `is_ready()` is true."""
    config_args = to_cli_args(make_tiny_config(max_env_step=10**6, checkpoint_every=10**6))
    command = [sys.executable, "-m", "latentzero", "sweep", env_id, "--jobs=1", "--out=sweep", *config_args]
    python_path = os.pathsep.join([str(Path(__file__).parents[1]), *map(os.path.abspath, sys.path)])
    process = psutil.Popen(
        command, cwd=directory, env=os.environ | {"PYTHONPATH": python_path}, stdin=subprocess.DEVNULL
    )
    children = []
    try:
        wait_until(lambda: is_ready() or process.poll() is not None)
        children = process.children(recursive=True)
        yield process, children
    finally:
        for member in [process, *children]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


@pytest.mark.parametrize(
    ("signal_name", "signals_children"), [("SIGTERM", True), ("SIGHUP", False), ("SIGKILL", False)]
)
def test_signal_checkpoints_running_job_and_starts_no_more(tmp_path, signal_name, signals_children):
    signal_number, run_directory = signal.Signals[signal_name], tmp_path / "sweep/unizero_ppo-seed0"
    metrics_path = run_directory / "metrics.jsonl"
    with start_sweep("helpers.envs:Walk-v0", tmp_path, lambda: read_last_record(metrics_path)) as started:
        process, children = started
        for member in [*children, process] if signals_children else [process]:
            member.send_signal(signal_number)
        assert process.wait(120) == (-signal_number if signal_name == "SIGKILL" else 128 + signal_number)
        wait_until(lambda: have_exited(children))
    assert list(run_directory.parent.iterdir()) == [run_directory]
    env_step = read_last_record(metrics_path)["env_step"]
    assert (run_directory / "checkpoints" / f"state-{env_step:012d}.safetensors").exists()


@pytest.mark.parametrize("signal_names", [["SIGTERM", "SIGTERM"], ["SIGKILL"]])
def test_hung_env_releases_lock_after_sweep_exits(tmp_path, signal_names):
    (tmp_path / "hung_env.py").write_text(HUNG_ENV_SOURCE)
    with start_sweep("hung_env:Hung-v0", tmp_path, (tmp_path / "hung").exists) as (process, children):
        for name in signal_names:
            process.send_signal(signal.Signals[name])
            time.sleep(1)
        wait_until(lambda: have_exited([process, *children]))
    with filelock.FileLock(tmp_path / "sweep/unizero_ppo-seed0/.lock", timeout=10) as lock:
        assert lock.is_locked
