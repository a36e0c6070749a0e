"""Looking at Trio's task tree."""

from collections.abc import Iterable, Iterator

import trio
from trio.lowlevel import Task

_PLUMBING = ("trio.", "contextlib.", "trio_tools.scopes.", "trio_tools.runtime.")


def walk_tasks(nurseries: Iterable[trio.Nursery]) -> Iterator[Task]:
    """Every task in `nurseries` or below them."""
    pending = list(nurseries)
    while pending:
        for task in pending.pop().child_tasks:
            yield task
            pending.extend(task.child_nurseries)


def parked_at(task: Task) -> str:
    """Where `task` waits: its innermost line outside Trio, as `file:line in function`."""
    for frame, line in reversed(list(task.iter_await_frames())):
        if not f"{frame.f_globals.get('__name__')}.".startswith(_PLUMBING):
            return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
    return task.name
