"""Looking at Trio's tasks: which there are, where they wait, and which one blocks the loop."""

import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

import trio
from trio.lowlevel import Task

_PLUMBING = ("trio.", "trio_util.", "contextlib.", "trio_tools.scopes.", "trio_tools.runtime.")
_LIBRARIES = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))
_BLOCKED_FOR = 1.0


def walk_tasks(nurseries: Iterable[trio.Nursery]) -> Iterator[Task]:
    """Every task in `nurseries` or below them."""
    pending = list(nurseries)
    while pending:
        for task in pending.pop().child_tasks:
            yield task
            pending.extend(task.child_nurseries)


def runs_under(task: Task, ancestors: Container[Task]) -> bool:
    """Whether `task` is one of `ancestors`, or below one of them."""
    while task not in ancestors:
        if task.parent_nursery is None:
            return False
        task = task.parent_nursery.parent_task
    return True


def user_line(stack: Iterable[tuple[FrameType, int]]) -> str | None:
    """The user's own line in a `stack` that begins with its innermost frame; failing that, a library's."""
    lines = [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in stack
        if not f"{frame.f_globals.get('__name__')}.".startswith(_PLUMBING)
    ]
    return min(lines, key=lambda line: line.startswith(_LIBRARIES), default=None)


def parked_at(task: Task) -> str:
    """Where `task` waits, as `file:line in function`."""
    return user_line(reversed(list(task.iter_await_frames()))) or task.name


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
