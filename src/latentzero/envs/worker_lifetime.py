"""The lifetime of a process that steps envs: it survives stop signals, but never its parent.

The trainer saves at the end of an iteration, so its envs must keep working after Ctrl-C or a scheduler's
SIGTERM, which reach other processes too.
"""

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.process import BaseProcess

IS_POSIX = os.name == "posix"
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def detach_worker() -> None:
    """Call this in the main thread of a worker process."""
    # Unlike SIG_IGN, a handler is not inherited by a program that the env starts.
    previous_handlers = {number: signal.signal(number, lambda *_: None) for number in STOP_SIGNALS}
    parent = multiprocessing.parent_process()
    assert parent
    if IS_POSIX:
        import fcntl

        os.register_at_fork(
            after_in_child=lambda: [signal.signal(*item) for item in previous_handlers.items()]
        )
        with suppress(PermissionError):  # The env has made the worker a group leader already.
            os.setsid()  # The worker and the env's subprocesses form a group, which is killed as a whole.
        # A call that hangs while it holds the GIL blocks the thread below. On Linux, the kernel then ends the
        # group by SIGIO when the parent's end of this pipe closes.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, fcntl.fcntl(parent.sentinel, fcntl.F_GETFL) | os.O_ASYNC)

    def exit_with_parent() -> None:
        parent.join()
        _kill_process_group(os.getpid())
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _kill_process_group(leader_pid: int) -> None:
    if IS_POSIX:
        with suppress(ProcessLookupError, PermissionError):  # No member is alive.
            os.killpg(leader_pid, signal.SIGKILL)


def make_worker_killer(owner: object, processes: Sequence[BaseProcess]) -> Callable[[], None]:
    """Return a function that kills `processes` and their subprocesses.

    It runs at most once, and at the latest when `owner` is collected or Python exits. At exit,
    multiprocessing would otherwise wait for workers that ignore its SIGTERM.
    """

    def kill_workers() -> None:
        for process in processes:
            assert process.pid
            _kill_process_group(process.pid)
            process.kill()
            process.join()

    return multiprocessing.util.Finalize(owner, kill_workers, exitpriority=0)
