"""Looking into a journal without changing it."""

import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..results import TextLimit
from . import holders
from .errors import JournalError, blaming, decoding
from .file import is_blank, locate, reading
from .rows import decode_messages, fetch_messages
from .trees import CallTrees, StoredCall

_SESSIONS = """SELECT id, agent, parent_id, created,
    (SELECT count(*) FROM messages WHERE session = key),
    (SELECT count(*) FROM calls WHERE session = key),
    holder
FROM sessions ORDER BY key"""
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


class JournalView:
    """A journal as it stood at one moment. Every method blocks."""

    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self._path = path

    def sessions(self) -> list[StoredSession]:
        """Every session, oldest first."""
        with decoding(self._path):
            rows = () if is_blank(self._db) else self._db.execute(_SESSIONS).fetchall()
            processes = {holder: self._process(holder) for holder in {row[-1] for row in rows}}
            return [
                StoredSession(id, agent, parent_id, created, messages, calls, processes[holder])
                for id, agent, parent_id, created, messages, calls, holder in rows
            ]

    def messages(self, session_id: str) -> list[dict[str, Any]]:
        """A session's messages, in order."""
        key, _ = self._find(session_id)
        with decoding(self._path):
            return decode_messages(fetch_messages(self._db, key))

    def calls(self, session_id: str, *, last: int | None = None) -> list[StoredCall]:
        """A session's top-level calls, or its `last` few, each with those beneath it."""
        key, holder = self._find(session_id)
        with decoding(self._path):
            live = self._process(holder) is not None
            trees = CallTrees(self._db, self._path, key, _WHOLE, last=last, live=live)
        return [trees[index] for index in range(len(trees))]

    def _find(self, session_id: str) -> tuple[int, str | None]:
        with blaming(self._path):
            query = "SELECT key, holder FROM sessions WHERE id = ?"
            row = None if is_blank(self._db) else self._db.execute(query, (session_id,)).fetchone()
        if row is None:
            raise JournalError(f"{self._path} has no session {session_id!r}")
        return row[0], row[1]

    def _process(self, holder: str | None) -> int | None:
        return holders.process_of(holder) if holder and holders.is_alive(self._path, holder) else None


@contextmanager
def read_journal(path: str | os.PathLike[str]) -> Iterator[JournalView]:
    """Read the journal at `path`, even while other processes write it. Nothing in it changes.

    This blocks: from Trio, use it in a thread.
    """
    located = locate(path)
    with reading(located) as db:
        yield JournalView(db, located)
