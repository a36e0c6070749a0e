"""Finding the tasks that a call has left on an asyncio loop. Any of them may serve other calls too."""

import asyncio
import sys
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

Task: TypeAlias = asyncio.Task[Any]

current_call: ContextVar[object] = ContextVar("trio_tools asyncio call", default=None)
"""Tasks inherit it, which marks them as the call's."""

_marked = WeakKeyDictionary[Task, object]()
# For each loop, the calls that wait for its next search, and the tasks found for each.
_searches: dict[asyncio.AbstractEventLoop, dict[object, list[Task]]] = {}


def make_marked_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Task:
    """A task factory for our own loop, since before Python 3.12 a task does not show its context."""
    task = asyncio.Task(coroutine, loop=loop, **options)
    _marked[task] = current_call.get()
    return task


def _call_of(task: Task) -> object:
    if sys.version_info >= (3, 12):
        return task.get_context().get(current_call)
    return _marked.get(task)


async def leftover_tasks(timeout: float) -> list[Task]:
    """The other tasks of the current call that do not end within `timeout`.

    The call's cancellation may arrive only now, after its tool has returned. That must not lose the value.
    """
    loop = asyncio.get_running_loop()
    found = _searches.setdefault(loop, {}).setdefault(current_call.get(), [])
    with suppress(asyncio.CancelledError):
        await asyncio.sleep(0)  # a search reads every task, so calls that are cancelled together share one
    if calls := _searches.pop(loop, None):
        for task in asyncio.all_tasks(loop):
            calls.get(_call_of(task), []).append(task)
    others = [task for task in found if task is not asyncio.current_task()]
    if others:
        with suppress(asyncio.CancelledError):
            await asyncio.wait(others, timeout=timeout)
    return [task for task in others if not task.done()]
