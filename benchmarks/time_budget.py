"""The return after a fixed time of training, for envs whose steps are nearly free.

It compares `--preset fast` with each task's PPO baseline. The time is the CPU time of training on one thread.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # For the envs in examples/.

from baseline_settings import BASELINES, MINATAR_PPO
from baselines import Stopwatch, evaluate_policy, make_env, make_model
from csv_output import Row, make_parser, write_rows
from tasks import TASKS

import latentzero
from latentzero.core.seeding import derive_evaluation_seeds

MAX_STEPS = 10**9  # The time ends a run.
PPO_BASELINES = {name: BASELINES[name]["PPO"] for name in ("Hopper-v5", "HalfCheetah-v5")} | {
    "MinAtar-Breakout": MINATAR_PPO
}
type Result = tuple[int, float]  # The env steps, and the mean return.


def train_latentzero(task_name: str, seed: int, budgets: list[int]) -> list[Result]:
    task, results = TASKS[task_name], []
    stopwatch = Stopwatch()

    def evaluate_when_due(event: latentzero.Event) -> bool:
        stopwatch.pause()
        if stopwatch.seconds[1] >= budgets[len(results)]:
            results.append((event.env_step, latentzero.evaluate(event.agent, task.env).mean))
        stopwatch.resume()
        return len(results) == len(budgets)

    with tempfile.TemporaryDirectory() as temp_directory:
        stopwatch.resume()  # So latentzero's start-up counts, and the baseline's does not.
        latentzero.train(
            task.env,
            policy="unizero_ppo",
            preset="fast",
            seed=seed,
            max_env_step=MAX_STEPS,
            eval_every=MAX_STEPS,
            action_rule="greedy",
            threads=1,
            device="cpu",
            callback=lambda event: len(results) == len(budgets) or evaluate_when_due(event),
            out=temp_directory,
            quiet=True,
        )
    return results


def train_ppo(task_name: str, seed: int, budgets: list[int]) -> list[Result]:
    task, baseline, results = TASKS[task_name], PPO_BASELINES[task_name], []
    model, seeds = make_model(task, baseline, seed), derive_evaluation_seeds(seed, task.num_episodes)
    envs, seconds = [make_env(task, baseline) for _ in seeds], 0.0
    for budget in budgets:
        while seconds < budget:
            start_time = time.process_time()
            model.learn(1, reset_num_timesteps=False)  # One rollout and its update.
            seconds += time.process_time() - start_time
        results.append((model.num_timesteps, evaluate_policy(model, envs, seeds)))
    return results


TRAIN_FUNCTIONS = {"fast": train_latentzero, "PPO": train_ppo}


def iter_rows(arguments: argparse.Namespace) -> Iterator[Row]:
    for task_name, seed, method in product(arguments.tasks, arguments.seeds, arguments.methods):
        results = TRAIN_FUNCTIONS[method](task_name, seed, arguments.seconds)
        row: Row = {"task": task_name, "seed": seed, "method": method}
        for seconds, (step_count, mean_return) in zip(arguments.seconds, results, strict=True):
            row |= {f"return_at_{seconds}_s": round(mean_return, 1), f"steps_at_{seconds}_s": step_count}
        yield row


def main() -> None:
    parser = make_parser(__doc__, "time_budget")
    parser.add_argument("--tasks", nargs="+", choices=PPO_BASELINES, default=list(PPO_BASELINES))
    parser.add_argument("--methods", nargs="+", choices=TRAIN_FUNCTIONS, default=list(TRAIN_FUNCTIONS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[200])
    parser.add_argument("--seconds", nargs="+", type=int, default=[60, 300], help="in ascending order")
    arguments = parser.parse_args()
    write_rows(arguments.out, iter_rows(arguments))


if __name__ == "__main__":
    main()
