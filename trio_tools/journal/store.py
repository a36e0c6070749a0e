"""Every change to sessions and their records. All of it blocks, and runs in the writer's thread."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..results import ParkedCall, TextLimit
from . import unfinished
from .database import Database, chunks, insert, marks
from .errors import BusyError, JournalError, SessionInUseError
from .rows import (
    CallRow,
    EndingRow,
    FinishedWaiting,
    MessageRow,
    QuestionRow,
    StateRow,
    Withdrawal,
    fetch_messages,
)
from .trees import CallTrees
from .view import live_process

Row = MessageRow | EndingRow | QuestionRow | Withdrawal | StateRow | FinishedWaiting

_CALLS = f"calls ({', '.join(CallRow._fields)})"
_QUESTIONS = f"questions ({', '.join(QuestionRow._fields)})"
_UPDATE_CALL = """(session, number) DO UPDATE SET messages = excluded.messages, started = excluded.started,
    status = excluded.status, progress = excluded.progress, result = excluded.result"""
# The session may have been closed and deleted since, and its key given to another.
_ADD_ENDING = (
    "UPDATE calls SET progress = ? WHERE session = ? AND number = ? AND queued = ? AND result IS NOT NULL"
)
_SESSION = "SELECT key, id, parent_id, holder, used FROM sessions"
_FAMILY = f"""WITH RECURSIVE family (member) AS (
    SELECT id FROM sessions WHERE id = ? UNION SELECT id FROM family JOIN sessions ON parent_id = member
) {_SESSION} JOIN family ON id = member"""
_UNUSED = "SELECT id FROM sessions WHERE parent_id IS NULL AND coalesce(used, created) < ? ORDER BY key"
_UNCHANGED = "key = ? AND coalesce(holder, '') = ? AND coalesce(used, 0) = ?"
# A model can make up any number of children to resume.
_IS_EMPTY_CHILD = """parent_id IS NOT NULL
    AND NOT EXISTS (SELECT 1 FROM messages WHERE session = s.key)
    AND NOT EXISTS (SELECT 1 FROM calls WHERE session = s.key)
    AND NOT EXISTS (SELECT 1 FROM sessions WHERE parent_id = s.id)"""


class _Session(NamedTuple):
    key: int
    id: str
    parent_id: str | None
    holder: str | None
    used: float | None


@dataclass(frozen=True)
class Claim:
    """A session as it stood when this process took it."""

    key: int
    next_call: int
    messages: list[str]
    recovered: CallTrees
    parked: Sequence[ParkedCall]
    refused: Sequence[int]
    """Indices of `recovered`."""


@dataclass
class Changes:
    """What one session has yet to store."""

    calls: dict[int, CallRow] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    release: bool = False
    """Whether the session has closed, so that other processes may open it once the rest is stored."""
    error: JournalError | None = None
    """Why the last attempt failed."""


class Store:
    def __init__(self, db: Database) -> None:
        self.db = db
        self._claimed: set[str] = set()  # and not released since

    def write(self, changes: Mapping[str, Changes]) -> list[str]:
        """Store the changes of these sessions, by their ids, in one commit. Return those that we have lost.

        It can be repeated, since a commit that reported an error may have reached the disk all the same.
        """
        size = sum(_size(each) for each in changes.values())
        claimed = [id for id in changes if id in self._claimed]
        with self.db.transaction(size):
            lost = self._mark_used(claimed)
            calls: list[CallRow] = []
            rows: defaultdict[type, list[Any]] = defaultdict(list)
            for id, each in changes.items():
                if id not in lost:
                    calls += each.calls.values()
                    for row in each.rows:
                        rows[type(row)].append(row)
            self._write_rows(calls, rows)
            released = [id for id in claimed if changes[id].release]
            self._release([id for id in released if id not in lost])
        self._claimed.difference_update(released)
        return lost

    def claim(self, id: str, agent: str | None, parent_id: str | None, text_limit: TextLimit) -> Claim:
        """Take a session, new or stored, and interrupt the calls in it that cannot go on.

        The caller makes the transaction.
        """
        session = self._find(id)
        if parent_id in self._claimed and self._mark_used([parent_id]):
            raise SessionInUseError(f"session {parent_id!r} was taken over by another host")
        self._claimed.add(id)
        if session is None:
            return Claim(
                self._create(id, agent, parent_id), 0, [], CallTrees(self.db.name, text_limit), [], []
            )
        key = self._take(session, agent, parent_id)
        found = unfinished.survey(self.db, key)
        if found.states and session.parent_id != parent_id:
            raise JournalError(f"session {id!r} has parked calls: resume its parent, {session.parent_id!r}")
        unfinished.interrupt(self.db, found.cut_short)
        query = "SELECT coalesce(max(number) + 1, 0) FROM calls WHERE session = ?"
        (next_call,) = self.db.execute(query, (key,)).fetchone()
        messages = fetch_messages(self.db, key)
        trees = CallTrees(self.db.name, text_limit)
        trees.load(self.db, key, found.states, since=len(messages))
        parked = trees.take_parked()
        refused = [index for index, place in enumerate(trees.places()) if place in found.refused]
        return Claim(key, next_call, messages, trees, parked, refused)

    def delete(self, id: str) -> bool:
        with self.db.transaction():
            family = self._family(id)
            for member in family:
                self._refuse_if_held(member)
                self._delete(member)
        return bool(family)

    def find_unused(self, before: float) -> list[str]:
        return [id for (id,) in self.db.execute(_UNUSED, (before,)).fetchall()]

    def delete_unused(self, ids: Sequence[str], before: float, now: float) -> list[str]:
        """Return those that it did not spare."""
        deleted = []
        with self.db.transaction():
            for id in ids:
                family = self._family(id)
                if family and not any(self._is_needed(member, before, now) for member in family):
                    for member in family:
                        self._delete(member)
                    deleted.append(id)
        return deleted

    def _is_needed(self, session: _Session, before: float, now: float) -> bool:
        if (session.used or 0) >= before or (session.holder is not None and self.db.is_alive(session.holder)):
            return True
        query = "SELECT 1 FROM questions WHERE session = ? AND (answer IS NOT NULL OR expires > ?) LIMIT 1"
        return self.db.execute(query, (session.key, now)).fetchone() is not None

    def _mark_used(self, ids: Sequence[str]) -> list[str]:
        """Return those that are no longer ours. Until the commit, nobody can take the others."""
        lost: list[str] = []
        for chunk in chunks(ids):
            ours = f"holder = ? AND id IN {marks(chunk)}"
            update = f"UPDATE sessions SET used = ? WHERE {ours}"
            if self.db.execute(update, (time.time(), self.db.holder, *chunk)).rowcount < len(chunk):
                kept = self.db.execute(f"SELECT id FROM sessions WHERE {ours}", (self.db.holder, *chunk))
                lost += set(chunk) - {id for (id,) in kept.fetchall()}
        return lost

    def _write_rows(self, calls: list[CallRow], rows: Mapping[type, list[Any]]) -> None:
        insert(self.db, _QUESTIONS, rows[QuestionRow], "(id) DO NOTHING")
        for withdrawal in rows[Withdrawal]:
            self.db.execute("DELETE FROM questions WHERE id = ?", withdrawal)
            self.db.erase_soon()
        self._write_states(rows[StateRow])
        unfinished.forget(self.db, rows[FinishedWaiting])
        insert(self.db, _CALLS, calls, _UPDATE_CALL)
        insert(self.db, "messages", rows[MessageRow], "(session, number) DO NOTHING")
        for place in rows[FinishedWaiting]:
            unfinished.interrupt(self.db, unfinished.below(self.db, place))
        for row in rows[EndingRow]:
            self.db.execute(_ADD_ENDING, (row.progress, row.session, row.number, row.queued))

    def _write_states(self, rows: list[StateRow]) -> None:
        latest = {(row.session, row.number): row for row in rows}
        kept = [row for row in latest.values() if row.state is not None]
        insert(self.db, "parked", kept, "(session, number) DO UPDATE SET state = excluded.state")
        unfinished.delete(self.db, "parked", [place for place, row in latest.items() if row.state is None])

    def _release(self, ids: Sequence[str]) -> None:
        for chunk in chunks(ids):
            self.db.execute(
                f"DELETE FROM sessions AS s WHERE id IN {marks(chunk)} AND {_IS_EMPTY_CHILD}", chunk
            )
            self.db.execute(f"UPDATE sessions SET holder = NULL WHERE id IN {marks(chunk)}", chunk)

    def _find(self, id: str) -> _Session | None:
        row = self.db.execute(f"{_SESSION} WHERE id = ?", (id,)).fetchone()
        return None if row is None else _Session(*row)

    def _family(self, id: str) -> list[_Session]:
        return [_Session(*row) for row in self.db.execute(_FAMILY, (id,)).fetchall()]

    def _create(self, id: str, agent: str | None, parent_id: str | None) -> int:
        now = time.time()
        row = (id, agent, parent_id, now, now, self.db.holder)
        insert(self.db, "sessions (id, agent, parent_id, created, used, holder)", [row], "(id) DO NOTHING")
        session = self._find(id)
        if session is None or session.holder != self.db.holder:
            raise BusyError(f"another host is opening session {id!r}")
        return session.key

    def _take(self, session: _Session, agent: str | None, parent_id: str | None) -> int:
        # A model chooses which child to resume, and must not reach another conversation that way.
        if parent_id is not None and parent_id != session.parent_id:
            raise JournalError(f"session {session.id!r} is not a child of session {parent_id!r}")
        # Our own mark stays on a session whose claim was committed, though we never heard so.
        if session.holder not in (None, self.db.holder):
            self._refuse_if_held(session)
            # Its holder may only have lost its connection, and must not go on in a child session either.
            for member in self._family(session.id):
                if member.holder == session.holder and member.key != session.key:
                    self._change(member, "UPDATE sessions SET holder = NULL")
        update = "UPDATE sessions SET holder = ?, used = ?, agent = coalesce(?, agent)"
        self._change(session, update, self.db.holder, time.time(), agent)
        return session.key

    def _delete(self, session: _Session) -> None:
        self._change(session, "DELETE FROM sessions")
        for table in ("questions", "parked", "calls", "messages"):
            self.db.execute(f"DELETE FROM {table} WHERE session = ?", (session.key,))
        self.db.erase_soon()

    def _change(self, session: _Session, statement: str, *parameters: object) -> None:
        """Change a session's row if it is as we read it: on a server, transactions run side by side."""
        seen = (session.key, session.holder or "", session.used or 0)
        if not self.db.execute(f"{statement} WHERE {_UNCHANGED}", (*parameters, *seen)).rowcount:
            raise BusyError(f"another host is using session {session.id!r}")

    def _refuse_if_held(self, session: _Session) -> None:
        process, host = live_process(self.db, session.holder)
        if process is not None:
            where = f" on {host}" if host else ""
            raise SessionInUseError(f"session {session.id!r} is open in process {process}{where}")


def _size(changes: Changes) -> int:
    calls = sum(len(row.call) + len(row.result or "") for row in changes.calls.values())
    return calls + sum(len(row[-1]) for row in changes.rows if isinstance(row[-1], str))
