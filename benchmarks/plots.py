"""The plots of the learning curves."""

from pathlib import Path

import numpy as np
from curves import read_curves
from table_cells import UNSTAMPED_MARK, find_solved_points
from tasks import TASKS

from latentzero.reporting.aggregation import ConfidenceInterval
from latentzero.reporting.renderer import Chart, Trace, save_charts

COLUMN_COUNT = 4
COLORS = {
    "unizero_ppo": "#0072b2",
    "unizero": "#009e73",
    "PPO": "#d55e00",
    "RecurrentPPO": "#e69f00",
    "MaskablePPO": "#8c564b",
    "DQN": "#cc79a7",
    "SAC": "#555555",
    "SBX-PPO": "#f0a070",
    "SBX-DQN": "#7b3294",
    "SBX-CrossQ": "#56b4e9",
}


def make_trace(task_name: str, method: str) -> Trace:
    """Return each seed up to the threshold, and the median, which pads a seed with its last return."""
    seed_curves = []
    for curve, end in zip(read_curves(task_name, method), find_solved_points(task_name, method), strict=True):
        points = [point for point in curve.points if point.env_step <= end.env_step]
        seed_curves.append(np.array([(point.env_step, point.mean_return) for point in points]).T)
    steps = max((seed_steps for seed_steps, _ in seed_curves), key=len)
    median_returns = np.median([np.interp(steps, *curve) for curve in seed_curves], 0)
    return Trace(method, COLORS[method], steps, ConfidenceInterval(median_returns, None, None), seed_curves)


def format_chart_title(task_name: str) -> str:
    """Mark the title if any of the chart's curves is from release 0.1.0."""
    stamps = [curve.stamp for method in COLORS for curve in read_curves(task_name, method)]
    return task_name if all(stamps) else task_name + UNSTAMPED_MARK


def plot_curves(task_names: list[str], path: Path) -> None:
    charts = [
        Chart(
            format_chart_title(task_name),
            "environment steps",
            [make_trace(task_name, method) for method in COLORS if read_curves(task_name, method)],
            y_label="" if index % COLUMN_COUNT else "mean evaluation return",
            threshold=TASKS[task_name].threshold,
            log_x=TASKS[task_name].threshold is not None,
            y_range=(-400, 300) if task_name.startswith("LunarLander") else None,
        )
        for index, task_name in enumerate(task_names)
    ]
    save_charts(charts, path, COLUMN_COUNT, dpi=90)
