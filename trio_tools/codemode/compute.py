"""The limit on the real seconds that a program spends running, as opposed to waiting."""

import math
from collections.abc import Callable
from time import perf_counter

import trio

from ..scopes import Alarm, Alarms
from .real_clock import sleep_really

_LEAST_CHECK_INTERVAL = 0.01


class ComputeMeter:
    """Counts the time from each `start` to its `stop`, and calls `on_spent` when `seconds` are used up."""

    def __init__(self, seconds: float, on_spent: Callable[[], None], alarms: Alarms) -> None:
        self._left = seconds
        self._on_spent = on_spent
        self._alarms = alarms
        self._alarm: Alarm | None = None
        self._since: float | None = None

    def start(self) -> None:
        self._since = perf_counter()

    def stop(self) -> None:
        if self._since is not None:
            self._left -= perf_counter() - self._since
            self._since = None

    def watch(self, nursery: trio.Nursery) -> None:
        if self._left == math.inf:
            return
        if self._alarms.exact:  # a MockClock, which stands still while a program computes
            nursery.start_soon(self._watch_from_a_thread)
        else:
            self._ring()

    def close(self) -> None:
        if self._alarm is not None:
            self._alarms.clear(self._alarm)

    def _ring(self) -> None:
        if interval := self._check():
            self._alarm = self._alarms.set(self._alarms.now() + interval, self._ring)

    async def _watch_from_a_thread(self) -> None:
        while interval := self._check():
            await sleep_really(interval)

    def _check(self) -> float | None:
        """Return the seconds until the next check, if there is to be one."""
        left = self._left if self._since is None else self._left - (perf_counter() - self._since)
        if left > 0:
            return max(left, _LEAST_CHECK_INTERVAL)
        self._on_spent()
        return None
