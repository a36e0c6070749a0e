"""A deadline whose clock can be stopped."""

import math

import trio


class Deadline:
    """`move_on_after(seconds)`, twice over, with a clock that can be paused.

    A scope tells only the code inside it that time is up. So `inner` goes around the work, and `outer`
    around another task's wait for that work.
    """

    __slots__ = ("at", "inner", "outer", "remaining")

    def __init__(self, seconds: float) -> None:
        self.at = trio.current_time() + seconds
        self.inner, self.outer = trio.move_on_at(self.at), trio.move_on_at(self.at)
        self.remaining: float | None = None  # set while paused

    def pause(self, give_up_at: float = math.inf) -> None:
        """Stop the clock, and expire at `give_up_at` instead. An expired deadline stays expired."""
        if (now := trio.current_time()) < self.at:
            if self.remaining is None:
                self.remaining = self.at - now
            self._move(give_up_at)

    def resume(self) -> None:
        if self.remaining is not None and (now := trio.current_time()) < self.at:
            self._move(now + self.remaining)
            self.remaining = None

    def _move(self, at: float) -> None:
        if at != self.at:
            self.at = self.inner.deadline = self.outer.deadline = at
