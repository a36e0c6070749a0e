"""The time to reopen a very long session from an SQLite journal."""

import statistics
import tempfile
import time
from pathlib import Path

import trio

from tests.benchmarks.figures import Figure
from trio_tools import Call, open_runtime
from trio_tools.agent import run_agent
from trio_tools.journal import Journal
from trio_tools.testing import ScriptedModel

ROUNDS = 3
LONG_SESSION = 100_000


async def add(a: int, b: int) -> int:
    return a + b


async def make_calls(path):
    """With no message after them, every one of these is recovered."""
    batch = [Call(f"c{a}", "add", {"a": a, "b": 1}) for a in range(1000)]
    async with (
        open_runtime([add], journal=Journal(path)) as runtime,
        runtime.open_session("long", max_concurrency=len(batch)) as session,
    ):
        for _ in range(LONG_SESSION // len(batch)):
            await session.run(batch)


async def add_messages(path):
    """The most messages that so many calls can have: a copy of a real reply and result for each."""
    async with open_runtime([add], journal=Journal(path)) as runtime:
        async with runtime.open_session() as session:
            await run_agent(session, ScriptedModel([Call("c", "add", {"a": 1, "b": 2}), "Done."]), "Add.")
            step = session.log.messages[1:3]
        async with runtime.open_session("long") as session:
            for message in step * LONG_SESSION:
                session.log.add_message(message)


async def reopen(path, recovered, messages):
    """From a closed file, so the check of the whole file for damage counts too."""
    start = time.perf_counter()
    async with open_runtime([add], journal=Journal(path)) as runtime, runtime.open_session("long") as session:
        seconds = time.perf_counter() - start
        assert (len(session.log.recovered), len(session.log.messages)) == (recovered, messages)
        assert not recovered or session.log.recovered[-1].value == 1000
    return seconds


def time_to_reopen(path, *, recovered=0, messages=0):
    return statistics.median(trio.run(reopen, path, recovered, messages) for _ in range(ROUNDS))


def measure():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "long.db")
        trio.run(make_calls, path)
        yield Figure("Reopening 100,000 calls", time_to_reopen(path, recovered=LONG_SESSION), "s")
        trio.run(add_messages, path)
        seconds = time_to_reopen(path, messages=2 * LONG_SESSION)
        yield Figure("Reopening 100,000 calls and 200,000 messages", seconds, "s")
