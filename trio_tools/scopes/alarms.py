"""Many timed callbacks on one task.

A cancel scope tells only the code inside it that its deadline has passed. Alarms tell the outside,
which must go on even if that code never does.
"""

import itertools
import math
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import Any, NoReturn, TypeAlias

import trio

from .clock import is_virtual

# [time, tie-breaker, callback or None once cleared]; a list, because heapq compares those in C.
Alarm: TypeAlias = list[Any]
_SPARE_ENTRIES = 256


class Alarms:
    """Calls each callback at its time, for as long as `run` runs."""

    def __init__(self) -> None:
        self.now = trio.lowlevel.current_clock().current_time
        self._heap: list[Alarm] = []
        self._pending = 0
        self._order = itertools.count()
        self._sleep = trio.CancelScope()
        self._wakes_at = math.inf
        # Waking for nothing is harmless on a real clock, but would make a MockClock jump.
        self.exact = is_virtual()

    def set(self, when: float, callback: Callable[[], None]) -> Alarm:
        alarm = [when, next(self._order), callback]
        heappush(self._heap, alarm)
        self._pending += 1
        if when < self._wakes_at:
            self._sleep.deadline = self._wakes_at = when
        return alarm

    def clear(self, alarm: Alarm) -> None:
        if alarm[2] is None:
            return
        alarm[2] = None
        self._pending -= 1
        if self._heap and self._heap[-1] is alarm:
            self._heap.pop()
        elif len(self._heap) > 2 * self._pending + _SPARE_ENTRIES:
            self._heap = [entry for entry in self._heap if entry[2] is not None]
            heapify(self._heap)
        if self.exact:
            self._aim()

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> NoReturn:
        while True:
            with self._sleep:
                await trio.sleep_forever()
            self._sleep = trio.CancelScope()
            self._ring_due()
            self._aim()

    def _ring_due(self) -> None:
        now = self.now()
        due = []
        while self._heap and self._heap[0][0] <= now:
            due.append(heappop(self._heap))
        for alarm in due:
            callback, alarm[2] = alarm[2], None
            if callback is not None:
                self._pending -= 1
                callback()

    def _aim(self) -> None:
        while self._heap and self._heap[0][2] is None:
            heappop(self._heap)
        self._sleep.deadline = self._wakes_at = self._heap[0][0] if self._heap else math.inf
