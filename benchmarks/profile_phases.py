"""The time per env step of each training phase on Pong, with its lower bound and Stable-Baselines3's PPO.

A phase's lower bound is its FLOP count at this machine's peak FLOP/s, plus the emulator time for collection.
"""

import time
import timeit
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from csv_output import Row, make_parser, write_rows
from torch.utils.flop_counter import FlopCounterMode

from latentzero.config import parsing, presets
from latentzero.core import hardware
from latentzero.envs.factory import EnvFactory
from latentzero.training.api import get_emulator_thread_count
from latentzero.training.loop import TrainingLoop

PONG_ENV_ID = "PongNoFrameskip-v4"
PHASES = ("collect", "policy", "tracking", "model", "rehearse", "model_and_rehearse")
NUM_STEPS = 8_000  # Of warm-up, and then of timing. The timed steps include one fit of the landmark detector.


@contextmanager
def make_warmed_up_loop(env: str, num_steps: int = NUM_STEPS, **overrides: Any) -> Iterator[TrainingLoop]:
    """Yield a training loop that has taken `num_steps` env steps."""
    factory = EnvFactory(env, {})
    user_config = parsing.validate_config(
        {"env": env, "warmup_steps": 0, "replay.capacity": 50_000} | overrides
    )
    config = presets.apply_defaults(user_config, factory.specs)
    torch.set_num_threads(config.threads_per_operation)
    device = hardware.resolve_device(config.device)
    num_threads = get_emulator_thread_count(config, device)
    with closing(factory.make_train_envs(config.n_envs, 0, num_threads)) as envs:
        loop = TrainingLoop(config, envs, device)
        loop.collector.reset_envs()
        run_steps(loop, num_steps)
        yield loop


def run_steps(loop: TrainingLoop, num_steps: int) -> list[dict[str, Any]]:
    """Run iterations until at least `num_steps` more env steps are taken. Return their metrics records."""
    end_step, records = loop.env_step + num_steps, []
    while loop.env_step < end_step:
        records.append(loop.run_iteration())
    return records


def measure_phase_seconds(loop: TrainingLoop, num_steps: int = NUM_STEPS) -> dict[str, float]:
    """Return the seconds per env step of each phase that ran."""
    start_step = loop.env_step
    records = run_steps(loop, num_steps)
    totals = {phase: sum(record.get(f"{phase}_seconds", 0) for record in records) for phase in PHASES}
    return {phase: total / (loop.env_step - start_step) for phase, total in totals.items() if total}


def count_phase_flops() -> dict[str, float]:
    """Return each phase's floating-point operations per env step, in matrix products and convolutions."""
    totals = Counter()

    @contextmanager
    def count_flops(phase: str) -> Iterator[None]:
        with FlopCounterMode(display=False) as counter:
            yield
        totals[phase] += counter.get_total_flops()

    # The first fit of the landmark detector is at step 2,000.
    with make_warmed_up_loop(PONG_ENV_ID, 2_100, policy="unizero_ppo", device="cpu") as loop:
        start_step = loop.env_step
        with mock.patch.object(loop.learner.timer, "time_phase", count_flops):
            for _ in range(4):  # At 1.25 imagination rounds per iteration, 4 iterations have exactly 5.
                loop.run_iteration()
    totals["model_and_rehearse"] = totals["model"] + totals["rehearse"]
    return {phase: totals[phase] / (loop.env_step - start_step) for phase in PHASES}


def measure_peak_flops() -> float:
    """Return the higher FLOP/s of matmul and convolution, for which PyTorch uses different libraries."""
    size = 32 * 32
    matrix = torch.randn(size, size)
    images, kernel = matrix.view(1, 32, 32, size).movedim(-1, 1), matrix.view(size, size, 1, 1)
    operations = [lambda: matrix @ matrix, lambda: torch.conv2d(images.expand(16, -1, -1, -1), kernel)]
    return max(
        2 * batch_size * size**3 / min(timeit.repeat(operation, number=1, repeat=5))
        for operation, batch_size in zip(operations, (1, 16), strict=True)
    )


def measure_emulator_seconds(loop: TrainingLoop) -> float:
    """Return the emulator's seconds per env step, under random actions."""
    vector_env = loop.collector.envs.env
    shape = (NUM_STEPS // vector_env.num_envs, vector_env.num_envs)
    actions = np.random.default_rng(0).integers(6, size=shape)
    start_time = time.perf_counter()
    for action in actions:
        vector_env.step(action)
    return (time.perf_counter() - start_time) / actions.size


def measure_baseline_seconds(device: str = "cpu", num_steps: int = NUM_STEPS // 2) -> float:
    """Return the seconds per env step of the RL Baselines3 Zoo's Atari PPO."""
    import ale_py  # noqa: F401  (registers the Atari envs)
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    envs = VecFrameStack(make_atari_env(PONG_ENV_ID, 8, seed=0), 4)
    model = PPO("CnnPolicy", envs, n_steps=128, batch_size=256, n_epochs=4, device=device).learn(1)
    start_time, start_step = time.perf_counter(), model.num_timesteps
    model.learn(num_steps, reset_num_timesteps=False)
    return (time.perf_counter() - start_time) / (model.num_timesteps - start_step)


def make_row(name: str, num_threads: int, seconds: float, lower_bound_seconds: float | None = None) -> Row:
    return {
        "part": name,
        "threads": num_threads,
        "step_us": round(1e6 * seconds),
        "floor_us": round(1e6 * lower_bound_seconds) if lower_bound_seconds else "",
        "steps_per_second": "" if name in PHASES else round(1 / seconds),
    }


def main() -> None:
    parser = make_parser(__doc__, "phases")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    arguments = parser.parse_args()
    flop_counts, rows = count_phase_flops(), []
    for num_threads in arguments.threads:
        with make_warmed_up_loop(
            PONG_ENV_ID,
            policy="unizero_ppo",
            device="cpu",
            threads=num_threads,
            overlap_updates=num_threads > 1,
        ) as loop:
            seconds, peak_flops = measure_phase_seconds(loop), measure_peak_flops()
            lower_bounds = {phase: flop_counts[phase] / peak_flops for phase in seconds}
            lower_bounds["collect"] += measure_emulator_seconds(loop)
        rows += [make_row(phase, num_threads, seconds[phase], lower_bounds[phase]) for phase in seconds]
        rows.append(make_row("whole cycle", num_threads, sum(seconds.values()), sum(lower_bounds.values())))
        rows.append(make_row("Stable-Baselines3 PPO", num_threads, measure_baseline_seconds()))
    write_rows(arguments.out, rows)


if __name__ == "__main__":
    main()
