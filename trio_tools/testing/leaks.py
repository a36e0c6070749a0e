"""Checking that a block leaves nothing behind."""

import os
import re
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil
import trio

from ..scopes import parked_at, walk_tasks

# Trio keeps finished worker threads for reuse, and gives them back this name.
_IDLE_THREAD = re.compile(r"Trio thread \d+")


@asynccontextmanager
async def assert_no_leaks(*, settle: float = 2.0) -> AsyncIterator[None]:
    """Raise `AssertionError` naming each task, thread, child process and descriptor that the block left.

    What is already ending has `settle` real seconds to do so; no virtual time passes. A process is seen
    only while it descends from this one. If the block raises, nothing is checked.
    """
    before = _take_stock()
    yield
    give_up_at = time.monotonic() + settle
    while leaked := [what for key, what in _take_stock().items() if key not in before]:
        if time.monotonic() >= give_up_at:
            raise AssertionError("left behind:\n" + "\n".join(f"  {what}" for what in leaked))
        time.sleep(0.005)  # noqa: ASYNC251  (trio.sleep would let a MockClock jump)
        await trio.lowlevel.checkpoint()
    await trio.lowlevel.checkpoint()


def _take_stock() -> dict[object, str]:
    return {**_tasks(), **_threads(), **_processes(), **_descriptors()}


def _tasks() -> dict[object, str]:
    root = trio.lowlevel.current_root_task()
    assert root is not None
    return {task: f"task {task.name} at {parked_at(task)}" for task in walk_tasks(root.child_nurseries)}


def _threads() -> dict[object, str]:
    busy = (thread for thread in threading.enumerate() if not _IDLE_THREAD.fullmatch(thread.name))
    return {(thread, thread.name): f"thread {thread.name!r}" for thread in busy}


def _processes() -> dict[object, str]:
    found: dict[object, str] = {}
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found[process] = f"process {process.pid} ({process.name()}, {process.status()})"
    return found


def _descriptors() -> dict[object, str]:
    if sys.platform == "win32":
        return {file.path: f"open file {file.path}" for file in psutil.Process().open_files()}
    found: dict[object, str] = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            file = os.fstat(descriptor)
            target = os.path.realpath(f"/dev/fd/{descriptor}")
            found[descriptor, file.st_dev, file.st_ino] = f"descriptor {descriptor} ({target})"
    return found
