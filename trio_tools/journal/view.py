"""Looking into a journal without changing it."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..results import Question, TextLimit
from ..scopes import wall_time
from . import questions, unfinished
from .database import Location, Reader
from .errors import JournalError, blaming, decoding
from .file import File
from .rows import decode_messages, fetch_messages
from .trees import CallTrees, StoredCall

_SESSIONS = """SELECT id, agent, parent_id, created,
    (SELECT count(*) FROM messages WHERE session = key),
    (SELECT count(*) FROM calls WHERE session = key),
    holder
FROM sessions ORDER BY key"""
_MEANT_FOR_A_SERVER = re.compile(r"\w\w://|postgres[\w+]*:/|\b(dbname|password)=", re.IGNORECASE)
_WHOLE = TextLimit(sys.maxsize, sys.maxsize)


@dataclass(frozen=True)
class StoredSession:
    """One session, as the journal has it."""

    id: str
    agent: str | None
    parent_id: str | None
    created: float
    """A Unix time."""
    messages: int
    calls: int
    """Nested calls count too."""
    held_by: int | None
    """The id of the live process that has it open."""
    host: str | None = None
    """On PostgreSQL, the name of that process's machine."""


class JournalView:
    """A journal as it stood at one moment. Every method blocks."""

    def __init__(self, db: Reader) -> None:
        self._db = db

    def sessions(self) -> list[StoredSession]:
        """Every session, oldest first."""
        with decoding(self._db.name):
            rows = self._db.execute(_SESSIONS).fetchall()
            processes = {holder: live_process(self._db, holder) for holder in {row[-1] for row in rows}}
            return [
                StoredSession(id, agent, parent_id, created, messages, calls, *processes[holder])
                for id, agent, parent_id, created, messages, calls, holder in rows
            ]

    def messages(self, session_id: str) -> list[dict[str, Any]]:
        """A session's messages, in order."""
        key, _ = self._find(session_id)
        with decoding(self._db.name):
            return decode_messages(fetch_messages(self._db, key))

    def calls(self, session_id: str, *, last: int | None = None) -> list[StoredCall]:
        """A session's top-level calls, or its `last` few, each with those beneath it."""
        key, holder = self._find(session_id)
        count = sys.maxsize if last is None else max(last, 0)
        with decoding(self._db.name):
            live = holder is not None and self._db.is_alive(holder)
            states = unfinished.survey(self._db, key).states
            trees = CallTrees(self._db.name, _WHOLE, states, live)
            trees.load(self._db, key, last=count)
        return [trees.call(row) for row in trees.top]

    def questions(self) -> list[Question]:
        """The questions that have no answer and have not expired, oldest first."""
        return questions.find_open(self._db, wall_time())

    def question(self, id: str) -> Question:
        """One of those, or an `AnswerError` that says why it is not."""
        with blaming(self._db.name):
            return questions.fetch_open(self._db, id, wall_time())

    def _find(self, session_id: str) -> tuple[int, str | None]:
        with blaming(self._db.name):
            row = self._db.execute("SELECT key, holder FROM sessions WHERE id = ?", (session_id,)).fetchone()
        if row is None:
            raise JournalError(f"{self._db.name} has no session {session_id!r}")
        return row[0], row[1]


def live_process(db: Reader, holder: str | None) -> tuple[int | None, str | None]:
    """The id of a holder's process and the name of its machine, if it is alive."""
    if holder is None or not db.is_alive(holder):
        return None, None
    return int(holder.partition("-")[0]), holder.partition("@")[2] or None


def locate(path: str | os.PathLike[str]) -> Location:
    text = os.fspath(path).strip()
    if not text.startswith(("postgresql://", "postgres://")):
        if _MEANT_FOR_A_SERVER.search(text):  # Never shown, since it may hold a password.
            raise ValueError("a journal takes a file's path, or a string that begins with postgresql://")
        return File(path)
    try:
        from .postgres import Server
    except ImportError as error:
        raise JournalError("a journal on PostgreSQL needs: pip install 'trio_tools[postgres]'") from error
    return Server(text)


@contextmanager
def read_journal(path: str | os.PathLike[str]) -> Iterator[JournalView]:
    """Read the journal at a path or URL, even while other processes write it. Nothing in it changes.

    This blocks: from Trio, use it in a thread.
    """
    with locate(path).read() as db:
        yield JournalView(db)
