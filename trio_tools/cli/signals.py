"""Ctrl-C and `SIGTERM`, for `run` and `serve`."""

import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import trio

from ..scopes import open_plain_nursery

INTERRUPTED = 130


@asynccontextmanager
async def stop_on_signal(stop: Callable[[], None]) -> AsyncIterator[trio.Nursery]:
    """A task that refuses cancellation keeps the runtime from closing, so a second signal exits."""

    async def watch() -> None:
        await anext(signals)
        stop()
        await anext(signals)
        threading.Timer(0.2, os._exit, [INTERRUPTED]).start()  # A full pipe would block the message.
        with suppress(OSError):  # The client that read it may be gone.
            print("error: exiting on a second signal, without waiting", file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(watch)
            yield nursery
            nursery.cancel_scope.cancel()
