"""Keeps the fork server and a few spare workers ready."""

import contextlib
import itertools
import sys
from collections import deque
from typing import TYPE_CHECKING, Any

assert sys.platform == "linux" or not TYPE_CHECKING
# ruff: noqa: E402

from ...scopes import open_plain_nursery
from ..engine import EngineOptions
from ..real_clock import move_on_after_really
from .fork_server import ForkServer
from .library import Library
from .process import WorkerProcess, unavailable

_SPARES = 2
_START_SECONDS = 60


class CPythonEngine:
    language_notes = (
        f"It is Python {sys.version_info.major}.{sys.version_info.minor} with the standard library and "
        "asyncio; there are no other packages and no threads.",
        "A failed call raises `ToolError`, or its subclasses `ToolTimeoutError` and `Denied`.",
        "Values cross as JSON: sets and tuples become lists, dataclasses dicts, dates and decimals strings.",
    )

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._numbers = itertools.count()
        self._workers: set[WorkerProcess] = set()
        self._spares: deque[WorkerProcess] = deque()
        self._closing = False

    async def __aenter__(self) -> None:
        self._server, self._library = ForkServer(self._options), Library()
        self._exits = contextlib.AsyncExitStack()
        self._nursery = await self._exits.enter_async_context(open_plain_nursery())
        self._nursery.start_soon(self._server.serve, name="trio_tools fork server")

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        self._closing = True
        for worker in list(self._workers):
            worker.close()
        self._nursery.cancel_scope.cancel()
        return await self._exits.__aexit__(*exc_info)

    async def new_worker(self) -> WorkerProcess:
        # If the server has died, so has every spare; the last try is with a new server.
        for _ in range(_SPARES + 2):
            try:
                worker = self._spares.popleft() if self._spares else self._fork()
            except OSError as error:
                raise unavailable(str(error)) from error
            try:
                if await self._greet(worker):
                    return worker
            except BaseException:
                worker.close()
                raise
            worker.close()
        raise unavailable(str(self._server.launch_error or "its fork server keeps exiting"))

    async def _greet(self, worker: WorkerProcess) -> bool:
        if worker.connection.has_news:
            return await worker.handshake()
        async with move_on_after_really(_START_SECONDS):
            return await worker.handshake()
        self._server.kill()
        raise unavailable(f"its fork server did not respond for {_START_SECONDS} s")

    def _fork(self) -> WorkerProcess:
        worker = WorkerProcess(next(self._numbers), self._server, self._library, self._options.keep_state)
        self._workers.add(worker)
        self._nursery.start_soon(self._tend, worker)
        return worker

    async def _tend(self, worker: WorkerProcess) -> None:
        await worker.connection.pump_output()
        await worker.closed.wait()
        self._workers.remove(worker)
        if worker.has_run and not self._closing:
            self._top_up()

    def _top_up(self) -> None:
        # After a program rather than before it, so that the fork does not compete with it for a core.
        with contextlib.suppress(OSError):  # the next program will report it
            while len(self._spares) < _SPARES and len(self._workers) < self._options.max_workers:
                self._spares.append(self._fork())
