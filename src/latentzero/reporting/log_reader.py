"""Read the config and logs of each run for a report. Loads no weights, and subsamples long metrics logs."""

import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, BinaryIO

import numpy as np

from latentzero.config import parsing
from latentzero.config.secrets import REDACTED, redact_secrets, redact_text
from latentzero.core.errors import RunError
from latentzero.runs.file_names import (
    CHECKPOINT_DIRECTORY,
    CONFIG_FILE,
    EVAL_LOG_FILE,
    METRICS_LOG_FILE,
    RANKS_DIRECTORY,
    RUN_INFO_FILE,
)
from latentzero.runs.forecast_file import Forecast, read_forecast
from latentzero.runs.status import FAILURE_SUFFIX, get_failure_path, is_finished, is_solved, parse_record

MAX_SAMPLED_ITERATIONS = 1000


@dataclass(frozen=True)
class RunRecord:
    name: str
    config: parsing.FlatConfig
    state: str  # "finished", "unfinished" or "failed"
    error: str
    stopped_early: bool  # The run reached its stop_value, or a callback ended it.
    fingerprints: tuple[Any, Any] | None  # Of env and eval_env. None for a format-1 run.
    capped_count: int  # Episodes of the last evaluation that were truncated at eval_step_limit.
    steps: np.ndarray  # [evaluations]
    seconds: np.ndarray  # [evaluations]
    # [evaluations] for each of mean_return, mean_length, success_rate, rating, info.KEY and info_mean.KEY.
    statistics: dict[str, np.ndarray]
    metrics: dict[str, np.ndarray]  # [sampled iterations] per metric; NaN where an iteration lacks it.
    forecast: Forecast | None

    @property
    def seed(self) -> int:
        return self.config.get("seed", 0)

    @property
    def mean_returns(self) -> np.ndarray:
        return self.get_statistic("mean_return")

    def get_statistic(self, statistic: str) -> np.ndarray:
        """Return [evaluations], with NaN where an evaluation lacks `statistic`."""
        return self.statistics.get(statistic, np.full(len(self.steps), np.nan))

    def get_curve(self, axis: str, statistic: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the finite values of `statistic`, by "steps" or "seconds"."""
        values = self.get_statistic(statistic)
        return getattr(self, axis)[np.isfinite(values)], values[np.isfinite(values)]

    def get_metric_curve(self, x_key: str, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the finite values of `metric` where `x_key` is positive. Offline, env_step is 0."""
        if not {x_key, metric} <= self.metrics.keys():
            return np.empty(0), np.empty(0)
        x, values = self.metrics[x_key], self.metrics[metric]
        return x[has_value := (x > 0) & np.isfinite(values)], values[has_value]

    def get_finite_values(self, metric: str) -> np.ndarray:
        values = self.metrics.get(metric, np.empty(0))
        return values[np.isfinite(values)]


def load_runs(directories: list[Path]) -> list[RunRecord]:
    """Load every run at any depth under `directories`, or under `runs` if the list is empty."""
    paths: set[Path] = set()
    for directory in directories or [Path("runs")]:
        if not (run_directories := set(_find_run_directories(directory.resolve()))):
            raise RunError(f"found no run in {directory}")
        paths |= run_directories
    root = os.path.commonpath([path.parent for path in paths])
    return [_load_run(path, path.relative_to(root).as_posix()) for path in sorted(paths)]


def _find_run_directories(directory: Path) -> Iterator[Path]:
    for path in directory.rglob(CONFIG_FILE):
        is_rank_directory = (
            path.parent.parent.name == RANKS_DIRECTORY and (path.parents[2] / CONFIG_FILE).exists()
        )
        if not is_rank_directory and any(
            path.with_name(name).exists() for name in (METRICS_LOG_FILE, EVAL_LOG_FILE, CHECKPOINT_DIRECTORY)
        ):
            yield path.parent
    for path in directory.rglob(f"?*{FAILURE_SUFFIX}"):
        yield path.with_name(path.name.removesuffix(FAILURE_SUFFIX))


def _load_run(path: Path, name: str) -> RunRecord:
    failure_path = get_failure_path(path)
    try:
        failure = json.loads(failure_path.read_bytes()) if failure_path.exists() else None
        # The config is not validated, so that runs from other versions can still be compared.
        config = (
            failure["settings"]
            if failure and not (path / CONFIG_FILE).exists()
            else parsing.read_config_file(path / CONFIG_FILE)
        )
        # Raises KeyError if a required key is missing.
        config = {key: config[key] for key in ("env", "policy", "max_env_step")} | config
        # Format-1 runs stored credentials. TOML has no null, so env_kwargs may be a JSON string.
        env_kwargs = config.get("env_kwargs", {})
        env_kwargs = json.loads(env_kwargs) if isinstance(env_kwargs, str) else env_kwargs
        config |= {"env_kwargs": redact_secrets(env_kwargs)}
        evaluations = _read_records(path / EVAL_LOG_FILE)
        run_info = json.loads((path / RUN_INFO_FILE).read_bytes()) if (path / RUN_INFO_FILE).exists() else {}
        config = run_info.get("adaptive_settings", {}) | config  # config.toml omits these defaults.
        fingerprints = run_info.get("env_fingerprint"), run_info.get("eval_env_fingerprint")
        if encoder := run_info.get("encoder_fingerprint"):  # Each custom encoder is its own configuration.
            config["encoder"] = f"{zlib.crc32(repr(encoder['parameters']).encode()):08x}"
        finished = is_finished(
            config, evaluations[-1] if evaluations else None, run_info.get("callback_stop_step")
        )
        rows = [(evaluation["env_step"], evaluation["train_seconds"]) for evaluation in evaluations]
        steps, seconds = np.array(rows, float).reshape(-1, 2).T
        statistics = _to_columns(
            [_get_episode_means(evaluation) | _get_info_values(evaluation) for evaluation in evaluations]
        )
        metrics = _to_columns(
            [
                record | _get_episode_means(record)
                for record in _read_records(path / METRICS_LOG_FILE, MAX_SAMPLED_ITERATIONS)
            ]
        )
    except (KeyError, TypeError, ValueError) as error:
        raise RunError(f"cannot read the run in {path}: {type(error).__name__}: {error}") from None
    return RunRecord(
        name=_redact_run_name(name, env_kwargs),
        config=config,
        state="finished" if finished else "failed" if failure else "unfinished",
        error=redact_text(failure["error"], env_kwargs) if failure and not finished else "",
        stopped_early=finished and (steps[-1] < config["max_env_step"] or is_solved(config, evaluations[-1])),
        fingerprints=fingerprints if fingerprints[0] else None,
        capped_count=evaluations[-1].get("capped", 0) if evaluations else 0,
        steps=steps,
        seconds=seconds,
        statistics=statistics,
        metrics=metrics,
        forecast=read_forecast(path),
    )


def _redact_run_name(name: str, env_kwargs: dict[str, Any]) -> str:
    """Version 0.1.0 named a sweep's directories after swept env_kwargs, truncated and with a hash suffix."""
    if redact_secrets(env_kwargs) != env_kwargs:
        name = re.sub(r"(?<=env_kwargs=)[^/]*_[0-9a-f]{6}(?=-)", REDACTED, name)
    return redact_text(name, env_kwargs)


def _read_records(log_path: Path, max_count: int | None = None) -> list[dict[str, Any]]:
    if not log_path.exists():
        return []
    with log_path.open("rb") as file:
        lines = file if max_count is None else _sample_lines(file, max_count)
        return [
            record for line in lines if line.endswith(b"\n") and (record := parse_record(line)) is not None
        ]


def _sample_lines(file: BinaryIO, max_count: int) -> Iterator[bytes]:
    """Yield the lines at evenly spaced byte offsets, or every line of a short file."""
    file_size = os.fstat(file.fileno()).st_size
    for sample_index in range(max_count):
        if (offset := file_size * sample_index // max_count) > file.tell():
            file.seek(offset - 1)
            file.readline()
        yield file.readline()


def _get_episode_means(record: dict[str, Any]) -> dict[str, float]:
    means = {
        name: fmean(values)
        for name, key in (("mean_return", "returns"), ("mean_length", "lengths"))
        if (values := record.get(key))
    }
    return means | {key: record[key] for key in ("success_rate", "rating") if key in record}


def _get_info_values(record: dict[str, Any]) -> dict[str, float]:
    return {
        f"{section}.{key}": value
        for section in ("info", "info_mean")
        for key, value in record.get(section, {}).items()
        if key != "is_success"  # success_rate
    }


def _to_columns(records: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Return an array for each scalar field, with NaN where a record lacks it."""
    last_values: dict[str, Any] = {}
    for record in records:
        last_values |= record
    return {
        name: np.array([record.get(name, np.nan) for record in records], float)
        for name, value in last_values.items()
        if isinstance(value, int | float)
    }
