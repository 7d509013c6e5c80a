"""Run the CUDA tests, then time each training phase on the GPU and on one CPU thread. Requires a GPU.

Each row is written as soon as it is measured. At `--timeout`, the script stops and keeps the rows so far.
"""

import importlib.util
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
from csv_output import Row, make_parser, write_rows
from profile_phases import (
    PONG_ENV_ID,
    make_warmed_up_loop,
    measure_baseline_seconds,
    measure_phase_seconds,
    run_steps,
)
from tasks import ALL_ALGORITHMS

from latentzero.core.graphs import WARMUP_CALL_COUNT

TEST_DIRECTORY = Path(__file__).parents[1] / "tests"
TEST_FILES = [TEST_DIRECTORY / "core" / "test_graphs.py", TEST_DIRECTORY / "training" / "test_cuda.py"]
PHASES = ("collect", "policy", "model", "rehearse")
# Counted from the first update. Every CUDA graph must be captured before the timed iterations.
NUM_WARMUP_ITERATIONS = WARMUP_CALL_COUNT + 3
# On Pong these are steps 2,816 to 3,840, between the landmark detector's fits at 2,000 and 4,000.
NUM_TIMED_ITERATIONS = 8
NUM_BASELINE_STEPS = 2_048  # Two PPO rollouts.
DEFAULT_TIMEOUT_SECONDS = 270  # With startup and shutdown, the script ends within 5 minutes.


def run_cuda_tests(timeout: float) -> None:
    """Exit unless the tests that require CUDA pass within `timeout` seconds."""
    # `requires_cuda` is a skipif mark. The other tests in these files run on the CPU, in the test suite.
    command = [sys.executable, "-m", "pytest", "-q", "-m", "skipif", *TEST_FILES]
    if importlib.util.find_spec("xdist"):
        command += ["-n", "4"]
    try:
        exit_code = subprocess.call(command, timeout=timeout)
    except subprocess.TimeoutExpired:
        sys.exit(f"The CUDA tests exceeded --timeout {timeout:g}, so nothing was timed.")
    if exit_code:
        sys.exit(f"The CUDA tests failed, so nothing was timed: expected exit code 0, got {exit_code}.")


def measure_steady_state(env: str, **overrides: Any) -> dict[str, float]:
    """Return each phase's seconds per env step, excluding encoder fits and CUDA graph captures."""
    with make_warmed_up_loop(env, 0, overlap_updates=False, **overrides) as loop:
        steps_per_iteration = loop.config.n_envs * loop.config.rollout_steps
        if encoder_updater := loop.learner.encoder_updater:
            run_steps(loop, encoder_updater.start_step)
        run_steps(loop, NUM_WARMUP_ITERATIONS * steps_per_iteration)
        return measure_phase_seconds(loop, NUM_TIMED_ITERATIONS * steps_per_iteration)


def make_row(env: str, method: str, hardware_name: str, seconds: dict[str, float]) -> Row:
    phases = {f"{phase}_us": round(1e6 * seconds[phase]) if phase in seconds else "" for phase in PHASES}
    throughput = round(1 / sum(seconds.values()))
    return {"env": env, "method": method, "on": hardware_name, **phases, "steps_per_second": throughput}


def iter_rows(envs: list[str]) -> Iterator[Row]:
    gpu_name = torch.cuda.get_device_name().removeprefix("NVIDIA ")
    overrides_by_hardware: dict[str, dict[str, Any]] = {
        "one CPU thread": {"device": "cpu"},
        f"{gpu_name} without graphs": {"device": "cuda", "cuda_graphs": False},
        gpu_name: {"device": "cuda"},
    }
    for env, policy, hardware_name in product(envs, ALL_ALGORITHMS, overrides_by_hardware):
        seconds = measure_steady_state(env, policy=policy, **overrides_by_hardware[hardware_name])
        yield make_row(env, policy, hardware_name, seconds)
    if PONG_ENV_ID in envs:
        seconds = {"all": measure_baseline_seconds("cuda", NUM_BASELINE_STEPS)}
        yield make_row(PONG_ENV_ID, "Stable-Baselines3 PPO", gpu_name, seconds)


def write_timings(envs: list[str], path: Path) -> None:
    write_rows(path, iter_rows(envs))


def main() -> None:
    parser = make_parser(__doc__, "gpu")
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", PONG_ENV_ID])
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT_SECONDS,
        help="in seconds, for tests and timing together",
    )
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.timeout
    if not torch.cuda.is_available():
        sys.exit("Expected a CUDA device, but torch.cuda.is_available() is False.")
    run_cuda_tests(arguments.timeout)
    # A child process can be killed at the deadline even inside a CUDA call. CUDA does not survive a fork.
    process = multiprocessing.get_context("spawn").Process(
        target=write_timings, args=(arguments.envs, arguments.out), daemon=True
    )
    process.start()
    process.join(max(deadline - time.monotonic(), 0))
    if process.is_alive():
        process.kill()
        process.join()
        sys.exit(f"Exceeded --timeout {arguments.timeout:g}. Any rows printed above are in {arguments.out}.")
    sys.exit(process.exitcode)


if __name__ == "__main__":
    main()
