"""Shared by the journal's tests."""

import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from trio_tools import Session, open_runtime
from trio_tools.journal import Journal, StoredCall, read_journal

ROOT = Path(__file__).parents[2]


async def add(a: int, b: int) -> int:
    return a + b


@asynccontextmanager
async def journalled(path: Path, *tools, id: str = "s", **options) -> AsyncIterator[Session]:
    async with (
        open_runtime([add, *tools], journal=Journal(path), **options) as runtime,
        runtime.open_session(id) as session,
    ):
        yield session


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
