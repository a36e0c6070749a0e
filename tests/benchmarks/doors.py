"""Each feature, small and large, from an asyncio host beside a Trio host; and the command line."""

import asyncio
import datetime
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pydantic
import trio

import trio_tools
from tests.benchmarks.figures import Figure
from trio_tools import Agent, Call, CodeMode, Context, Shell, Subagents, aio, tool
from trio_tools.journal import Journal
from trio_tools.mcp import McpServer
from trio_tools.testing import ScriptedModel

ROUNDS = 5


class Parcel(pydantic.BaseModel):
    code: str
    grams: int
    sent: datetime.date
    tags: list[str] = []


async def weigh(parcels: list[Parcel]) -> int:
    return sum(parcel.grams for parcel in parcels)


async def track(count: int = 1) -> list[Parcel]:
    return [Parcel(code=f"P{n}", grams=n, sent=datetime.date(2026, 5, 1 + n % 28)) for n in range(count)]


def label(code: str = "P1") -> str:
    return code.lower()


@tool(isolation="process")
def checksums(count: int) -> list[int]:
    return [n * n % 97 for n in range(count)]


async def narrate(ctx: Context, lines: int) -> None:
    for n in range(lines):
        ctx.write(f"line {n}\n")


async def approve(call, ctx):
    await ctx.ask(call.arguments)


def batch(name, count):
    return [Call(str(n), name) for n in range(count)]


def one(name, **arguments):
    return [Call("c", name, arguments)]


def parcels(count):
    return [{"code": f"P{n}", "grams": n, "sent": "2026-05-01", "tags": ["fragile"]} for n in range(count)]


def program(name, count):
    return one(name, code=f"for n in range({count}): await tools.track()")


# What is done, its small and large size, and the calls that do it.
CALLS = [
    ("async calls in a batch", 1, 1000, lambda n: batch("track", n)),
    ("sync calls in a batch", 1, 1000, lambda n: batch("label", n)),
    ("models in an argument", 1, 20_000, lambda n: one("weigh", parcels=parcels(n))),
    ("models in a value", 1, 20_000, lambda n: one("track", count=n)),
    ("lines written by a tool", 1, 5000, lambda n: one("narrate", lines=n)),
    ("numbers from another process", 1, 500_000, lambda n: one("checksums", count=n)),
    ("calls from a program", 1, 500, lambda n: program("execute", n)),
    ("models into a program", 1, 20_000, lambda n: one("execute", code=f"len(await tools.track({n}))")),
    ("lines from a command", 1, 1_000_000, lambda n: one("shell", command=f"seq {n}")),
    (
        "MCP calls",
        1,
        100,
        lambda n: [Call(str(i), "time.get_current_time", {"timezone": "UTC"}) for i in range(n)],
    ),
    (
        "sub-agents",
        1,
        100,
        lambda n: [Call(str(i), "task", {"agent": "clerk", "prompt": "go"}) for i in range(n)],
    ),
]


async def milliseconds(work, *arguments):
    samples = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        results = await work(*arguments)
        samples.append(1000 * (time.perf_counter() - started))
        assert all(result.ok for result in results), results[0].text
    return statistics.median(samples)


async def time_features(door, folder):
    async def converse(steps):
        model = ScriptedModel(
            [*(Call(str(n), "weigh", {"parcels": parcels(n % 50)}) for n in range(steps)), "done"]
        )
        async with runtime.open_session() as session:
            return [await door.run_agent(session, model, "go", max_steps=steps + 1)]

    async def park_and_resume(count):
        async with runtime.open_session(before=approve, wait=False) as session:
            await session.run(batch("track", count))
            for question in await runtime.questions():
                await runtime.answer(question.id, True)
            return await session.resume()

    async def on_monty(count):
        return await session.run(program("execute", count))

    times = {}
    clerk = Agent("clerk", ScriptedModel(lambda request: "done"), description="Answers.")
    server = McpServer.stdio("time", sys.executable, args=["-m", "mcp_server_time"])
    tools = [
        weigh,
        track,
        label,
        checksums,
        narrate,
        CodeMode(),
        Shell(cwd=folder),
        server,
        Subagents([clerk]),
    ]
    async with door.open_runtime(tools) as runtime, runtime.open_session() as session:
        for name, small, large, make_calls in CALLS:
            for size in (small, large):
                times[name, size] = await milliseconds(session.run, make_calls(size))
    async with (
        door.open_runtime([track, CodeMode(engine="monty")]) as runtime,
        runtime.open_session() as session,
    ):
        for size in (1, 500):
            times["calls from a Monty program", size] = await milliseconds(on_monty, size)
    async with door.open_runtime([track, weigh], journal=Journal(Path(folder, "journal.db"))) as runtime:
        for size in (1, 200):
            times["journalled steps", size] = await milliseconds(converse, size)
            times["questions parked and resumed", size] = await milliseconds(park_and_resume, size)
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
        on_trio = trio.run(time_features, trio_tools, folder)
        on_asyncio = asyncio.run(time_features(aio, folder))
        for name, size in on_trio:
            label = f"From asyncio, {name}: {size:,}"
            yield Figure(label, on_asyncio[name, size], "ms", "from Trio", on_trio[name, size])
        trio_alone = time_command("-c", "import trio")
        yield Figure("`import trio_tools`", time_command("-c", "import trio_tools"), "ms", "Trio", trio_alone)
        for arguments in (
            ["--help"],
            ["run", "-"],
            ["serve", "--code-mode"],
            ["journal", f"{folder}/journal.db"],
        ):
            yield Figure(
                f"`{arguments[0]}`, start to exit", time_command("-m", "trio_tools", *arguments), "ms"
            )
