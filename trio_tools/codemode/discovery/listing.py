"""Choosing which stubs fit in a budget."""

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
        self._paid_for: set[str] = set()

    def add(self, call: str) -> bool:
        """Show one more stub, if it fits."""
        stub = self._write(call)
        cost = self._cost(call, stub)
        if cost > self._room:
            return False
        self._room -= cost
        self.shown[call] = stub
        self._classes.update(stub.classes)
        self._paid_for.update(_shared(call, stub))
        return True

    def share(self, groups: Sequence[Sequence[str]]) -> None:
        """Fill the room, always serving the group that will then have spent least."""
        for _, call in heapq.merge(*map(self._offers, groups)):
            self.add(call)

    def _offers(self, group: Sequence[str]) -> Iterator[tuple[int, str]]:
        """Each call that may still fit, after what its group will have spent if it is shown."""
        spent = misses = 0
        for call in group:
            cost = self._cost(call, self._write(call))
            if cost <= self._room:
                yield spent + cost, call
            if call in self.shown:
                spent += cost
            else:
                misses += 1
            if misses == _MAX_MISSES:
                return

    def _write(self, call: str) -> Stub:
        path = call.removeprefix("tools.")
        stub = write_stub(path, self._tools[call], self._detail)
        if any(self._classes.get(name, text) != text for name, text in stub.classes.items()):
            return write_stub(path, self._tools[call], self._detail, taken=self._classes)
        return stub

    def _cost(self, call: str, stub: Stub) -> int:
        new = [text for text in _shared(call, stub) if text not in self._paid_for]
        return sum(estimate_tokens(text) + 1 for text in [*new, stub.function])

    def lines(self) -> Iterator[str]:
        written: set[str] = set()
        for call, stub in sorted(self.shown.items(), key=lambda item: item[0].rpartition(".")):
            yield from (text for text in _shared(call, stub) if text not in written)
            written.update(_shared(call, stub))
            yield stub.function


def _shared(call: str, stub: Stub) -> list[str]:
    """What must come before a stub, and is written once for all that need it."""
    parent = call.rpartition(".")[0]
    heading = f"# Call as {parent}.<name>(...)" if parent else "# Globals: call as <name>(...)"
    return [heading, *stub.classes.values()]
