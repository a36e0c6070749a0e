"""Limits in real seconds, which hold even while a `MockClock` stands still."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from ..scopes import is_virtual, open_plain_nursery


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
