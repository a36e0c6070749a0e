"""Each feature, small and large, from an asyncio host beside a Trio host; and what starting up costs."""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import trio

import trio_tools
from tests.benchmarks.figures import Figure
from trio_tools import Call, CodeMode, Shell, aio
from trio_tools.journal import Journal
from trio_tools.mcp import McpServer
from trio_tools.testing import ScriptedModel

ROUNDS = 7
WORDS = [f"word{n % 977}" for n in range(30_000)]


async def tally(words: list[str]) -> dict[str, int]:
    return {word: len(word) for word in words}


def batch(count):
    return [Call(str(n), "tally", {"words": [str(n)]}) for n in range(count)]


def one(name, **arguments):
    return [Call("c", name, arguments)]


WORK = {
    "a batch of 500 calls": batch(500),
    "a call with 30,000 words": one("tally", words=WORDS),
    "a one-line program": one("execute", code="6 * 7"),
    "a program of 200 calls": one("execute", code="for n in range(200): await tools.tally(words=[str(n)])"),
    "a short command": one("shell", command="echo hello"),
    "a command that prints 7 MB": one("shell", command="seq 1000000"),
    "an MCP call": one("time.get_current_time", timezone="UTC"),
}


async def time_work(door, folder):
    server = McpServer.stdio("time", sys.executable, args=["-m", "mcp_server_time"])
    tools, times = [tally, CodeMode(), Shell(cwd=folder), server], {}

    async def median(work):
        samples = []
        for _ in range(ROUNDS):
            started = time.perf_counter()
            assert all(result.ok for result in await work())
            samples.append(1000 * (time.perf_counter() - started))
        return statistics.median(samples)

    async with door.open_runtime(tools) as runtime, runtime.open_session() as session:
        for name, calls in WORK.items():
            times[name] = await median(lambda calls=calls: session.run(calls))
    async with door.open_runtime([tally], journal=Journal(Path(folder, "journal.db"))) as runtime:

        async def converse():
            async with runtime.open_session() as session:
                return [await door.run_agent(session, ScriptedModel([*batch(20), "done"]), "go")]

        times["a journalled run of 20 steps"] = await median(converse)
    return times


def time_command(*arguments, input=""):
    samples = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        subprocess.run([sys.executable, *arguments], input=input, text=True, capture_output=True, check=True)
        samples.append(1000 * (time.perf_counter() - started))
    return statistics.median(samples)


def measure():
    with tempfile.TemporaryDirectory() as folder:
        on_trio, on_asyncio = trio.run(time_work, trio_tools, folder), asyncio.run(time_work(aio, folder))
    for name in on_trio:
        yield Figure(f"From asyncio: {name}", on_asyncio[name], "ms", "from Trio", on_trio[name])
    trio_alone = time_command("-c", "import trio")
    yield Figure(
        "`import trio_tools`", time_command("-c", "import trio_tools"), "ms", "Trio alone", trio_alone
    )
    yield Figure(
        "`serve --code-mode`, start to exit", time_command("-m", "trio_tools", "serve", "--code-mode"), "ms"
    )
