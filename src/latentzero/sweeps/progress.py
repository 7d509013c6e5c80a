"""One progress display for all the runs of a sweep."""

import time
from pathlib import Path
from statistics import fmean

from rich.progress import TaskID

from latentzero.runs.progress import LOG_INTERVAL_SECONDS, ProgressReporter
from latentzero.runs.run_directory import EVAL_LOG_FILE, METRICS_LOG_FILE
from latentzero.runs.status import read_last_record
from latentzero.sweeps.grid import Job


class SweepProgress:
    """Reads progress from each run's log files, so it works with any runner."""

    def __init__(self, reporter: ProgressReporter) -> None:
        self.reporter = reporter
        self.last_log_time = time.monotonic()
        self.task_ids: dict[Path, TaskID] = {}

    def refresh(self, running_jobs: list[Job], finished_count: int) -> None:
        reporter, bar = self.reporter, self.reporter.bar
        lines = [f"{finished_count} of {reporter.total_steps} runs done"]
        bar.update(reporter.task_id, completed=finished_count, description=lines[0])
        for path in self.task_ids.keys() - {job.path for job in running_jobs}:
            bar.remove_task(self.task_ids.pop(path))
        for job in running_jobs:
            if job.path not in self.task_ids:
                self.task_ids[job.path] = bar.add_task("", total=job.config.max_env_step)
            env_step, description = get_job_status(job)
            bar.update(self.task_ids[job.path], completed=env_step, description=description)
            lines.append(description)
        if bar.disable and time.monotonic() - self.last_log_time >= 3 * LOG_INTERVAL_SECONDS:
            self.last_log_time = time.monotonic()
            reporter.info("\n  ".join(lines))


def get_job_status(job: Job) -> tuple[int, str]:
    """Return the job's last logged env step and a one-line description of its progress."""
    metrics = read_last_record(job.path / METRICS_LOG_FILE)
    evaluation = read_last_record(job.path / EVAL_LOG_FILE)
    env_step = metrics["env_step"] if metrics else 0
    evaluation_text = f"  evaluation {fmean(evaluation['returns']):.4g}" if evaluation else ""
    return env_step, f"{job.path.name}  step {env_step:,}/{job.config.max_env_step:,}{evaluation_text}"
