"""A blocking callback that a cancellation runs, for as long as a block lasts."""

import contextvars
import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol

import outcome
import sniffio
import trio

_log = logging.getLogger("trio_tools")

_LONGEST_HOLD = 0.1  # real seconds for which a plain `with` may hold an event loop


class Cancellable(Protocol):
    @property
    def cancel_callbacks(self) -> set[Callable[[], None]]:
        """Each is called on the event loop, after `is_cancelled` has become true."""

    @property
    def is_cancelled(self) -> bool:
        """Any thread may ask."""


class OnCancel:
    """The value of `Context.on_cancel`. `on_overdue` is told if the callback outlasts the block."""

    def __init__(
        self, source: Cancellable, callback: Callable[[], object], on_overdue: Callable[[], None]
    ) -> None:
        self._source = source
        self._callback = callback
        self._on_overdue = on_overdue
        self._context = contextvars.copy_context()
        self._lock = threading.Lock()
        self._armed = True
        self._fired_at: float | None = None
        self._finished = threading.Event()

    def __enter__(self) -> None:
        self._arm()
        self._wait()

    def __exit__(self, *exc_info: object) -> None:
        self._disarm()
        if not self._wait():
            self._on_overdue()

    async def __aenter__(self) -> None:
        self._arm()
        await self._wait_async()

    async def __aexit__(self, *exc_info: object) -> None:
        self._disarm()
        await self._wait_async()

    def _arm(self) -> None:
        if not self._armed:
            raise RuntimeError("an on_cancel block can be entered only once")
        self._source.cancel_callbacks.add(self._fire)
        if self._source.is_cancelled:
            self._fire()

    def _disarm(self) -> None:
        if self._source.is_cancelled:  # the block may have heard of it before we did
            self._fire()
        with self._lock:
            self._armed = False
        self._source.cancel_callbacks.discard(self._fire)

    def _fire(self) -> None:
        with self._lock:
            if self._armed:
                self._armed = False
                trio.lowlevel.start_thread_soon(self._run, self._finish, "on_cancel")
                self._fired_at = time.monotonic()

    def _run(self) -> None:
        self._context.run(self._callback)

    def _finish(self, ending: outcome.Outcome[None]) -> None:
        if isinstance(ending, outcome.Error):
            _log.error("the on_cancel callback %r raised", self._callback, exc_info=ending.error)
        self._finished.set()

    def _wait(self) -> bool:
        """Wait for a callback that has been started. Return whether none is running."""
        if self._fired_at is None:
            return True
        if _event_loop() is None:
            return self._finished.wait()
        # Counted from the cancellation, so that many blocks that end together share one hold.
        return self._finished.wait(self._fired_at + _LONGEST_HOLD - time.monotonic())

    async def _wait_async(self) -> None:
        if self._fired_at is None:
            return
        if _event_loop() == "trio":
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._finished.wait, limiter=trio.CapacityLimiter(1))
        else:
            import asyncio  # slow to import, and loaded by now

            await asyncio.to_thread(self._finished.wait)


def _event_loop() -> str | None:
    try:
        return sniffio.current_async_library()
    except sniffio.AsyncLibraryNotFoundError:
        return None
