"""Both ends of a channel poll it for a moment before they sleep."""

from collections.abc import Callable
from time import perf_counter

_SECONDS = 300e-6
_FIRST_REST = 8  # a short program has nothing to gain
_LONGEST_REST = 255


class Polling:
    """On another core, a quick peer answers sooner than a sleeping process would wake.

    With a slow peer, or on a busy machine, polling only burns time. So each miss lengthens the rest from it.
    """

    def __init__(self) -> None:
        self._rest = self._turns_to_skip = _FIRST_REST

    def wait_briefly(self, has_news: Callable[[], object]) -> None:
        if self._turns_to_skip:
            self._turns_to_skip -= 1
            return
        if has_news():  # no sign that polling pays: the peer may have run on this very core
            return
        deadline = perf_counter() + _SECONDS
        while perf_counter() < deadline:
            if has_news():
                self._rest //= 2
                return
        self._rest = self._turns_to_skip = min(4 * self._rest + 1, _LONGEST_REST)
