"""The time of one call (JSON arguments, validation, a deadline, an empty tool), and its memory.

To compare with an earlier release too, set TRIO_TOOLS_BASELINE to a Python that has it installed.
"""

import asyncio
import gc
import json
import logging
import os
import statistics
import subprocess
import time
import tracemalloc
from contextlib import asynccontextmanager, suppress
from pathlib import Path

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
ROUNDS, SAMPLES = 5, 1500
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


def sync_noop(a: int, b: str) -> str:
    """Do nothing, in a thread."""
    global runs
    runs += 1
    return "ok"


async def empty_hook(subject, ctx):
    pass


@asynccontextmanager
async def ours(fn, stall_after=None, **hooks):
    made = tool(fn, name="noop", timeout=TIMEOUT, stall_after=stall_after)
    async with open_test_session(made, **hooks) as session:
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
async def pydantic_ai(fn=noop):
    from pydantic_ai import FunctionToolset, RunContext, RunUsage, Tool
    from pydantic_ai.messages import ToolCallPart
    from pydantic_ai.models.test import TestModel
    from pydantic_ai.tool_manager import ToolManager

    context = RunContext(deps=None, model=TestModel(), usage=RunUsage())
    toolset = FunctionToolset([Tool(fn, name="noop", timeout=TIMEOUT)])
    manager = await ToolManager(toolset).for_run_step(context)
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
    return (await wall_and_cpu(path))[0]


async def wall_and_cpu(path):
    """In µs: the median wall time, and the mean CPU time of all threads."""
    async with path as call:
        before, samples = runs, []
        with suppress(Exception):
            await call(BAD)
        assert runs == before, "bad arguments reached the tool"
        gc.collect()
        cpu = time.process_time()
        for _ in range(SAMPLES):
            start = time.perf_counter()
            await call(GOOD)
            samples.append(time.perf_counter() - start)
        cpu = time.process_time() - cpu
        assert runs == before + SAMPLES, "the tool did not run"
    return statistics.median(samples) * 1e6, cpu / SAMPLES * 1e6


def time_ours():
    return {
        "plain": trio.run(wall_and_cpu, ours(noop)),
        "context": trio.run(wall_and_cpu, ours(with_context)),
        "sync": trio.run(wall_and_cpu, ours(sync_noop)),
        "stall_after": trio.run(wall_and_cpu, ours(noop, stall_after=30)),
        "hooks": trio.run(wall_and_cpu, ours(noop, before=empty_hook, after=empty_hook)),
    }


def time_baseline(python):
    """This file's `time_ours`, on the release that `python` has installed."""
    root = str(Path(__file__).parents[2])
    code = (
        f"import json, sys, trio_tools; sys.path.insert(0, {root!r}); "
        "from tests.benchmarks.dispatch import time_ours; print(json.dumps(time_ours()))"
    )
    return json.loads(subprocess.check_output([python, "-I", "-c", code]))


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
    yield Figure("Memory per call, 10,000 in flight", trio.run(kilobytes_in_flight, 10_000), "KB")
    yield Figure("Peak growth over 100,000 calls in a row", trio.run(kilobytes_kept, 100_000), "KB")
    logging.disable(logging.CRITICAL)  # the peers log the bad arguments
    baseline = os.environ.get("TRIO_TOOLS_BASELINE")
    rounds = []
    for _ in range(ROUNDS):
        times = time_ours()
        times["floor"] = trio.run(wall_and_cpu, the_floor())
        times["pydantic-ai"] = asyncio.run(wall_and_cpu(pydantic_ai()))
        times["pydantic-ai sync"] = asyncio.run(wall_and_cpu(pydantic_ai(sync_noop)))
        times["openai-agents"] = asyncio.run(wall_and_cpu(openai_agents()))
        if baseline:
            times |= {f"old {name}": each for name, each in time_baseline(baseline).items()}
        rounds.append(times)
    for index, clock in enumerate(["wall", "CPU"]):
        yield from figures(
            {name: statistics.median(each[name][index] for each in rounds) for name in times}, clock
        )


def figures(times, clock):
    for peer in ("pydantic-ai", "openai-agents"):
        yield Figure(f"One call, {clock}", times["plain"], "µs", peer, times[peer])
    yield Figure(f"The floor, {clock}", times["floor"], "µs", "pydantic-ai", times["pydantic-ai"])
    yield Figure(f"With a Context, {clock}", times["context"], "µs", "pydantic-ai", times["pydantic-ai"])
    yield Figure(f"A sync tool, {clock}", times["sync"], "µs", "pydantic-ai", times["pydantic-ai sync"])
    for name, label, count in (("stall_after", "`stall_after`", 1), ("hooks", "A hook", 2)):
        added = (times[name] - times["plain"]) / count
        peer = ()
        if f"old {name}" in times:
            peer = "the baseline", (times[f"old {name}"] - times["old plain"]) / count
        yield Figure(f"{label} adds, {clock}", added, "µs", *peer)
