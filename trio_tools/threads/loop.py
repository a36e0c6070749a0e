"""The event loop as other threads see it: calling into it, and noticing when a task holds it up."""

import contextvars
import logging
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio

from ..scopes import user_line, walk_tasks

_log = logging.getLogger("trio_tools")

_MOST_QUEUED = 100
_BLOCKED_FOR = 1.0


class LoopQueue:
    """Work that other threads leave for this Trio run, which does it in order unless it has ended.

    Unlike `trio.from_thread`, it serves a thread that has a `trio.run` of its own, and need not wait.
    """

    def __init__(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self._thread = threading.get_ident()
        self._queue: deque[Callable[[], None]] = deque()
        self._drain_is_due = False
        self._is_draining = False
        self._lock = threading.Lock()

    def put(self, function: Callable[[], None]) -> None:
        """Have the loop call `function`. This waits only if the loop has fallen behind."""
        if threading.get_ident() == self._thread:
            if self._queue:  # A task may know that a thread has finished before the loop does.
                self.drain()
            function()
            return
        self._queue.append(partial(contextvars.copy_context().run, function))
        if len(self._queue) > _MOST_QUEUED:
            self.flush()
            return
        # A thread that finds a drain due must know that it comes before its own next message to the loop.
        with self._lock, suppress(trio.RunFinishedError):
            if not self._drain_is_due:
                self._drain_is_due = True
                self._token.run_sync_soon(self.drain)

    def flush(self) -> None:
        """Wait until the loop has done all that this thread has put."""
        if threading.get_ident() != self._thread:
            done = threading.Event()
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self.drain)
                self._token.run_sync_soon(done.set)
                done.wait()

    @trio.lowlevel.enable_ki_protection
    def drain(self) -> None:
        """On the loop: do all that has been put so far."""
        if self._is_draining:  # A listener is writing.
            return
        self._is_draining = True
        self._drain_is_due = False
        try:
            for _ in range(len(self._queue)):
                try:
                    self._queue.popleft()()
                except Exception:
                    _log.exception("what a thread asked of its Context failed")
        finally:
            self._is_draining = False


@contextmanager
def watch_for_blocking(nursery: trio.Nursery, report: Callable[[str, str], object]) -> Iterator[None]:
    """Have a thread call `report(name, line)` while a task of `nursery` holds up the event loop.

    Trio itself cannot tell: nothing of it runs until that task gives way, which may be never.
    """
    loop_thread, token = threading.get_ident(), trio.lowlevel.current_trio_token()
    done, turned = threading.Event(), threading.Event()

    def watch() -> None:
        while not done.wait(_BLOCKED_FOR):
            if str(sys._current_frames()[loop_thread].f_globals.get("__name__")).startswith("trio."):
                continue  # usually idle, and not to be woken
            turned.clear()
            token.run_sync_soon(turned.set)
            if not (done.wait(_BLOCKED_FOR) or turned.is_set()):
                report_running()
                while not (turned.is_set() or done.wait(_BLOCKED_FOR)):
                    pass

    def report_running() -> None:
        for task in nursery.child_tasks:
            family = (task, *walk_tasks(task.child_nurseries))
            if any(getattr(each.coro, "cr_running", False) for each in family):
                report(task.name, user_line(traceback.walk_stack(sys._current_frames()[loop_thread])) or "?")

    thread = threading.Thread(target=watch, name="trio_tools watchdog", daemon=True)
    try:
        thread.start()
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
