"""Run a job on a Ray cluster. The actor trains in a temporary directory, which is synced to the driver."""

import logging
import math
import os
import queue
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from latentzero.core.errors import RunError
from latentzero.runs.run_directory import RunDirectory
from latentzero.runs.signals import defer_signals
from latentzero.runs.status import Failure
from latentzero.sweeps.directory_sync import ChangeSet, ChangeTracker, apply_changes
from latentzero.sweeps.grid import Job
from latentzero.sweeps.subprocess_runner import make_failure, train_job

MAX_ATTEMPTS = 4
SYNC_INTERVAL_SECONDS = 5
STOP_TIMEOUT_SECONDS = 60


class PollResult(NamedTuple):
    changes: ChangeSet | None = None
    is_finished: bool = False
    failure: Failure | None = None


@contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Connect to `address`, unless Ray is already initialized. An existing connection is left open."""
    if ray.is_initialized():
        yield
        return
    try:
        ray.init(address, logging_level=logging.WARNING)
    except (ConnectionError, ImportError, RuntimeError, ValueError) as error:
        ray.shutdown()  # After a version mismatch, Ray is partially initialized.
        hint = (
            " From a machine that is not a node of the cluster, use ray://HEAD:10001."
            if isinstance(error, ConnectionError) and "://" not in address
            else ""
        )
        raise RunError(f"cannot connect to Ray at {address}: {str(error).rstrip('.\n')}.{hint}") from None
    try:
        yield
    finally:
        ray.shutdown()


def run_on_ray(job: Job, stop_event: threading.Event, warn: Callable[[str], None]) -> Failure | None:
    """Train until `job` finishes or `stop_event` is set. A lost actor's successor resumes the run."""
    try:
        with RunDirectory(job.path).acquire_lock(job.user_config):
            for _ in range(MAX_ATTEMPTS - 1):
                try:
                    return _run_attempt(job, stop_event)
                except RayError as error:
                    if stop_event.is_set():
                        return None
                    warn(f"the Ray worker was lost ({type(error).__name__}). Resuming on another worker.")
            return _run_attempt(job, stop_event)
    except (RayError, RunError) as error:
        return make_failure(error, job)


def _run_attempt(job: Job, stop_event: threading.Event) -> Failure | None:
    config = job.config
    resources = {
        "num_cpus": config.threads_per_operation + config.workers,
        "num_gpus": int(config.device.startswith("cuda")),
    }
    actor_class = ray.remote(TrainingActor).options(**resources)
    actor: Any = actor_class.remote(job, ChangeTracker(job.path).collect_changes())
    try:
        is_started, stop_deadline = False, math.inf
        pending_poll = actor.poll.remote(should_stop=False)
        while time.monotonic() < stop_deadline:
            if stop_event.is_set():  # An actor that still waits for resources has nothing to save.
                stop_deadline = min(stop_deadline, time.monotonic() + STOP_TIMEOUT_SECONDS * is_started)
            if ray.wait([pending_poll], timeout=0.25)[0]:
                changes, is_finished, failure = ray.get(pending_poll)
                if changes:
                    apply_changes(changes, job.path)
                if is_finished:
                    return None if stop_event.is_set() else failure
                is_started, pending_poll = True, actor.poll.remote(should_stop=stop_event.is_set())
        return None
    finally:
        with suppress(RayError):
            ray.get(actor.cleanup.remote(), timeout=3)
        ray.kill(actor)


class TrainingActor:
    """Trains in a background thread, so that `poll` can return changed files during training."""

    def __init__(self, job: Job, initial_files: ChangeSet) -> None:
        if not job.config.device.startswith("cuda"):
            # Ray does not hide GPUs from an actor that reserves none, so device=auto would select GPU 0.
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        self.temp_directory = tempfile.TemporaryDirectory(prefix="latentzero-", ignore_cleanup_errors=True)
        self.path = Path(self.temp_directory.name)
        apply_changes(initial_files, self.path)
        self.tracker = ChangeTracker(self.path, is_copy_of_remote=True)
        self.last_sync_time = 0.0
        self.received_signals: list[int] = []
        self.result_queue: queue.Queue[PollResult] = queue.Queue(1)
        threading.Thread(target=self._run_training, args=[job], daemon=True).start()

    def _run_training(self, job: Job) -> None:
        failure = None
        try:
            with defer_signals() as self.received_signals:
                train_job(job, self.path, self._sync_if_due)
        except BaseException as error:  # Includes an env's SystemExit, or the driver would poll forever.
            failure = make_failure(error, job)
        self.result_queue.put(PollResult(self.tracker.collect_changes(), is_finished=True, failure=failure))

    def _sync_if_due(self, _: object) -> None:
        """The training callback. The trainer blocks while it runs, so the files are a consistent snapshot."""
        if (
            self.tracker.has_new_checkpoint()
            or time.monotonic() - self.last_sync_time > SYNC_INTERVAL_SECONDS
        ):
            self.last_sync_time = time.monotonic()
            self.result_queue.put(PollResult(self.tracker.collect_changes()))

    def poll(self, should_stop: bool) -> PollResult:
        """Return the next result, or an empty one after a timeout of one second."""
        if should_stop:
            self.received_signals.append(signal.SIGTERM)
        try:
            return self.result_queue.get(timeout=1)
        except queue.Empty:
            return PollResult()

    def cleanup(self) -> None:
        self.temp_directory.cleanup()
