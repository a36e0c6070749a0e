"""An asyncio event loop that waits on the host instead of on a selector."""

import asyncio
import graphlib
import heapq
import itertools
import math
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

from .clock import Clock
from .places import calling_line

_BUSY_ITERATIONS = 100
_CLEANUP_SECONDS = 5


class Task(asyncio.Task[Any]):
    """Hashed by its number, not its address, so that a set of tasks has the same order in a replay."""

    numbers = itertools.count(1)

    def __init__(self, coro: Any, *, name: str | None = None, **options: Any) -> None:
        self._number = next(Task.numbers)
        super().__init__(coro, name=name or f"Task-{self._number}", **options)

    def __hash__(self) -> int:
        return self._number


class HostLoop(asyncio.BaseEventLoop):
    """Always running, and re-entrant, so that `asyncio.run` works at the top level of a program.

    `wait(wake_at)` returns when the host has news, or has reached that time.
    """

    _ready: deque[asyncio.Handle]
    _task_factory: object

    def __init__(self, wait: Callable[[float | None], None], clock: Clock) -> None:
        super().__init__()
        self._clock = clock
        self._wait = wait
        # The counter keeps timers for one instant in order, as a clock that moves would.
        self._timers: list[tuple[float, int, asyncio.TimerHandle]] = []
        self._timer_count = itertools.count()
        self._busy_iterations = 0
        self._stopping = False
        self._prune_at = 1024
        self._generators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._closing: set[Task] = set()
        # Held strongly, or the collector could remove a stuck task before it is reported.
        self.task_lines: dict[asyncio.Task[Any], int | None] = {}

    def activate(self) -> None:
        self._thread_id = threading.get_ident()
        asyncio._set_running_loop(self)
        sys.set_asyncgen_hooks(self._generators.add, self._close_generator)

    def time(self) -> float:
        return self._clock.monotonic()

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        if math.isnan(when):
            raise ValueError("Invalid delay: NaN (not a number)")
        timer = asyncio.TimerHandle(when, callback, args, self, context)
        if when < math.inf:
            heapq.heappush(self._timers, (when, next(self._timer_count), timer))
        return timer

    def create_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        if len(self.task_lines) >= self._prune_at:
            self._forget_settled_tasks()
        if self._task_factory is not None:
            task = super().create_task(coro, **options)
        else:
            task = Task(coro, loop=self, **options)
        self.task_lines[task] = calling_line()
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def run_until_complete(self, future: Any) -> Any:
        task = asyncio.ensure_future(future, loop=self)
        self.run_until(task.done)
        return task.result()

    def run_forever(self) -> None:
        self.run_until(lambda: self._stopping)
        self._stopping = False

    def close(self) -> None:
        """Do nothing: the program may take this loop for its own, but later code needs it."""

    async def shutdown_asyncgens(self) -> None:
        """Do nothing, for the same reason."""

    def run_until(self, finished: Callable[[], object]) -> None:
        outer_task = asyncio.current_task(self)
        if outer_task is not None:
            asyncio._leave_task(self, outer_task)
        try:
            while not finished():
                self._wait_for_work()
                self.run_ready()
        finally:
            if outer_task is not None:
                asyncio._enter_task(self, outer_task)

    def run_ready(self) -> None:
        ready = self._ready
        for _ in range(len(ready)):
            if not ready:  # a handle that re-entered the loop has run the ones behind it
                break
            handle = ready.popleft()
            if not handle.cancelled():
                handle._run()

    def sleep(self, seconds: float) -> None:
        """Block every task, as `time.sleep` does, on the host's clock."""
        if not seconds >= 0:
            raise ValueError("sleep length must be non-negative")
        wake_at = self.time() + seconds
        while self.time() < wake_at:
            self._wait(min(wake_at, sys.float_info.max))

    def pending_tasks(self) -> "list[asyncio.Task[Any]]":
        return [task for task in self.task_lines if not task.done()]

    def wind_down(self, tasks: "Iterable[asyncio.Task[Any]]") -> None:
        """Cancel the tasks, and give their `finally` blocks a while to run."""
        self._let_finish(set(filter(cancel_unless_deadlocked, tasks)))

    def close_generators(self, *, only_dropped: bool) -> None:
        """Run the `finally` blocks of the async generators that the program left half read."""
        if not only_dropped:
            for generator in list(self._generators):
                if not generator.ag_running:
                    self._close_generator(generator)
        self._let_finish(self._closing)

    def clear(self) -> None:
        self._ready.clear()
        self._timers.clear()
        self._closing.clear()
        self.task_lines.clear()
        self._busy_iterations = 0
        self._stopping = False

    def _close_generator(self, generator: Any) -> None:
        # Made directly, as it is no task of the program's, to be cancelled and reported at the end.
        task = Task(generator.aclose(), loop=self)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    def _let_finish(self, tasks: "Collection[asyncio.Task[Any]]") -> None:
        if tasks:
            self.run_until_complete(asyncio.wait(tasks, timeout=_CLEANUP_SECONDS))

    def _wait_for_work(self) -> None:
        timers = self._timers
        while timers and timers[0][2].cancelled():
            heapq.heappop(timers)
        if not self._ready and not (timers and timers[0][0] <= self.time()):
            self._busy_iterations = 0
            self._wait(timers[0][0] if timers else None)
        elif self._busy_iterations >= _BUSY_ITERATIONS:
            self._busy_iterations = 0
            self._wait(self.time())
        self._busy_iterations += 1
        if timers:
            now = self.time()
            while timers and timers[0][0] <= now:
                self._ready.append(heapq.heappop(timers)[2])

    def _forget_settled_tasks(self) -> None:
        self.task_lines = {
            task: line for task, line in self.task_lines.items() if not task.done() or task._log_traceback
        }
        self._prune_at = 2 * len(self.task_lines) + 1024

    def _write_to_self(self) -> None:
        """Do nothing: with one thread, there is nobody to wake."""


def cancel_unless_deadlocked(task: Any) -> bool:
    """Cancelling passes from a task to what it awaits, so in a cycle it would overflow the C stack."""
    try:
        graphlib.TopologicalSorter(_awaited_from(task)).prepare()
    except graphlib.CycleError:
        return False
    return bool(task.cancel())


def is_being_cancelled(task: Any) -> bool:
    return any(
        future.cancelled()
        or getattr(future, "_must_cancel", False)
        or getattr(future, "_cancel_requested", False)
        for future in _awaited_from(task)
    )


def _awaited_from(task: Any) -> dict[Any, list[Any]]:
    """asyncio shows what a task is waiting for only in private attributes."""
    graph: dict[Any, list[Any]] = {}
    unvisited = [task]
    while unvisited:
        future = unvisited.pop()
        if future not in graph:
            waiter = getattr(future, "_fut_waiter", None)
            graph[future] = [waiter] if waiter is not None else list(getattr(future, "_children", ()))
            unvisited += graph[future]
    return graph
