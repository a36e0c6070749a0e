"""Every change to the file. All of it blocks, and runs in the writer's thread."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..results import TextLimit
from . import holders
from .errors import JournalError, SessionInUseError
from .file import open_for_writing, transaction
from .rows import CallRow, MessageRow
from .trees import CallTrees, settle
from .view import JournalView

_ROWS_PER_STATEMENT = 64  # Old SQLite builds allow 999 parameters.
_UPDATE_CALL = """ON CONFLICT (session, number) DO UPDATE SET
    messages = excluded.messages, started = excluded.started, status = excluded.status,
    call = excluded.call, progress = excluded.progress, result = excluded.result"""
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
    messages: list[dict[str, Any]]
    recovered: CallTrees


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        with ExitStack() as stack:
            self._db = stack.enter_context(closing(open_for_writing(path)))
            with transaction(self._db):
                self._holder = stack.enter_context(holders.holding(path))
            self._files = {name: os.stat(name) for name in (str(path), f"{path}-wal")}
            self.close = stack.pop_all().close
        self.view = JournalView(self._db, path)

    def write(self, calls: Collection[CallRow], messages: Collection[MessageRow]) -> None:
        self._check_files()
        with transaction(self._db):
            self._insert("calls", iter(calls), _UPDATE_CALL)
            # A commit that reported an error may have reached the disk all the same.
            self._insert("messages", iter(messages), "ON CONFLICT (session, number) DO NOTHING")

    def claim(self, id: str, agent: str | None, parent_id: str | None, text_limit: TextLimit) -> Claim:
        """Take a session, new or stored, and settle the calls that its last holder left."""
        with transaction(self._db):
            key = self._take(id, agent, parent_id)
            (next_call,) = self._db.execute(
                "SELECT coalesce(max(number) + 1, 0) FROM calls WHERE session = ?", (key,)
            ).fetchone()
            messages = self.view.messages(id)
            settle(self._db, key)
            recovered = CallTrees(self._db, self.path, key, text_limit, since=len(messages))
            return Claim(key, next_call, messages, recovered)

    def release(self, id: str) -> None:
        with transaction(self._db):
            self._db.execute(_DROP_EMPTY_CHILD, (id, self._holder))
            self._db.execute(
                "UPDATE sessions SET holder = NULL WHERE id = ? AND holder = ?", (id, self._holder)
            )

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
