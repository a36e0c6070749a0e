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

ROUNDS = 21
ROUNDS_OF_ROWS = 7  # the SDK's check of their schema takes a hundred times as long as a small call
CALLS = 64
PEER = "bare SDK client"


async def one_by_one(call):
    for n in range(CALLS):
        await call(n)


async def all_at_once(call):
    async with trio.open_nursery() as nursery:
        for n in range(CALLS):
            nursery.start_soon(call, n)


PACES = {"one at a time": one_by_one, f"{CALLS} at once": all_at_once}


async def race(entrants, calls, rounds):
    """The median milliseconds a call of each, over rounds in which their order alternates."""
    times = {work: [] for work in entrants}
    for round_ in range(rounds):
        for work in entrants if round_ % 2 else reversed(entrants):
            start = time.perf_counter()
            await work()
            times[work].append((time.perf_counter() - start) * 1000 / calls)
    return [statistics.median(each) for each in times.values()]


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

        figures = []
        for pace, work in PACES.items():
            ours, theirs = await race([partial(work, our_add), partial(work, their_add)], CALLS, ROUNDS)
            figures.append(Figure(f"MCP call, {pace}", ours, "ms", PEER, theirs))
        ours, theirs = await race([our_rows, their_rows], 1, ROUNDS_OF_ROWS)
        return [*figures, Figure("MCP call, 2,000-row result", ours, "ms", PEER, theirs)]


def measure():
    return trio.run(compare)
