"""Deferring SIGINT, SIGTERM and SIGHUP until the process can stop safely."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

HANGUP_SIGNALS = (signal.SIGHUP,) if os.name == "posix" else ()
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *HANGUP_SIGNALS)
SHOW_CURSOR = b"\x1b[?25h\n"  # The progress bar hides the cursor.

_active_signal_list: ContextVar[list[int] | None] = ContextVar("active_signal_list", default=None)


@contextmanager
def defer_signals(*, exit_on_repeat: bool = True) -> Iterator[list[int]]:
    """Append each stop signal to the yielded list. A nested call yields the list of the outer call.

    With `exit_on_repeat`, a second signal exits the process immediately. SIGHUP is not counted, because a
    closing session sends it twice, or together with SIGTERM.
    """
    if (received_signals := _active_signal_list.get()) is not None:
        yield received_signals
        return
    received_signals = []

    def handle_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        if exit_on_repeat and sum(number not in HANGUP_SIGNALS for number in received_signals) > 1:
            if os.isatty(2):
                os.write(2, SHOW_CURSOR)
            os._exit(128 + signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()  # Only it can set handlers.
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in STOP_SIGNALS
        if is_main_thread and not _is_ignored_hangup(signal_number)
    }
    try:
        with _active_signal_list.set(received_signals):
            yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, signal.SIG_DFL if handler is None else handler)


def _is_ignored_hangup(signal_number: int) -> bool:
    """Under `nohup`, a hang-up must not stop the run."""
    return signal_number in HANGUP_SIGNALS and signal.getsignal(signal_number) == signal.SIG_IGN


def exception_for_signal(signal_number: int) -> BaseException:
    """Return an exception that exits as the signal would have, but lets context managers close first."""
    return KeyboardInterrupt() if signal_number == signal.SIGINT else SystemExit(128 + signal_number)
