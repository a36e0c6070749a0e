"""Journalled calls a second, and the time to reopen a long session.

The file is in the temporary folder: point TMPDIR at a real disk if that one is in memory.
"""

import statistics
import tempfile
import time
from pathlib import Path

import trio

from tests.benchmarks.figures import Figure
from trio_tools import Call, open_runtime
from trio_tools.agent import run_agent
from trio_tools.journal import Journal, read_journal
from trio_tools.testing.scripted import ScriptedModel

ROUNDS = 3
LONG_SESSION = 100_000


async def add(a: int, b: int) -> int:
    return a + b


async def call_rate(path, sessions, calls):
    """Each session makes one call at a time, and so waits for two synced commits a call."""

    async def converse(id):
        async with runtime.open_session(id) as session:
            for a in range(calls):
                assert (await session.call("add", {"a": a, "b": 1})).value == a + 1

    async with open_runtime([add], journal=Journal(path)) as runtime:
        start = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for number in range(sessions):
                nursery.start_soon(converse, str(number))
        seconds = time.perf_counter() - start
    with read_journal(path) as view:
        for number in range(sessions):
            assert [call.result.value for call in view.calls(str(number))] == list(range(1, calls + 1))
    return sessions * calls / seconds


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
        rates = [trio.run(call_rate, Path(folder, f"many{n}.db"), 100, 100) for n in range(ROUNDS)]
        yield Figure("journalled calls, 100 sessions", statistics.median(rates), "calls/s", at_least=5000)
        rates = [trio.run(call_rate, Path(folder, f"one{n}.db"), 1, 300) for n in range(ROUNDS)]
        yield Figure("journalled calls, one at a time", statistics.median(rates), "calls/s")
        path = Path(folder, "long.db")
        trio.run(make_calls, path)
        yield Figure("reopening 100,000 calls", time_to_reopen(path, recovered=LONG_SESSION), "s", at_most=1)
        trio.run(add_messages, path)
        seconds = time_to_reopen(path, messages=2 * LONG_SESSION)
        yield Figure("reopening 100,000 calls and 200,000 messages", seconds, "s", at_most=1)
