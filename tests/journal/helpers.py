"""Shared by the journal's tests."""

import itertools
import math
import sqlite3
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from tests.support.waiting import block_until
from trio_tools import Session, open_runtime
from trio_tools.journal import Journal, StoredCall, read_journal
from trio_tools.results import Event, Question, Result, Status

TABLES = ("sessions", "messages", "calls", "questions", "parked")
_KEYS = itertools.count()


async def add(a: int, b: int) -> int:
    return a + b


@asynccontextmanager
async def journalled(place, *tools, id: str = "s", **options) -> AsyncIterator[Session]:
    async with (
        open_runtime([add, *tools], journal=Journal(place), **options) as runtime,
        runtime.open_session(id) as session,
    ):
        yield session


class Calls:
    """Tells a session's log of calls, as a runtime would. A call is known by its key."""

    def __init__(self, journal, log):
        self.journal = journal
        self.log = log

    def queue(self, name, *, parent=None, arguments=None, resume=None):
        key = next(_KEYS)
        if resume is not None:
            self.log.resume(key, resume)
        self.log.record(Event("queued", "s", "c", None, key, parent, name, 0, arguments=arguments))
        return key

    def start(self, name, **options):
        key = self.queue(name, **options)
        self._record("started", key)
        return key

    def ask(self, key, id, *, content="May I?", arguments=None, expires=math.inf):
        question = Question(id, "s", "c", "refund", arguments, content, expires)
        self.log.ask(key, question)
        return question

    def park(self, key, state):
        self.log.park(key, state)
        self._record("parked", key)

    def finish(self, key, value):
        self._record("finished", key, result=Result("c", "", Status.OK, value, value))

    def _record(self, kind, key, **fields):
        self.log.record(Event(kind, "s", "c", None, key, None, "", 0, **fields))


@asynccontextmanager
async def opened(place, id="s"):
    async with Journal(place) as journal, journal.open_session(id) as log:
        yield Calls(journal, log)


async def enter(place) -> None:
    async with Journal(place):
        pass


def stored_calls(place, id: str = "s") -> list[StoredCall]:
    with read_journal(place) as view:
        return view.calls(id)


def walk(calls) -> Iterator[StoredCall]:
    for call in calls:
        yield call
        yield from walk(call.calls)


def contents(folder: Path) -> dict[str, tuple[bytes, int]]:
    """Every file's bytes and mode. `-shm` is SQLite's scratch index, which any reader updates."""
    return {
        file.name: (b"" if file.name.endswith("-shm") else file.read_bytes(), file.stat().st_mode)
        for file in folder.iterdir()
    }


def lines(file: Path) -> list[str]:
    return file.read_text().splitlines() if file.exists() else []


def stored_bytes(place) -> bytes:
    """All that a closed journal holds."""
    if isinstance(place, Path):
        return b"".join(file.read_bytes() for file in place.parent.glob(f"{place.name}*"))
    return repr([run_sql(place, f"SELECT * FROM {table}") for table in TABLES]).encode()


def run_sql(place, sql: str) -> list:
    with closing(connect(place)) as db:
        cursor = db.execute(sql)
        return cursor.fetchall() if cursor.description else []


def connect(place):
    if isinstance(place, Path):
        return sqlite3.connect(place, isolation_level=None, timeout=30)
    import psycopg

    return psycopg.connect(place, autocommit=True)


@contextmanager
def write_lock(place):
    with closing(connect(place)) as other:
        other.execute("BEGIN IMMEDIATE" if isinstance(place, Path) else "BEGIN; LOCK sessions IN SHARE MODE")
        yield


def wait_until_free(place) -> None:
    """A server notices that a host has died a moment after the kernel does."""

    def is_free():
        with read_journal(place) as view:
            return not any(each.held_by for each in view.sessions())

    block_until(is_free)
