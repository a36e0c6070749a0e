"""A deadline whose clock can be stopped."""

import math

import trio


class Deadline:
    """`move_on_after(seconds)` with a clock that can be paused, for any number of tasks.

    A scope tells only the code inside it that time is up, so work and a wait for that work each need one.
    """

    __slots__ = ("_remaining", "_scopes", "at", "patience", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds, self.at = seconds, trio.current_time() + seconds
        self.patience: float | None = None  # set while paused
        self._scopes: list[trio.CancelScope] = []

    def move_on(self) -> trio.CancelScope:
        """A new cancel scope that expires at this deadline, wherever that moves."""
        self._scopes.append(scope := trio.move_on_at(self.at))
        return scope

    def pause(self, since: float = 0, patience: float = math.inf) -> None:
        """Stop the clock, and expire `patience` seconds from `since`. An expired one stays expired."""
        if (now := trio.current_time()) < self.at:
            if self.patience is None:
                self._remaining = self.at - now
            self._move(since + patience, patience)

    def resume(self) -> None:
        if self.patience is not None and (now := trio.current_time()) < self.at:
            self._move(now + self._remaining, None)

    def _move(self, at: float, patience: float | None) -> None:
        self.at, self.patience = at, patience
        for scope in self._scopes:
            scope.deadline = at
