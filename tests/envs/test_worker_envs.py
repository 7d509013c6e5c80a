"""Envs in worker processes. They are defined inside functions, so that no worker imports PyTorch."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers.runs import drop_timing_metrics, have_equal_weights, train_tiny

from latentzero.core.errors import EnvError, SettingError
from latentzero.envs.factory import EnvFactory


def test_workers_match_single_process_for_id_registered_at_runtime(policy, tmp_path, monkeypatch):
    entry_point = gym.spec("CartPole-v1").entry_point
    spec = gym.envs.registration.EnvSpec("Custom-v0", entry_point, max_episode_steps=5)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    reference_run = train_tiny(spec.id, tmp_path / "reference", policy, n_envs=3, eval_every=24)
    train_tiny(spec.id, tmp_path / "workers", policy, n_envs=3, eval_every=24, max_env_step=24)
    worker_run = train_tiny(spec.id, tmp_path / "workers", policy, n_envs=3, eval_every=24, workers=2)
    assert have_equal_weights(reference_run, worker_run)
    assert drop_timing_metrics(reference_run.metrics) == drop_timing_metrics(worker_run.metrics)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("inject_fault", "expected_message"),
    [
        (lambda: 1 / 0, r"(?s)env 0 at episode step 1 .* ZeroDivisionError.*in step"),
        (lambda: os._exit(9), r"the worker of envs \[0, 1\] exited at step 1 with status 9"),
    ],
)
def test_worker_failure_raises_and_stops_all_workers(inject_fault, expected_message, tmp_path):
    class FailingWrapper(gym.Wrapper):
        def step(self, action):
            if multiprocessing.parent_process():  # The probe steps the env in the trainer's process.
                inject_fault()
            return self.env.step(action)

    with pytest.raises(EnvError, match=expected_message):
        train_tiny(lambda: FailingWrapper(gym.make("CartPole-v1")), tmp_path, workers=1)
    assert not multiprocessing.active_children()


ASYNC_ENV_FN = partial(gym.make_vec, "CartPole-v1", 2, "async")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("env", "workers"), [("CartPole-v1", 1), (ASYNC_ENV_FN, 0)])
def test_stop_signal_to_all_processes_saves_checkpoint(env, workers, signal_number, tmp_path):
    def send_signal(event):
        if event.env_step == 16:
            for worker in multiprocessing.active_children():
                os.kill(worker.pid, signal_number)
        else:
            signal.raise_signal(signal_number)

    with pytest.raises((KeyboardInterrupt, SystemExit)):
        train_tiny(env, tmp_path, workers=workers, callback=send_signal)
    assert int(max(tmp_path.glob("checkpoints/state-*")).stem[-3:]) > 16
    assert not multiprocessing.active_children()


def test_killed_async_worker_raises_and_stops_all_workers():
    envs = EnvFactory(ASYNC_ENV_FN, {}).make_train_envs(2, 0, 1)
    envs.reset([0, 1], [0, 1])
    envs.env.processes[0].kill()
    with pytest.raises(EnvError, match="a worker process exited"), closing(envs):
        envs.step([0, 1], np.zeros((2, 1), int))
    assert not multiprocessing.active_children()


def test_env_in_worker_can_start_and_terminate_processes():
    class ProcessWrapper(gym.Wrapper):
        def step(self, action):
            program = subprocess.Popen(["sleep", "60"])
            process = multiprocessing.Process(target=time.sleep, args=(60,))
            process.start()
            program.terminate()
            process.terminate()
            process.join(20)
            return *self.env.step(action)[:4], {"program": program.wait(20), "process": process.exitcode}

    factory = EnvFactory(lambda: ProcessWrapper(gym.make("CartPole-v1")), {})
    with closing(factory.make_train_envs(1, 1, 1)) as envs:
        envs.reset([0], [0])
        (timestep,) = envs.step([0], np.array([[0]]))
    assert timestep.info == {"program": -signal.SIGTERM, "process": -signal.SIGTERM}


def test_unpicklable_env_factory_is_rejected(tmp_path):
    with pytest.raises(SettingError, match=r"workers: .* cannot be pickled"):
        train_tiny(partial(lambda _: gym.make("CartPole-v1"), threading.Lock()), tmp_path / "run", workers=1)
    assert not (tmp_path / "run").exists()


BLOCKING_ENV_SCRIPT = """
import ctypes, subprocess, sys
import gymnasium as gym
import numpy as np
from latentzero.envs.factory import EnvFactory

class BlockingWrapper(gym.Wrapper):
    def step(self, action):
        subprocess.Popen(["sleep", "100"])
        print("blocked", flush=True)
        (ctypes.PyDLL if sys.platform == "linux" else ctypes.CDLL)(None).sleep(100)  # PyDLL holds the GIL.

make_env = lambda: BlockingWrapper(gym.make("CartPole-v1"))
workers = int(sys.argv[1])
envs = EnvFactory(make_env if workers else lambda: gym.vector.AsyncVectorEnv([make_env]), {})
envs = envs.make_train_envs(1, workers, 1)
envs.reset([0], [0])
envs.step([0], np.array([[0]]))
"""


@pytest.mark.parametrize("workers", ["1", "0"])
def test_blocked_worker_and_its_subprocess_exit_when_parent_is_killed(workers):
    with subprocess.Popen(
        [sys.executable, "-c", BLOCKING_ENV_SCRIPT, workers], stdout=subprocess.PIPE
    ) as parent:
        assert parent.stdout.readline() == b"blocked\n"
        parent.kill()
        assert parent.communicate(timeout=30)[0] == b""  # The pipe reaches EOF only after all of them exit.
