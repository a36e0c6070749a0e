"""A cancel scope whose clock can be stopped."""

import math
from collections.abc import Callable

import trio

from .alarms import Alarms


class Deadline:
    """A `move_on_after` scope that can be paused, and that calls `on_expiry` from outside when it expires.

    A `restless` one stops and starts very often, so only the alarm enforces it: moving a scope's deadline
    is slow, while an alarm can be left to ring early and be set again then.
    """

    __slots__ = ("_alarm", "_alarms", "_latest", "_loose", "_on_expiry", "at", "remaining", "scope")

    def __init__(self, alarms: Alarms, seconds: float, on_expiry: Callable[[], None], restless: bool) -> None:
        self.at = at = alarms.now() + seconds
        self.remaining: float | None = None  # set while paused
        self._alarms = alarms
        self._latest = math.inf
        self._loose = restless and not alarms.exact
        self.scope = trio.CancelScope(deadline=math.inf if self._loose else at)
        self._on_expiry: Callable[[], None] | None = on_expiry
        self._alarm = alarms.set(at, self._ring if self._loose else on_expiry)

    def pause(self, give_up_at: float = math.inf) -> None:
        """Stop the clock, expiring at `give_up_at` instead. An expired deadline stays expired."""
        now = self._alarms.now()
        if now < self.at:
            if self.remaining is None:
                self.remaining = self.at - now
            self._move(give_up_at)

    def resume(self) -> None:
        if self.remaining is not None and (now := self._alarms.now()) < self.at:
            self._move(now + self.remaining)
            self.remaining = None

    def cap(self, latest: float) -> None:
        """Expire no later than `latest`, paused or not."""
        self._latest = latest
        self._move(self.at)

    def disarm(self) -> None:
        """Never call `on_expiry`, and never move again."""
        self._alarms.clear(self._alarm)
        self._on_expiry = None

    def _move(self, at: float) -> None:
        at = at if at < self._latest else self._latest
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
        if self._alarms.now() < self.at:
            self._set_alarm()
        elif self._on_expiry is not None:
            self._on_expiry()
