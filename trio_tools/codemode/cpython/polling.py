"""Polling a worker's channel for a moment before the host sleeps."""

from collections.abc import Callable
from time import perf_counter

_SECONDS = 300e-6
_LONGEST_REST = 255


class Polling:
    """On another core, a quick worker answers sooner than a sleeping host would wake.

    With a slow one, or on a busy machine, polling only burns time. So each miss lengthens the rest from it.
    The worker does not poll: that would save a call a sixth of its time, for half as much CPU again.
    """

    def __init__(self) -> None:
        self._rest = 0
        self._turns_to_skip = 0

    def wait_briefly(self, has_news: Callable[[], object]) -> None:
        if self._turns_to_skip:
            self._turns_to_skip -= 1
            return
        if has_news():  # no sign that polling pays: the worker may have run on this very core
            return
        deadline = perf_counter() + _SECONDS
        while perf_counter() < deadline:
            if has_news():
                self._rest //= 2
                return
        self._turns_to_skip = self._rest
        self._rest = min(4 * self._rest + 1, _LONGEST_REST)
