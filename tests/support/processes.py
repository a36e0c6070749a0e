"""Watching real processes from outside."""

import os
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest
import trio

from trio_tools.processes import landlock

ROOT = Path(__file__).parents[2]
CAN_CONFINE = landlock.why_unavailable() is None

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_landlock = pytest.mark.skipif(not CAN_CONFINE, reason="needs Landlock")


def is_alive(process):
    """Takes a pid, as a number or as text, or a `psutil.Process`. A zombie is not alive."""
    try:
        if not isinstance(process, psutil.Process):
            process = psutil.Process(int(process))
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def running_in(directory):
    """The command line of every live process there. The leak check cannot see an orphan; this can."""
    directory = os.path.realpath(directory)
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == directory and process.pid != os.getpid():
                found.append(" ".join(process.as_dict(["cmdline"])["cmdline"] or ()))
    return found


def descendants_named(name, pid):
    """One that ends while we look is left out."""
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name() == name:
                found.append(process)
    return found


@asynccontextmanager
async def open_host(command, **options):
    """A process with no supervisor of ours above it, killed on leaving so that it can fail no later test."""
    host = await trio.lowlevel.open_process(command, stdin=PIPE, stdout=PIPE, **options)
    try:
        async with host.stdio:
            yield host
    finally:
        host.kill()
        with trio.CancelScope(shield=True):
            await host.wait()
