"""The file: its format, and opening it without harming one that is not ours."""

import os
import sqlite3
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from .errors import DamageError, JournalError, blaming, is_locked

APPLICATION_ID = int.from_bytes(b"TrTl", "big")
FORMAT_VERSION = 1
BUSY_TIMEOUT = 10.0
LOG_SIZE = 4 * 2**20  # past this, the write-ahead log is checkpointed

SCHEMA = {
    "sessions": """CREATE TABLE sessions (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    agent TEXT,
    parent_id TEXT,
    created REAL NOT NULL,
    holder TEXT
)""",
    "messages": """CREATE TABLE messages (
    session INTEGER NOT NULL,
    number INTEGER NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (session, number)
)""",
    "calls": """CREATE TABLE calls (
    session INTEGER NOT NULL,
    number INTEGER NOT NULL,
    parent_session INTEGER,
    parent_number INTEGER,
    messages INTEGER NOT NULL,
    queued REAL NOT NULL,
    started REAL,
    status TEXT,
    call TEXT NOT NULL,
    progress TEXT,
    result TEXT,
    PRIMARY KEY (session, number)
)""",
    "nested_calls": """CREATE INDEX nested_calls ON calls (parent_session, parent_number)
    WHERE parent_session IS NOT NULL""",
}


def locate(path: str | os.PathLike[str]) -> Path:
    """The one name of the file, so that every process looks for its side files in the same place."""
    if os.fspath(path) in ("", ":memory:"):
        raise ValueError(f"a journal needs the path of a file, not {path!r}")
    return Path(os.path.realpath(os.path.expanduser(path)))


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Open the journal at `path`, creating it if there is none."""
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    with reading(path) as db:
        if not is_blank(db):
            _check_structure(db)
    # SQLite would open it to read, and leave side files that stay read-only once it has been put right.
    if not os.access(path, os.W_OK):
        raise JournalError(f"{path} cannot be used: it is read-only")
    _make_private(path)
    with ExitStack() as on_error:
        db = on_error.enter_context(closing(_connect(path, "mode=rw")))
        _use_write_ahead_log(db)
        _sync_fully(db)
        db.execute("PRAGMA secure_delete = ON")
        db.execute("PRAGMA wal_autocheckpoint = 0")  # See `checkpoint`.
        db.execute(f"PRAGMA journal_size_limit = {LOG_SIZE}")
        _create_tables(db)
        on_error.pop_all()
    return db


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """One consistent view of a journal, or of a blank file. It neither blocks a writer nor writes."""
    with ExitStack() as stack:
        with blaming(path):
            if not stat.S_ISREG(path.stat().st_mode):
                raise JournalError(f"{path} is not a journal: it is not a regular file")
            db = stack.enter_context(closing(_connect(path, _harmless_mode(path))))
            db.execute("PRAGMA query_only = ON")
            db.execute("BEGIN")
            _check_identity(db, path)
        yield db


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def checkpoint(db: sqlite3.Connection, path: Path) -> None:
    """Copy the write-ahead log into the database, while no process can write.

    Before 3.51.3, SQLite may lose commits if a write resets the log just as a checkpoint starts. Its own
    checkpoints take no write lock, or go on without it if it is busy. And a connection that holds that lock
    may not checkpoint, so this takes a second one.
    """
    with transaction(db), closing(_connect(path, "mode=rw")) as other:
        _sync_fully(other)
        other.execute("PRAGMA wal_checkpoint(PASSIVE)")


def is_blank(db: sqlite3.Connection) -> bool:
    """Whether nothing was ever stored: an empty file, or one whose creator was killed."""
    return not any(_pragma(db, name) for name in ("application_id", "user_version", "schema_version"))


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True, timeout=BUSY_TIMEOUT, isolation_level=None)


def _sync_fully(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA fullfsync = ON")  # macOS's plain fsync stops at the drive's cache.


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


def _pragma(db: sqlite3.Connection, name: str) -> object:
    return db.execute(f"PRAGMA {name}").fetchone()[0]


def _check_identity(db: sqlite3.Connection, path: Path) -> None:
    try:
        blank = is_blank(db)
    except sqlite3.DatabaseError as error:
        if "not a database" in str(error):
            raise JournalError(f"{path} is not a journal: it is not an SQLite database") from error
        raise
    # SQLite pads a short file with zeros. Only a log can make good what is missing.
    if path.stat().st_size % 512 and not _has_log(path):
        raise DamageError("it ends in the middle of a page")
    if blank:
        return
    if _pragma(db, "application_id") != APPLICATION_ID:
        raise JournalError(f"{path} is not a journal: it is another program's SQLite database")
    version = _pragma(db, "user_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise JournalError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade trio_tools"
        )
    if version != FORMAT_VERSION:
        raise DamageError(f"its format version is {version}")


def _has_log(path: Path) -> bool:
    try:
        return os.path.getsize(f"{path}-wal") > 0
    except FileNotFoundError:
        return False


def _check_structure(db: sqlite3.Connection) -> None:
    found = dict(db.execute("SELECT name, sql FROM sqlite_master"))
    for name, sql in SCHEMA.items():
        if (found.get(name) or "").split() != sql.split():
            raise DamageError(f"{name!r} is missing or was altered")
    if (verdict := _pragma(db, "quick_check(1)")) != "ok":
        raise DamageError(str(verdict).splitlines()[-1])


def _make_private(path: Path) -> None:
    # SQLite gives the side files that it creates later the mode of the main one.
    for suffix in ("", "-wal", "-shm"):
        with suppress(FileNotFoundError):
            if os.stat(f"{path}{suffix}").st_mode & 0o077:
                os.chmod(f"{path}{suffix}", 0o600)


def _use_write_ahead_log(db: sqlite3.Connection) -> None:
    # SQLite does not wait for this lock, and a service's workers all create the file at once.
    deadline = time.monotonic() + BUSY_TIMEOUT
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not is_locked(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _create_tables(db: sqlite3.Connection) -> None:
    with transaction(db):
        if is_blank(db):
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            for sql in SCHEMA.values():
                db.execute(sql)
