"""The processes that a thread has started, and ending them with their descendants."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_WNOTHREAD = 0x20000000

ending: set[int] = set()
"""The processes that some thread is ending now."""


def present_children() -> set[int]:
    """As `children_of` this thread. Every call asks, and there are rarely any, which is quicker to learn."""
    if sys.platform == "linux":
        with suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WNOTHREAD)  # it reaps nothing
            return children_of(threading.get_native_id())
    return set()


def children_of(thread: int, process: int | str = "self") -> set[int]:
    """The processes that this thread started, and that nobody has reaped."""
    try:
        return set(map(int, Path(f"/proc/{process}/task/{thread}/children").read_bytes().split()))
    except OSError:
        return set()


def end_trees(children: Iterable[int], grace: float) -> None:
    """Send TERM to these children and their descendants, and KILL to those that outlast `grace`."""
    tree = processes(children)
    if leaders := {child.pid for child in tree if _group_of(child.pid) == child.pid}:
        tree += processes(pid for pid in psutil.pids() if pid not in leaders and _group_of(pid) in leaders)
    pids: set[int] = set()
    for name in ("SIGTERM", "SIGKILL"):
        tree = _freeze(tree)
        pids.update(process.pid for process in tree)
        ending.update(pids)
        for number in (getattr(signal, name), getattr(signal, "SIGCONT")):  # noqa: B009 (not on Windows)
            for process in tree:
                with suppress(psutil.Error):
                    process.send_signal(number)
        deadline = time.monotonic() + grace
        while (tree := [each for each in tree if is_alive(each)]) and time.monotonic() < deadline:
            time.sleep(0.01)
    ending.difference_update(pids)


def _freeze(roots: list[psutil.Process]) -> list[psutil.Process]:
    """Stop whole trees, parents first, so that no shell sees a step die and starts the next."""
    tree, seen = list(roots), {root.pid for root in roots}
    for process in tree:
        with suppress(psutil.Error):
            process.suspend()
            children = {pid for thread in process.threads() for pid in children_of(thread.id, process.pid)}
            tree += processes(children - seen)
            seen |= children
    return tree


def processes(pids: Iterable[int]) -> list[psutil.Process]:
    """Those that exist. Unlike a bare id, a `Process` refuses to signal whoever gets its id next."""
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def _group_of(pid: int) -> int | None:
    if sys.platform != "win32":
        with suppress(OSError):
            return os.getpgid(pid)
    return None


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
