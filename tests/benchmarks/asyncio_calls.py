"""What crossing between Trio and asyncio adds to one call of an empty tool."""

import asyncio
import statistics
from contextlib import asynccontextmanager

import trio

from tests.benchmarks import dispatch
from tests.benchmarks.dispatch import ROUNDS, TIMEOUT, microseconds, noop, ours
from tests.benchmarks.figures import Figure
from trio_tools import aio, tool


def sync_noop(a: int, b: str) -> str:
    """Do nothing, in a thread."""
    dispatch.runs += 1
    return "ok"


@asynccontextmanager
async def from_asyncio():
    async with (
        aio.open_runtime([tool(noop, timeout=TIMEOUT)]) as runtime,
        runtime.open_session() as session,
    ):
        yield lambda arguments: session.call("noop", arguments)


def measure():
    paths = {
        "trio": lambda: trio.run(microseconds, ours(noop)),
        "sync": lambda: trio.run(microseconds, ours(sync_noop)),
        "on_asyncio": lambda: trio.run(microseconds, ours(aio.on_asyncio(noop))),
        "host": lambda: asyncio.run(microseconds(from_asyncio())),
    }
    rounds = [{name: run() for name, run in paths.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in paths}
    yield Figure("An asyncio tool, from Trio", times["on_asyncio"], "µs", "a sync tool", times["sync"])
    yield Figure("An asyncio tool, from asyncio", times["host"], "µs", "all in Trio", times["trio"])
