"""Statistics over the seeds of one task and method, and their text in a table cell."""

import math
from statistics import fmean, median

import curves
from curves import Curve, CurvePoint, find_solved_point, read_curves
from tasks import METHODS, PARALLEL_METHODS, TASKS

UNSTAMPED_MARK = "†"


def list_baselines(task_name: str) -> list[str]:
    names = sorted(path.name for path in (curves.RESULTS_DIRECTORY / task_name).glob("*"))
    return [name for name in names if name not in METHODS and read_curves(task_name, name)]


def find_solved_points(task_name: str, method: str) -> list[CurvePoint]:
    """Return where each seed reaches the threshold. Steps and seconds are infinite if it never does."""
    unsolved, threshold = CurvePoint(math.inf, math.inf, math.nan), TASKS[task_name].threshold
    return [find_solved_point(curve, threshold) or unsolved for curve in read_curves(task_name, method)]


def get_final_points(task_name: str, method: str) -> list[CurvePoint]:
    return [curve.points[-1] for curve in read_curves(task_name, method)]


def get_seconds(point: CurvePoint, method: str) -> float:
    uses_wall_clock = method in PARALLEL_METHODS or point.train_cpu_seconds is None
    return point.train_seconds if uses_wall_clock else point.train_cpu_seconds


def get_return_at(curve: Curve, env_step: int) -> float:
    """Return the mean return of the first evaluation at or after `env_step`."""
    return next(point for point in curve.points if point.env_step >= env_step).mean_return


def compute_median_cost(points: list[CurvePoint], method: str) -> tuple[float, float]:
    """Return the median steps and the median seconds of `points`."""
    return median(point.env_step for point in points), median(get_seconds(point, method) for point in points)


def mark_cell(text: str, task_name: str, method: str) -> str:
    """Return `text`, with UNSTAMPED_MARK if the method's curves are those of release 0.1.0."""
    return text + UNSTAMPED_MARK * any(not curve.stamp for curve in read_curves(task_name, method))


def format_steps(steps: float) -> str:
    return "–" if math.isinf(steps) else f"{round(steps / 1000, 1):g}k"


def format_seconds(seconds: float) -> str:
    return f"{seconds:,.{int(seconds < 10)}f} s"


def format_number(value: float, significant_digits: int = 3) -> str:
    return f"{float(f'{value:.{significant_digits}g}'):,g}"


def format_returns(returns: list[float]) -> str:
    return f"{format_number(fmean(returns))} ({'; '.join(map(format_number, returns))})"


def format_solved_steps(task_name: str, method: str) -> str:
    return ", ".join(format_steps(point.env_step) for point in find_solved_points(task_name, method))


def format_cell(task_name: str, method: str) -> str:
    """Format the median cost to the threshold or, without one, the mean final return and median seconds."""
    if not (final_points := get_final_points(task_name, method)):
        return "not run"
    final_return = format_number(fmean(point.mean_return for point in final_points))
    steps, seconds = compute_median_cost(find_solved_points(task_name, method), method)
    if TASKS[task_name].threshold is None:
        text = f"{final_return}, {format_seconds(compute_median_cost(final_points, method)[1])}"
    elif math.isinf(steps):
        text = f"not by {format_steps(max(point.env_step for point in final_points))} (final: {final_return})"
    else:
        text = f"{format_steps(steps)}, {format_seconds(seconds)}"
    return mark_cell(text, task_name, method)


def format_title(task_name: str) -> str:
    task = TASKS[task_name]
    if task.threshold is None:
        return f"{task_name}, return at {format_steps(task.max_steps)}"
    return f"{task_name}, {task.threshold:g}".replace(", -", ", −")


def format_hardware(task_name: str, method: str) -> str:
    return mark_cell({"gpu": "GPU", "two-threads": "2 threads"}.get(method, "1 thread"), task_name, method)
