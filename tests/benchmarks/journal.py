"""Journalled calls a second, and the time to reopen a long session.

The file is in the temporary folder: point TMPDIR at a real disk if that one is in memory.
"""

import statistics
import tempfile
import time
from pathlib import Path

import trio

from tests.benchmarks.figures import Figure
from trio_tools.agent import run_agent
from trio_tools.journal import Journal, read_journal
from trio_tools.runtime import Call, open_runtime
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


async def fill(path):
    """Two long sessions: bare calls, all of which are recovered, and a conversation of 100 steps."""
    batch = [Call(f"c{a}", "add", {"a": a, "b": 1}) for a in range(1000)]
    steps = LONG_SESSION // len(batch)
    async with open_runtime([add], journal=Journal(path)) as runtime:
        async with runtime.open_session("calls", max_concurrency=len(batch)) as session:
            for _ in range(steps):
                await session.run(batch)
        async with runtime.open_session("conversation", max_concurrency=len(batch)) as session:
            model = ScriptedModel([*[batch] * steps, "Done."])
            assert (await run_agent(session, model, "Add.", max_steps=steps + 1)).ok


async def reopen(path, id):
    """From a closed file, so the check of the whole file for damage counts too."""
    start = time.perf_counter()
    async with open_runtime([add], journal=Journal(path)) as runtime, runtime.open_session(id) as session:
        seconds = time.perf_counter() - start
        if id == "calls":
            assert (len(session.log.recovered), session.log.recovered[-1].value) == (LONG_SESSION, 1000)
        else:
            assert sum(len(record["messages"]) for record in session.log.messages) > LONG_SESSION
    return seconds


def measure():
    with tempfile.TemporaryDirectory() as folder:
        rates = [trio.run(call_rate, Path(folder, f"many{n}.db"), 100, 100) for n in range(ROUNDS)]
        yield Figure("journalled calls, 100 sessions", statistics.median(rates), "calls/s", at_least=5000)
        rates = [trio.run(call_rate, Path(folder, f"one{n}.db"), 1, 300) for n in range(ROUNDS)]
        yield Figure("journalled calls, one at a time", statistics.median(rates), "calls/s")
        path = Path(folder, "long.db")
        trio.run(fill, path)
        for id, name in (
            ("calls", "100,000 bare calls"),
            ("conversation", "a conversation of 100,000 calls"),
        ):
            seconds = statistics.median(trio.run(reopen, path, id) for _ in range(ROUNDS))
            yield Figure(f"reopening {name}", seconds, "s", at_most=1)
