"""Two gloo ranks run this file as a script once, and the tests read the runs that they write."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers.envs import ContextualBanditEnv, RandomWalkEnv
from helpers.keypoint_envs import TwoCameraEnv, use_short_fits
from helpers.runs import drop_timing_metrics, have_equal_weights, train_tiny

import latentzero
from latentzero.core import distributed
from latentzero.core.errors import RunError
from latentzero.reporting.log_reader import load_runs

LONG_RUN_CONFIG = {"max_env_step": 128, "checkpoint_every": 32, "ppo.epochs": 4, "ppo.target_kl": 1e-5}


def make_bandit_env():
    return ContextualBanditEnv(spaces.Box(-1, 1, (1,)), np.float32([[-1], [1]]))


class EndlessEnv(RandomWalkEnv):
    def step(self, action):
        return self.get_observation() * 0, 0.0, False, False, {}


def interrupt_evaluation(output_directory):
    """Only rank 1 gets the signal, and the evaluation would take days."""

    def schedule_signal(_):
        if distributed.get_rank() == 1:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()

    with pytest.raises(SystemExit):
        train_tiny(
            EndlessEnv, output_directory, max_env_step=32, eval_step_limit=10**9, callback=schedule_signal
        )


def run_rank(output_directory):
    train_tiny(RandomWalkEnv, output_directory / "uninterrupted", **LONG_RUN_CONFIG)
    is_second_rank = distributed.get_rank() == 1

    def interrupt_second_rank(event):
        if is_second_rank and event.env_step == 64:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        train_tiny(
            RandomWalkEnv, output_directory / "resumed", callback=interrupt_second_rank, **LONG_RUN_CONFIG
        )
    if is_second_rank:  # Simulate a kill before its last save.
        next((output_directory / "resumed/ranks/1/checkpoints").glob("state-*064.safetensors")).unlink()
    train_tiny(RandomWalkEnv, output_directory / "resumed", **LONG_RUN_CONFIG)
    train_tiny(
        RandomWalkEnv,
        output_directory / "search",
        "unizero",
        max_env_step=1000,
        callback=lambda _: is_second_rank,
    )
    with use_short_fits():
        train_tiny(TwoCameraEnv, output_directory / "keypoints", max_env_step=128, **{"model.keypoints": 3})
    interrupt_evaluation(output_directory / "interrupted")
    train_tiny(RandomWalkEnv, output_directory / "bandit", max_env_step=64)  # It is overwritten below.
    stop_config = {"stop_value": 1, "eval_every": 64, "n_evaluator_episode": 16}
    train_tiny(
        make_bandit_env,
        output_directory / "bandit",
        max_env_step=3000,
        learning_rate=0.01,
        overwrite=True,
        **stop_config,
    )


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as server:
        port = server.getsockname()[1]
    torchrun_args = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    env |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}  # loopback
    subprocess.run([sys.executable, *torchrun_args, __file__, directory], env=env, check=True, timeout=300)
    return directory


@pytest.mark.parametrize("name", ["uninterrupted", "resumed", "search", "keypoints", "bandit"])
def test_ranks_have_equal_weights_and_normalizers(output_directory, name):
    assert have_equal_weights(output_directory / name, output_directory / name / "ranks/1")


def test_ranks_collect_different_episodes_and_stop_on_kl_together(output_directory):
    path = output_directory / "uninterrupted"
    first_metrics, second_metrics = latentzero.Run(path).metrics, latentzero.Run(path / "ranks/1").metrics
    assert [record["env_step"] for record in first_metrics] == [32, 64, 96, 128]
    assert first_metrics[0]["returns"] != second_metrics[0]["returns"]
    assert any(record["kl_stop"] for record in first_metrics)
    assert [record["ppo_steps"] for record in first_metrics] == [
        record["ppo_steps"] for record in second_metrics
    ]


def test_ranks_resume_from_the_latest_common_checkpoint(output_directory):
    uninterrupted_run = latentzero.Run(output_directory / "uninterrupted")
    resumed_run = latentzero.Run(output_directory / "resumed")
    assert have_equal_weights(uninterrupted_run, resumed_run)
    assert drop_timing_metrics(uninterrupted_run.metrics) == drop_timing_metrics(resumed_run.metrics)


def test_signal_to_one_rank_during_an_evaluation_saves_all_ranks(output_directory):
    assert len(list(output_directory.glob("interrupted/**/state-*032.safetensors"))) == 2
    assert latentzero.Run(output_directory / "interrupted").evaluations == []


def test_callback_on_one_rank_stops_all_ranks(output_directory):
    assert [record["env_step"] for record in latentzero.Run(output_directory / "search").evaluations] == [32]


def test_distributed_run_learns_the_bandit(output_directory):
    assert latentzero.evaluate(output_directory / "bandit", make_bandit_env, episodes=30, seed=7).mean == 1


def test_distributed_run_counts_once_and_needs_its_world_size_to_resume(output_directory):
    assert len(load_runs([output_directory / "uninterrupted"])) == 1
    with pytest.raises(RunError, match="2 ranks"):
        train_tiny(
            RandomWalkEnv, output_directory / "uninterrupted", **LONG_RUN_CONFIG | {"max_env_step": 256}
        )


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
