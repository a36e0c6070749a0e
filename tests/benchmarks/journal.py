"""Journalled calls a second on both stores, beside DBOS's steps; and the time to open a session.

The file and the server are in the temporary folder: point TMPDIR at a real disk if that one is in memory.
CPU is this process's, without the server's.
"""

import asyncio
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import trio

from tests.benchmarks.figures import Figure
from tests.journal.helpers import add, journalled, run_sql
from tests.support.postgres import temporary_postgres
from trio_tools import Call, open_runtime
from trio_tools.agent import run_agent
from trio_tools.journal import Journal, read_journal
from trio_tools.testing.scripted import ScriptedModel

ROUNDS = 3
SESSIONS, CALLS = 100, 20
OTHER_SESSIONS = 100_000


@contextmanager
def timing(calls):
    """Yields a list, which gets the calls a second and the µs of CPU a call."""
    figures = []
    cpu, wall = time.process_time(), time.perf_counter()
    yield figures
    figures += calls / (time.perf_counter() - wall), (time.process_time() - cpu) * 1e6 / calls


def median_round(run):
    return sorted(run(round) for round in range(ROUNDS))[ROUNDS // 2]


async def call_rate(place, name, sessions, calls):
    """Each session makes one call at a time, and so waits for two synced commits a call."""

    async def converse(id):
        async with runtime.open_session(id) as session:
            for a in range(calls):
                assert (await session.call("add", {"a": a, "b": 1})).value == a + 1

    ids = [f"{name}-{number}" for number in range(sessions)]
    async with open_runtime([add], journal=Journal(place)) as runtime:
        with timing(sessions * calls) as figures:
            async with trio.open_nursery() as nursery:
                for id in ids:
                    nursery.start_soon(converse, id)
    with read_journal(place) as view:
        for id in ids:
            assert [call.result.value for call in view.calls(id)] == list(range(1, calls + 1))
    return figures


def dbos_rate(url):
    """A workflow for each session, with one synced commit a step. The faster of asyncio and threads."""
    from dbos import DBOS

    @DBOS.step()
    def step(a, b):
        return a + b

    @DBOS.workflow()
    def workflow(calls):
        return [step(a, 1) for a in range(calls)]

    @DBOS.step()
    async def async_step(a, b):
        return a + b

    @DBOS.workflow()
    async def async_workflow(calls):
        return [await async_step(a, 1) for a in range(calls)]

    def in_threads(calls):
        with ThreadPoolExecutor(SESSIONS) as pool, timing(SESSIONS * calls) as figures:
            assert list(pool.map(workflow, [calls] * SESSIONS)) == [list(range(1, calls + 1))] * SESSIONS
        return figures

    async def on_asyncio(calls):
        with timing(SESSIONS * calls) as figures:
            values = await asyncio.gather(*(async_workflow(calls) for _ in range(SESSIONS)))
        assert values == [list(range(1, calls + 1))] * SESSIONS
        return figures

    DBOS(config={"name": "benchmark", "system_database_url": url, "log_level": "ERROR"})
    DBOS.launch()
    try:
        in_threads(1)  # fills its pool of connections
        return max(in_threads(CALLS), asyncio.run(on_asyncio(CALLS)))
    finally:
        DBOS.destroy()


async def store_one_session(place):
    async with journalled(place) as session:
        await run_agent(session, ScriptedModel([Call("c", "add", {"a": 1, "b": 2}), "Done."]), "Add.")


async def times_to_open(*places):
    """Milliseconds to open and close that session, in each journal by turns."""
    async with Journal(places[0]) as first, Journal(places[1]) as second:
        times = {first: [], second: []}
        for journal in [first, second] * 100:
            start = time.perf_counter()
            async with journal.open_session("s") as log:
                assert len(log.messages) == 4
            times[journal].append(time.perf_counter() - start)
    return [statistics.median(each) * 1000 for each in times.values()]


def copy_the_session(place):
    for sql in (
        f"""WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {OTHER_SESSIONS})
            INSERT INTO sessions (id, created, used) SELECT 'other-' || i, 1, 1 FROM n""",
        """INSERT INTO messages SELECT key, number, body FROM sessions, messages
            WHERE id LIKE 'other-%' AND session = 1 AND number = 0""",
        """INSERT INTO calls (session, number, messages, queued, status, call, result)
            SELECT key, number, messages, queued, status, call, result FROM sessions, calls
            WHERE id LIKE 'other-%' AND session = 1""",
    ):
        run_sql(place, sql)


def measure_store(store, place, other_place, peer=None):
    rate, cpu = median_round(lambda round: trio.run(call_rate, place, f"many{round}", SESSIONS, CALLS))
    name = f"{store}: calls in {SESSIONS} sessions"
    if peer is None:
        yield Figure(name, rate, "calls/s")
        yield Figure(f"{name}: CPU", cpu, "µs")
    else:
        yield Figure(name, rate, "calls/s", "DBOS", peer[0])
        yield Figure(f"{name}: CPU", cpu, "µs", "DBOS", peer[1])
    rate, _ = median_round(lambda round: trio.run(call_rate, place, f"one{round}", 1, 100))
    yield Figure(f"{store}: calls in one session", rate, "calls/s")
    for each in (place, other_place):
        trio.run(store_one_session, each)
    copy_the_session(other_place)
    few, crowded = trio.run(times_to_open, place, other_place)
    yield Figure(f"{store}: opening a session among {OTHER_SESSIONS:,}", crowded, "ms", "among 300", few)


def measure():
    with temporary_postgres() as server:
        server.start(fsync=True)
        assert (
            run_sql(server.url, "SHOW fsync") == run_sql(server.url, "SHOW synchronous_commit") == [("on",)]
        )
        yield from measure_store("PostgreSQL", server.new_url(), server.new_url(), dbos_rate(server.url))
    with tempfile.TemporaryDirectory() as folder:
        yield from measure_store("SQLite", Path(folder, "a.db"), Path(folder, "b.db"))
