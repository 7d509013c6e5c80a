"""The report's section on how far to trust a run's world model."""

import base64
import io
from typing import NamedTuple

import matplotlib.image
import numpy as np

from latentzero.reporting.aggregation import ConfidenceInterval
from latentzero.reporting.comparison import EnvResults, RunGroup
from latentzero.reporting.log_reader import RunRecord
from latentzero.reporting.renderer import Chart, Trace
from latentzero.runs.forecast_file import ExampleTrajectory, FeatureForecast, Forecast

MAX_FORECAST_RUNS = 4
MAX_CHARTED_FEATURES = 6  # Besides the reward. The table has every stored feature.
TABLE_HORIZONS = (1, 4, 16, 32)
ACCURATE_ERROR_RATIO = 0.5  # A prediction is accurate while its error is below this fraction of the spread.
REAL_COLOR = "#7d8594"
FRAME_ROW_LABELS = ("Real", "Imagined", "Nearest to real")
X_LABEL = "steps ahead"


class ForecastRun(NamedTuple):
    group: RunGroup
    run: RunRecord
    forecast: Forecast


def select_forecast_runs(env_results: EnvResults) -> list[ForecastRun]:
    """Return the lowest seed with a forecast of each of the first configurations."""
    selected = []
    for group in env_results.groups:
        selected += [ForecastRun(group, run, run.forecast) for run in group.runs if run.forecast][:1]
    return selected[:MAX_FORECAST_RUNS]


def get_value_at(values: list[float], horizon: int) -> float | None:
    return values[horizon - 1] if horizon <= len(values) and np.isfinite(values[horizon - 1]) else None


def count_accurate_steps(feature: FeatureForecast) -> int | None:
    """Return None for a feature that did not vary, since its error has no reference."""
    if not feature.spread > 0:
        return None
    return int((np.array(feature.error) < ACCURATE_ERROR_RATIO * feature.spread).cumprod().sum())


def format_accurate_steps(feature: FeatureForecast) -> str:
    if (step_count := count_accurate_steps(feature)) is None:
        return "–"
    return f"{step_count} or more" if step_count == np.isfinite(feature.error).sum() else str(step_count)


def find_least_accurate(forecast: Forecast) -> FeatureForecast | None:
    varying_features = [feature for feature in forecast.features if feature.spread > 0]
    return min(varying_features, key=lambda feature: count_accurate_steps(feature) or 0, default=None)


def make_forecast_charts(forecast: Forecast, color: str) -> list[list[Chart]]:
    """Return a row for each feature: its example trajectories, then its error."""
    *observation_features, reward = forecast.features
    rows = [
        [
            *(
                _make_example_chart(f"{feature.name}, example {number}", example, color)
                for number, example in enumerate(feature.examples, 1)
            ),
            _make_error_chart(feature, color),
        ]
        for feature in [*observation_features[:MAX_CHARTED_FEATURES], reward]
    ]
    if not observation_features and np.isfinite(forecast.latent_error).any():
        trace = _make_trace("error", color, forecast.latent_error)
        rows.append([Chart("Latent error", X_LABEL, [trace], caption="1 equals predicting no change.")])
    return rows


def to_data_url(image: np.ndarray) -> str:
    matplotlib.image.imsave(buffer := io.BytesIO(), image, format="png")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _make_example_chart(title: str, example: ExampleTrajectory, color: str) -> Chart:
    predicted = _make_trace("predicted", color, example.median)
    interval = ConfidenceInterval(np.array(example.median), np.array(example.low), np.array(example.high))
    traces = [_make_trace("real", REAL_COLOR, example.real), predicted._replace(y=interval)]
    return Chart(title, X_LABEL, traces)


def _make_error_chart(feature: FeatureForecast, color: str) -> Chart:
    trace = _make_trace("error", color, feature.error)
    threshold = ACCURATE_ERROR_RATIO * feature.spread if feature.spread > 0 else None
    measure = "probability of a wrong class" if feature.kind == "categorical" else "RMS error"
    y_max = trace.y.point_estimate.max(initial=threshold or 0)
    return Chart(
        f"{feature.name}, {measure}", X_LABEL, [trace], threshold=threshold, y_range=(0, 1.2 * y_max or 1)
    )


def _make_trace(label: str, color: str, values: list[float]) -> Trace:
    indices = np.flatnonzero(np.isfinite(values))
    return Trace(label, color, indices + 1.0, ConfidenceInterval(np.array(values)[indices], None, None))
