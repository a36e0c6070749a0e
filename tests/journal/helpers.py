"""Shared by the journal's tests."""

import itertools
import math
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from tests.support.processes import ROOT
from trio_tools import Session, open_runtime
from trio_tools.journal import Journal, StoredCall, read_journal
from trio_tools.results import Event, Question, Result, Status

_KEYS = itertools.count()


async def add(a: int, b: int) -> int:
    return a + b


@asynccontextmanager
async def journalled(path: Path, *tools, id: str = "s", **options) -> AsyncIterator[Session]:
    async with (
        open_runtime([add, *tools], journal=Journal(path), **options) as runtime,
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


def stored_calls(path: Path, id: str = "s") -> list[StoredCall]:
    with read_journal(path) as view:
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


@contextmanager
def host(scenario: str, *arguments: object) -> Iterator[subprocess.Popen]:
    """Run a scenario of `hosts.py` until it says that it is ready, and SIGKILL it on the way out."""
    command = [sys.executable, "-m", "tests.journal.hosts", scenario, *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
