"""The event loop as other threads see it: calling into it, and noticing when a task holds it up."""

import contextvars
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import outcome
import trio

from ..scopes import user_line, walk_tasks

_BLOCKED_FOR = 1.0


def call_on_loop(token: trio.lowlevel.TrioToken, function: Callable[[], None]) -> None:
    """Run `function` in the Trio run of `token`, if that has not ended, and wait for it.

    Unlike `trio.from_thread.run_sync`, it serves a thread that has a `trio.run` of its own.
    """
    done: Future[outcome.Outcome[None]] = Future()
    context = contextvars.copy_context()
    with suppress(trio.RunFinishedError):
        token.run_sync_soon(lambda: done.set_result(outcome.capture(context.run, function)))
        done.result().unwrap()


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
