"""Measure the benchmark's missing curves, then regenerate its tables and plots.

    python benchmarks/run.py                                  # all tasks
    python benchmarks/run.py CartPole-v1 --methods unizero_ppo PPO --remeasure
    python benchmarks/run.py Walker2d-v5 --methods unizero_ppo --seeds 0 --out runs/tuning

docs/benchmarks.md has the protocol.
"""

import argparse
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import publish
import torch
from baseline_settings import BASELINES
from curves import RESULTS_DIRECTORY, CurvePoint, find_hold_start, get_curve_path, write_curve
from stamp import describe_commit, make_stamp
from tasks import ALL_ALGORITHMS, METHODS, TASKS, VARIANTS, Task, list_seeds

import latentzero

sys.path.append(str(Path(__file__).parents[1]))  # For the envs in examples/.

WORK_DIRECTORY = Path("runs", "benchmark")  # An interrupted run resumes from here, at the same commit.


def get_max_steps(task: Task, method: str) -> int:
    if task.comparison_step and method in VARIANTS:
        return task.comparison_step
    return task.max_steps if method in ALL_ALGORITHMS else task.variant_max_steps or task.max_steps


def should_stop(task: Task, method: str, points: list[CurvePoint]) -> bool:
    """Return whether a run of latentzero that has had the evaluations `points` is complete."""
    last_step, hold_start = points[-1].env_step, find_hold_start(points, task.threshold)
    if hold_start is None or (task.comparison_step and method in VARIANTS):
        return last_step >= get_max_steps(task, method)
    if task.comparison_step and method == "unizero_ppo":
        return last_step >= max(task.extension_factor * hold_start.env_step, task.comparison_step)
    return True


def read_points(run_directory: Path) -> list[CurvePoint]:
    return [
        CurvePoint(line["env_step"], line["train_seconds"], fmean(line["returns"]), line["train_cpu_seconds"])
        for line in latentzero.Run(run_directory).evaluations
    ]


def train_method(task: Task, method: str, seed: int, run_directory: Path) -> list[CurvePoint]:
    def check_progress(event: latentzero.Event) -> bool:
        return event.kind == "evaluation" and should_stop(task, method, read_points(run_directory))

    latentzero.train(
        task.env,
        env_kwargs=task.env_kwargs,
        seed=seed,
        context=task.context,
        preset=task.preset,
        max_env_step=task.extension_factor * task.max_steps if task.comparison_step else task.max_steps,
        eval_every=task.eval_every,
        n_evaluator_episode=task.num_episodes,
        eval_step_limit=30_000,  # Unless it is given, it depends on the run's own episodes.
        callback=check_progress,
        out=run_directory,
        quiet=True,
        **{"device": "cpu", "threads": 1} | METHODS[method],
    )
    return read_points(run_directory)


def measure_curve(task_name: str, method: str, seed: int, path: Path, extend: bool = True) -> None:
    task, commit = TASKS[task_name], describe_commit(Path(latentzero.__file__).parents[2])
    task = task if extend else replace(task, extension_factor=1)
    run_directory = WORK_DIRECTORY / commit / task_name / f"{method}-{seed}"
    if commit.endswith(("-dirty", "unknown")):  # Other code may have started the run.
        shutil.rmtree(run_directory, ignore_errors=True)
    start_time = time.perf_counter()
    if method in METHODS:
        points = train_method(task, method, seed, run_directory)
    else:
        from baselines import run_baseline  # The other methods do not need Stable-Baselines3.

        points = run_baseline(task, BASELINES[task_name][method], seed)
    total_seconds = round(time.perf_counter() - start_time, 1)  # with start-up and evaluation
    write_curve(path, points, make_stamp(commit) | {"total_seconds": total_seconds})
    shutil.rmtree(run_directory, ignore_errors=True)
    hold_start = find_hold_start(points, task.threshold)
    step, seconds, mean_return, cpu_seconds = hold_start or points[-1]
    result = f"holds {task.threshold:g} from" if hold_start else f"ends with {mean_return:.4g} at"
    times = f"{cpu_seconds:.1f} s of CPU time and {seconds:.1f} s of wall-clock time"
    print(f"{task_name}, {method}, seed {seed}: {result} step {step:,}, after {times}", flush=True)


def list_methods(task_name: str) -> list[str]:
    return [*TASKS[task_name].methods, *BASELINES.get(task_name, ())]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="TASK")
    parser.add_argument(
        "--methods",
        nargs="+",
        help="default: each task's methods and baselines; gpu only if CUDA is available",
    )
    parser.add_argument("--seeds", nargs="+", type=int, help="default: each task's seeds")
    parser.add_argument("--remeasure", action="store_true", help="also measure the curves that exist")
    parser.add_argument(
        "--out", type=Path, default=RESULTS_DIRECTORY, help="a directory for curves that are not published"
    )
    parser.add_argument(
        "--no-extension", dest="extend", action="store_false", help="skip the check for a late collapse"
    )
    parser.add_argument("--no-publish", action="store_true", help="do not regenerate the tables and plots")
    arguments = parser.parse_args()
    if unknown_tasks := set(arguments.tasks) - set(TASKS):
        parser.error(f"expected tasks among {', '.join(TASKS)}; got {', '.join(sorted(unknown_tasks))}")
    known_methods = sorted({method for task_name in arguments.tasks for method in list_methods(task_name)})
    if unknown_methods := sorted(set(arguments.methods or ()) - set(known_methods)):
        parser.error(f"expected methods among {', '.join(known_methods)}; got {', '.join(unknown_methods)}")
    if not arguments.methods:
        arguments.methods = [name for name in known_methods if name != "gpu" or torch.cuda.is_available()]
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # Each curve gets a new process, so that none profits from the caches of another.
    with ProcessPoolExecutor(max_workers=1, max_tasks_per_child=1) as executor:
        for task_name in arguments.tasks:
            for method in list_methods(task_name):
                for seed in arguments.seeds or list_seeds(task_name, method):
                    path = get_curve_path(arguments.out, task_name, method, seed)
                    if method in arguments.methods and (arguments.remeasure or not path.exists()):
                        executor.submit(
                            measure_curve, task_name, method, seed, path, arguments.extend
                        ).result()
    if not arguments.no_publish and arguments.out == RESULTS_DIRECTORY:
        publish.main()


if __name__ == "__main__":
    main()
