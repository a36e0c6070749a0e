"""Choosing which stubs fit in a budget."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence

from ...tools import Tool
from .annotations import Detail
from .prose import estimate_tokens
from .stubs import Stub, write_stub

# Writing a stub only to find it too long takes time, and there may be thousands.
_MAX_MISSES = 8


class Listing:
    """A block of stubs that never costs more than `room` tokens.

    `tools` is keyed by what a program calls: `tools.github.get_issue`, or a global's bare name.
    """

    def __init__(self, tools: Mapping[str, Tool], detail: Detail, room: int) -> None:
        self.shown: dict[str, Stub] = {}
        self._tools = tools
        self._detail = detail
        self._room = room
        self._classes: dict[str, str] = {}
        self._parents: set[str] = set()

    def add(self, call: str) -> bool:
        """Show one more stub, if it fits."""
        stub = self._write(call)
        cost = self._cost(call, stub)
        if cost > self._room:
            return False
        self._room -= cost
        self.shown[call] = stub
        self._classes.update(stub.classes)
        self._parents.add(_parent(call))
        return True

    def share(self, groups: Sequence[Sequence[str]]) -> None:
        """Fill the room, always serving the group that will then have spent least."""
        waiting = [self._candidates(group) for group in groups]
        queue: list[tuple[int, int, str, int]] = []

        def enqueue(index: int, spent: int) -> None:
            if candidate := next(waiting[index], None):
                call, cost = candidate
                heapq.heappush(queue, (spent + cost, index, call, spent))

        for index in range(len(groups)):
            enqueue(index, 0)
        while queue:
            _, index, call, spent = heapq.heappop(queue)
            before = self._room
            self.add(call)
            enqueue(index, spent + before - self._room)

    def _candidates(self, group: Sequence[str]) -> Iterator[tuple[str, int]]:
        misses = 0
        for call in group:
            cost = self._cost(call, self._write(call))
            if cost <= self._room:
                yield call, cost
            misses += call not in self.shown
            if misses == _MAX_MISSES:
                return

    def _write(self, call: str) -> Stub:
        path = call.removeprefix("tools.")
        stub = write_stub(path, self._tools[call], self._detail)
        if any(self._classes.get(name, text) != text for name, text in stub.classes.items()):
            return write_stub(path, self._tools[call], self._detail, taken=self._classes)
        return stub

    def _cost(self, call: str, stub: Stub) -> int:
        new = [text for name, text in stub.classes.items() if name not in self._classes]
        heading = [] if _parent(call) in self._parents else [_heading(_parent(call))]
        return sum(map(_line_cost, [*heading, *new, stub.function]))

    def lines(self) -> Iterator[str]:
        defined: set[str] = set()
        parent = None
        for call in sorted(self.shown, key=lambda call: (_parent(call), call)):
            if _parent(call) != parent:
                parent = _parent(call)
                yield _heading(parent)
            stub = self.shown[call]
            yield from (text for name, text in stub.classes.items() if name not in defined)
            defined.update(stub.classes)
            yield stub.function


def _parent(call: str) -> str:
    return call.rpartition(".")[0]


def _heading(parent: str) -> str:
    return f"# Call as {parent}.<name>(...)" if parent else "# Globals: call as <name>(...)"


def _line_cost(text: str) -> int:
    return estimate_tokens(text) + 1
