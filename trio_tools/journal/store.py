"""Every change to sessions and their records. All of it blocks, and runs in the writer's thread."""

import logging
import time
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from ..results import ParkedCall, TextLimit
from . import unfinished
from .database import Database, chunks, insert, marks, text_size
from .errors import BusyError, JournalError, SessionInUseError, blaming
from .rows import (
    CallRow,
    EndingRow,
    FinishedWaiting,
    MessageRow,
    Place,
    QuestionRow,
    Release,
    Row,
    StateRow,
    Withdrawal,
    fetch_messages,
)
from .trees import CallTrees
from .view import live_process

logger = logging.getLogger("trio_tools.journal")

_RELEASE = (Release, ())
_CALLS = f"calls ({', '.join(CallRow._fields)})"
_QUESTIONS = f"questions ({', '.join(QuestionRow._fields)})"
_UPDATE_CALL = """(session, number) DO UPDATE SET messages = excluded.messages, started = excluded.started,
    status = excluded.status, progress = excluded.progress, result = excluded.result"""
_UPDATE_STATE = "(session, number) DO UPDATE SET state = excluded.state"
# The session may have been closed and deleted since, and its key given to another.
_ADD_ENDING = (
    "UPDATE calls SET progress = ? WHERE session = ? AND number = ? AND queued = ? AND result IS NOT NULL"
)
_SESSION = "SELECT key, id, parent_id, holder, used FROM sessions"
_FAMILY = f"""WITH RECURSIVE family (member) AS (
    SELECT id FROM sessions WHERE id = ? UNION SELECT id FROM family JOIN sessions ON parent_id = member
) {_SESSION} JOIN family ON id = member"""
_ANSWERS = "SELECT id, answer FROM questions WHERE session = ? AND answer IS NOT NULL"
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
    trees: CallTrees
    next_call: int = 0
    messages: Sequence[str] = ()
    parked: Sequence[ParkedCall] = ()
    refused: Container[Place] = ()
    answers: Sequence[tuple[str, str]] = ()
    """By their questions' ids."""


class Store:
    """Rows go by their session's id, so that a session whose rows cannot be stored holds up no other."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self.unwritten: defaultdict[str, dict[object, Row]] = defaultdict(dict)
        """They outlast a failed commit, so nothing is lost once there is room again."""
        self._claimed: set[str] = set()  # and not released since
        self._failed: dict[str, Exception] = {}  # why the last attempt did not store a session's rows
        self._lost: dict[str, Exception] = {}  # the sessions that another host took, until they close

    def add(self, id: str, row: Row) -> None:
        self.unwritten[id][type(row), row[:2]] = row

    def commit(self) -> dict[str, Exception]:
        """Store all that can be stored, and return the errors of the sessions that failed."""
        together = [id for id in self.unwritten if id not in self._failed]
        if len(together) > 1:
            self._try_to_write(together)
        for id in list(self.unwritten):
            self._try_to_write([id])
        return self._failed | self._lost

    def claim(self, id: str, agent: str | None, parent_id: str | None, text_limit: TextLimit) -> Claim:
        """Take a session, new or stored, and interrupt the calls in it that cannot go on.

        The caller makes the transaction.
        """
        session = self._find(id)
        if parent_id in self._claimed and self._mark_used([parent_id]):
            raise SessionInUseError(f"session {parent_id!r} was taken over by another host")
        self._claimed.add(id)
        if session is None:
            return Claim(self._create(id, agent, parent_id), CallTrees(self.db.name, text_limit))
        key = self._take(session, agent, parent_id)
        found = unfinished.survey(self.db, key)
        if found.states and session.parent_id != parent_id:
            raise JournalError(f"session {id!r} has parked calls: resume its parent, {session.parent_id!r}")
        unfinished.interrupt(self.db, found.cut_short)
        query = "SELECT coalesce(max(number) + 1, 0) FROM calls WHERE session = ?"
        (next_call,) = self.db.execute(query, (key,)).fetchone()
        messages = fetch_messages(self.db, key)
        trees = CallTrees(self.db.name, text_limit, found.states)
        trees.load(self.db, key, since=len(messages))
        answers = self.db.execute(_ANSWERS, (key,)).fetchall()
        return Claim(key, trees, next_call, messages, trees.parked(), found.refused, answers)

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

    def _try_to_write(self, ids: list[str]) -> None:
        try:
            with blaming(self.db.name):
                self._write(ids)
        except BusyError:
            raise
        except Exception as error:
            self._failed.update(dict.fromkeys(ids, error))

    def _write(self, ids: list[str]) -> None:
        """It can be repeated, since a commit that reported an error may have reached the disk."""
        changes = {id: self.unwritten[id].values() for id in ids}
        released = {id for id in ids if _RELEASE in self.unwritten[id]} & self._claimed
        with self.db.transaction(text_size(chain(*chain(*changes.values())))):
            lost = self._mark_used([id for id in ids if id in self._claimed])
            self._write_rows([row for id in ids if id not in lost for row in changes[id]])
            self._release(list(released - lost))
        for id in lost:
            message = f"session {id!r} was taken over by another host, which took this one for dead"
            if self.unwritten[id].keys() != {_RELEASE}:
                logger.warning("Records may have been dropped: %s", message)
            self._lost[id] = SessionInUseError(message)
        for id in released:
            self._claimed.remove(id)
            self._lost.pop(id, None)
        for id in ids:
            del self.unwritten[id]
            self._failed.pop(id, None)

    def _mark_used(self, ids: Sequence[str]) -> set[str]:
        """Return those that are no longer ours. Until the commit, nobody can take the others."""
        lost: set[str] = set()
        for chunk in chunks(ids):
            ours = f"holder = ? AND id IN {marks(chunk)}"
            update = f"UPDATE sessions SET used = ? WHERE {ours}"
            if self.db.execute(update, (time.time(), self.db.holder, *chunk)).rowcount < len(chunk):
                kept = self.db.execute(f"SELECT id FROM sessions WHERE {ours}", (self.db.holder, *chunk))
                lost |= set(chunk) - {id for (id,) in kept.fetchall()}
        return lost

    def _write_rows(self, mixed: list[Row]) -> None:
        rows: defaultdict[type, list[Any]] = defaultdict(list)
        for row in mixed:
            rows[type(row)].append(row)
        insert(self.db, _QUESTIONS, rows[QuestionRow], "(id) DO NOTHING")
        for withdrawal in rows[Withdrawal]:
            self.db.execute("DELETE FROM questions WHERE id = ?", withdrawal)
            self.db.erase_soon()
        insert(self.db, "parked", [row for row in rows[StateRow] if row.state], _UPDATE_STATE)
        unfinished.delete(self.db, "parked", [row[:2] for row in rows[StateRow] if not row.state])
        unfinished.forget(self.db, rows[FinishedWaiting])
        insert(self.db, _CALLS, rows[CallRow], _UPDATE_CALL)
        insert(self.db, "messages", rows[MessageRow], "(session, number) DO NOTHING")
        unfinished.interrupt_below(self.db, rows[FinishedWaiting])
        for ending in rows[EndingRow]:
            self.db.execute(_ADD_ENDING, (ending.progress, ending.session, ending.number, ending.queued))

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
