"""The time of training iterations in this source tree and in another, such as an earlier commit's.

    git worktree add ../latentzero-0.1.0 53b04ff
    python benchmarks/iteration_speed.py ../latentzero-0.1.0

Both trees train with their defaults through `latentzero.train`, in alternating processes. Times are per env
step, so they are comparable if the trees differ in the steps per iteration.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from statistics import median

from csv_output import Row, make_parser, write_rows
from tasks import ALL_ALGORITHMS

ROOT = Path(__file__).parents[1]


def time_steps(
    source_tree: Path, env: str, policy: str, arguments: argparse.Namespace
) -> tuple[float, float]:
    """Return the CPU and wall-clock microseconds per env step. Call it in a new process."""
    sys.path.insert(0, str(source_tree / "src"))
    import latentzero

    samples = []

    def record_sample(event: latentzero.Event) -> None:
        if event.kind == "cycle" and event.env_step >= arguments.start:
            samples.append((event.env_step, time.process_time(), time.perf_counter()))

    max_steps = arguments.start + arguments.steps
    with tempfile.TemporaryDirectory() as temp_directory:
        latentzero.train(
            env,
            policy=policy,
            threads=arguments.threads,
            max_env_step=max_steps,
            eval_every=2 * max_steps,
            checkpoint_every=2 * max_steps,
            n_evaluator_episode=1,
            eval_step_limit=1,
            device="cpu",
            callback=record_sample,
            out=temp_directory,
            quiet=True,
        )
    steps, cpu_seconds, seconds = (last - first for first, last in zip(samples[0], samples[-1], strict=True))
    return 1e6 * cpu_seconds / steps, 1e6 * seconds / steps


def iter_rows(arguments: argparse.Namespace) -> Iterator[Row]:
    trees = {"other": arguments.other_tree.resolve(), "this": ROOT}
    with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as executor:
        for env, policy in product(arguments.envs, arguments.policies):
            timings = {name: [] for name in trees}
            for _, (name, tree) in product(range(arguments.repeats), trees.items()):
                timings[name].append(executor.submit(time_steps, tree, env, policy, arguments).result())
            row = {"env": env, "policy": policy, "threads": arguments.threads}
            for index, clock in enumerate(["CPU", "wall"]):
                other, this = (median(timing[index] for timing in timings[name]) for name in trees)
                row[f"other {clock}_us"], row[f"{clock}_us"] = round(other), round(this)
                row[f"{clock} speedup"] = round(other / this, 2)
            yield row


def main() -> None:
    parser = make_parser(__doc__, "iteration_speed")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("other_tree", type=Path, help="a checkout of latentzero")
    parser.add_argument("--envs", nargs="+", default=["CartPole-v1", "LunarLander-v3", "Pendulum-v1"])
    parser.add_argument("--policies", nargs="+", choices=ALL_ALGORITHMS, default=ALL_ALGORITHMS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--start", type=int, default=2_200, help="env steps before the timing, for warm-up")
    parser.add_argument("--steps", type=int, default=3_000, help="env steps that are timed")
    parser.add_argument("--repeats", type=int, default=3, help="runs per tree; the median is reported")
    arguments = parser.parse_args()
    if not (arguments.other_tree / "src" / "latentzero" / "__init__.py").exists():
        parser.error(f"other_tree: expected a directory with src/latentzero, got {arguments.other_tree}")
    write_rows(arguments.out, iter_rows(arguments))


if __name__ == "__main__":
    main()
