"""A journal in an SQLite file, which is opened without harming one that is not ours."""

import errno
import os
import shutil
import sqlite3
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from . import holders, schema
from .database import BUSY_TIMEOUT, FORMAT_VERSION, check_version
from .errors import DamageError, JournalError, blaming

LOG_SIZE = 4 * 2**20  # past this, the write-ahead log is checkpointed
_LARGE_WRITE = 2**20
_LOCK_WAIT_MS = 50  # The writer tries again, having told those who wait.
_ERASE_INTERVAL = 1.0
# macOS's plain fsync stops at the drive's cache. For checkpoints, see `_checkpoint`.
_FOR_WRITING = f"""
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = ON;
PRAGMA wal_autocheckpoint = 0;
PRAGMA journal_size_limit = {LOG_SIZE}
"""


class File:
    """The `Location` of a path."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError(f"a journal needs the path of a file, not {path!r}")
        # Its one name, so that every process looks for its side files in the same place.
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self.name = str(self.path)

    @contextmanager
    def read(self) -> Iterator["FileReader"]:
        with _reading(self.path) as db:
            with blaming(self.name):
                schema.stand_in_for_missing_tables(db)
                db.execute("PRAGMA query_only = ON")
            yield FileReader(db, self.path)

    def open(self) -> "FileDatabase":
        return FileDatabase(self.path)


class FileReader:
    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self._path = path
        self.name = str(path)

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> sqlite3.Cursor:
        return self._db.execute(sql, parameters)

    def is_alive(self, holder: str) -> bool:
        return holders.is_alive(self._path, holder)


class FileDatabase(FileReader):
    def __init__(self, path: Path) -> None:
        self._log = Path(f"{path}-wal")
        self.needs_tending = _has_log(path)  # A process may have died before it could erase.
        self._next_erasure = 0.0
        self._data_version: object = None
        _create_or_check(path)
        with ExitStack() as stack:
            db = stack.enter_context(closing(_connect(path, "mode=rw")))
            super().__init__(db, path)
            db.execute("PRAGMA journal_mode = WAL")
            db.executescript(_FOR_WRITING)
            with _transaction(db):
                check_version(self.name, schema.version_of(db) or FORMAT_VERSION)
                schema.upgrade(db, FORMAT_VERSION)
                self.holder = stack.enter_context(holders.holding(path))
            self._files = {name: os.stat(name) for name in (self.name, str(self._log))}
            db.execute(f"PRAGMA busy_timeout = {_LOCK_WAIT_MS}")
            self._exits = stack.pop_all()

    @contextmanager
    def transaction(self, size: int = 0) -> Iterator[None]:
        self._check_files()
        if os.path.getsize(self._log) > LOG_SIZE:
            with suppress(sqlite3.OperationalError):  # The log is as durable, and the next write tries again.
                _checkpoint(self._db, self._path)
        # A write that failed would leave the log filling the disk, with no room for any session's rows.
        if size > _LARGE_WRITE and shutil.disk_usage(self._path.parent).free < 2 * size:  # log, then database
            raise OSError(errno.ENOSPC, f"its disk has no room for {size:,} more bytes")
        with _transaction(self._db):
            yield

    def announce(self) -> None:
        """SQLite counts every commit in `data_version`."""

    def has_news(self) -> bool:
        before = self._data_version
        self._data_version = _pragma(self._db, "data_version")
        return bool(self._data_version != before)

    def erase_soon(self) -> None:
        self.needs_tending = True

    def tend(self) -> None:
        if self.needs_tending and time.monotonic() >= self._next_erasure:
            self._next_erasure = time.monotonic() + _ERASE_INTERVAL
            self._erase_log()

    def close(self) -> None:
        with self._exits, suppress(sqlite3.Error, OSError):
            if self.needs_tending:  # Only the last connection to close removes the log.
                self._erase_log()

    def _erase_log(self) -> None:
        """`secure_delete` clears the database's pages, but the log still has their earlier versions.

        The first commit after a whole checkpoint starts the log again, and cuts it to the size limit.
        """
        _checkpoint(self._db, self._path)
        self._db.execute("PRAGMA journal_size_limit = 0")
        try:
            with _transaction(self._db):
                self._db.execute(f"PRAGMA application_id = {schema.APPLICATION_ID}")  # writes one page
        finally:
            self._db.execute(f"PRAGMA journal_size_limit = {LOG_SIZE}")
        # A reader, or another's commit, may have come between.
        self.needs_tending = os.path.getsize(self._log) > 2 * _pragma(self._db, "page_size")

    def _check_files(self) -> None:
        """SQLite would go on committing to a file that a tool's `git clean` has removed."""
        for name, opened in self._files.items():
            if not os.path.samestat(os.stat(name), opened):
                raise JournalError(f"{name} was replaced while the journal was open")


def _create_or_check(path: Path) -> None:
    """Leave at `path` a sound journal or a blank file, which only its owner can read."""
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    with _reading(path) as db:
        schema.check_tables(db)
        verdict = _pragma(db, "quick_check(1)")
        if verdict != "ok":
            raise DamageError(verdict.splitlines()[-1])
    # SQLite would open it to read, and leave side files that stay read-only once it has been put right.
    if not os.access(path, os.W_OK):
        raise JournalError(f"{path} cannot be used: it is read-only")
    # SQLite gives the side files that it creates later the mode of the main one.
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            if os.stat(f"{path}{suffix}").st_mode & 0o077:
                os.chmod(f"{path}{suffix}", 0o600)


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One consistent view of a journal, or of a blank file."""
    with ExitStack() as stack:
        with blaming(str(path)):
            if not stat.S_ISREG(path.stat().st_mode):
                raise JournalError(f"{path} is not a journal: it is not a regular file")
            db = stack.enter_context(closing(_connect(path, _harmless_mode(path))))
            db.execute("BEGIN")
            _check_identity(db, path)
        yield db


@contextmanager
def _transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def _checkpoint(db: sqlite3.Connection, path: Path) -> None:
    """Copy the write-ahead log into the database, while no process can write.

    Before 3.51.3, SQLite may lose commits if a write resets the log just as a checkpoint starts. Its own
    checkpoints take no write lock, or go on without it if it is busy. And a connection that holds that lock
    may not checkpoint, so this takes a second one.
    """
    with _transaction(db), closing(_connect(path, "mode=rw")) as other:
        other.executescript(_FOR_WRITING)
        other.execute("PRAGMA wal_checkpoint(PASSIVE)")


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, timeout=BUSY_TIMEOUT, isolation_level=None)


def _harmless_mode(path: Path) -> str:
    """No one mode leaves every file as it was.

    A read-write connection folds a log or a rollback file into the database. A read-only one creates a log
    where there was none, and cannot remove it again. An immutable one does not notice a writer.
    """
    if os.path.exists(f"{path}-wal"):
        return "mode=ro"
    if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK) and not os.path.exists(f"{path}-journal"):
        return "mode=rw"
    return "immutable=1"


def _pragma(db: sqlite3.Connection, name: str) -> Any:
    return db.execute(f"PRAGMA {name}").fetchone()[0]


def _check_identity(db: sqlite3.Connection, path: Path) -> None:
    try:
        # Nothing was ever stored in an empty file, or in one whose creator was killed.
        blank = not any(_pragma(db, name) for name in ("application_id", "user_version", "schema_version"))
    except sqlite3.DatabaseError as error:
        if "not a database" in str(error):
            raise JournalError(f"{path} is not a journal: it is not an SQLite database") from error
        raise
    # SQLite pads a short file with zeros. Only a log can make good what is missing.
    if path.stat().st_size % 512 and not _has_log(path):
        raise DamageError("it ends in the middle of a page")
    if blank:
        return
    if _pragma(db, "application_id") != schema.APPLICATION_ID:
        raise JournalError(f"{path} is not a journal: it is another program's SQLite database")
    check_version(str(path), schema.version_of(db))


def _has_log(path: Path) -> bool:
    try:
        return os.path.getsize(f"{path}-wal") > 0
    except FileNotFoundError:
        return False
