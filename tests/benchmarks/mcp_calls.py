"""An MCP call through a session, beside the same call from the bare SDK client."""

import statistics
import sys
import time
from functools import partial

import trio
from mcp import Client, StdioServerParameters

from tests.benchmarks.figures import Figure
from tests.mcp.servers import SDK_SERVER
from trio_tools.mcp import McpServer
from trio_tools.testing import open_test_session

ROUNDS = 61
CALLS = 64
PEER = "bare SDK client"


async def one_by_one(call):
    for n in range(CALLS):
        await call(n)


async def all_at_once(call):
    async with trio.open_nursery() as nursery:
        for n in range(CALLS):
            nursery.start_soon(call, n)


async def race(ours, theirs, calls, rounds=ROUNDS):
    """The median milliseconds a call of each, over rounds in which they take turns to go first."""
    times = {ours: [], theirs: []}
    for round_ in range(rounds):
        for work in (ours, theirs) if round_ % 2 else (theirs, ours):
            start = time.perf_counter()
            await work()
            times[work].append((time.perf_counter() - start) * 1000 / calls)
    return statistics.median(times[ours]), statistics.median(times[theirs])


async def compare():
    arguments = [SDK_SERVER, "stdio"]
    async with (
        open_test_session(McpServer.stdio("s", sys.executable, arguments)) as session,
        Client(StdioServerParameters(command=sys.executable, args=arguments)) as client,
    ):

        async def our_add(n):
            assert (await session.call("s.add", {"a": n, "b": 1})).value == n + 1

        async def their_add(n):
            assert (await client.call_tool("add", {"a": n, "b": 1})).structured_content == {"result": n + 1}

        async def our_rows():
            assert len((await session.call("s.diagonal", {"length": 2000})).value) == 2000

        async def their_rows():
            assert (
                len((await client.call_tool("diagonal", {"length": 2000})).structured_content["result"])
                == 2000
            )

        races = {
            "MCP call, one at a time": (partial(one_by_one, our_add), partial(one_by_one, their_add), CALLS),
            f"MCP call, {CALLS} at once": (
                partial(all_at_once, our_add),
                partial(all_at_once, their_add),
                CALLS,
            ),
            "MCP call, 2,000-row result": (our_rows, their_rows, 1),
        }
        figures = []
        for name, entrants in races.items():
            ours, theirs = await race(*entrants)
            figures.append(Figure(name, ours, "ms", PEER, theirs))
        return figures


def measure():
    return trio.run(compare)
