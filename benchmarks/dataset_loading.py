"""CPU time and peak memory of loading a dataset: validation, writing to replay and fitting normalizers."""

import multiprocessing
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import torch
from csv_output import Row, make_parser, write_rows

from latentzero.config import parsing, presets
from latentzero.data.dataset import Dataset
from latentzero.envs.factory import EnvFactory
from latentzero.training.loop import TrainingLoop

CASES = [(100_000, 200), (1_000_000, 200), (1_000_000, 1_000_000)]  # (steps, episode length)


def measure_loading(step_count: int, length: int) -> Row:
    torch.set_num_threads(1)
    rng, flags = np.random.default_rng(0), np.zeros(length, bool)
    episodes = [
        {
            "observations": rng.random((length + 1, 4), np.float32),
            "actions": rng.integers(2, size=length),
            "rewards": rng.random(length),
            "terminations": flags,
            "truncations": flags,
        }
        for _ in range(step_count // length)
    ]
    factory = EnvFactory("CartPole-v1", {})
    settings = {"env": "CartPole-v1", "policy": "unizero_ppo", "dataset": episodes, "replay.capacity": 5e6}
    config = presets.apply_defaults(parsing.validate_config(settings), factory.specs)
    loop = TrainingLoop(config, factory.make_train_envs(config.n_envs, 0, 1), torch.device("cpu"))
    start_time, start_bytes = time.process_time(), psutil.Process().memory_info().rss
    loop.learner.add_dataset(Dataset(episodes, factory.specs, config.n_envs))
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "steps": step_count,
        "episode_length": length,
        "cpu_seconds": round(time.process_time() - start_time, 2),
        "added_peak_mb": round((peak_bytes - start_bytes) / 1e6),
    }


def iter_rows() -> Iterator[Row]:
    for case in CASES:  # Each has its own process, because the peak never falls.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            yield pool.submit(measure_loading, *case).result()


if __name__ == "__main__":
    write_rows(make_parser(__doc__, "dataset_loading").parse_args().out, iter_rows())
