"""Stored calls as trees of results, and what becomes of those that a dead host left unfinished."""

import sqlite3
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..results import (
    Draft,
    Result,
    Status,
    TextLimit,
    as_data,
    failure,
)
from .errors import decoding
from .rows import CallRow, decode, decode_call, decode_result

Review = Callable[[Result, Draft], Awaitable[Result]]

# A sub-agent's own calls have a parent too, but in another session.
_TOP = """top.session = :session AND top.parent_session IS NOT :session
    AND top.messages >= :since AND top.number >= :first"""
# A parent is stored before its children. Asking for that means that no damage can make this loop.
_BELOW = """WITH RECURSIVE below (id, session, number) AS (
    SELECT c.rowid, c.session, c.number FROM calls c CROSS JOIN calls top
        ON (top.session, top.number) = (c.parent_session, c.parent_number)
        WHERE c.parent_session = :session AND c.rowid > top.rowid AND {}
    UNION ALL SELECT c.rowid, c.session, c.number FROM below JOIN calls c
        ON (c.parent_session, c.parent_number) = (below.session, below.number) AND c.rowid > below.id
)"""
_SETTLE = f"""{_BELOW.format("top.status IS NULL AND c.session != :session")}
UPDATE calls SET status = 'interrupted',
    messages = (SELECT coalesce(max(number) + 1, 0) FROM messages WHERE session = calls.session)
WHERE status IS NULL AND rowid IN (
    SELECT rowid FROM calls WHERE session = :session AND status IS NULL UNION ALL SELECT id FROM below
)"""


@dataclass(frozen=True)
class StoredCall:
    """One call, as the journal has it. Times are Unix times."""

    id: str
    name: str
    arguments: Any
    queued: float
    started: float | None
    result: Result | None
    """`None` while a live process has the call in flight."""
    calls: tuple["StoredCall", ...]
    sessions: tuple[str, ...]
    """The ids of the child sessions that it opened."""
    paused: bool = False
    """Whether it is in flight, and waits in `paused()`."""
    ended: float | None = None
    """When its code ended, if that was still running when `result` was made."""
    late_result: Result | None = None
    """How that code ended."""


def settle(db: sqlite3.Connection, session: int) -> None:
    """Mark as interrupted whatever is unfinished in a session, or beneath its calls."""
    db.execute(_SETTLE, {"session": session})


class CallTrees:
    """A session's top-level calls that ended, if at all, once it had `since` messages; or the `last` few.

    The rows are read at once and decoded on demand: few callers look at all of a long session.
    """

    def __init__(
        self,
        db: sqlite3.Connection,
        path: Path,
        session: int,
        text_limit: TextLimit,
        *,
        since: int = 0,
        last: int | None = None,
        live: bool = False,
    ) -> None:
        self._path = path
        self._text_limit = text_limit
        self._live = live
        given = {"session": session, "since": since, "first": 0, "last": -1 if last is None else max(last, 0)}
        query = f"SELECT * FROM calls top WHERE {_TOP} ORDER BY number DESC LIMIT :last"
        self._top = db.execute(query, given).fetchall()[::-1]
        given["first"] = CallRow(*self._top[0]).number if self._top else sys.maxsize
        self._nested: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)
        query = (
            f"{_BELOW.format(_TOP)} SELECT * FROM calls WHERE rowid IN (SELECT id FROM below) ORDER BY rowid"
        )
        for row in db.execute(query, given):
            self._nested[row[2:4]].append(row)

    def __len__(self) -> int:
        return len(self._top)

    def __getitem__(self, index: int) -> StoredCall:
        row = self._top[index]
        with decoding(self._path):
            return self._build(CallRow(*row))

    async def review(self, review: Review) -> dict[int, Result]:
        """By index, what `review` makes of each call that has no stored result."""
        rows = map(CallRow._make, self._top)
        return {
            index: await self._review(row, review) for index, row in enumerate(rows) if row.result is None
        }

    async def _review(self, row: CallRow, review: Review) -> Result:
        with decoding(self._path):
            stored = self._build(row)
        assert stored.result is not None
        if row.result is not None:  # It passed the hooks before it was stored.
            return stored.result
        draft = _draft(row, stored.calls, self._text_limit)
        draft.calls = [await self._review(CallRow(*each), review) for each in self._nested.get(row[:2], ())]
        return await review(_cut_short(row, draft), draft)

    def _build(self, row: CallRow) -> StoredCall:
        nested = tuple([self._build(CallRow(*each)) for each in self._nested.get(row[:2], ())])
        call = decode_call(row.call)
        progress = _progress(row)
        sessions = tuple(progress.get("sessions", ()))
        result = None
        if row.status is not None and row.result is not None:
            result = decode_result(
                call["id"], call["name"], row.status, row.result, _results(nested), self._text_limit
            )
        elif row.status is not None or not self._live:
            result = _cut_short(row, _draft(row, nested, self._text_limit))
        stored = StoredCall(
            call["id"], call["name"], call["arguments"], row.queued, row.started, result, nested, sessions
        )
        if ended := progress.get("ended"):
            late = decode_result(
                call["id"], call["name"], ended["status"], ended["result"], (), self._text_limit
            )
            return replace(stored, ended=ended["time"], late_result=late)
        return replace(stored, paused=True) if result is None and progress.get("paused") else stored


def _progress(row: CallRow) -> dict[str, Any]:
    return decode(row.progress) if row.progress else {}


def _results(calls: tuple[StoredCall, ...]) -> tuple[Result, ...]:
    return tuple([call.result for call in calls if call.result is not None])


def _draft(row: CallRow, nested: tuple[StoredCall, ...], text_limit: TextLimit) -> Draft:
    """What a call that was cut short had said and done."""
    call, progress = decode(row.call), _progress(row)
    sessions = progress.get("sessions", [])
    draft = Draft(call["id"], call["name"], text_limit, shows_calls=call["kind"] != "tool")
    draft.output.write(progress.get("output", ""))
    # A call that left notes has said how to resume it, and a second id would only mislead.
    draft.notes = progress.get("notes") or [f"Its work is kept in the session {each!r}." for each in sessions]
    draft.metadata = {"recovered": True, "sessions": sessions}
    draft.calls = list(_results(nested))
    draft.arguments = [each.arguments for each in nested if each.result is not None]
    return draft


def _cut_short(row: CallRow, draft: Draft) -> Result:
    if started := row.started is not None:
        message = "The host stopped during this call. Its outcome is unknown: check what took effect."
    else:
        message = "The host stopped before this call began."
    return draft.finish(as_data(None), failure("host_stopped", message, Status.INTERRUPTED), started=started)
