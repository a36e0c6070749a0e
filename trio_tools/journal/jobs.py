"""Work for the writer's thread, and an event loop's way of waiting for it: Trio's, or asyncio's."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING, Generic, TypeVar

import trio

from ..scopes import frozen_time, real_time
from .database import BUSY_TIMEOUT
from .errors import BusyError, JournalError

if TYPE_CHECKING:
    import asyncio

T = TypeVar("T")


class Job(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._error: Exception | None = None
        self._give_up = time.monotonic() + BUSY_TIMEOUT
        self._call_soon: Callable[[Callable[[], None]], object]
        event: type[trio.Event | asyncio.Event]
        if trio.lowlevel.in_trio_task():
            self._call_soon = trio.lowlevel.current_trio_token().run_sync_soon
            event = trio.Event
        else:
            from asyncio import Event, get_running_loop  # slow to import, and loaded if it is running

            self._call_soon = get_running_loop().call_soon_threadsafe
            event = Event
        self._done = event()
        self._done_or_busy = event()

    def run(self, on_busy: Callable[[], None]) -> None:
        while True:
            try:
                self._value = self._work()
            except BusyError as error:
                if time.monotonic() < self._give_up:
                    on_busy()
                    time.sleep(0.01)
                    continue
                self._error = error
            except Exception as error:
                self._error = error
            break
        self._tell(self._finish)

    def tell_busy(self) -> None:
        if not self._done_or_busy.is_set():
            self._tell(self._done_or_busy.set)

    def _tell(self, news: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The loop has ended.
            self._call_soon(news)

    def _finish(self) -> None:
        self._done.set()
        self._done_or_busy.set()

    async def wait_for_disk(self) -> None:
        """Wait until it is done, or only another process holds it up."""
        with frozen_time():
            await self._done_or_busy.wait()

    async def wait(self) -> T:
        await self.wait_for_disk()
        if not self._done.is_set():
            with real_time():  # or, under a MockClock, no deadline would fall while the database was busy
                await self._done.wait()
        if self._error is not None:
            raise own_copy(self._error)
        return self._value


def shielded() -> AbstractContextManager[object]:
    """On asyncio a cancellation ends the wait, and the thread finishes by itself."""
    if trio.lowlevel.in_trio_task():
        return trio.CancelScope(shield=True)
    return nullcontext()


def own_copy(error: Exception) -> Exception:
    """Many tasks wait for one commit, and each needs a traceback of its own."""
    if not isinstance(error, JournalError):
        return error
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__
    return copy
