"""The tables of an SQLite journal, as the steps that lead from each format to the next."""

import sqlite3
from contextlib import closing

from .errors import DamageError

APPLICATION_ID = int.from_bytes(b"TrTl", "big")

_FORMAT_1 = [
    f"PRAGMA application_id = {APPLICATION_ID}",
    """CREATE TABLE sessions (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    agent TEXT,
    parent_id TEXT,
    created REAL NOT NULL,
    holder TEXT
)""",
    """CREATE TABLE messages (
    session INTEGER NOT NULL,
    number INTEGER NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (session, number)
)""",
    """CREATE TABLE calls (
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
    """CREATE INDEX nested_calls ON calls (parent_session, parent_number)
    WHERE parent_session IS NOT NULL""",
]
# We remove a call's questions and state before it ends. A process that opened the file before it was
# upgraded knows of neither, and would take a parked call for one that a crash had cut short.
_KEEP_WAITING = """(
    EXISTS (SELECT 1 FROM parked WHERE session = old.session AND number = old.number)
    OR EXISTS (SELECT 1 FROM questions WHERE session = old.session AND number = old.number)
) BEGIN SELECT RAISE(ABORT, 'this session has a call that waits: upgrade trio_tools'); END"""
_FORMAT_2 = [
    "ALTER TABLE sessions ADD COLUMN used REAL",
    # Format 1 does not say when a message was added, so any session may have been used just now.
    "UPDATE sessions SET used = strftime('%s', 'now')",
    "CREATE INDEX child_sessions ON sessions (parent_id) WHERE parent_id IS NOT NULL",
    """CREATE TABLE parked (
    session INTEGER NOT NULL,
    number INTEGER NOT NULL,
    state TEXT NOT NULL,
    PRIMARY KEY (session, number)
)""",
    """CREATE TABLE questions (
    id TEXT NOT NULL PRIMARY KEY,
    session INTEGER NOT NULL,
    number INTEGER NOT NULL,
    asked REAL NOT NULL,
    expires REAL NOT NULL,
    body TEXT NOT NULL,
    answer TEXT
)""",
    "CREATE INDEX questions_of_calls ON questions (session, number)",
    "CREATE INDEX answered_questions ON questions (id) WHERE answer IS NOT NULL",
    f"""CREATE TRIGGER ending_a_call BEFORE UPDATE OF status ON calls
    WHEN new.status IS NOT NULL AND {_KEEP_WAITING}""",
    f"CREATE TRIGGER deleting_a_call BEFORE DELETE ON calls WHEN {_KEEP_WAITING}",
]
_STEPS = [_FORMAT_1, _FORMAT_2]


def version_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def upgrade(db: sqlite3.Connection, version: int) -> None:
    """Call it in a transaction, so that a crash leaves the old format whole."""
    for reached in range(version_of(db), version):
        for sql in _STEPS[reached]:
            db.execute(sql)
        db.execute(f"PRAGMA user_version = {reached + 1}")


def stand_in_for_missing_tables(db: sqlite3.Connection) -> None:
    """Let this connection read an earlier format, or a blank file, as it does the present one."""
    db.execute("PRAGMA temp_store = MEMORY")
    for step in _STEPS[version_of(db) :]:
        for sql in step:
            if sql.startswith("CREATE TABLE"):
                db.execute(sql.replace("TABLE", "TEMP TABLE", 1))


def check_tables(db: sqlite3.Connection) -> None:
    with closing(sqlite3.connect(":memory:")) as fresh:
        upgrade(fresh, version_of(db))
        expected = _definitions(fresh)
    found = _definitions(db)
    for name, words in expected.items():
        if found.get(name) != words:
            raise DamageError(f"{name!r} is missing or was altered")


def _definitions(db: sqlite3.Connection) -> dict[str, list[str]]:
    rows = db.execute("SELECT name, sql FROM sqlite_master WHERE sql IS NOT NULL")
    return {name: sql.split() for name, sql in rows}
