"""What a task is waiting for. asyncio shows this only in private attributes."""

import graphlib
from typing import Any


def cancel_unless_deadlocked(task: Any) -> bool:
    """Cancelling passes from a task to what it awaits, so in a cycle it would overflow the C stack."""
    try:
        graphlib.TopologicalSorter(_awaited_from(task)).prepare()
    except graphlib.CycleError:
        return False
    return bool(task.cancel())


def is_being_cancelled(task: Any) -> bool:
    return any(
        future.cancelled()
        or getattr(future, "_must_cancel", False)
        or getattr(future, "_cancel_requested", False)
        for future in _awaited_from(task)
    )


def _awaited_from(task: Any) -> dict[Any, list[Any]]:
    graph: dict[Any, list[Any]] = {}
    unvisited = [task]
    while unvisited:
        if (future := unvisited.pop()) not in graph:
            waiter = getattr(future, "_fut_waiter", None)
            graph[future] = [waiter] if waiter is not None else list(getattr(future, "_children", ()))
            unvisited += graph[future]
    return graph
