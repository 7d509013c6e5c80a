"""Write the report's return curves and summary statistics as CSV."""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from latentzero.reporting.comparison import EnvResults, sort_statistics

# A column for each episode statistic that some run logged follows these.
CURVE_COLUMNS = "env group seed run state env_step train_seconds mean_return"
SUMMARY_COLUMNS = (
    "env group seeds failed unfinished final_return final_low final_high best_return "
    "threshold seeds_reached steps_to_threshold seconds_to_threshold steps_per_second"
)


def write_curves(results: list[EnvResults], path: Path) -> None:
    statistics = _list_statistics(results)
    rows = (
        (env_results.name, group.label, run.seed, run.name, run.state, int(step), *values)
        for env_results in results
        for group in env_results.groups
        for run in group.runs
        for step, *values in zip(
            run.steps, run.seconds, run.mean_returns, *map(run.get_statistic, statistics), strict=True
        )
    )
    _write_csv(path, [*CURVE_COLUMNS.split(), *statistics], rows)


def write_summary(results: list[EnvResults], path: Path) -> None:
    statistics = _list_statistics(results)
    rows = [
        (
            env_results.name,
            group.label,
            len(group.included_runs),
            group.count_runs("failed"),
            group.count_runs("unfinished"),
            *(group.final_return or [None] * 3),
            group.best_return and group.best_return.point_estimate,
            env_results.threshold,
            None if env_results.threshold is None else group.solved_count,
            group.get_median_crossing("steps"),
            group.get_median_crossing("seconds"),
            group.steps_per_second,
            *map(group.get_final_statistic, statistics),
        )
        for env_results in results
        for group in env_results.groups
    ]
    _write_csv(path, [*SUMMARY_COLUMNS.split(), *(f"final_{name}" for name in statistics)], rows)


def _list_statistics(results: list[EnvResults]) -> list[str]:
    return sort_statistics(name for env_results in results for name in env_results.episode_statistics)


def _write_csv(path: Path, columns: list[str], rows: Iterable[Sequence[Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows([columns, *(map(_format_cell, row) for row in rows)])


def _format_cell(value: Any) -> Any:
    if isinstance(value, str):  # Escape the prefixes that a spreadsheet evaluates as a formula.
        return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
    if isinstance(value, float):
        return None if math.isnan(value) else f"{value:.10g}"
    return value
