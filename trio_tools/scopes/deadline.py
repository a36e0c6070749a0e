"""A cancel scope whose clock can be stopped."""

import math
from collections.abc import Callable

import trio

from .alarms import Alarms


class Deadline:
    """A `move_on_at` scope that can be paused, and that calls `on_expiry` from outside when it expires."""

    __slots__ = ("_alarm", "_alarms", "_latest", "_loose", "_on_expiry", "at", "remaining", "scope")

    def __init__(self, alarms: Alarms, at: float, on_expiry: Callable[[], None]) -> None:
        self.scope = trio.move_on_at(at)
        self.at = at
        self.remaining: float | None = None  # set while paused
        self._alarms = alarms
        self._latest = math.inf
        self._loose = False
        self._on_expiry: Callable[[], None] | None = on_expiry
        self._alarm = alarms.set(at, on_expiry)

    def pause(self, *, give_up_at: float = math.inf) -> None:
        """Stop the clock, expiring at `give_up_at` instead. An expired deadline stays expired."""
        now = trio.current_time()
        if now < self.at:
            if self.remaining is None:
                self.remaining = self.at - now
            self._move(give_up_at)

    def resume(self) -> None:
        if self.remaining is not None and (now := trio.current_time()) < self.at:
            self._move(now + self.remaining)
            self.remaining = None

    def cap(self, latest: float) -> None:
        """Expire no later than `latest`, paused or not."""
        self._latest = latest
        self._move(self.at)

    def loosen(self) -> None:
        """For a clock that stops and starts very often: from now on only the alarm enforces it.

        Moving a scope's deadline is slow. An alarm can be left to ring early, and be set again then.
        """
        self._loose = True
        self.scope.deadline = math.inf
        self._set_alarm()

    def disarm(self) -> None:
        """Never call `on_expiry`, and never move again."""
        self._alarms.clear(self._alarm)
        self._on_expiry = None

    def _move(self, at: float) -> None:
        at = min(at, self._latest)
        if self._on_expiry is None or at == self.at:
            return
        self.at = at
        if not self._loose:
            self.scope.deadline = at
        if not self._loose or at < self._alarm[0]:
            self._set_alarm()

    def _set_alarm(self) -> None:
        self._alarms.clear(self._alarm)
        self._alarm = self._alarms.set(self.at, self._ring)

    def _ring(self) -> None:
        if trio.current_time() < self.at:
            self._set_alarm()
        elif self._on_expiry is not None:
            self._on_expiry()
