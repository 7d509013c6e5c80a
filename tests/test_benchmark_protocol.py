"""The benchmark runner and its tables follow the protocol of docs/benchmarks.md."""

import importlib
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers.runs import make_tiny_config

ROOT = Path(__file__).parents[1]
STAMP = {"commit": "abc1234", "cpu": "Test CPU", "versions": {"python": "3.14.0", "torch": "2.16.0"}}


@pytest.fixture
def benchmarks(monkeypatch, tmp_path):
    """The modules of benchmarks/, with an empty results directory."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)
    names = ["baseline_settings", "curves", "publish", "run", "stamp", "tables", "tasks"]
    modules = SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    monkeypatch.setattr(modules.curves, "RESULTS_DIRECTORY", tmp_path / "results")
    return modules


def make_points(curves, returns):
    """Evaluations are 1,000 steps, 5 wall-clock seconds and 2 CPU seconds apart."""
    return [
        curves.CurvePoint(1000 * count, 5 * count, value, 2 * count) for count, value in enumerate(returns, 1)
    ]


def write_cartpole_curve(curves, seed, returns):
    path = curves.get_curve_path(curves.RESULTS_DIRECTORY, "CartPole-v1", "unizero_ppo", seed)
    curves.write_curve(path, make_points(curves, returns), STAMP)


def test_seed_table_reports_where_the_threshold_is_held_in_cpu_seconds(benchmarks):
    returns_by_seed = {  # CartPole-v1's threshold is 475.
        200: [475, 475, 475],
        201: [500, 474.9, 480, 480, 480],
        202: [10, 500, 500, 500, 10],
        203: [10, 500, 500],
        204: [500, 500, 10, 490, 490, 490],
    }
    for seed, returns in returns_by_seed.items():
        write_cartpole_curve(benchmarks.curves, seed, returns)
    _, *rows = benchmarks.tables.make_seed_table(["CartPole-v1"])
    assert rows == [["CartPole-v1, 475", "unizero_ppo", "1k, 3k, 2k, –, 4k", "3k, 6.0 s", "500"]]
    expected = ["abc1234", "Test CPU", "python 3.14.0, torch 2.16.0", "CartPole-v1: unizero_ppo"]
    assert benchmarks.tables.make_stamp_table()[1] == expected


def test_unstamped_curves_are_marked_and_shown_until_every_seed_is_measured_again(benchmarks):
    directory = benchmarks.curves.RESULTS_DIRECTORY / "CartPole-v1" / "unizero_ppo"
    directory.mkdir(parents=True)
    for seed in range(100, 105):
        (directory / f"{seed}.csv").write_text("env_step,train_seconds,mean_return\n7000,9.0,500\n")
    for seed in range(200, 205):
        table = benchmarks.publish.format_table("headline")
        assert "| 7k, 9.0 s† |" in table and "† Measured at 0.1.0" in table
        write_cartpole_curve(benchmarks.curves, seed, [500, 500, 500])
    table = benchmarks.publish.format_table("headline")
    assert "| 1k, 2.0 s |" in table and "†" not in table


def test_unsolved_task_reports_the_final_return(benchmarks):
    for seed in range(200, 205):
        write_cartpole_curve(benchmarks.curves, seed, [500, 30])
    assert "| not by 2k (final: 30) |" in benchmarks.publish.format_table("headline")


@pytest.mark.parametrize(
    ("method", "returns", "expected_evaluations"),
    [
        ("unizero", [1, 0, 1, 1, 1], 5),
        ("unizero", [0], 20),
        ("unizero_ppo", [0, 1, 1, 1, 0], 10),  # five times the steps to the threshold
        ("unizero_ppo", [1], 8),
        ("unizero_ppo", [0], 20),
        ("no-model", [1], 8),
    ],
)
def test_run_stops_at_the_expected_evaluation(method, returns, expected_evaluations, benchmarks):
    task = benchmarks.tasks.Task("unused", 1, 1000, 20_000, comparison_step=8000)
    points = make_points(benchmarks.curves, returns + returns[-1:] * 30)
    decisions = [benchmarks.run.should_stop(task, method, points[:count]) for count in range(1, 30)]
    assert decisions.index(True) + 1 == expected_evaluations


@pytest.mark.parametrize("method", ["unizero_ppo", "DQN"])
def test_measurement_ends_after_three_evaluations_and_is_stamped(method, benchmarks, monkeypatch, tmp_path):
    task = benchmarks.tasks.Task("CartPole-v1", 1, 16, 160, 160, num_episodes=2)  # Every return exceeds 1.
    tiny_config = make_tiny_config(
        max_env_step=None, context=None, n_evaluator_episode=None, eval_step_limit=None
    )
    monkeypatch.setitem(benchmarks.tasks.TASKS, "CartPole-v1", task)
    monkeypatch.setitem(benchmarks.tasks.METHODS, "unizero_ppo", tiny_config)
    benchmarks.run.measure_curve("CartPole-v1", method, 200, tmp_path / "200.csv")
    _, points, stamp = benchmarks.curves.read_curve(tmp_path / "200.csv")
    assert [point.env_step for point in points] == [16, 32, 48]
    assert points[-1].train_cpu_seconds > 0
    assert stamp["commit"] == benchmarks.stamp.describe_commit(ROOT) and stamp["cpu"]
    assert {"python", "torch", "gymnasium"} <= stamp["versions"].keys()


def test_existing_curve_is_measured_again_only_on_request(tmp_path):
    (path := tmp_path / "Inventory-9" / "capped-base-stock" / "0.csv").parent.mkdir(parents=True)
    path.write_text("previous")
    command = [sys.executable, ROOT / "benchmarks" / "run.py", "Inventory-9", "--seeds=0", "--out=."]
    subprocess.run([*command, "--methods=capped-base-stock"], cwd=tmp_path, check=True)
    assert path.read_text() == "previous"
    subprocess.run([*command, "--methods=capped-base-stock", "--remeasure"], cwd=tmp_path, check=True)
    assert float(path.read_text().split(",")[-2]) == pytest.approx(-696, rel=0.03)
