"""Closes the asynchronous generators that a program leaves half read, so that their `finally` blocks run."""

import asyncio
import sys
import weakref
from typing import Any

from .loop import HostLoop

_CLEANUP_SECONDS = 5


class Generators:
    def __init__(self, loop: HostLoop) -> None:
        self._loop = loop
        self._started: weakref.WeakSet[Any] = weakref.WeakSet()
        self._closing: set[asyncio.Task[Any]] = set()

    def watch(self) -> None:
        self._closing.clear()
        sys.set_asyncgen_hooks(self._started.add, self._close)

    def finish(self, *, only_dropped: bool) -> None:
        if self._started and not only_dropped:
            for generator in list(self._started):
                if not generator.ag_running:
                    self._close(generator)
        if self._closing:
            self._loop.run_until_complete(asyncio.wait(self._closing, timeout=_CLEANUP_SECONDS))

    def _close(self, generator: Any) -> None:
        # Made directly, as it is no task of the program's, to be cancelled and reported at the end.
        task = asyncio.Task(generator.aclose(), loop=self._loop)
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
