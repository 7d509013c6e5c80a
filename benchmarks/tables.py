"""The tables that are computed from the learning curves."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, median

from curves import find_solved_point, read_curves
from table_cells import (
    UNSTAMPED_MARK,
    compute_median_cost,
    find_solved_points,
    format_cell,
    format_hardware,
    format_number,
    format_returns,
    format_solved_steps,
    format_steps,
    format_title,
    get_final_points,
    get_return_at,
    get_seconds,
    list_baselines,
    mark_cell,
)
from tasks import (
    ABLATIONS,
    ALL_ALGORITHMS,
    ATARI,
    CONTROL,
    CONTROL_SUITE,
    DISCRETE,
    HARD,
    METHODS,
    OTHER,
    PIXELS,
    TASKS,
    UNTUNED_ATARI,
)

type Table = list[list[str]]  # The first row is the header.


def make_headline_table(task_names: Iterable[str]) -> Table:
    rows = [["Task, goal", "`unizero_ppo`", "`unizero`", "Baselines"]]
    for task_name in task_names:
        if read_curves(task_name, "unizero_ppo"):
            cells = [format_cell(task_name, algorithm) for algorithm in ALL_ALGORITHMS]
            baseline_cells = [
                f"{baseline} {format_cell(task_name, baseline)}"
                for baseline in list_baselines(task_name)
                if baseline != "random"
            ]
            rows.append([format_title(task_name), *cells, "; ".join(baseline_cells) or "not run"])
    return rows


def make_seed_table(task_names: Iterable[str]) -> Table:
    rows = [["Task, threshold", "Method", "Steps, each seed", "Median", "Steps/s"]]
    for task_name in task_names:
        if TASKS[task_name].threshold is None:
            continue
        for method in [*ALL_ALGORITHMS, *list_baselines(task_name)]:
            if final_points := get_final_points(task_name, method):
                throughput = median(point.env_step / get_seconds(point, method) for point in final_points)
                cells = [format_solved_steps(task_name, method), format_cell(task_name, method)]
                rows.append([format_title(task_name), method, *cells, format_number(throughput, 2)])
            elif method == "unizero_ppo":
                rows.append([format_title(task_name), method, "not run", "", ""])
    return rows


def make_variant_table(default_method: str, *variants: str) -> Table:
    rows = [["Task, threshold", "Method", "Steps, each seed", "Median"]]
    for task_name in TASKS:
        measured_variants = [variant for variant in variants if read_curves(task_name, variant)]
        for method in [default_method, *measured_variants] if measured_variants else ():
            median_steps, _ = compute_median_cost(find_solved_points(task_name, method), method)
            cells = [format_solved_steps(task_name, method), format_steps(median_steps)]
            rows.append([format_title(task_name), mark_cell(method, task_name, method), *cells])
    return rows


def make_ablation_table() -> Table:
    rows = [["Task, step", "Method", "Steps, each seed", "Return at that step: mean (each seed)"]]
    for task_name, task in TASKS.items():
        for method in ("unizero_ppo", *ABLATIONS) if task.comparison_step else ():
            if seed_curves := read_curves(task_name, method):
                solved_steps = ", ".join(
                    format_steps(point.env_step if point.env_step <= task.comparison_step else math.inf)
                    for point in find_solved_points(task_name, method)
                )
                returns = [get_return_at(curve, task.comparison_step) for curve in seed_curves]
                title = f"{task_name}, {format_steps(task.comparison_step)}"
                rows.append(
                    [title, mark_cell(method, task_name, method), solved_steps, format_returns(returns)]
                )
    return rows


def make_long_run_table() -> Table:
    rows = [["Task", "Seed", "Solved at", "Run to", "Lowest since", "Mean of the last 5", "Final"]]
    for task_name, task in TASKS.items():
        for curve in read_curves(task_name, "unizero_ppo") if task.comparison_step else ():
            solved_point, final_point = find_solved_point(curve, task.threshold), curve.points[-1]
            solved_step = solved_point.env_step if solved_point else math.inf
            returns = [point.mean_return for point in curve.points if point.env_step >= solved_step]
            steps = [format_steps(solved_step), format_steps(final_point.env_step)]
            summaries = [f"{min(returns):.3g}", f"{fmean(returns[-5:]):.3g}"] if returns else ["–", "–"]
            title = mark_cell(task_name, task_name, "unizero_ppo")
            rows.append([title, str(curve.seed), *steps, *summaries, f"{final_point.mean_return:.3g}"])
    return rows


def make_final_return_table(task_names: Iterable[str]) -> Table:
    rows = [["Task", "Method", "Return: mean (each seed)", "Mean at half the steps", "Seconds"]]
    for task_name in task_names:
        if (task := TASKS[task_name]).threshold is not None:
            continue
        for method in [*ALL_ALGORITHMS, *list_baselines(task_name)]:
            if final_points := get_final_points(task_name, method):
                half_returns = [
                    point.mean_return
                    for curve in read_curves(task_name, method)
                    for point in curve.points
                    if 0 <= point.env_step - task.max_steps / 2 < task.eval_every / 10
                ]
                cells = [
                    format_returns([point.mean_return for point in final_points]),
                    format_number(fmean(half_returns)) if half_returns else "",
                    f"{compute_median_cost(final_points, method)[1]:,.0f}",
                ]
                rows.append([format_title(task_name), mark_cell(method, task_name, method), *cells])
            elif method == "unizero_ppo":
                rows.append([format_title(task_name), method, "not run", "", ""])
    return rows


def make_atari_table(task_names: Iterable[str]) -> Table:
    rows = [["Game", "Policy", "On", "Score: mean (each seed)", "Minutes", "Random", "UniZero, published"]]
    for task_name in task_names:
        task = TASKS[task_name]
        for method in task.methods if task.published_score is not None else ():
            if final_points := get_final_points(task_name, method):
                random_returns = [point.mean_return for point in get_final_points(task_name, "random")]
                rows.append(
                    [
                        task_name.removesuffix("-100k"),
                        METHODS[method]["policy"],
                        format_hardware(task_name, method),
                        format_returns([point.mean_return for point in final_points]),
                        f"{compute_median_cost(final_points, method)[1] / 60:.1f}",
                        format_number(fmean(random_returns)) if random_returns else "not run",
                        f"{task.published_score:,g}",
                    ]
                )
    return rows


def make_evaluation_table(task_name: str) -> Table:
    rows = [["On", "Seed", "Solved at", "Training minutes", "Mean return at each evaluation"]]
    for method in TASKS[task_name].methods:
        for curve in read_curves(task_name, method):
            solved_point = find_solved_point(curve, TASKS[task_name].threshold)
            steps = format_steps(solved_point.env_step if solved_point else math.inf)
            minutes = f"{get_seconds(solved_point or curve.points[-1], method) / 60:.1f}"
            returns = ", ".join(format_number(point.mean_return) for point in curve.points)
            rows.append([format_hardware(task_name, method), str(curve.seed), steps, minutes, returns])
    return rows


def make_stamp_table() -> Table:
    """List the tasks and methods of each combination of commit, CPU and versions."""
    cells_by_origin = defaultdict(lambda: defaultdict(dict))
    for task_name in TASKS:
        for method in [*METHODS, *list_baselines(task_name)]:
            for _, _, stamp in read_curves(task_name, method):
                if stamp:
                    versions = ", ".join(f"{name} {stamp['versions'][name]}" for name in ("python", "torch"))
                    cells_by_origin[stamp["commit"], stamp["cpu"], versions][task_name][method] = None
    rows = [
        [*origin, "; ".join(f"{task_name}: {', '.join(methods)}" for task_name, methods in cells.items())]
        for origin, cells in cells_by_origin.items()
    ]
    unstamped_row = ["Release 0.1.0", "Named beside each table", "See above", f"All with {UNSTAMPED_MARK}"]
    return [["Commit", "CPU", "Versions", "Results"], *rows, unstamped_row]


TABLE_FACTORIES = {
    "headline": lambda: make_headline_table(DISCRETE),
    "seeds": lambda: make_seed_table(DISCRETE),
    "control-headline": lambda: make_headline_table(CONTROL),
    "control-seeds": lambda: make_seed_table(CONTROL),
    "control-returns": lambda: make_final_return_table(CONTROL),
    "hard-seeds": lambda: make_seed_table(HARD),
    "hard-returns": lambda: make_final_return_table(HARD),
    "control-suite": lambda: make_final_return_table(CONTROL_SUITE),
    "pixels": lambda: make_final_return_table(PIXELS),
    "ablations": make_ablation_table,
    "long-runs": make_long_run_table,
    "recipe": lambda: make_variant_table("unizero_ppo", "heavy-imagination", "plain-whitening"),
    "search": lambda: make_variant_table("unizero", "unizero-puct"),
    "final-returns": lambda: make_final_return_table(OTHER),
    "atari-100k": lambda: make_atari_table(ATARI),
    "atari-untuned": lambda: make_atari_table(UNTUNED_ATARI),
    "pong": lambda: make_evaluation_table("Pong"),
    "stamps": make_stamp_table,
}
