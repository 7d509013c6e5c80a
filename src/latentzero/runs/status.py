"""The status of a run, read from its files by another process."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic_core import from_json

FAILURE_SUFFIX = ".failed.json"
OFFLINE_ITERATION_KEY = "offline_iteration"  # Only in the metrics of offline iterations, whose env_step is 0.
RECORD_PREFIX = b'{"env_step"'


class Failure(NamedTuple):
    """Why a run failed. The field names are keys of the failure file."""

    error: str  # One-line summary.
    output: str  # The traceback and any other captured output.


def get_failure_path(run_directory: Path) -> Path:
    """Return a sibling of `run_directory`, because a run can fail before its directory exists."""
    return run_directory.with_name(run_directory.name + FAILURE_SUFFIX)


def is_solved(config: Mapping[str, Any], evaluation: Mapping[str, Any]) -> bool:
    return "stop_value" in config and fmean(evaluation["returns"]) >= config["stop_value"]


def is_finished(
    config: Mapping[str, Any],
    last_evaluation: Mapping[str, Any] | None,
    callback_stop_step: int | None = None,
) -> bool:
    """`callback_stop_step` is that of `run.json`."""
    if last_evaluation is None:
        return False
    env_step = last_evaluation["env_step"]
    return (
        env_step >= config["max_env_step"]
        or env_step == callback_stop_step
        or is_solved(config, last_evaluation)
    )


def parse_record(line: bytes) -> dict[str, Any] | None:
    """Return the last complete record in a log line, or None.

    A line has several if a run of version 0.1.0 appended to a partially written one.
    """
    with suppress(ValueError):
        return from_json(line[max(line.rfind(RECORD_PREFIX), 0) :])  # About twice as fast as json.loads.
    return None


def read_last_record(log_path: Path) -> dict[str, Any] | None:
    """Return the last complete record of a JSON Lines file, reading only its tail."""
    try:
        with log_path.open("rb") as file:
            file_size, tail_size = file.seek(0, os.SEEK_END), 4096
            while True:
                start = file.seek(max(file_size - tail_size, 0))
                for line in reversed(file.read(tail_size).split(b"\n")[start > 0 : -1]):
                    if record := parse_record(line):
                        return record
                if start == 0:
                    return None
                tail_size *= 8
    except OSError:  # The log does not exist yet.
        return None
