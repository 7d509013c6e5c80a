"""`sweep`: train a grid of runs concurrently."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from latentzero.config import parsing
from latentzero.config.secrets import redact_config
from latentzero.core import hardware
from latentzero.core.errors import RunError, SettingError
from latentzero.core.extras import require_extra
from latentzero.envs.factory import EnvLike
from latentzero.inference.evaluation import OpponentLike, make_opponent
from latentzero.runs.loggers import require_logger_extras
from latentzero.runs.progress import ProgressReporter
from latentzero.runs.run_directory import Run
from latentzero.runs.serialization import write_atomically
from latentzero.runs.signals import defer_signals, exception_for_signal
from latentzero.runs.status import Failure, get_failure_path
from latentzero.sweeps import subprocess_runner
from latentzero.sweeps.grid import Job, expand_grid
from latentzero.sweeps.progress import SweepProgress, get_job_status
from latentzero.sweeps.stored_runs import delete_stored_runs, is_job_finished, select_pending_jobs

# (job, stop_event, warn) -> the failure, or None if the job finished or was stopped.
Runner = Callable[[Job, threading.Event, Callable[[str], None]], Failure | None]


class SweepError(RunError):
    """Some runs failed. Raised after all the other runs have finished.

    Attributes:
        runs: The runs that finished.
        failures: The error message of each run that failed.
    """

    def __init__(self, runs: list[Run], failures: dict[Run, str]) -> None:
        super().__init__(runs, failures)
        self.runs, self.failures = runs, failures

    def __str__(self) -> str:
        lines = [
            f"{run.path.name}: {message} (see {get_failure_path(run.path)})"
            for run, message in self.failures.items()
        ]
        return "\n  ".join([f"{len(lines)} of {len(lines) + len(self.runs)} runs failed:", *lines])


def sweep(
    env: EnvLike | Sequence[EnvLike] | None = None,
    *,
    policies: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    config: str | os.PathLike[str] | None = None,
    opponent: OpponentLike | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> list[Run]:
    """Train each unfinished combination of policy, seed and list-valued setting.

    Args:
        env: As for `train`, or a list of such values.
        policies: Default: the `policy` setting, or else both policies.
        seeds: Default: the `seed` setting, or else 0, 1 and 2.
        jobs: The maximum number of concurrent runs. Default: CPU count / (`threads` + `workers`).
        ray: The address of a Ray cluster to train on.
        config: A TOML file of settings. Keyword arguments override it.
        opponent: As for `train`, in every run. On Ray, every node must be able to read a path.
        overwrite: Delete the stored runs of this grid, and start again.
        quiet: Disable progress output.
        **settings: As for `train`, including `eval_env`. A list, such as `context=[4, 16]`, is swept.
            `out` is the parent directory of the runs.

    Returns:
        Every run, ordered by seed.
    """
    if jobs is not None and (type(jobs) is not int or jobs < 1):
        raise SettingError(f"jobs: expected an integer of at least 1, got {jobs!r}")
    if not isinstance(overwrite, bool):
        raise SettingError(f"overwrite: expected True or False, got {overwrite!r}")
    if ray is not None:
        require_extra("ray", "A sweep on Ray")
    arguments = {"env": env, "policy": policies, "seed": seeds}
    axes = {name: values for name, values in arguments.items() if values is not None}
    if duplicate_keys := sorted(axes.keys() & settings.keys()):
        name = duplicate_keys[0]
        raise SettingError(f"{name}: specified twice, as {axes[name]!r} and as {settings[name]!r}")
    overrides: parsing.FlatConfig = {"policy": ["unizero_ppo", "unizero"], "seed": [0, 1, 2]}
    overrides |= (
        (parsing.read_config_file(config) if config else {}) | parsing.flatten_config(settings) | axes
    )
    if not isinstance(out := overrides.pop("out", None), str | None):
        raise SettingError(f"out: expected a single directory, got {out!r}")
    grid = expand_grid(overrides, Path(out).expanduser() if out else None)
    grid = [job._replace(opponent=opponent) for job in grid]
    for job in grid:
        require_logger_extras(job.config)
    if opponent is not None:
        for specs in dict.fromkeys(job.specs for job in grid):
            make_opponent(specs, opponent)  # An invalid one is rejected before any run is deleted.
    pending_jobs = select_pending_jobs(grid, overwrite)

    with ExitStack() as stack:
        runner: Runner = subprocess_runner.run_in_subprocess
        if ray is None:
            cpus_per_job = max(job.config.threads_per_operation + job.config.workers for job in grid)
            max_workers = jobs or max(hardware.get_cpu_count() // cpus_per_job, 1)
        else:
            from latentzero.sweeps import ray_runner

            runner = ray_runner.run_on_ray
            max_workers = jobs or len(grid)  # Ray queues actors until their resources are available.
            stack.enter_context(ray_runner.connect_to_ray(ray))
        if overwrite:
            delete_stored_runs(grid)
        reporter = stack.enter_context(ProgressReporter(len(grid), quiet))
        reporter.info(
            f"{len(grid)} run(s) in {grid[0].path.parent}: "
            f"{len(pending_jobs)} to train, up to {max_workers} at a time."
        )
        failures = _run_jobs(pending_jobs, runner, max_workers, reporter)
    runs = [Run(job.path) for job in grid]
    if failures:
        raise SweepError([run for run in runs if run not in failures], failures)
    return runs


def _run_jobs(
    jobs: list[Job], runner: Runner, max_workers: int, reporter: ProgressReporter
) -> dict[Run, str]:
    """Return the error message of each run that failed."""
    stop_event, progress = threading.Event(), SweepProgress(reporter)
    with defer_signals() as signals, ThreadPoolExecutor(max_workers) as executor:
        futures = {executor.submit(_run_job, job, runner, stop_event, reporter): job for job in jobs}
        try:
            while not signals and (not_done := wait(futures, timeout=0.25).not_done):
                running_jobs = [job for future, job in futures.items() if future.running()]
                progress.refresh(running_jobs, reporter.total_steps - len(not_done))
        finally:
            stop_event.set()
    if signals:
        reporter.info("Stopped. Run the sweep again to resume it.")
        raise exception_for_signal(signals[0])
    return {Run(job.path): error for future, job in futures.items() if (error := future.result())}


def _run_job(job: Job, runner: Runner, stop_event: threading.Event, reporter: ProgressReporter) -> str | None:
    """Return the error message if the job fails."""

    def warn(message: str) -> None:
        reporter.warn(f"{job.path.name}: {message}")

    if stop_event.is_set():
        return None
    job.path.parent.mkdir(parents=True, exist_ok=True)
    failure_path = get_failure_path(job.path)
    failure_path.unlink(missing_ok=True)
    if failure := runner(job, stop_event, warn):
        record = failure._asdict() | {"settings": parsing.to_flat_config(redact_config(job.config))}
        write_atomically(failure_path, json.dumps(record, indent=2).encode())
        warn(f"run failed: {failure.error}")
        return failure.error
    if is_job_finished(job):
        reporter.info(f"Finished {get_job_status(job)[1]}")
    return None
