"""A deadline whose clock can be stopped."""

import math

import trio


class Deadline:
    """`move_on_after(seconds)` with a clock that can be paused, for any number of tasks.

    A scope tells only the code inside it that time is up, so work and a wait for that work each need one.
    """

    __slots__ = ("_remaining", "_scopes", "at", "paused", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.at = trio.current_time() + seconds
        self.paused = False
        self._scopes: list[trio.CancelScope] = []

    def move_on(self) -> trio.CancelScope:
        """A new cancel scope that expires at this deadline, wherever that moves."""
        scope = trio.CancelScope(deadline=self.at)
        self._scopes.append(scope)
        return scope

    def pause(self, until: float = math.inf) -> None:
        """Stop the clock, and expire at `until` unless it is resumed. An expired one stays expired."""
        now = trio.current_time()
        if now < self.at:
            if not self.paused:
                self._remaining = self.at - now
            self.paused = True
            self._move(until)

    def resume(self) -> None:
        now = trio.current_time()
        if self.paused and now < self.at:
            self.paused = False
            self._move(now + self._remaining)

    def _move(self, at: float) -> None:
        self.at = at
        for scope in self._scopes:
            scope.deadline = at
