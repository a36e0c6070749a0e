"""Autojump for a run in which a cancelled task never blocks."""

import math
import time

import trio
from trio.lowlevel import Task

from .clock import is_virtual, mock_clock
from .tasks import runs_under

_LEAST_STEPS = 10
_STEPS_OF_KNOWN_SPINNER = 100
_IDLE_WAITERS = trio.lowlevel.RunVar[set[trio.CancelScope] | None]("trio_tools idle waiters", default=None)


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
    """Makes an autojump `MockClock` jump when only watched tasks have run for `patience` real seconds.

    Code that swallows `Cancelled` in a loop is always runnable, so the clock would never see the run
    idle, and the grace that should end the wait for that code would never pass.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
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
            self._steps >= _LEAST_STEPS and time.perf_counter() - self._since >= self._patience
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
