"""An abort signal in the manner of the web's `AbortController`: only code that listens is stopped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio


class Aborted(Exception):
    """Raised in code that listened to a signal which fired."""


class Signal:
    """Fires once, and keeps the first reason."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self._listeners: list[Callable[[str], object]] = []

    def abort(self, reason: str) -> None:
        if self.reason is None:
            self.reason = reason
            for listener in list(self._listeners):
                listener(reason)

    @contextmanager
    def calling(self, listener: Callable[[str], object]) -> Iterator[None]:
        """Call `listener(reason)` if the signal has fired or fires during the block."""
        self._listeners.append(listener)
        try:
            if self.reason is not None:
                listener(self.reason)
            yield
        finally:
            self._listeners.remove(listener)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Cancel the block when the signal fires, and then raise `Aborted`."""
        with trio.CancelScope() as scope, self.calling(scope.cancel):
            yield
        if scope.cancelled_caught:
            raise Aborted(self.reason)
