"""Looking at Trio's task tree."""

from collections.abc import Iterable, Iterator

import trio
from trio.lowlevel import Task

_PLUMBING = frozenset({"trio", "trio_tools", "contextlib"})


def walk_tasks(nurseries: Iterable[trio.Nursery]) -> Iterator[Task]:
    """Every task in `nurseries` or below them."""
    pending = list(nurseries)
    while pending:
        for task in pending.pop().child_tasks:
            yield task
            pending.extend(task.child_nurseries)


def parked_at(task: Task) -> str:
    """Where `task` waits: its innermost line of application code, as `file:line in function`."""
    frames = list(task.iter_await_frames())
    own = [
        (frame, line)
        for frame, line in frames
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING
    ]
    if not frames:
        return task.name
    frame, line = (own or frames)[-1]
    return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
