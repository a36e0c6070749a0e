"""The cost of a command, of its output, of interrupting many, and of an isolated call."""

import os
import re
import resource
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
import trio

from tests.benchmarks.figures import Figure
from tests.processes.functions import pid, repeat
from tests.support.processes import CAN_CONFINE, running_in
from tests.support.waiting import until
from trio_tools import Call, Context, Shell, tool
from trio_tools.testing import assert_no_leaks, open_test_session

GIGABYTE = 10**9
FLOOD = f"yes | head -c {GIGABYTE}"
SHELL = "a confined shell" if CAN_CONFINE else "an unconfined shell"
CROWD = 500
CROWDS = {
    "commands": "(echo; exec sleep 300) & wait",
    "daemons that ignore TERM": "trap '' TERM; setsid -f sh -c 'echo; exec sleep 300'; exec sleep 300",
}


async def milliseconds(work) -> float:
    began = time.perf_counter()
    await work()
    return (time.perf_counter() - began) * 1000


async def running_true() -> list[Figure]:
    async with open_test_session(Shell(confine=CAN_CONFINE)) as session:

        async def ours():
            assert (await session.call("shell", {"command": "true"})).value["exit_code"] == 0

        async def bare():
            await trio.run_process(["true"])

        async def bare_shell():
            await trio.run_process(["bash", "-c", "true"], capture_stdout=True)

        rounds = [[await milliseconds(each) for each in (ours, bare, bare_shell)] for _ in range(500)]
    mine, theirs, their_shell = map(statistics.median, zip(*rounds, strict=True))
    return [
        Figure(f"{SHELL} running `true`", mine, "ms", 'trio.run_process(["true"])', theirs),
        Figure("the same, beside a bare shell", mine, "ms", "bash under trio.run_process", their_shell),
        Figure("a runtime's first command", rounds[0][0], "ms"),
    ]


async def plain_flood(ctx: Context) -> None:
    """The same output with no screen and no file, which is how the shell of 0.1.1 read it."""
    await ctx.run_process(["bash", "-c", FLOOD], merge_stderr=True, max_output=1024 * 1024)


async def flood() -> list[Figure]:
    host, received, peak = psutil.Process(), 0, 0

    def on_event(event):
        nonlocal received, peak
        if event.kind == "output":
            received += len(event.text)
        peak = max(peak, host.memory_info().rss)

    async with open_test_session(Shell(confine=CAN_CONFINE), plain_flood, on_event=on_event) as session:
        sizes = []

        async def ours():
            result = await session.call("shell", {"command": FLOOD})
            sizes.append(os.stat(re.search(r"are in (\S+):", result.text)[1]).st_size)

        async def plain():
            (await session.call("plain_flood")).unwrap()

        before = host.memory_info().rss
        rounds = [(await milliseconds(ours), await milliseconds(plain)) for _ in range(3)]
    assert received == 6 * GIGABYTE
    mine, theirs = map(statistics.median, zip(*rounds, strict=True))
    return [
        Figure("host growth during 1 GB of output", (peak - before) / 1e6, "MB"),
        Figure("disk used by 1 GB of output", max(sizes) / 1e6, "MB"),
        Figure("time for 1 GB of output", mine, "ms", "ctx.run_process", theirs),
    ]


async def interrupting(name: str, directory: Path) -> list[Figure]:
    ready = set()

    def on_event(event):
        if event.kind == "output":
            ready.add(event.call_id)

    shell = Shell(cwd=directory, confine=CAN_CONFINE, sequential=False)
    async with (
        assert_no_leaks(),
        open_test_session(shell, on_event=on_event, max_concurrency=CROWD) as session,
    ):
        async with session.turn() as turn:
            for index in range(CROWD):
                turn.start(Call(str(index), "shell", {"command": CROWDS[name]}))
            await until(lambda: len(ready) == CROWD)
            assert len(running_in(directory)) == 2 * CROWD
            began = time.perf_counter()
            session.interrupt()
        seconds = time.perf_counter() - began
        left = len(running_in(directory))
    assert [result.status for result in turn.results] == ["interrupted"] * CROWD
    return [
        Figure(f"processes left by interrupting {CROWD} {name}", left, "processes"),
        Figure(f"time to interrupt {CROWD} {name}", seconds, "s"),
    ]


async def isolated_call(name: str, rounds: int, fn, **arguments) -> Figure:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        async with open_test_session(tool(fn, isolation="process")) as session:

            async def ours():
                (await session.call(fn.__name__, arguments)).unwrap()

            async def executor():
                await trio.to_thread.run_sync(pool.submit(fn, **arguments).result)

            times = [(await milliseconds(ours), await milliseconds(executor)) for _ in range(rounds)]
    mine, theirs = map(statistics.median, zip(*times, strict=True))
    return Figure(name, mine, "ms", "ProcessPoolExecutor", theirs)


async def isolated_calls() -> list[Figure]:
    return [
        await isolated_call("an isolated call in a warm worker", 1000, pid),
        await isolated_call("an isolated call that returns 50 MB", 9, repeat, text="x", times=50_000_000),
    ]


def measure() -> Iterable[Figure]:
    yield from trio.run(flood)
    yield from trio.run(running_true)
    yield from trio.run(isolated_calls)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4 * CROWD), hard))  # A command holds two.
    for name in CROWDS:
        with tempfile.TemporaryDirectory() as directory:
            yield from trio.run(interrupting, name, Path(directory))
