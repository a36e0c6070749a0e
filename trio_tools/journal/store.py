"""Every change to the file. All of it blocks, and runs in the writer's thread."""

import errno
import os
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..results import TextLimit
from . import holders
from .errors import JournalError, SessionInUseError
from .file import LOG_SIZE, checkpoint, open_for_writing, transaction
from .rows import CallRow, EndingRow, MessageRow, fetch_messages
from .trees import CallTrees, settle
from .view import JournalView

_ROWS_PER_STATEMENT = 64  # Old SQLite builds allow 999 parameters.
_LOCK_WAIT_MS = 50  # The writer tries again, having told those who wait.
_LARGE_WRITE = 2**20
_UPDATE_CALL = """ON CONFLICT (session, number) DO UPDATE SET
    messages = excluded.messages, started = excluded.started, status = excluded.status,
    call = excluded.call, progress = excluded.progress, result = excluded.result"""
# The session may have been closed and deleted since, and its key given to another.
_ADD_ENDING = "UPDATE calls SET progress = ?4 WHERE session = ?1 AND number = ?2 AND queued = ?3"
_RELEASE = "UPDATE sessions SET holder = NULL WHERE id = ? AND holder = ?"
_FAMILY = """WITH RECURSIVE family (key, id, holder) AS (
    SELECT key, id, holder FROM sessions WHERE id = ?
    UNION SELECT s.key, s.id, s.holder FROM sessions s JOIN family ON s.parent_id = family.id
) SELECT * FROM family"""
# A model can make up any number of children to resume.
_DROP_EMPTY_CHILD = """DELETE FROM sessions AS s WHERE id = ? AND holder = ? AND parent_id IS NOT NULL
    AND NOT EXISTS (SELECT 1 FROM messages WHERE session = s.key)
    AND NOT EXISTS (SELECT 1 FROM calls WHERE session = s.key)
    AND NOT EXISTS (SELECT 1 FROM sessions WHERE parent_id = s.id)"""


@dataclass(frozen=True)
class Claim:
    """A session as it stood when this process took it."""

    key: int
    next_call: int
    messages: list[str]
    recovered: CallTrees


@dataclass
class Changes:
    """What one session has yet to store."""

    calls: dict[int, CallRow] = field(default_factory=dict)
    messages: list[MessageRow] = field(default_factory=list)
    endings: list[EndingRow] = field(default_factory=list)
    release: bool = False
    """Whether the session has closed, so that other processes may open it once the rest is stored."""
    error: JournalError | None = None
    """Why the last attempt failed."""


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        with ExitStack() as stack:
            self._db = stack.enter_context(closing(open_for_writing(path)))
            with transaction(self._db):
                self._holder = stack.enter_context(holders.holding(path))
            self._files = {name: os.stat(name) for name in (str(path), f"{path}-wal")}
            self._db.execute(f"PRAGMA busy_timeout = {_LOCK_WAIT_MS}")
            self.close = stack.pop_all().close
        self.view = JournalView(self._db, path)

    def write(self, changes: Mapping[str, Changes]) -> None:
        """Store the changes of these sessions, by their ids, in one commit."""
        self._check_files()
        if os.path.getsize(f"{self.path}-wal") > LOG_SIZE:
            with suppress(sqlite3.OperationalError):  # The log is as durable, and the next write tries again.
                checkpoint(self._db, self.path)
        calls = [row for each in changes.values() for row in each.calls.values()]
        messages = [row for each in changes.values() for row in each.messages]
        self._check_room(
            sum(len(row.call) + len(row.result or "") for row in calls) + sum(len(row[2]) for row in messages)
        )
        with transaction(self._db):
            self._insert("calls", iter(calls), _UPDATE_CALL)
            # A commit that reported an error may have reached the disk all the same.
            self._insert("messages", iter(messages), "ON CONFLICT (session, number) DO NOTHING")
            for id, each in changes.items():
                for row in each.endings:
                    self._db.execute(_ADD_ENDING, row)
                if each.release:
                    self._db.execute(_DROP_EMPTY_CHILD, (id, self._holder))
                    self._db.execute(_RELEASE, (id, self._holder))

    def claim(self, id: str, agent: str | None, parent_id: str | None, text_limit: TextLimit) -> Claim:
        """Take a session, new or stored, and settle the calls that its last holder left."""
        with transaction(self._db):
            key = self._take(id, agent, parent_id)
            (next_call,) = self._db.execute(
                "SELECT coalesce(max(number) + 1, 0) FROM calls WHERE session = ?", (key,)
            ).fetchone()
            messages = fetch_messages(self._db, key)
            settle(self._db, key)
            recovered = CallTrees(self._db, self.path, key, text_limit, since=len(messages))
            return Claim(key, next_call, messages, recovered)

    def delete(self, id: str) -> bool:
        with transaction(self._db):
            family = self._db.execute(_FAMILY, (id,)).fetchall()
            for key, member, holder in family:
                self._refuse_if_held(member, holder)
                self._db.execute("DELETE FROM calls WHERE session = ?", (key,))
                self._db.execute("DELETE FROM messages WHERE session = ?", (key,))
                self._db.execute("DELETE FROM sessions WHERE key = ?", (key,))
        return bool(family)

    def _check_files(self) -> None:
        """SQLite would go on committing to a file that a tool's `git clean` has removed."""
        for name, opened in self._files.items():
            if not os.path.samestat(os.stat(name), opened):
                raise JournalError(f"{name} was replaced while the journal was open")

    def _check_room(self, size: int) -> None:
        """A write that failed would leave the log filling the disk, with no room for any session's rows."""
        if size > _LARGE_WRITE and shutil.disk_usage(self.path.parent).free < 2 * size:  # log, then database
            raise OSError(errno.ENOSPC, f"its disk has no room for {size:,} more bytes")

    def _take(self, id: str, agent: str | None, parent_id: str | None) -> int:
        self._db.execute(
            "INSERT OR IGNORE INTO sessions (id, parent_id, created) VALUES (?, ?, ?)",
            (id, parent_id, time.time()),
        )
        key, stored_parent, holder = self._db.execute(
            "SELECT key, parent_id, holder FROM sessions WHERE id = ?", (id,)
        ).fetchone()
        # A model chooses which child to resume, and must not reach another conversation that way.
        if parent_id is not None and parent_id != stored_parent:
            raise JournalError(f"session {id!r} is not a child of session {parent_id!r}")
        # Our own mark stays on a session that closed while the disk was full.
        if holder != self._holder:
            self._refuse_if_held(id, holder)
        self._db.execute(
            "UPDATE sessions SET holder = ?, agent = coalesce(?, agent) WHERE key = ?",
            (self._holder, agent, key),
        )
        return int(key)

    def _refuse_if_held(self, id: str, holder: str) -> None:
        if holders.is_alive(self.path, holder):
            raise SessionInUseError(f"session {id!r} is open in process {holders.process_of(holder)}")

    def _insert(self, table: str, rows: Iterator[tuple[Any, ...]], on_conflict: str) -> None:
        # Not executemany: it gives up the GIL for each row, and a busy event loop is slow to give it back.
        while chunk := list(islice(rows, _ROWS_PER_STATEMENT)):
            values = ",".join([f"({','.join('?' * len(chunk[0]))})"] * len(chunk))
            self._db.execute(f"INSERT INTO {table} VALUES {values} {on_conflict}", [*chain(*chunk)])
