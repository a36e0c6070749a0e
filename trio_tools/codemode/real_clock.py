"""Limits in real seconds, which hold even while a `MockClock` stands still."""

import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import perf_counter

import psutil
import trio

from ..scopes import is_virtual, open_plain_nursery

_LEAST_CHECK_INTERVAL = 0.01


async def sleep_really(seconds: float) -> None:
    if not is_virtual():
        await trio.sleep(seconds)
        return
    over = threading.Event()
    try:
        await trio.to_thread.run_sync(
            over.wait,
            min(seconds, threading.TIMEOUT_MAX),
            abandon_on_cancel=True,
            limiter=trio.CapacityLimiter(1),
        )
    finally:
        over.set()


@asynccontextmanager
async def move_on_after_really(seconds: float, *, shield: bool = False) -> AsyncIterator[trio.CancelScope]:
    async def expire() -> None:
        await sleep_really(seconds)
        scope.cancel()

    with trio.CancelScope(shield=shield) as scope:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(expire)
            yield scope
            nursery.cancel_scope.cancel()


async def wait_until_used(pid: int, seconds: float) -> None:
    """Wait until a process's threads have together used that much more processor time."""

    def used() -> float:
        times = psutil.Process(pid).cpu_times()
        return times.user + times.system

    try:
        limit = used() + seconds
        while (left := limit - used()) > 0:
            await sleep_really(max(left / (os.cpu_count() or 1), _LEAST_CHECK_INTERVAL))
    except psutil.NoSuchProcess:
        await trio.sleep_forever()


class Stopwatch:
    """Adds up the real seconds spent inside its `with` blocks."""

    def __init__(self) -> None:
        self._total = 0.0
        self._since: float | None = None

    def __enter__(self) -> None:
        self._since = perf_counter()

    def __exit__(self, *exc_info: object) -> None:
        self._total = self.seconds
        self._since = None

    @property
    def seconds(self) -> float:
        return self._total if self._since is None else self._total + perf_counter() - self._since

    async def wait_until(self, seconds: float) -> None:
        while (left := seconds - self.seconds) > 0:
            await sleep_really(max(left, _LEAST_CHECK_INTERVAL))
