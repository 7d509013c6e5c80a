"""Offline training, offline-then-online training and fine-tuning, against the baselines that each must beat.

    python benchmarks/offline.py Inventory Pendulum --seeds 200 201 202

Each task's results go to benchmarks/results/offline/TASK-POLICY-SEED.csv, one row per evaluation. Runs
are kept in `--runs`, so a repeated command resumes them.
`--methods` selects a part of the comparison.
"""

import argparse
import csv
import shutil
import sys
from collections.abc import Callable, Iterator
from itertools import chain, product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from csv_output import Row, write_rows
from curves import RESULTS_DIRECTORY

import latentzero
from latentzero.config.schema import OfflineConfig

sys.path.insert(0, str(Path(__file__).parents[1]))  # for examples/

LOGGED_STEPS = 20_000
NOT_RUN = "not run"
METHODS = ("logs", "cloning", "offline", "offline-online", "online", "changed-new", "changed-finetuned")
# Each method that needs logs, with the one whose run it continues. That gives the same result as a new run.
PREVIOUS_METHODS = {"logs": "logs", "cloning": "cloning", "offline": "cloning", "offline-online": "offline"}

type Policy = Callable[[np.ndarray], Any]


def make_inventory_policy(rng: np.random.Generator) -> Policy:
    """A base-stock rule with too high a level, and a random order in 20% of the periods."""
    return lambda state: int(rng.integers(11) if rng.random() < 0.2 else np.clip(34 - state.sum(), 0, 15))


def make_pendulum_policy(rng: np.random.Generator) -> Policy:
    """Energy pumping and a PD controller near the top, with noise as large as the torque limit."""

    def act(observation: np.ndarray) -> np.ndarray:
        cosine, sine, velocity = observation
        energy = velocity**2 / 2 + 15 * (cosine - 1)
        torque = -8 * sine - 1.5 * velocity if cosine > 0.85 else -energy * velocity
        return np.clip([0.5 * np.clip(torque, -2, 2) + rng.normal(0, 1.5)], -2, 2).astype(np.float32)

    return act


def make_lander_policy(rng: np.random.Generator) -> Policy:
    """Gymnasium's heuristic, with a random action in 40% of the steps."""
    from gymnasium.envs.box2d.lunar_lander import LunarLander, heuristic

    env = LunarLander()
    return lambda state: int(rng.integers(4) if rng.random() < 0.4 else heuristic(env, state))


class Task(NamedTuple):
    env: str | Callable[..., Any]
    make_policy: Callable[[np.random.Generator], Policy] | None  # None: an agent after `online_steps` / 5
    online_steps: int  # the usual budget
    changed_kwargs: dict[str, Any]


def make_hopper(mass_factor: float = 1.0) -> Any:
    env = latentzero.make_env("Hopper-v5")
    env.unwrapped.model.body_mass[:] *= mass_factor
    env.unwrapped.model.body_inertia[:] *= mass_factor
    return env


TASKS: dict[str, Task] = {
    "Inventory": Task("examples.inventory:Inventory-v0", make_inventory_policy, 30_000, {"mean_demand": 7}),
    "Pendulum": Task("Pendulum-v1", make_pendulum_policy, 9_000, {"g": 12.0}),
    "LunarLander": Task("LunarLander-v3", make_lander_policy, 39_000, {"enable_wind": True}),
    "Hopper": Task(make_hopper, None, 99_000, {"mass_factor": 1.3}),
}


def collect_logs(task: Task, seed: int, directory: Path) -> list[latentzero.Episode]:
    if task.make_policy:
        policy = task.make_policy(np.random.default_rng(seed))
    else:
        settings = {"policy": "unizero_ppo", "seed": seed, "max_env_step": task.online_steps // 5}
        policy = latentzero.load(latentzero.train(task.env, out=directory / "logger", quiet=True, **settings))
        policy.action_rule = "sample"
    return latentzero.collect_episodes(policy, task.env, steps=LOGGED_STEPS, seed=seed)


def stop_after_cloning(event: latentzero.Event) -> bool:
    return event.line.get("offline_iteration") == OfflineConfig().cloning_iterations


def measure_methods(
    task: Task, methods: list[str], policy: str, seed: int, directory: Path, source: str
) -> Iterator[Row]:
    logs = collect_logs(task, seed, directory) if PREVIOUS_METHODS.keys() & methods else []
    short_budget, changed = task.online_steps // 3, {"env_kwargs": task.changed_kwargs}
    common = {"policy": policy, "seed": seed, "eval_every": short_budget // 2, "quiet": True}
    settings_by_method: dict[str, dict[str, Any]] = {
        "cloning": {"dataset": logs, "max_env_step": 0, "callback": stop_after_cloning},
        "offline": {"dataset": logs, "max_env_step": 0},
        "offline-online": {"dataset": logs, "max_env_step": short_budget},
        "online": {"max_env_step": task.online_steps},
        "changed-new": changed | {"max_env_step": task.online_steps},
        "changed-finetuned": changed | {"max_env_step": short_budget, "init_from": directory / source},
    }
    for method in methods:
        if method == "logs":
            yield make_row(
                method, 0, [episode["rewards"].sum() for episode in logs[:-1]], 0
            )  # The last is cut.
            continue
        path, previous_path = directory / method, directory / PREVIOUS_METHODS.get(method, method)
        if previous_path.exists() and not path.exists():
            shutil.copytree(previous_path, path)
        run = latentzero.train(task.env, out=path, **common | settings_by_method[method])
        for record in run.evaluations:
            if (
                method == "cloning" and policy == "unizero"
            ):  # The baseline is the cloned policy without search.
                record["returns"] = latentzero.evaluate(latentzero.load(run, simulations=0), task.env).returns
            yield make_row(method, record["env_step"], record["returns"], record["train_cpu_seconds"])


def make_row(method: str, env_step: int, returns: list[float], cpu_seconds: float) -> Row:
    mean_return = round(float(fmean(returns)), 1)
    return {"method": method, "env_step": env_step, "return": mean_return, "cpu_seconds": round(cpu_seconds)}


def read_rows(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def summarize_results(directory: Path) -> tuple[list[Row], list[Row]]:
    """Return a row for each file in `directory`: about datasets, and about fine-tuning."""
    dataset_rows, fine_tuning_rows = [], []
    for path in sorted(directory.glob("*.csv")):
        curves: dict[str, list[float]] = {method: [] for method in METHODS}
        for row in read_rows(path):
            curves[row["method"]].append(float(row["return"]))
        row = dict(zip(("task", "policy", "seed"), path.stem.split("-"), strict=True))
        final = {method: round(curve[-1]) if curve else NOT_RUN for method, curve in curves.items()}
        if curves["offline"]:
            lowest = round(min(curves["offline-online"])) if curves["offline-online"] else NOT_RUN
            dataset_rows.append(
                row
                | {method: final[method] for method in ("logs", "cloning", "offline", "online")}
                | {"offline_then_a_third": final["offline-online"], "its_lowest": lowest}
            )
        if tuned := curves["changed-finetuned"]:
            returns = {"unchanged_agent": round(tuned[0]), "tuned_for_a_third": final["changed-finetuned"]}
            fine_tuning_rows.append(row | returns | {"new_run": final["changed-new"]})
    return dataset_rows, fine_tuning_rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument(
        "--source", choices=("online", "offline"), default="online", help="The run to fine-tune."
    )
    parser.add_argument("--policy", default="unizero_ppo")
    parser.add_argument("--seeds", nargs="+", type=int, default=[200, 201, 202])
    parser.add_argument("--runs", type=Path, default=Path("runs/offline-benchmark"))
    parser.add_argument("--out", type=Path, default=RESULTS_DIRECTORY / "offline")
    args = parser.parse_args()
    for task_name, seed in product(args.tasks, args.seeds):
        name = f"{task_name}-{args.policy}-{seed}"
        path = args.out / f"{name}.csv"
        other_rows = [row for row in read_rows(path) if row["method"] not in args.methods]
        rows = measure_methods(
            TASKS[task_name], args.methods, args.policy, seed, args.runs / name, args.source
        )
        write_rows(path, chain(other_rows, rows))
    for name, summary_rows in zip(("offline", "fine_tuning"), summarize_results(args.out), strict=True):
        write_rows(args.out.with_name(f"{name}.csv"), summary_rows)


if __name__ == "__main__":
    main()
