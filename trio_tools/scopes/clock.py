"""Steering a `MockClock`, whose autojump knows nothing of threads, processes or spinning tasks."""

import math
import sys
import time
from typing import TYPE_CHECKING, cast

import trio
from trio.lowlevel import Task

from .tasks import runs_under

if TYPE_CHECKING:
    from trio.testing import MockClock

_LEAST_STEPS = 10
_STEPS_OF_KNOWN_SPINNER = 100
_IDLE_WAITERS = trio.lowlevel.RunVar[set[trio.CancelScope] | None]("trio_tools idle waiters", default=None)
_EPOCH = trio.lowlevel.RunVar[int | None]("trio_tools epoch", default=None)


class _Holds:
    """The holds in force on a clock, and the rate and threshold that it had before them."""

    def __init__(self, clock: "MockClock") -> None:
        self.clock = clock
        self.rate = clock.rate
        self.threshold = clock.autojump_threshold
        self.real: set[ClockHold] = set()
        self.frozen: set[ClockHold] = set()

    def apply(self) -> None:
        if self.real or self.frozen:
            self.clock.rate = 1.0 if self.real else 0.0
            self.clock.autojump_threshold = math.inf
        else:
            self.clock.rate = self.rate
            self.clock.autojump_threshold = self.threshold
            _HOLDS.set(None)


_HOLDS = trio.lowlevel.RunVar[_Holds | None]("trio_tools clock holds", default=None)


class ClockHold:
    """Keeps a `MockClock` from jumping while it is held. Does nothing on any other clock.

    Use it as a context manager, or call `acquire` and `release`, which are idempotent.
    """

    def __init__(self, *, real: bool) -> None:
        self._real = real
        self._holds: _Holds | None = None

    def acquire(self) -> None:
        clock = mock_clock()
        if clock is not None:
            self._holds = _HOLDS.get() or _Holds(clock)
            _HOLDS.set(self._holds)
            (self._holds.real if self._real else self._holds.frozen).add(self)
            self._holds.apply()

    def release(self) -> None:
        if self._holds is not None:
            self._holds.real.discard(self)
            self._holds.frozen.discard(self)
            self._holds.apply()
            self._holds = None

    def __enter__(self) -> "ClockHold":
        self.acquire()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


def real_time() -> ClockHold:
    """A hold under which virtual time passes at the real rate. It wins over `frozen_time`."""
    return ClockHold(real=True)


def frozen_time() -> ClockHold:
    """A hold under which virtual time stands still."""
    return ClockHold(real=False)


def is_virtual() -> bool:
    """Whether this run's clock is a `MockClock`."""
    return mock_clock() is not None


def wall_time() -> float:
    """The Unix time. Under a `MockClock` it passes as that does, from its first use in the run."""
    if not is_virtual():
        return time.time()
    if (epoch := _EPOCH.get()) is None:
        epoch = round(time.time() - trio.current_time())  # whole, so that sums of virtual times stay exact
        _EPOCH.set(epoch)
    return epoch + trio.current_time()


def mock_clock() -> "MockClock | None":
    # Importing trio.testing would import pytest too; whoever has a MockClock has imported it already.
    testing = sys.modules.get("trio.testing")
    clock = trio.lowlevel.current_clock() if testing and trio.lowlevel.in_trio_run() else None
    return cast("MockClock", clock) if testing and isinstance(clock, testing.MockClock) else None


async def wait_until_idle() -> None:
    """`wait_all_tasks_blocked`, except that a cancelled call which never blocks is not waited for."""
    from trio.testing import wait_all_tasks_blocked  # slow to import, and loaded with the MockClock

    waiters = _IDLE_WAITERS.get() or set()
    _IDLE_WAITERS.set(waiters)
    with trio.CancelScope() as scope:
        waiters.add(scope)
        try:
            await wait_all_tasks_blocked()
        finally:
            waiters.remove(scope)


class SpinBreaker(trio.abc.Instrument):
    """Makes an autojump `MockClock` jump when only watched tasks have run for `seconds` of real time.

    Code that swallows `Cancelled` in a loop is always runnable, so the clock would never see the run
    idle, and the grace that should end the wait for that code would never pass.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._watched: set[Task] = set()
        self._steps = 0
        self._since = 0.0
        self._has_spun = False

    def watch(self, task: Task) -> None:
        if is_virtual():
            self._watched.add(task)
            self._steps = 0  # it has yet to show that it will not stop
            trio.lowlevel.add_instrument(self)

    def task_exited(self, task: Task) -> None:
        if task in self._watched:
            self._watched.remove(task)
            if not self._watched:
                trio.lowlevel.remove_instrument(self)
                self._steps, self._has_spun = 0, False

    def after_task_step(self, task: Task) -> None:
        if not runs_under(task, self._watched):
            self._steps = 0
            return
        if not self._steps:
            self._since = time.perf_counter()
        self._steps += 1
        if (self._has_spun and self._steps >= _STEPS_OF_KNOWN_SPINNER) or (
            self._steps >= _LEAST_STEPS and time.perf_counter() - self._since >= self._seconds
        ):
            self._act_as_if_idle()

    def _act_as_if_idle(self) -> None:
        clock = mock_clock()
        assert clock is not None
        gap = trio.lowlevel.current_statistics().seconds_to_next_deadline
        if waiters := _IDLE_WAITERS.get():  # as in Trio, they go before a jump
            for scope in waiters:
                scope.cancel()
        elif clock.autojump_threshold < math.inf and 0 < gap < math.inf:
            clock.jump(gap)
        else:
            return
        self._steps, self._has_spun = 0, True
