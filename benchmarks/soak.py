"""The resource usage of a long run. Each mode writes benchmarks/results/soak-MODE.csv.

python benchmarks/soak.py long         # 1M steps of a small model: memory, file handles, throughput, disk
python benchmarks/soak.py pong         # the same for 50,000 steps of Pong, with a replay buffer that wraps
python benchmarks/soak.py checkpoints  # save times while replay fills with 1M Atari steps; 5 GB of disk
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from csv_output import Row, write_rows
from curves import RESULTS_DIRECTORY
from profile_phases import PONG_ENV_ID, make_warmed_up_loop

import latentzero
from latentzero.training.checkpoints import CheckpointManager

PONG_OVERRIDES = {"env": PONG_ENV_ID, "policy": "unizero_ppo", "device": "cpu"}
SMALL_MODEL_OVERRIDES = {
    "env": "CartPole-v1",
    "policy": "unizero_ppo",
    "device": "cpu",
    "n_envs": 32,
    "rollout_steps": 25,
    "eval_every": 50_000,
    "n_evaluator_episode": 2,
    "model": {"width": 32, "hidden": 32, "replay_ratio": 0.005},
    "imagination": {"rounds": 1, "starts": 32},
    "replay": {"capacity": 50_000},
}
STEPS_BY_MODE = {"long": 1_000_000, "pong": 50_000, "checkpoints": 1_000_000}
ROW_COUNT = 25


def measure_resource_usage(output_directory: Path) -> Row:
    def sum_megabytes(pattern: str) -> float:
        return round(sum(path.stat().st_size for path in output_directory.rglob(pattern)) / 1e6, 2)

    process = psutil.Process()
    return {
        "memory_mb": round(process.memory_info().rss / 1e6, 1),
        "file_handles": process.num_fds(),
        "tensor_files_mb": sum_megabytes("*.safetensors"),
        "logs_mb": sum_megabytes("*.jsonl"),
    }


def monitor_run(overrides: dict[str, Any], num_steps: int, output_directory: Path) -> list[Row]:
    """Train, and sample the resource usage ROW_COUNT times.

    `steps_per_second` covers training since the previous row. `wall_seconds` includes saves and evaluations.
    """
    rows: list[Row] = []
    start_time, last_row_step, train_seconds = time.perf_counter(), 0, 0.0

    def record_usage(event: latentzero.Event) -> None:
        nonlocal last_row_step, train_seconds
        if event.kind != "cycle":
            return
        train_seconds += sum(value for key, value in event.line.items() if key.endswith("_seconds"))
        if event.env_step * ROW_COUNT // num_steps > last_row_step * ROW_COUNT // num_steps:
            row = {
                "env_step": event.env_step,
                "steps_per_second": round((event.env_step - last_row_step) / train_seconds, 1),
                "wall_seconds": round(time.perf_counter() - start_time, 1),
            }
            rows.append(row | measure_resource_usage(output_directory))
            last_row_step, train_seconds = event.env_step, 0.0

    latentzero.train(**overrides, max_env_step=num_steps, out=output_directory, callback=record_usage)
    return rows


def time_checkpoints(num_steps: int, output_directory: Path) -> Iterator[Row]:
    """Time each save while replay fills with copies of one step. Saves do not compress or inspect frames."""
    with make_warmed_up_loop(num_steps=0, **PONG_OVERRIDES | {"replay.capacity": num_steps}) as loop:
        config, replay, env_indices = loop.config, loop.replay, loop.collector.env_indices
        first_steps = replay.read_rows(replay.to_flat_indices(env_indices, np.zeros_like(env_indices)))
        checkpoint_manager = CheckpointManager(output_directory, loop)
        while loop.env_step < num_steps:
            for _ in range(min(config.checkpoint_every, num_steps - loop.env_step) // config.n_envs or 1):
                replay.write_rows(replay.to_flat_indices(env_indices, replay.write_counts), first_steps)
                replay.write_counts += 1
                loop.learner.env_step += config.n_envs
            start_time = time.perf_counter()
            checkpoint_manager.save({})
            row = {"env_step": loop.env_step, "save_seconds": round(time.perf_counter() - start_time, 3)}
            yield row | measure_resource_usage(output_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=STEPS_BY_MODE)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    num_steps = arguments.steps or STEPS_BY_MODE[arguments.mode]
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temp_directory:
        if arguments.mode == "checkpoints":
            rows = list(time_checkpoints(num_steps, Path(temp_directory)))
        elif arguments.mode == "long":
            rows = monitor_run(SMALL_MODEL_OVERRIDES, num_steps, Path(temp_directory))
        else:
            overrides = PONG_OVERRIDES | {"replay.capacity": num_steps * 2 // 5, "n_evaluator_episode": 1}
            rows = monitor_run(overrides, num_steps, Path(temp_directory))
    write_rows(arguments.out or RESULTS_DIRECTORY / f"soak-{arguments.mode}.csv", rows)


if __name__ == "__main__":
    main()
