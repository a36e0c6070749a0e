"""What the stall tracker can see: when each task last ran, and whether it waits for something real."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio
from trio.lowlevel import Task

from .waiting import wait_forwarding_cancel

_PLATFORM_WAITS = ("wait_readable", "wait_writable", "wait_kevent", "wait_overlapped")
_REAL_WAITS = frozenset(
    function.__code__
    for function in (
        trio.to_thread.run_sync,
        wait_forwarding_cancel,
        *(getattr(trio.lowlevel, name) for name in _PLATFORM_WAITS if hasattr(trio.lowlevel, name)),
    )
)


def has_something_pending(task: Task) -> bool:
    """Whether `task` is in a finite sleep, a thread, I/O or a tool call, or may be."""
    frames = [frame for frame, _ in task.iter_await_frames()]
    if not frames or not str(frames[-1].f_globals.get("__name__")).startswith("trio."):
        return True  # an awaitable such as anext()'s hides the rest
    return any(
        frame.f_code in _REAL_WAITS
        or (frame.f_code is trio.sleep_until.__code__ and frame.f_locals["deadline"] < math.inf)
        for frame in frames
    )


class StepLog(trio.abc.Instrument):
    """Notes the time of each task's last step. One serves all the trackers of a run."""

    def __init__(self) -> None:
        self.users = 0
        self._now = trio.lowlevel.current_clock().current_time
        self._last_step: dict[Task, float] = {}
        self._last_exit: dict[Task, dict[trio.Nursery, float]] = {}
        self._watchers: dict[Task, list[trio.Event]] = {}
        self._exited: Task | None = None

    def last_step(self, task: Task) -> float:
        return self._last_step.get(task, -math.inf)

    def last_exit(self, nursery: trio.Nursery) -> float:
        return self._last_exit.get(nursery.parent_task, {}).get(nursery, -math.inf)

    def set_on_next_step(self, task: Task, event: trio.Event) -> None:
        self._watchers.setdefault(task, []).append(event)

    def task_exited(self, task: Task) -> None:
        self._exited = task

    def after_task_step(self, task: Task) -> None:
        self._last_exit.pop(task, None)  # its own step is later than any child's exit
        if task is not self._exited:
            self._last_step[task] = self._now()
        else:
            self._exited = None
            self._last_step.pop(task, None)
            if (nursery := task.parent_nursery) is not None:
                self._last_exit.setdefault(nursery.parent_task, {})[nursery] = self._now()
        if task in self._watchers:
            for event in self._watchers.pop(task):
                event.set()


_RUN_LOG = trio.lowlevel.RunVar[StepLog | None]("trio_tools step log", default=None)


@contextmanager
def logging_steps() -> Iterator[StepLog]:
    """The run's `StepLog`, which is installed only while somebody uses it."""
    log = _RUN_LOG.get()
    if log is None:
        log = StepLog()
        _RUN_LOG.set(log)
        trio.lowlevel.add_instrument(log)
    log.users += 1
    try:
        yield log
    finally:
        log.users -= 1
        if not log.users:
            trio.lowlevel.remove_instrument(log)
            _RUN_LOG.set(None)
