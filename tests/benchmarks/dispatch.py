"""The time of one call (JSON arguments, validation, a deadline, an empty tool), and its memory."""

import asyncio
import gc
import logging
import os
import statistics
import time
import tracemalloc
from contextlib import asynccontextmanager, suppress

import psutil
import pydantic
import trio
from trio.testing import wait_all_tasks_blocked
from typing_extensions import TypedDict

from tests.benchmarks import floor
from tests.benchmarks.figures import Figure
from trio_tools import Call, Context, tool
from trio_tools.testing import open_test_session

os.environ.update(OPENAI_AGENTS_DISABLE_TRACING="1", PYDANTIC_AI_NO_BANNER="1")
GOOD, BAD, TIMEOUT = '{"a": 1, "b": "x"}', '{"a": "no", "b": "x"}', 60.0
ROUNDS, SAMPLES = 7, 3000
runs = 0


async def noop(a: int, b: str) -> str:
    """Do nothing."""
    global runs
    runs += 1
    return "ok"


async def with_context(ctx: Context, a: int, b: str) -> str:
    """Do nothing, with a nursery at hand."""
    global runs
    runs += 1
    return "ok"


@asynccontextmanager
async def ours(fn):
    async with open_test_session(tool(fn, name="noop", timeout=TIMEOUT)) as session:
        yield lambda arguments: session.call("noop", arguments)


@asynccontextmanager
async def the_floor():
    """With validation, which the peers do too."""

    async def call(arguments):
        await floor.call(tasks, noop, validate(arguments), [])

    validate = pydantic.TypeAdapter(TypedDict("Arguments", {"a": int, "b": str})).validator.validate_json
    async with trio.open_nursery() as tasks:
        yield call


@asynccontextmanager
async def pydantic_ai():
    from pydantic_ai import FunctionToolset, RunContext, RunUsage, Tool
    from pydantic_ai.messages import ToolCallPart
    from pydantic_ai.models.test import TestModel
    from pydantic_ai.tool_manager import ToolManager

    context = RunContext(deps=None, model=TestModel(), usage=RunUsage())
    manager = await ToolManager(FunctionToolset([Tool(noop, timeout=TIMEOUT)])).for_run_step(context)
    yield lambda arguments: manager.handle_call(ToolCallPart("noop", arguments, "c"))


@asynccontextmanager
async def openai_agents():
    import agents
    from agents.tool import invoke_function_tool
    from agents.tool_context import ToolContext

    function_tool = agents.function_tool(noop, timeout=TIMEOUT)

    def call(arguments):
        context = ToolContext(None, tool_name="noop", tool_call_id="c", tool_arguments=arguments)
        return invoke_function_tool(function_tool=function_tool, context=context, arguments=arguments)

    yield call


async def microseconds(path):
    async with path as call:
        before, samples = runs, []
        with suppress(Exception):
            await call(BAD)
        assert runs == before, "bad arguments reached the tool"
        gc.collect()
        for _ in range(SAMPLES):
            start = time.perf_counter()
            await call(GOOD)
            samples.append(time.perf_counter() - start)
        assert runs == before + SAMPLES, "the tool did not run"
    return statistics.median(samples) * 1e6


async def kilobytes_in_flight(count):
    arrived, release = 0, trio.Event()

    async def wait(ctx: Context):
        nonlocal arrived
        arrived += 1
        await release.wait()

    async with open_test_session(wait, max_concurrency=count) as session, session.turn() as turn:
        before = psutil.Process().memory_info().rss
        for index in range(count):
            turn.start(Call(str(index), "wait"))
        await wait_all_tasks_blocked()
        assert arrived == count
        grown = psutil.Process().memory_info().rss - before
        release.set()
        assert all(result.ok for result in await turn.wait())
    return grown / count / 1000


async def kilobytes_kept(count):
    async with ours(with_context) as call:
        tracemalloc.start()
        for _ in range(1000):
            await call(GOOD)
        before = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        for _ in range(count):
            await call(GOOD)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return (peak - before) / 1000


def measure():
    # First, while the heap has no freed memory that the calls could reuse unseen.
    yield Figure("Memory per call, 10,000 in flight", trio.run(kilobytes_in_flight, 10_000), "KB", at_most=15)
    yield Figure(
        "Peak growth over 100,000 calls in a row", trio.run(kilobytes_kept, 100_000), "KB", at_most=1000
    )
    logging.disable(logging.CRITICAL)  # the peers log the bad arguments
    paths = {
        "plain": lambda: trio.run(microseconds, ours(noop)),
        "context": lambda: trio.run(microseconds, ours(with_context)),
        "floor": lambda: trio.run(microseconds, the_floor()),
        "pydantic-ai": lambda: asyncio.run(microseconds(pydantic_ai())),
        "openai-agents": lambda: asyncio.run(microseconds(openai_agents())),
    }
    rounds = [{name: run() for name, run in paths.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in paths}
    faster, slower = sorted(("pydantic-ai", "openai-agents"), key=times.get)
    yield Figure("One call", times["plain"], "µs", faster, times[faster], at_most=1)
    yield Figure("One call: the floor", times["floor"], "µs", faster, times[faster])
    yield Figure("One call", times["plain"], "µs", slower, times[slower], at_most=1)
    yield Figure(
        "One call of a tool that takes a Context", times["context"], "µs", faster, times[faster], at_most=1
    )
