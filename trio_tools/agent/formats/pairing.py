"""The part of `repair` that is the same for every provider: one result for each call, right after it."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from .common import Message

NO_RESULT = (
    "No result was recorded for this call, so it may or may not have run. "
    "Check its effects before you repeat it."
)


@dataclass(slots=True)
class Pair:
    call: Message
    result: Message | None = None


@dataclass(frozen=True)
class Dialect:
    call_id_key: str
    result_id_key: str
    max_id_length: int
    missing_result: Callable[[Message], Message]
    """Makes the result that says `NO_RESULT`, for a call."""
    missing_call: Callable[[Message], tuple[Message, Message]]
    """Makes a message and the call inside it, for a result."""
    clean_id: Callable[[str], str] = str
    echoed_key: str = ""
    """A field of a call that its result must repeat."""


@dataclass
class Seen:
    """What `repair` remembers of a history's earlier steps, when it is given one step at a time."""

    call_ids: dict[str, int] = field(default_factory=dict)
    """Each id in use, and the last suffix given to a repeat of it."""
    item_ids: set[str | None] = field(default_factory=set)
    opened: bool = False


class Pairing:
    """Takes a history in order and gives it back paired. It edits what it is given, so give it copies."""

    def __init__(self, dialect: Dialect, seen: Seen) -> None:
        self._dialect = dialect
        self._seen = seen
        self._exchanges: list[tuple[list[Message], list[Pair]]] = []
        self._unanswered: defaultdict[str, list[Pair]] = defaultdict(list)
        self._answered: dict[str, Pair] = {}

    def add(self, messages: list[Message], calls: Sequence[Message] = ()) -> None:
        """Add messages that stay together, and the calls among them."""
        pairs = list(map(Pair, calls))
        self._exchanges.append((messages, pairs))
        # Providers reuse ids. A result belongs to the latest reply with its id, and there to the first call.
        for pair in reversed(pairs):
            self._unanswered[pair.call.get(self._dialect.call_id_key) or ""].append(pair)

    def add_result(self, result: Message) -> None:
        id = result.get(self._dialect.result_id_key) or ""
        waiting = self._unanswered[id]
        if not waiting and not self._supersedes(result, id):
            # Making up a call keeps a tool's words in a tool's role. As user text they would give orders.
            message, call = self._dialect.missing_call(result)
            call[self._dialect.call_id_key] = id
            self.add([message], [call])
        if waiting:
            self._answered[id] = waiting.pop()
        self._answered[id].result = result

    def _supersedes(self, result: Message, id: str) -> bool:
        if id not in self._answered:
            return False
        earlier = self._answered[id].result or {}
        return earlier == result or NO_RESULT in (earlier.get("content"), earlier.get("output"))

    def exchanges(self) -> Iterator[tuple[list[Message], list[Message]]]:
        """Each group of messages, with the results that must follow it."""
        for messages, pairs in self._exchanges:
            yield messages, list(map(self._complete, pairs))

    def history(self) -> list[Message]:
        """Where each result is a message of its own."""
        return [message for messages, results in self.exchanges() for message in messages + results]

    def _complete(self, pair: Pair) -> Message:
        dialect = self._dialect
        result = pair.result or dialect.missing_result(pair.call)
        wanted = dialect.clean_id(str(pair.call.get(dialect.call_id_key) or "call"))
        id = unique_id(wanted, self._seen.call_ids, dialect.max_id_length)
        pair.call[dialect.call_id_key] = result[dialect.result_id_key] = id
        if echoed := pair.call.get(dialect.echoed_key):
            result[dialect.echoed_key] = echoed
        return result


def unique_id(wanted: str, taken: dict[str, int], limit: int = sys.maxsize) -> str:
    """An id depends only on earlier ones, so a growing history keeps its prefix, and its prompt cache."""
    id = stem = wanted[:limit]
    while id in taken:
        taken[stem] += 1
        suffix = f"_{taken[stem]}"
        id = stem[: limit - len(suffix)] + suffix
    taken[id] = 1
    return id
