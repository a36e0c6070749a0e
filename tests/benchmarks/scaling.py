"""Ten times the work, beside the work: through the library, and through the command line."""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import trio
from trio.testing import wait_all_tasks_blocked

from tests.benchmarks.figures import Figure
from trio_tools import Call, CodeMode, Context, move_on_after_stall, tool
from trio_tools.agent import repair
from trio_tools.journal import Journal
from trio_tools.testing import dead_await, open_test_session


@tool
async def echo(value: object = None) -> object:
    return value


def calls(count, name="echo", **options):
    return [Call(str(n), name, **options) for n in range(count)]


async def batch(count, **options):
    async with open_test_session(echo, **options) as session:
        assert all(result.ok for result in await session.run(calls(count)))


async def interrupted_batch(count):
    async def last(ctx: Context):
        await wait_all_tasks_blocked()
        ctx.session.interrupt()

    async with open_test_session(dead_await, last, max_concurrency=10_000) as session:
        results = await session.run([*calls(count - 1, "dead_await"), Call("last", "last")])
    assert {(result.status, result.started) for result in results} == {("interrupted", True)}


async def thread_calls(count):
    async with open_test_session(tool(lambda: 1, name="one")) as session:
        assert sum(result.value for result in await session.run(calls(count, "one"))) == count


async def large_value(count):
    rows = [{"id": n, "text": "é" * 40} for n in range(count)]
    async with open_test_session(tool(lambda: rows, name="rows")) as session:
        assert "omitted" in (await session.call("rows")).text


async def tracked_tasks(count):
    async with move_on_after_stall(0.001) as scope:
        for _ in range(count):
            scope.nursery.start_soon(trio.sleep_forever)
    assert scope.stalled


async def bare_tasks(count):
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(trio.sleep_forever)
        await trio.sleep(0.001)
        nursery.cancel_scope.cancel()


async def program_calls(count):
    code = f"sum(await asyncio.gather(*map(tools.echo, [1] * {count})))"
    async with open_test_session(echo, CodeMode()) as session:
        assert (await session.call("execute", {"code": code})).value == count


async def damaged_history(count):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{"}}
    history = [{"role": "user", "content": "go"}, {"role": "assistant", "tool_calls": [call]}] * count
    assert len(repair(history)) == 3 * count


def command(*arguments, program=None):
    done = subprocess.run(
        [sys.executable, "-m", "trio_tools", *arguments],
        input=program,
        capture_output=True,
        text=True,
        check=True,
    )
    return done.stdout


def run_printing(count):
    assert command("run", "-", program=f"for n in range({count}): print(n)").count("\n") == count


def run_long_source(count):
    assert command("run", "-", program="n = 0\n" + "n += 1\n" * count + "n") == f"{count}\n"


def run_as_json(count):
    program = f"for n in range({count}): await tools.echo(n)"
    assert (
        command("run", "-", "--json", "--tools", f"{__name__}:echo", program=program).count('"echo"') == count
    )


def show_journal(folder, count):
    assert command("journal", f"{folder}/{count}.db", "s").count("echo") >= count


def milliseconds(work, count):
    def once():
        started = time.perf_counter()
        work(count)
        return 1000 * (time.perf_counter() - started)

    return statistics.median(once() for _ in range(3))


def measure():
    with tempfile.TemporaryDirectory() as folder:
        for count in (1000, 10_000):
            trio.run(partial(batch, count, id="s", journal=Journal(Path(folder, f"{count}.db"))))
        for name, work, count in [
            ("calls in one batch", partial(trio.run, batch), 10_000),
            ("running calls interrupted", partial(trio.run, interrupted_batch), 1000),
            ("calls of a sync tool", partial(trio.run, thread_calls), 1000),
            ("rows in one value", partial(trio.run, large_value), 50_000),
            ("stalled tasks under one tracker", partial(trio.run, tracked_tasks), 2000),
            ("gathered calls, with the sandbox's start", partial(trio.run, program_calls), 1000),
            ("damaged calls repaired", partial(trio.run, damaged_history), 2000),
            ("lines printed under `run`", run_printing, 50_000),
            ("lines of source under `run`", run_long_source, 10_000),
            ("calls under `run --json`", run_as_json, 1000),
            ("calls shown by `journal`", partial(show_journal, folder), 1000),
        ]:
            small, large = milliseconds(work, count), milliseconds(work, 10 * count)
            yield Figure(f"{10 * count:,} {name}", large, "ms", "a tenth:", small)
    small, large = (milliseconds(partial(trio.run, bare_tasks), count) for count in (2000, 20_000))
    yield Figure("20,000 tasks cancelled in a bare Trio nursery", large, "ms", "a tenth:", small)
    yield Figure("`run` of a one-line program, start to exit", milliseconds(run_printing, 1), "ms")
