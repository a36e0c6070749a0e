"""A deadline whose clock can be stopped."""

import math

import trio


class Deadline:
    """`move_on_after(seconds)`, twice over, with a clock that can be paused.

    A scope tells only the code inside it that time is up. So `inner` goes around the work, and `outer`
    around another task's wait for that work.
    """

    __slots__ = ("_remaining", "at", "inner", "outer", "patience", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds, self.at = seconds, trio.current_time() + seconds
        self.inner, self.outer = trio.move_on_at(self.at), trio.move_on_at(self.at)
        self.patience: float | None = None  # set while paused

    def pause(self, since: float = 0, patience: float = math.inf) -> None:
        """Stop the clock, and expire `patience` seconds from `since`. An expired one stays expired."""
        if (now := trio.current_time()) < self.at:
            if self.patience is None:
                self._remaining = self.at - now
            self.patience = patience
            self.at = self.inner.deadline = self.outer.deadline = since + patience

    def resume(self) -> None:
        if self.patience is not None and (now := trio.current_time()) < self.at:
            self.patience = None
            self.at = self.inner.deadline = self.outer.deadline = now + self._remaining
