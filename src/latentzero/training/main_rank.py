"""Running a long task on rank 0 only, while a signal to any rank can still stop all of them."""

import time
from collections.abc import Callable

from latentzero.core import distributed

POLL_INTERVAL_SECONDS = 0.2


def run_on_main_rank[Result](
    task: Callable[[Callable[[], None]], Result], stop_if_signaled: Callable[[], None]
) -> Result:
    """Return the result of `task(on_step)` on every rank. It must call `on_step` often and not return None.

    `stop_if_signaled` is a collective operation, which all ranks call together.
    """
    if distributed.get_world_size() == 1:
        return task(stop_if_signaled)
    if distributed.get_rank() > 0:
        while (result := distributed.all_gather_object(None)[0]) is None:
            stop_if_signaled()
        return result
    next_poll_time = 0.0

    def poll_ranks() -> None:
        nonlocal next_poll_time
        if time.monotonic() >= next_poll_time:
            distributed.all_gather_object(None)
            stop_if_signaled()
            next_poll_time = time.monotonic() + POLL_INTERVAL_SECONDS

    return distributed.all_gather_object(task(poll_ranks))[0]
