"""Watching real processes from outside. A test's commands run in its own directory, which marks them."""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import pytest
import trio

from trio_tools.processes import landlock
from trio_tools.scopes import real_time

ROOT = Path(__file__).parents[2]
PATIENCE = 30
CAN_CONFINE = landlock.why_unavailable() is None

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")
needs_landlock = pytest.mark.skipif(not CAN_CONFINE, reason="needs Landlock")


def running_in(directory: Path) -> list[str]:
    """Every live process there. The leak check cannot see one that has been orphaned; this can."""
    return [
        " ".join(each.info["cmdline"] or ())
        for each in psutil.process_iter(["cwd", "cmdline"])
        if each.info["cwd"] == os.path.realpath(directory) and each.pid != os.getpid()
    ]


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def until(condition: Callable[[], object]) -> None:
    give_up_at = time.monotonic() + PATIENCE
    with real_time():
        while not condition():
            assert time.monotonic() < give_up_at, "the condition never came true"
            await trio.sleep(0.01)


async def read_until(stream: trio.abc.ReceiveStream, ending: bytes) -> bytes:
    data = b""
    with trio.fail_after(PATIENCE):
        while not data.endswith(ending):
            chunk = await stream.receive_some()
            assert chunk, f"the stream ended after {data!r}"
            data += chunk
    return data
