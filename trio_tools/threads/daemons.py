"""Finding the daemons that a piece of work may have started.

A daemon has left its parent, group and session, and may have wiped its environment. It does keep the limits
that it inherited, and Linux has ignored the one on file locks since 2.4.25. So that limit carries a mark: the
host's pid, and the time at which work last began.

Limits belong to the whole process, so the mark cannot tell which thread started a daemon. That is enough to
name it, not to signal it.
"""

import functools
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from .children import children_of, ending, is_alive, processes

if sys.platform == "linux":
    import resource

_RLIMIT_LOCKS = 10
_TIME_BITS = 40  # of milliseconds: 34 years


def set_mark() -> int | None:
    """Mark the processes that this one starts from now on, and their descendants."""
    if sys.platform == "linux":
        mark = os.getpid() << _TIME_BITS | time.monotonic_ns() // 1_000_000
        with suppress(ValueError, OSError):  # Somebody has set a hard limit.
            resource.setrlimit(_RLIMIT_LOCKS, (mark, resource.RLIM_INFINITY))
            return mark
    return None


def daemons_since(mark: int) -> list[str]:
    """Name the orphans whose line of descent left this process since `set_mark` returned `mark`."""
    host, named = os.getpid(), []
    orphans = {pid for reaper in _reapers(host) for pid in children_of(reaper, reaper)} - {host} - ending
    marks = range(mark, (host + 1) << _TIME_BITS)
    for process in processes(pid for pid in orphans if _mark_of(pid) in marks):
        with suppress(psutil.Error, OSError):
            if is_alive(process) and not (host == 1 and _is_plain_child(process)):
                named.append(
                    f"process `{process.name()}` (pid {process.pid}), which this call may have started"
                )
    return named


@functools.cache
def _reapers(host: int) -> set[int]:
    """An orphan falls to the main thread of one of these."""
    with suppress(psutil.Error):
        return {1, *(ancestor.pid for ancestor in psutil.Process(host).parents())}
    return {1}


def _is_plain_child(process: psutil.Process) -> bool:
    """A container's first process has its own children, our helpers too, among the orphans."""
    return sys.platform == "linux" and (
        os.getsid(process.pid) == os.getsid(0) or process.name() == "trio-tools"
    )


def _mark_of(pid: int) -> int:
    if sys.platform == "linux":
        with suppress(OSError, ValueError, IndexError):  # It has gone, or its limit is "unlimited".
            with suppress(PermissionError):  # It has another user or group, as `ssh-agent` does.
                return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
            return int(Path(f"/proc/{pid}/limits").read_bytes().partition(b"Max file locks")[2].split()[0])
    return 0
