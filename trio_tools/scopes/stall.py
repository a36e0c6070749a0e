"""Cancel scopes that end when nothing in them can be seen to make progress."""

import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any, TypeVar

import trio
from trio.lowlevel import Task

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


class _Steps(trio.abc.Instrument):
    """Tells each tracker of the steps of its tasks. One serves a whole run, while it has trackers."""

    def __init__(self) -> None:
        self.trackers: dict[Task, list[StallScope]] = {}

    def after_task_step(self, task: Task) -> None:
        nursery = None
        while True:
            for tracker in self.trackers.get(task, ()):
                if nursery not in tracker._outside:
                    tracker.touch()
            nursery = task.parent_nursery
            if nursery is None:
                return
            task = nursery.parent_task

    def add(self, task: Task, tracker: "StallScope") -> None:
        if not self.trackers:
            trio.lowlevel.add_instrument(self)
        self.trackers.setdefault(task, []).append(tracker)

    def remove(self, task: Task, tracker: "StallScope") -> None:
        self.trackers[task].remove(tracker)
        if not self.trackers[task]:
            del self.trackers[task]
        if not self.trackers:
            trio.lowlevel.remove_instrument(self)


_STEPS = trio.lowlevel.RunVar[_Steps | None]("trio_tools steps", default=None)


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
        self._touched = False
        self._closed = False
        self._watcher = trio.lowlevel.ParkingLot()
        self._watcher_wants_touch = False
        self._outside = nursery.parent_task.child_nurseries[:-1]
        self._steps = _STEPS.get() or _Steps()
        _STEPS.set(self._steps)

    def track(self, outside: trio.Nursery, on_stall: Callable[["StallScope"], None]) -> None:
        """Until `close`, watch from a task in `outside`. Cancelling is left to `on_stall`."""
        outside.start_soon(self._watch, on_stall, name="trio_tools stall tracker")
        self._steps.add(self.nursery.parent_task, self)

    def close(self) -> None:
        """Stop watching."""
        self._closed = True
        self._watcher.unpark()
        self._steps.remove(self.nursery.parent_task, self)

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
        if pending:
            self._pending.add(work)
        else:
            self._pending.discard(work)
        self.touch()

    def touch(self) -> None:
        """Count this moment as activity."""
        self._last_touch = trio.current_time()
        self._touched = True
        if self._watcher_wants_touch:
            self._watcher_wants_touch = False
            self._watcher.unpark()

    @trio.lowlevel.enable_ki_protection
    async def _watch(self, on_stall: Callable[["StallScope"], None]) -> None:
        while not self._closed:
            self._touched = False
            with trio.move_on_at(self._last_touch + self._window):
                await self._watcher.park()
                return
            # A task woken in this very instant has not stepped yet.
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
            if self._touched or self._closed:
                continue
            if self._pending or any(map(_has_something_pending, self._tasks())):
                self._watcher_wants_touch = True
                await self._watcher.park()
            else:
                self.stalled = True
                self.diagnostic = self._describe()
                on_stall(self)
                return

    def _tasks(self) -> list[Task]:
        host = self.nursery.parent_task
        return [host, *walk_tasks(host.child_nurseries[len(self._outside) :])]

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

    def cancel(scope: StallScope) -> None:
        if on_stall is not None:
            on_stall(scope)
        scope.nursery.cancel_scope.cancel()

    async with open_plain_nursery() as watcher:
        with ExitStack() as stack:
            async with open_plain_nursery() as nursery:
                scope = StallScope(nursery, window)
                scope.track(watcher, cancel)
                stack.callback(scope.close)  # only once the nursery's tasks have ended
                yield scope


@asynccontextmanager
async def fail_after_stall(seconds: float) -> AsyncIterator[StallScope]:
    """Like `move_on_after_stall`, but a stall raises `StalledError`, saying where each task was parked."""
    async with move_on_after_stall(seconds) as scope:
        yield scope
    if scope.stalled:
        raise StalledError(scope.diagnostic)
