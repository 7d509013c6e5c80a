"""A process that kills a training process that has outlived its sweep, so that its lock is released.

It is not a thread of the training process, because an env that hangs in native code may hold the GIL.
"""

import signal
import sys
from contextlib import suppress

import psutil

FORCED_STOP_TIMEOUT_SECONDS = 3
IDLE_TIMEOUT_SECONDS = 8
MAX_IDLE_CHECKS = 8
MIN_CPU_SECONDS = 0.02  # A process that uses less within IDLE_TIMEOUT_SECONDS is blocked.


def kill_process_tree(process: psutil.Process) -> None:
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def wait_while_busy(process: psutil.Process) -> None:
    """Give `process` time to end its iteration and save, unless it is blocked."""
    for _ in range(MAX_IDLE_CHECKS):
        previous_cpu_seconds = sum(process.cpu_times())
        psutil.wait_procs([process], IDLE_TIMEOUT_SECONDS)
        if sum(process.cpu_times()) - previous_cpu_seconds < MIN_CPU_SECONDS:
            return


def _main(pid: int) -> None:
    """The sweep writes to stdin when it requests a stop. The pipe closes when the sweep exits."""
    for name in {"SIGINT", "SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if sys.stdin.buffer.read():  # The sweep was forced to exit while it waited for the run to save.
            psutil.wait_procs([process], FORCED_STOP_TIMEOUT_SECONDS)
        else:
            wait_while_busy(process)
        kill_process_tree(process)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
