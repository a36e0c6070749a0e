"""Watching real processes from outside."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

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
