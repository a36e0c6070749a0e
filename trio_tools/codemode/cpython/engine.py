"""Keeps the fork server and a few spare workers ready."""

import contextlib
import itertools
import math
import os
import sys
from collections import deque
from typing import Any

import trio

assert sys.platform == "linux"
# ruff: noqa: E402

from ...processes import landlock, open_scratch_folder, scratch_root
from ...scopes import frozen_time, is_virtual, open_plain_nursery
from ..engine import EngineOptions, unavailable
from ..real_clock import move_on_after_really
from ..workspace import MAX_SIZE, Access, Folder
from . import packages
from .library import Library
from .orders import Orders
from .process import WorkerProcess
from .worker import wire

_SPARES = 2
_START_SECONDS = 60
_TIDY_DELAY = 0.001
# What the fork server becomes if the host dies.
_SWEEP = """
import sys
sys.path[:] = sys.argv[2:]
import trio_tools.processes
trio_tools.processes.sweep_scratch_folders(sys.argv[1])
"""
_PACKAGE_NOTES = {
    "pandas": "A DataFrame crosses as a list of rows.",
    "matplotlib": "Charts are shown to you as in a notebook.",
    "seaborn": "Charts are shown to you as in a notebook.",
    "PIL": "A PIL image as the value is shown to you.",
}


class CPythonEngine:
    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self.language_notes = _language_notes(options.access)
        self._numbers = itertools.count()
        self._workers: set[WorkerProcess] = set()
        self._spares: deque[WorkerProcess] = deque()
        self._retired: list[WorkerProcess] = []
        self._until_tidying = trio.CancelScope()

    async def __aenter__(self) -> None:
        self._exits = contextlib.AsyncExitStack()
        settings: dict[str, Any] = {"memory": self._options.memory, "keep_state": self._options.keep_state}
        if self._options.access.has_files:
            with frozen_time():
                settings["files"] = await _file_settings(self._options.access)
            settings["files"]["home"] = await self._exits.enter_async_context(open_scratch_folder())
        self._server = Orders(settings)
        self._library = Library()
        # Killing and forking take longer than a small program, so its result goes out first.
        self._tidy_delay = 0 if is_virtual() else _TIDY_DELAY
        self._nursery = await self._exits.enter_async_context(open_plain_nursery())
        self._nursery.start_soon(self._server.serve, name="trio_tools fork server")
        self._nursery.start_soon(self._keep_tidy)

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        for worker in self._workers:
            worker.close()
        self._nursery.cancel_scope.cancel()
        return await self._exits.__aexit__(*exc_info)

    async def new_worker(self, folder: Folder | None = None) -> WorkerProcess:
        if self._retired and len(self._spares) < _SPARES:
            # Programs are coming too fast for a spare to rehearse.
            self._until_tidying.deadline = math.inf
            self._tidy(wire.FORK)
        # If the server has died, so has every spare; the last try is with a new server.
        for _ in range(_SPARES + 2):
            try:
                worker = self._spares.popleft() if self._spares else self._fork(wire.FORK)
            except OSError as error:
                raise unavailable(str(error)) from error
            try:
                if folder is not None:
                    worker.connection.send_folder(folder.fd)
                if await self._greet(worker):
                    return worker
            except BaseException:
                self._close(worker)
                raise
            self._close(worker)
        raise unavailable(str(self._server.launch_error or "its fork server keeps exiting"))

    async def _greet(self, worker: WorkerProcess) -> bool:
        """Wait until it is confined, and return whether it is still alive."""
        if not worker.greeted.is_set():
            async with move_on_after_really(_START_SECONDS):
                await worker.greeted.wait()
            if not worker.greeted.is_set():
                self._server.kill()
                raise unavailable(f"its fork server did not respond for {_START_SECONDS} s")
        if worker.refusal is not None:
            raise worker.refusal
        return worker.is_alive

    def _fork(self, verb: bytes) -> WorkerProcess:
        number = next(self._numbers)
        worker = WorkerProcess(number, self._server, self._library, self._options.keep_state, self._retire)
        self._server.order(verb, number, *worker.connection.worker_ends)
        self._workers.add(worker)
        self._nursery.start_soon(worker.attend)
        return worker

    def _close(self, worker: WorkerProcess) -> None:
        self._workers.discard(worker)
        worker.close()

    def _retire(self, worker: WorkerProcess) -> None:
        self._retired.append(worker)
        if len(self._retired) == 1:
            self._until_tidying.deadline = trio.current_time() + self._tidy_delay

    async def _keep_tidy(self) -> None:
        while True:
            with self._until_tidying:
                await trio.sleep_forever()
            self._until_tidying = trio.CancelScope()
            self._tidy(wire.FORK_SPARE)

    def _tidy(self, verb: bytes) -> None:
        while self._retired:
            self._close(self._retired.pop())
        with contextlib.suppress(OSError):  # the next program will report it
            while len(self._spares) < _SPARES and len(self._workers) < self._options.max_workers:
                self._spares.append(self._fork(verb))


def _language_notes(access: Access) -> list[str]:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    others = (
        f", asyncio and these packages: {', '.join(access.packages)}" if access.packages else " and asyncio"
    )
    notes = [
        f"It is Python {version} with the standard library{others}; "
        "there are no other packages and no threads.",
        "A failed call raises `ToolError`, or its subclasses `ToolTimeoutError` and `Denied`.",
        "Values cross as JSON: sets and tuples become lists, dataclasses dicts, dates and dict keys strings. "
        "A `Decimal` stays one.",
    ]
    tops = {name.partition(".")[0] for name in access.packages}
    return notes + sorted({note for name, note in _PACKAGE_NOTES.items() if name in tops})


async def _file_settings(access: Access) -> dict[str, Any]:
    if reason := landlock.why_unavailable():
        raise unavailable(f"packages, workspace and read_only need Landlock, but {reason}")
    for path in access.read_only:
        if not await trio.Path(path).exists():
            raise unavailable(f"read_only names {path}, which does not exist")
    return {
        "landlock": landlock.__file__,
        "read_only": access.read_only,
        "max_size": MAX_SIZE,
        "sweep": [sys.executable, "-c", _SWEEP, scratch_root(), *map(os.path.abspath, sys.path)],
        "packages": await trio.to_thread.run_sync(packages.locate, access.packages),
    }
