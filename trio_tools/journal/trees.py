"""Stored calls as trees of results, and what becomes of those that a dead host left unfinished."""

import json
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..results import Draft, ParkedCall, Result, Status, TextLimit, as_data, failure
from .database import Reader
from .errors import decoding
from .rows import CallRow, Place, decode, decode_result

Review = Callable[[Result, Draft], Awaitable[Result]]

_COLUMNS = ", ".join(CallRow._fields)
# A sub-agent's own calls have a parent too, but in another session.
_IS_TOP = "coalesce(top.parent_session, -1) != top.session AND (top.messages >= ? OR top.status IS NULL)"
_TOP = f"SELECT {_COLUMNS} FROM calls top WHERE session = ? AND {_IS_TOP} ORDER BY number DESC LIMIT ?"
# A parent is stored before its children. Asking for that means that no damage can make this loop.
_BELOW = f"""WITH RECURSIVE below (id, session, number) AS (
    SELECT rowid, session, number FROM calls c WHERE parent_session = ? AND parent_number >= ? AND rowid > (
        SELECT rowid FROM calls top
            WHERE session = c.parent_session AND number = c.parent_number AND {_IS_TOP}
    )
    UNION ALL SELECT c.rowid, c.session, c.number FROM below JOIN calls c
        ON c.parent_session = below.session AND c.parent_number = below.number AND c.rowid > below.id
) SELECT {_COLUMNS} FROM below JOIN calls USING (session, number) ORDER BY id"""


@dataclass(frozen=True)
class StoredCall:
    """One call, as the journal has it. Times are Unix times."""

    id: str
    name: str
    arguments: Any
    queued: float
    started: float | None
    result: Result | None
    """`None` while a live process has the call in flight, and while it is parked."""
    calls: tuple["StoredCall", ...]
    sessions: tuple[str, ...]
    """The ids of the child sessions that it opened."""
    paused: bool = False
    """Whether it is parked, or waits in `paused()`."""
    ended: float | None = None
    """When its code ended, if that was still running when `result` was made."""
    late_result: Result | None = None
    """How that code ended."""


@dataclass
class CallTrees:
    """A session's top-level calls, with those below them.

    The rows are read at once and decoded on demand: few callers look at all of a long session.
    """

    name: str
    text_limit: TextLimit
    states: Mapping[Place, str] = field(default_factory=dict)
    """Of the calls that can go on."""
    live: bool = False
    top: list[CallRow] = field(default_factory=list)
    reviewed: dict[Place, Result] = field(default_factory=dict)
    _nested: dict[object, list[CallRow]] = field(default_factory=dict)

    def load(self, db: Reader, session: int, *, since: int = 0, last: int = sys.maxsize) -> None:
        """Read those that ended, if at all, once the session had `since` messages; or the `last` few."""
        top = db.execute(_TOP, (session, since, last)).fetchall()
        self.top = list(map(CallRow._make, reversed(top)))
        if self.top:
            below = db.execute(_BELOW, (session, self.top[0].number, since)).fetchall()
            for row in map(CallRow._make, below):
                self._nested.setdefault((row.parent_session, row.parent_number), []).append(row)

    def call(self, row: CallRow) -> StoredCall:
        with decoding(self.name):
            return self._build(row)

    def result(self, row: CallRow) -> Result:
        """Of a call that has ended."""
        result = self.reviewed.get(row.place) or self.call(row).result
        assert result is not None
        return result

    def parked(self) -> list[ParkedCall]:
        """Once those that cannot go on have been interrupted. The `place` of each is its row."""
        with decoding(self.name):
            return [self._parked(row) for row in self.top if row.status is None]

    async def review(self, row: CallRow, review: Review) -> Result:
        if row.result is not None:  # It passed the hooks before it was stored.
            return self.result(row)
        draft = _draft(row, self.call(row).calls, self.text_limit)
        draft.calls = [await self.review(each, review) for each in self._below(row)]
        return await review(_cut_short(row, draft), draft)

    def _below(self, row: CallRow) -> list[CallRow]:
        return self._nested.get(row.place, [])

    def _parked(self, row: CallRow) -> ParkedCall:
        calls: list[Result | ParkedCall] = []
        arguments = []
        for each in self._below(row):
            if each.place in self.states:
                calls.append(self._parked(each))
            else:
                calls.extend(_results([self._build(each)]))
            arguments.append(decode(each.call)["arguments"])
        call = decode(row.call)
        return ParkedCall(call["id"], call["name"], json.loads(self.states[row.place]), calls, arguments, row)

    def _build(self, row: CallRow) -> StoredCall:
        nested = tuple([self._build(each) for each in self._below(row)])
        call = decode(row.call)
        progress = _progress(row)
        sessions = tuple(progress.get("sessions", ()))
        result = None
        if row.status is not None and row.result is not None:
            result = decode_result(
                call["id"], call["name"], row.status, row.result, _results(nested), self.text_limit
            )
        elif row.status is not None or not (self.live or row.place in self.states):
            result = _cut_short(row, _draft(row, nested, self.text_limit))
        stored = StoredCall(
            call["id"], call["name"], call["arguments"], row.queued, row.started, result, nested, sessions
        )
        if ended := progress.get("ended"):
            late = decode_result(
                call["id"], call["name"], ended["status"], ended["result"], (), self.text_limit
            )
            return replace(stored, ended=ended["time"], late_result=late)
        if result is None and (progress.get("paused") or row.place in self.states):
            return replace(stored, paused=True)
        return stored


def _progress(row: CallRow) -> dict[str, Any]:
    return decode(row.progress) if row.progress else {}


def _results(calls: Sequence[StoredCall]) -> tuple[Result, ...]:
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
