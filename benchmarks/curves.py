"""Learning curves: a CSV file per task, method and seed, with a row per evaluation, and a JSON stamp."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tasks import list_seeds

RESULTS_DIRECTORY = Path(__file__).parent / "results"
HOLD_COUNT = 3  # A threshold is held from the first of this many consecutive evaluations at or above it.
FIRST_UNSTAMPED_SEED = 100


class CurvePoint(NamedTuple):
    env_step: int
    train_seconds: float  # wall-clock time
    mean_return: float
    train_cpu_seconds: float | None = None


class Curve(NamedTuple):
    seed: int
    points: list[CurvePoint]
    stamp: dict[str, Any] | None  # None for the curves of release 0.1.0, which end at their first crossing.


def get_curve_path(results_directory: Path, task_name: str, method: str, seed: int) -> Path:
    return results_directory / task_name / method / f"{seed}.csv"


def write_curve(path: Path, points: Sequence[CurvePoint], stamp: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".json").write_text(json.dumps(stamp, indent=2) + "\n")
    with path.open("w", newline="") as file:
        rows = [[round(value, 4) for value in point] for point in points]
        csv.writer(file, lineterminator="\n").writerows([CurvePoint._fields, *rows])


def read_curve(path: Path) -> Curve:
    with path.open(newline="") as file:
        _, *rows = csv.reader(file)
    points = [CurvePoint(int(step), *map(float, values)) for step, *values in rows]
    stamp_path = path.with_suffix(".json")
    return Curve(int(path.stem), points, json.loads(stamp_path.read_text()) if stamp_path.exists() else None)


def read_curves(task_name: str, method: str) -> list[Curve]:
    """Return the curves of all of the task's seeds, or else all of those of release 0.1.0, or else none."""
    seeds = list_seeds(task_name, method)
    for seed_set in (seeds, range(FIRST_UNSTAMPED_SEED, FIRST_UNSTAMPED_SEED + len(seeds))):
        paths = [get_curve_path(RESULTS_DIRECTORY, task_name, method, seed) for seed in seed_set]
        if all(path.exists() for path in paths):
            return [read_curve(path) for path in paths]
    return []


def find_hold_start(
    points: Sequence[CurvePoint], threshold: float | None, count: int = HOLD_COUNT
) -> CurvePoint | None:
    """Return the first of the earliest `count` consecutive points at or above `threshold`, if any."""
    if threshold is not None:
        for start in range(len(points) - count + 1):
            if all(point.mean_return >= threshold for point in points[start : start + count]):
                return points[start]
    return None


def find_solved_point(curve: Curve, threshold: float | None) -> CurvePoint | None:
    """Return where `curve` reaches `threshold`, by the rule under which it was measured."""
    return find_hold_start(curve.points, threshold, HOLD_COUNT if curve.stamp else 1)
