"""What 10,000 parked calls hold, and how long it takes to park and resume them."""

import tempfile
import time

import psutil
import trio

from tests.benchmarks.figures import Figure
from trio_tools import Call, open_runtime
from trio_tools.journal import Journal


async def refund(amount: int) -> int:
    return amount


async def approve(call, ctx):
    await ctx.ask({"refund": call.arguments})


def holdings():
    process = psutil.Process()
    return {
        "tasks": trio.lowlevel.current_statistics().tasks_living,
        "processes": len(process.children(recursive=True)),
        "descriptors": process.num_fds(),
    }


async def park(count, path):
    calls = [Call(str(n), "refund", {"amount": n}) for n in range(count)]
    async with (
        open_runtime([refund], before=approve, journal=Journal(path)) as runtime,
        runtime.open_session("s", wait=False) as session,
    ):
        before, start = holdings(), time.process_time()
        results = await session.run(calls)
        parking = time.process_time() - start
        assert [result.status for result in results] == ["waiting"] * count
        held = {name: number - before[name] for name, number in holdings().items()}
        async with trio.open_nursery() as nursery:
            for question in await runtime.questions():
                nursery.start_soon(runtime.answer, question.id, True)
    async with open_runtime([refund], before=approve, journal=Journal(path)) as runtime:
        start = time.process_time()
        async with runtime.open_session("s", wait=False) as session:
            assert [result.value for result in await session.resume()] == list(range(count))
        return held, parking, time.process_time() - start


def measure():
    for count in (1000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            held, parking, resuming = trio.run(park, count, f"{folder}/journal.db")
        yield Figure(f"Parking one of {count:,} calls, CPU", parking / count * 1e6, "µs")
        yield Figure(f"Resuming one of {count:,} calls, CPU", resuming / count * 1e6, "µs")
    for name, number in held.items():
        yield Figure(f"{count:,} parked calls hold", number, name)
