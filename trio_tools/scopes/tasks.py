"""Looking at Trio's tasks: which there are, and where they wait."""

import sysconfig
from collections.abc import Container, Iterable, Iterator
from types import FrameType

import trio
from trio.lowlevel import Task

_PLUMBING = (
    "trio.",
    "trio_util.",
    "contextlib.",
    "outcome.",
    "trio_tools.scopes.",
    "trio_tools.runtime.",
    "trio_tools.threads.",
)
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_STANDARD = ("<frozen ", sysconfig.get_path("stdlib"))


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
    """The user's own line in a `stack` that begins with its innermost frame; failing that, a package's."""
    lines = [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in stack
        if not f"{frame.f_globals.get('__name__')}.".startswith(_PLUMBING)
    ]
    return min(lines, key=_distance_from_user, default=None)


def _distance_from_user(line: str) -> int:
    if line.startswith(_INSTALLED):
        return 1
    if line.startswith(_STANDARD):
        return 2
    return 0


def parked_at(task: Task) -> str:
    """Where `task` waits, as `file:line in function`."""
    return user_line(reversed(list(task.iter_await_frames()))) or task.name
