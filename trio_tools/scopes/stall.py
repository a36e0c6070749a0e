"""Cancel scopes that end when nothing in them can be seen to make progress."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import trio
from trio.lowlevel import Task
from trio_util import RepeatedEvent

from ..settings import check_seconds
from .clock import real_time
from .groups import open_plain_nursery
from .tasks import parked_at, walk_tasks

F = TypeVar("F", bound=Callable[..., Any])

_MOST_PLACES = 20
_PLATFORM_WAITS = ("wait_readable", "wait_writable", "wait_kevent", "wait_overlapped")
_REAL_WAITS = {
    trio.to_thread.run_sync.__code__,
    *(getattr(trio.lowlevel, name).__code__ for name in _PLATFORM_WAITS if hasattr(trio.lowlevel, name)),
}


def never_stalls(function: F) -> F:
    """Mark an async function as a wait for something that has a deadline of its own."""
    _REAL_WAITS.add(function.__code__)
    return function


def _has_something_pending(task: Task) -> bool:
    """Whether `task` is in a finite sleep, a thread, I/O or a tool call, or may be."""
    frames = [frame for frame, _ in task.iter_await_frames()]
    if not frames or not str(frames[-1].f_globals.get("__name__")).startswith("trio."):
        return True  # an awaitable such as anext()'s hides the rest
    return any(
        frame.f_code in _REAL_WAITS
        or (frame.f_code is trio.sleep_until.__code__ and frame.f_locals["deadline"] < math.inf)
        for frame in frames
    )


class _StepLog(trio.abc.Instrument):
    """Notes the time of each task's last step. One serves all the trackers of a run."""

    def __init__(self) -> None:
        self.users = 0
        self._now = trio.lowlevel.current_clock().current_time
        self._last_step: dict[Task, float] = {}
        self._last_exit: dict[Task, dict[trio.Nursery, float]] = {}
        self._watchers: dict[Task, list[RepeatedEvent]] = {}
        self._exited: Task | None = None

    def last_step(self, task: Task) -> float:
        return self._last_step.get(task, -math.inf)

    def last_exit(self, nursery: trio.Nursery) -> float:
        return self._last_exit.get(nursery.parent_task, {}).get(nursery, -math.inf)

    def set_on_next_step(self, task: Task, event: RepeatedEvent) -> None:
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


_RUN_LOG = trio.lowlevel.RunVar[_StepLog | None]("trio_tools step log", default=None)


@contextmanager
def _logging_steps() -> Iterator[_StepLog]:
    """The run's `_StepLog`, which is installed only while somebody uses it."""
    log = _RUN_LOG.get()
    if log is None:
        log = _StepLog()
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


class StalledError(Exception):
    """For a whole window, no task took a step and nothing was pending."""


class StallScope:
    """The value of `move_on_after_stall` and `fail_after_stall`."""

    def __init__(self, nursery: trio.Nursery, window: float) -> None:
        self.nursery = nursery
        """Tasks started here are tracked, and cancelled on a stall."""
        self.stalled = False
        self.diagnostic = ""
        """After a stall: where each task was parked."""
        self._window = window
        self._last_touch = trio.current_time()
        self._pending: set[object] = set()
        self._changed = RepeatedEvent()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Mark real outside work: the scope cannot stall, and a `MockClock` runs at the real rate."""
        self.set_pending(work := object(), True)
        try:
            with real_time():
                yield
        finally:
            self.set_pending(work, False)

    def set_pending(self, work: object, pending: bool) -> None:
        """Tell of `work` that the tracker cannot see. Either way, this counts as activity."""
        self._last_touch = trio.current_time()
        (self._pending.add if pending else self._pending.discard)(work)
        if not self._pending:
            self._changed.set()

    @trio.lowlevel.enable_ki_protection
    async def _watch(self, log: _StepLog, on_stall: Callable[["StallScope"], None] | None) -> None:
        while True:
            await trio.sleep_until(self._last_activity(log) + self._window)
            # A task woken in this very instant has not stepped yet.
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
            if self._last_activity(log) + self._window > trio.current_time():
                continue
            if not self._pending:
                waiting = next(filter(_has_something_pending, self._tasks()), None)
                if waiting is None:
                    break
                log.set_on_next_step(waiting, self._changed)
            await self._changed.wait()
        self.stalled, self.diagnostic = True, self._describe()
        if on_stall is not None:
            on_stall(self)
        self.nursery.cancel_scope.cancel()

    def _own_nurseries(self) -> list[trio.Nursery]:
        opened = self.nursery.parent_task.child_nurseries
        return opened[opened.index(self.nursery) :] if self.nursery in opened else []

    def _tasks(self) -> list[Task]:
        return [self.nursery.parent_task, *walk_tasks(self._own_nurseries())]

    def _last_activity(self, log: _StepLog) -> float:
        tasks = self._tasks()
        nurseries = self._own_nurseries() + [each for task in tasks[1:] for each in task.child_nurseries]
        return max(self._last_touch, *map(log.last_step, tasks), *map(log.last_exit, nurseries))

    def _describe(self) -> str:
        counts = Counter(f"{parked_at(task)} (task {task.name})" for task in self._tasks())
        places = sorted(
            place if count == 1 else f"{place}, {count:,} times" for place, count in counts.items()
        )
        lines = [f"No task took a step and nothing was pending for {self._window:g} s. Tasks waited at:"]
        lines += [f"  {place}" for place in places[:_MOST_PLACES]]
        if len(places) > _MOST_PLACES:
            lines.append(f"  and {len(places) - _MOST_PLACES} more places")
        return "\n".join(lines)


@asynccontextmanager
async def move_on_after_stall(
    seconds: float, *, on_stall: Callable[[StallScope], None] | None = None
) -> AsyncIterator[StallScope]:
    """Cancel the block once none of its tasks has run for `seconds` and nothing is pending.

    Pending are a finite sleep, a thread, I/O, a tool call and a `busy()` block. Like any nursery,
    the block waits for its tasks; a lone error leaves it as itself. `on_stall` is called just before
    the cancellation. `0` and `math.inf` turn the tracker off.
    """
    window = check_seconds("the stall window", seconds)
    with _logging_steps() as log:
        async with open_plain_nursery() as watcher:
            async with open_plain_nursery() as nursery:
                scope = StallScope(nursery, window)
                if window < math.inf:
                    watcher.start_soon(scope._watch, log, on_stall, name="trio_tools stall tracker")
                yield scope
            watcher.cancel_scope.cancel()


@asynccontextmanager
async def fail_after_stall(seconds: float) -> AsyncIterator[StallScope]:
    """Like `move_on_after_stall`, but a stall raises `StalledError`, saying where each task was parked."""
    async with move_on_after_stall(seconds) as scope:
        yield scope
    if scope.stalled:
        raise StalledError(scope.diagnostic)
