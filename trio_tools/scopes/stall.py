"""Cancel scopes that end when nothing in them can be seen to make progress."""

import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio
from trio.lowlevel import Task

from .activity import StepLog, has_something_pending, logging_steps
from .clock import real_time
from .groups import open_plain_nursery
from .settings import check_seconds
from .tasks import parked_at, walk_tasks

_MOST_PLACES = 20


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
        self._excuses = 0
        self._changed = trio.Event()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Mark real outside work: the scope cannot stall, and a `MockClock` runs at the real rate."""
        self.excuse(+1)
        try:
            with real_time():
                yield
        finally:
            self.excuse(-1)

    def excuse(self, change: int) -> None:
        """Count pending work that the tracker cannot see. `excuse(0)` only marks activity."""
        self._excuses += change
        self._last_touch = trio.current_time()
        if change and not self._excuses:
            self._changed.set()

    @trio.lowlevel.enable_ki_protection
    async def _watch(self, log: StepLog, on_stall: Callable[["StallScope"], None] | None) -> None:
        while True:
            await trio.sleep_until(self._last_activity(log) + self._window)
            # A task woken in this very instant has not stepped yet.
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
            if self._last_activity(log) + self._window > trio.current_time():
                continue
            self._changed = trio.Event()
            if not self._excuses:
                waiting = next(filter(has_something_pending, self._tasks()), None)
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

    def _last_activity(self, log: StepLog) -> float:
        tasks = self._tasks()
        nurseries = self._own_nurseries() + [each for task in tasks[1:] for each in task.child_nurseries]
        return max(self._last_touch, *map(log.last_step, tasks), *map(log.last_exit, nurseries))

    def _describe(self) -> str:
        places = sorted({parked_at(task) for task in self._tasks()})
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
    with logging_steps() as log:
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
