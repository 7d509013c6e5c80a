"""Partition runs by env, then into groups that differ only in their seed."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import cycle
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np

from latentzero.config import parsing
from latentzero.reporting.aggregation import (
    ConfidenceInterval,
    compute_interquartile_mean,
    find_first_crossing,
)
from latentzero.reporting.env_identity import partition_by_env
from latentzero.reporting.log_reader import RunRecord

# Runs that differ only in these keys are replicates of one experiment.
NON_GROUPING_KEYS = {
    "seed",
    "max_env_step",
    "stop_value",
    "eval_every",
    "checkpoint_every",
    "tensorboard",
    "wandb",
    "mlflow",
}
COLORS = [
    "#3b76e8",
    "#ee7733",
    "#12a387",
    "#d6409f",
    "#8e62e0",
    "#c2a000",
    "#22a7d6",
    "#dc4444",
    "#7c9c2c",
    "#87909e",
]
MIN_SEEDS = 3  # Seeds per group that are required to name a winner.


@dataclass
class RunGroup:
    label: str
    color: str
    runs: list[RunRecord]
    threshold: float | None

    @cached_property
    def included_runs(self) -> list[RunRecord]:
        """The longest run of each seed. Failed runs are plotted but excluded from every statistic."""
        valid_runs = [run for run in self.runs if run.state != "failed" and len(run.mean_returns)]
        return list({run.seed: run for run in sorted(valid_runs, key=lambda run: run.steps[-1])}.values())

    def count_runs(self, state: str) -> int:
        return sum(run.state == state for run in self.runs)

    def _aggregate_runs(self, get_value: Callable[[RunRecord], float]) -> ConfidenceInterval | None:
        if not self.included_runs:
            return None
        return compute_interquartile_mean(np.array([get_value(run) for run in self.included_runs]))

    @cached_property
    def final_return(self) -> ConfidenceInterval | None:
        return self._aggregate_runs(lambda run: run.mean_returns[-1])

    @cached_property
    def best_return(self) -> ConfidenceInterval | None:
        return self._aggregate_runs(lambda run: run.mean_returns.max())

    def get_final_statistic(self, statistic: str) -> float | None:
        """Return the interquartile mean over the seeds whose last evaluation has `statistic`."""
        values = np.array([run.get_statistic(statistic)[-1] for run in self.included_runs])
        values = values[np.isfinite(values)]
        return float(compute_interquartile_mean(values).point_estimate) if len(values) else None

    def _get_first_crossings(self, axis: str) -> list[float]:
        if self.threshold is None:
            return []
        return [
            find_first_crossing(getattr(run, axis), run.mean_returns, self.threshold)
            for run in self.included_runs
        ]

    @property
    def solved_count(self) -> int:
        """The number of seeds that reached the threshold."""
        return int(np.isfinite(self._get_first_crossings("steps")).sum())

    def get_median_crossing(self, axis: str) -> float | None:
        """Return the median "steps" or "seconds" to the threshold, or None unless most seeds reached it."""
        median_crossing = median(self._get_first_crossings(axis) or [np.inf])
        return median_crossing if np.isfinite(median_crossing) else None

    @cached_property
    def phase_fractions(self) -> dict[str, float]:
        """The fraction of training time spent in each phase."""
        phase_seconds: dict[str, float] = defaultdict(float)
        for run in self.runs:
            for metric in run.metrics:
                if metric.endswith("_seconds"):
                    phase_seconds[metric.removesuffix("_seconds")] += run.get_finite_values(metric).sum()
        total_seconds = sum(phase_seconds.values()) or 1
        return {phase: seconds / total_seconds for phase, seconds in phase_seconds.items()}

    @property
    def steps_per_second(self) -> float | None:
        throughputs = [run.steps[-1] / run.seconds[-1] for run in self.included_runs if run.seconds[-1]]
        return median(throughputs) if throughputs else None

    def format_config_values(self, key: str) -> str:
        """Return the distinct values of config field `key` in this group, separated by commas."""
        values = [_format_value(run.config[key]) for run in self.runs if key in run.config]
        return ", ".join(dict.fromkeys(values))


@dataclass
class EnvResults:
    name: str
    threshold: float | None
    groups: list[RunGroup]
    differing_keys: list[str]  # Config fields whose values differ between runs.

    @cached_property
    def episode_statistics(self) -> list[str]:
        """The keys of `RunRecord.statistics`, other than the return, that some run has."""
        names = {name for group in self.groups for run in group.runs for name in run.statistics}
        return sort_statistics(names - {"mean_return"})

    @property
    def conclusion(self) -> str:
        evaluated_groups = [(group.final_return, group) for group in self.groups if group.final_return]
        has_unfinished_runs = any(group.count_runs("unfinished") for group in self.groups)
        if not evaluated_groups:
            return "No run has been evaluated yet." if has_unfinished_runs else "Every run failed."
        if has_unfinished_runs:
            return "Some runs are unfinished, so these results will change."
        if len(evaluated_groups) == 1:
            return "One configuration, so there is nothing to compare."
        if any(len(group.included_runs) < MIN_SEEDS for _, group in evaluated_groups):
            return f"No winner is named, because that requires {MIN_SEEDS} seeds of each configuration."
        runs = [run for _, group in evaluated_groups for run in group.included_runs]
        if any(run.stopped_early for run in runs):
            return (
                "Runs stopped early, at stop_value or by a callback, so compare their steps to the threshold."
            )
        if len({run.config["max_env_step"] for run in runs}) > 1:
            return "No winner is named, because the runs had different budgets (max_env_step)."
        (top_interval, top_group), *others = sorted(
            evaluated_groups, key=lambda pair: -pair[0].point_estimate
        )
        if top_group.count_runs("failed"):
            return f"{top_group.label} has the highest final return, but only with its failed runs excluded."
        if all(np.asarray(top_interval.low) > interval.high for interval, _ in others):
            return f"{top_group.label} has the highest final return, and its interval overlaps no other."
        return "No clear winner on final return: the highest configuration's interval overlaps another."


def sort_statistics(names: Iterable[str]) -> list[str]:
    """Return the distinct `names`: episode length, success rate, and then info values by key."""
    return sorted(set(names), key=lambda name: (name.partition(".")[2], name))


def compare_runs(runs: list[RunRecord], threshold: float | None) -> list[EnvResults]:
    return [_make_env_results(name, env_runs, threshold) for name, env_runs in partition_by_env(runs).items()]


def _make_env_results(name: str, runs: list[RunRecord], threshold: float | None) -> EnvResults:
    threshold = _get_default_threshold(runs) if threshold is None else threshold
    differing_keys = _find_differing_keys(runs)
    label_keys = [key for key in differing_keys if key not in {"policy", *NON_GROUPING_KEYS}]
    runs_by_label: dict[str, list[RunRecord]] = defaultdict(list)
    for run in sorted(runs, key=partial(_get_sort_key, label_keys)):
        assignments = [f"{key}={_format_value(run.config[key])}" for key in label_keys if key in run.config]
        label = " ".join([run.config["policy"], *assignments]).replace(" run_tag=", " ", 1)
        runs_by_label[label].append(run)
    groups = [
        RunGroup(label, color, runs_by_label[label], threshold)
        for label, color in zip(runs_by_label, cycle(COLORS))
    ]
    return EnvResults(name, threshold, groups, differing_keys)


def _find_differing_keys(runs: list[RunRecord]) -> list[str]:
    """Compare each config field only among the policies that it applies to."""
    differing_keys = []
    for key in dict.fromkeys([*parsing.FIELD_NAMES, *(key for run in runs for key in run.config)]):
        policies = {run.config["policy"] for run in runs if key in run.config}
        values = {_format_value(run.config.get(key)) for run in runs if run.config["policy"] in policies}
        if len(values) > 1 and key not in ("seed", "env_kwargs"):
            differing_keys.append(key)
    return differing_keys


def _get_default_threshold(runs: list[RunRecord]) -> float | None:
    if len(stop_values := {run.config.get("stop_value") for run in runs} - {None}) == 1:
        return stop_values.pop()
    # A dict lookup, so no module that a run names is imported.
    spec = gym.registry.get(runs[0].config.get("eval_env") or runs[0].config["env"])
    return spec.reward_threshold if spec and not runs[0].config.get("env_kwargs") else None


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)


def _get_sort_key(label_keys: list[str], run: RunRecord) -> tuple:
    """Sort unizero_ppo first, then by the values of `label_keys` (numbers numerically), then by seed."""
    values = [run.config.get(key) for key in label_keys]
    value_keys = [
        (value, "") if isinstance(value, int | float) else (-np.inf, _format_value(value)) for value in values
    ]
    return run.config["policy"] != "unizero_ppo", value_keys, run.seed
