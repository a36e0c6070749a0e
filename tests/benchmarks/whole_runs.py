"""Whole agent runs that hold one program, beside pydantic-ai with its code mode (pydantic-ai-harness).

The model is scripted. Both sides validate each call and give it a deadline. CPU counts the sandboxes too.
"""

import asyncio
import contextlib
import time

import psutil
import pydantic_ai
import pydantic_ai_harness
import trio
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from tests.benchmarks.figures import Figure
from trio_tools import Call, CodeMode, open_runtime, run_agent, tool
from trio_tools.testing import ScriptedModel

ROUNDS = 2
RUNS = 15
THINKING = 0.05  # a model's pause, in which either side may prepare a sandbox
PROGRAMS = {
    "three calls": ("[await tools.double(n=1), await tools.double(n=2), await tools.double(n=3)][-1]", "6"),
    "100 sequential calls": (
        "total = 0\nfor i in range(100):\n    total += await tools.double(n=i)\ntotal",
        "9900",
    ),
    "100 gathered calls": (
        "import asyncio\nsum(await asyncio.gather(*[tools.double(n=i) for i in range(100)]))",
        "9900",
    ),
}


async def double(n: int) -> int:
    """Double a number."""
    return 2 * n


def cpu_seconds():
    """Of this process and all that it has started, whose times come in ticks of 10 ms."""
    total = time.process_time() + sum(psutil.Process().cpu_times()[2:4])
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


async def time_runs(run, sleep, answer):
    """Milliseconds: the best wall time, and the mean CPU."""
    await run()
    await sleep(THINKING)
    walls = []
    cpu = cpu_seconds()
    for _ in range(RUNS):
        started = time.perf_counter()
        assert await run() == answer
        walls.append(time.perf_counter() - started)
        await sleep(THINKING)
    return 1000 * min(walls), 1000 * (cpu_seconds() - cpu) / RUNS


async def ours(code, answer):
    async def run():
        script = [Call("c", "execute", {"code": code}), lambda request: request.messages[-1]["content"]]
        async with runtime.open_session() as session:
            return (await run_agent(session, ScriptedModel(script), "go")).text

    async with open_runtime([tool(double, timeout=60), CodeMode()]) as runtime:
        return await time_runs(run, trio.sleep, answer)


async def theirs(code, answer):
    async def respond(messages, info):
        if len(messages) == 1:
            part = ToolCallPart("run_code", {"code": code.replace("tools.", "")})
        else:
            part = TextPart(str(messages[-1].parts[0].content))
        return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))

    async def run():
        return (await agent.run("go")).output

    options = {
        "tools": [pydantic_ai.Tool(double, timeout=60)],
        "capabilities": [pydantic_ai_harness.CodeMode()],
    }
    async with pydantic_ai.Agent(FunctionModel(respond), **options) as agent:
        return await time_runs(run, asyncio.sleep, answer)


def measure():
    for name, program in PROGRAMS.items():
        rounds = [(*trio.run(ours, *program), *asyncio.run(theirs(*program))) for _ in range(ROUNDS)]
        wall, cpu, their_wall, their_cpu = map(min, zip(*rounds, strict=True))
        yield Figure(f"A run with {name}", wall, "ms", "pydantic-ai", their_wall)
        yield Figure(f"A run with {name}, CPU", cpu, "ms", "pydantic-ai", their_cpu)
