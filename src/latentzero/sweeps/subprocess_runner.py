"""Run a job in its own process, so that it matches a standalone run and a crash affects no other job."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import cloudpickle
import gymnasium as gym

import latentzero
from latentzero.config.secrets import redact_text
from latentzero.runs.signals import defer_signals
from latentzero.runs.status import Failure
from latentzero.sweeps import watchdog
from latentzero.sweeps.grid import Job

MAX_OUTPUT_BYTES = 20_000  # Only this much of the end of the child's output is kept.
MAX_ERROR_CHARS = 2_000
ERROR_PREFIX = "latentzero: error: "
STOP_RACE_SECONDS = 1  # A signal that is sent to every process may end a child before the sweep handles it.


def run_in_subprocess(job: Job, stop_event: threading.Event, warn: Callable[[str], None]) -> Failure | None:
    """Train until `job` finishes or `stop_event` is set."""
    # The job and the output may contain credentials, so they use a pipe and a file without a name.
    pickled_job = cloudpickle.dumps(job)
    with tempfile.TemporaryFile() as output_file:
        with (
            _start_module(output_file, __name__) as trainer,
            _start_module(output_file, watchdog.__name__, str(trainer.pid)) as watchdog_process,
        ):
            _send(trainer, pickled_job)
            while trainer.poll() is None and not stop_event.wait(0.1):
                pass
            _send(watchdog_process, b"stop")
            trainer.communicate()  # It closes the child's stdin, which requests a stop.
            watchdog_process.kill()
        output = redact_text(_read_last_lines(output_file), job.user_config.env_kwargs)
    if trainer.returncode == 0 or stop_event.wait(STOP_RACE_SECONDS):
        for message in _find_messages(output, "warning: "):
            warn(message)
        return None
    exit_message = f"the training process exited with status {trainer.returncode}"
    return Failure([exit_message, *_find_messages(output, ERROR_PREFIX)][-1], output)


def _start_module(output_file: IO[bytes], module_name: str, *arguments: str) -> subprocess.Popen[bytes]:
    # multiprocessing would re-execute the user's script. The new session detaches it from the terminal.
    return subprocess.Popen(
        [sys.executable, "-m", module_name, *arguments],
        stdin=subprocess.PIPE,
        stdout=output_file,
        stderr=output_file,
        bufsize=0,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONIOENCODING": "utf-8"},
        start_new_session=True,
    )


def _send(process: subprocess.Popen[bytes], content: bytes) -> None:
    assert process.stdin
    with suppress(OSError), open(process.stdin.fileno(), "wb", closefd=False) as pipe:  # It may have exited.
        pipe.write(content)


def _read_last_lines(file: IO[bytes]) -> str:
    if file.seek(max(file.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES, 0)):
        file.readline()  # A credential that is cut in two could not be redacted.
    return file.read().decode(errors="replace")


def _find_messages(output: str, prefix: str) -> list[str]:
    return [line.removeprefix(prefix) for line in output.splitlines() if line.startswith(prefix)]


def make_failure(error: BaseException, job: Job) -> Failure:
    summary = (
        str(error) if isinstance(error, latentzero.LatentZeroError) else f"{type(error).__name__}: {error}"
    )
    summary, output = (
        redact_text(text, job.user_config.env_kwargs)
        for text in (summary, "".join(traceback.format_exception(error)))
    )
    return Failure(summary.partition("\n")[0][:MAX_ERROR_CHARS], output)


def train_job(job: Job, output_directory: Path, callback: Callable[..., None] | None = None) -> None:
    """Train `job` in the current process."""
    for spec in job.gym_specs:
        gym.registry.setdefault(spec.id, spec)
    train_kwargs: dict[str, Any] = job.overrides | {
        "env": job.env,
        "eval_env": job.eval_env,
        "out": output_directory,
    }
    latentzero.train(**train_kwargs, opponent=job.opponent, callback=callback, quiet=True)


def _request_stop_on_eof(received_signals: list[int]) -> None:
    """stdin closes when the sweep requests a stop or is killed."""
    os.read(sys.stdin.fileno(), 1)
    received_signals.append(signal.SIGTERM)


def _main() -> None:
    job = pickle.load(sys.stdin.buffer)
    # Slurm and systemd signal every process, so a signal and the sweep's request may both arrive.
    with defer_signals(exit_on_repeat=False) as received_signals:
        threading.Thread(target=_request_stop_on_eof, args=[received_signals], daemon=True).start()
        try:
            train_job(job, job.path)
        except Exception as error:
            failure = make_failure(error, job)
            sys.exit(f"\n{failure.output}{ERROR_PREFIX}{failure.error}")


if __name__ == "__main__":
    _main()
