"""The report's section on the model's accuracy, and the health checks on it."""

import base64
import io
import json
import math
import re
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest
from helpers.runs import train_tiny

import latentzero
from latentzero.reporting.charts import make_diagnostic_charts
from latentzero.reporting.comparison import compare_runs
from latentzero.reporting.forecast_charts import format_accurate_steps
from latentzero.reporting.health_checks import run_health_checks
from latentzero.reporting.log_reader import load_runs
from latentzero.runs.file_names import FORECAST_FILE, METRICS_LOG_FILE
from latentzero.runs.forecast_file import ExampleTrajectory, FeatureForecast, Forecast, FrameSequence

EXAMPLE = ExampleTrajectory(real=[1, 2], median=[1, 3], low=[0, 1], high=[2, 4])


def make_feature(name="reward", spread=4.0, error=(1, 3, math.nan)):
    kind = "reward" if name == "reward" else "vector"
    return FeatureForecast(
        name=name, kind=kind, spread=spread, error=error, coverage=[0.87], examples=[EXAMPLE]
    )


@pytest.fixture
def run_path(tmp_path):
    return train_tiny("Walk-v0", tmp_path / "run", max_env_step=16).path


def render_report(run_path):
    return latentzero.report(run_path, out=run_path.parent / "report.html")[0].read_text(encoding="utf-8")


def load_with_metrics(run_path, records):
    (run_path / METRICS_LOG_FILE).write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return compare_runs(load_runs([run_path]), None)[0]


def write_forecast(run_path, features, feature_count, frames=()):
    forecast = Forecast(
        env_step=16,
        episode_count=2,
        start_count=4,
        feature_count=feature_count,
        features=features,
        latent_error=[0.5, math.nan],
        frames=frames,
    )
    (run_path / FORECAST_FILE).write_text(forecast.model_dump_json())


@pytest.mark.parametrize(
    ("spread", "error", "expected"),
    [(4, [1, 3, 1], "1"), (4, [3, 1], "0"), (4, [1, 1, math.nan], "2 or more"), (0, [1], "–")],
)
def test_accurate_steps_end_at_the_first_large_error(spread, error, expected):
    assert format_accurate_steps(make_feature(spread=spread, error=error)) == expected


def test_feature_names_stay_text_and_the_report_does_not_import_pytorch(run_path):
    write_forecast(run_path, [make_feature("<img src=x>"), make_feature()], feature_count=40)
    script = (
        "import sys, latentzero; latentzero.report(sys.argv[1], out=sys.argv[2]); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, run_path, run_path.parent / "report.html"], check=True)
    page = (run_path.parent / "report.html").read_text(encoding="utf-8")
    assert "&lt;img src=x&gt;, example 1" in page
    assert "<img" not in page
    assert "The first 1 of 40 features" in page
    assert "87%" in page


def test_undecodable_latent_is_stated(run_path):
    write_forecast(run_path, [make_feature(spread=0)], feature_count=0)
    page = render_report(run_path)
    assert "cannot be decoded" in page
    assert "Latent error" in page


def test_page_holds_each_frame(run_path):
    images = np.random.default_rng(0).integers(256, size=(3, 2, 4, 5, 3), dtype=np.uint8)
    write_forecast(run_path, [make_feature()], 0, [FrameSequence.from_images([1, 2], images)])
    files = re.findall(r'src="data:image/png;base64,([^"]+)"', render_report(run_path))
    shown = [matplotlib.image.imread(io.BytesIO(base64.b64decode(file)))[..., :3] for file in files]
    assert np.array_equal(np.round(255 * np.array(shown)), images.reshape(6, 4, 5, 3))


def test_trained_run_has_the_section_until_its_file_is_damaged(run_path):
    assert "observation[1], RMS error" in render_report(run_path)
    (run_path / FORECAST_FILE).write_text('{"env_st')
    assert "No run has stored predictions" in render_report(run_path)


def test_offline_iterations_are_charted_apart_from_env_steps(run_path):
    records = [{"env_step": 0, "offline_iteration": 1, "reward_loss": 9}, {"env_step": 16, "reward_loss": 2}]
    charts_by_section = make_diagnostic_charts(load_with_metrics(run_path, records))
    assert {
        x_label: chart.traces[0].y.point_estimate.tolist()
        for (_, x_label), (chart,) in charts_by_section.items()
    } == {"offline iterations": [9], "environment steps": [2]}


def test_health_checks_flag_only_a_persistent_fault_of_the_model(run_path):
    for coverage, imagined_returns, expected in [
        (0.9, [-10] * 8, []),
        (0.3, [-10] * 8, ["The model is overconfident"]),
        (0.9, [-5] * 8, ["The model is too optimistic"]),
        (0.9, [-15] * 8, []),
        (0.9, [-10] * 7 + [50], []),
        (0.3, [-5] * 5, []),
    ]:
        records = [
            {
                "env_step": step,
                "prediction_coverage_1": coverage,
                "imagined_return": value,
                "real_return": -10,
            }
            for step, value in enumerate(imagined_returns, 1)
        ]
        titles = [finding.title for finding in run_health_checks(load_with_metrics(run_path, records))]
        assert [title for title in titles if title.startswith("The model is")] == expected
