"""Waiting for work that runs in another task, as if it ran in this one."""

from collections.abc import Callable

import trio
from trio.lowlevel import Abort, RaiseCancelT, Task


async def wait_forwarding_cancel(waiters: list[Task], on_cancel: Callable[[], bool]) -> None:
    """Join `waiters` and sleep until their owner calls `trio.lowlevel.reschedule` on this task.

    Cancellation does not end the wait: it calls `on_cancel`, which must bring the work to an end.
    If that returns true, the cancellation is raised once the wait is over.
    """
    deferred: RaiseCancelT | None = None

    def abort(raise_cancel: RaiseCancelT) -> Abort:
        nonlocal deferred
        if on_cancel():
            deferred = raise_cancel
        return Abort.FAILED

    waiters.append(trio.lowlevel.current_task())
    await trio.lowlevel.wait_task_rescheduled(abort)
    if deferred is not None:
        deferred()
