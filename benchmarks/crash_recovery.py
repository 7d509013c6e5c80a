"""Kill training repeatedly with SIGKILL, and compare the result with an uninterrupted run.

    python benchmarks/crash_recovery.py

Half of the kills occur at a random time, and half during a checkpoint save. A run that finishes is compared,
and the remaining kills go to a new run. Trainers are forked, so that no kill occurs during an import.
"""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from csv_output import Row, make_parser, write_rows
from safetensors.torch import load_file

import latentzero

BASE_OVERRIDES = {
    "n_envs": 2,
    "rollout_steps": 10,
    "eval_every": 100,
    "checkpoint_every": 40,
    "n_evaluator_episode": 2,
    "eval_step_limit": 30,
    "warmup_steps": 0,
    "device": "cpu",
    "model": {"width": 16, "hidden": 16, "batch_size": 32, "replay_ratio": 0.05},
    "replay": {"capacity": 1000, "priority_exponent": 0.6},
}
POLICY_OVERRIDES = {
    "unizero_ppo": {"imagination": {"rounds": 1, "starts": 8, "horizon": 4}},
    "unizero": {"search": {"simulations": 4, "reanalysis_rounds": 1, "reanalysis_roots": 8}},
}


def train_until_fsync(train_kwargs: dict[str, Any], kill_at_fsync_index: int | None) -> None:
    """Train, and send SIGKILL to this process at call number `kill_at_fsync_index` of os.fsync.

    A save calls fsync on each file before its rename, and on the directory after it.
    """
    fsync_counter, original_fsync = itertools.count(), os.fsync

    def fsync_or_kill(descriptor: int) -> None:
        if next(fsync_counter) == kill_at_fsync_index:
            os.kill(os.getpid(), signal.SIGKILL)
        original_fsync(descriptor)

    os.fsync = fsync_or_kill
    latentzero.train(**train_kwargs)


def run_until_killed(
    train_kwargs: dict[str, Any], kill_at_fsync_index: int | None, timeout: float | None
) -> bool:
    """Start or resume a run in a child process. Return whether it was killed before it finished."""
    process = multiprocessing.get_context("fork").Process(
        target=train_until_fsync, args=(train_kwargs, kill_at_fsync_index)
    )
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        sys.exit(f"the trainer failed: expected exit code 0 or {-signal.SIGKILL}, got {process.exitcode}")
    return process.exitcode != 0


def read_records_without_timing(run: latentzero.Run) -> list[dict[str, Any]]:
    records = run.evaluations + run.metrics
    return [{key: value for key, value in record.items() if "second" not in key} for record in records]


def are_runs_identical(expected_run: latentzero.Run, actual_run: latentzero.Run) -> bool:
    for file_name in ("agent.safetensors", "best.safetensors"):
        expected, actual = (load_file(run.path / file_name) for run in (expected_run, actual_run))
        if not all(torch.equal(expected[key], actual[key]) for key in expected):
            return False
    return read_records_without_timing(expected_run) == read_records_without_timing(actual_run)


def run_trial(env: str, policy: str, num_steps: int, num_kills: int, output_directory: Path) -> Row:
    train_kwargs = BASE_OVERRIDES | POLICY_OVERRIDES[policy] | {"env": env, "policy": policy, "quiet": True}
    latentzero.train(**train_kwargs, max_env_step=20, out=output_directory / "warm-up")
    train_kwargs["max_env_step"], start_time = num_steps, time.perf_counter()
    reference_run = latentzero.train(**train_kwargs, out=output_directory / "reference")
    seconds_per_kill, rng = (time.perf_counter() - start_time) / num_kills, random.Random(0)
    kill_count, is_identical = 0, []
    while kill_count < num_kills:
        run = latentzero.Run(output_directory / str(len(is_identical)))
        while kill_count < num_kills:
            if kill_count % 2:
                kill_at_fsync_index, timeout = None, rng.uniform(0, 3 * seconds_per_kill)
            else:
                kill_at_fsync_index, timeout = rng.randrange(24), None
            if not run_until_killed(train_kwargs | {"out": run}, kill_at_fsync_index, timeout):
                break
            kill_count += 1
        is_identical.append(are_runs_identical(reference_run, latentzero.train(**train_kwargs, out=run)))
    return {
        "env": env,
        "policy": policy,
        "steps": num_steps,
        "runs": len(is_identical),
        "kills": kill_count,
        "kills_in_saves": (kill_count + 1) // 2,
        "identical": all(is_identical),
    }


def main() -> None:
    parser = make_parser(__doc__, "kills")
    parser.add_argument("--env", default="CartPole-v1")
    parser.add_argument("--kills", type=int, default=50, help="number of kills per policy")
    parser.add_argument("--steps", type=int, default=4000)
    arguments = parser.parse_args()
    # Neither a thread pool nor autograd's per-GPU threads survive a fork.
    torch.set_num_threads(1)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as temp_directory:
        rows = [
            run_trial(arguments.env, policy, arguments.steps, arguments.kills, Path(temp_directory, policy))
            for policy in POLICY_OVERRIDES
        ]
    write_rows(arguments.out, rows)
    sys.exit(not all(row["identical"] for row in rows))


if __name__ == "__main__":
    main()
