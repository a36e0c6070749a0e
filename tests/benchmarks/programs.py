"""What a program's call and a fresh program cost. CPU is the host's, the fork server's and the workers'.

It uses only what 0.2.0 has too, so that it can be run against that release.
"""

import resource
import statistics
import time

import trio

from tests.benchmarks.figures import Figure
from trio_tools import CodeMode, open_runtime, tool

ROUNDS = 5
REST = 0.02  # between programs, for a spare worker to get ready
# Each has its source, how many programs to run, and how many of the thing that is measured each holds.
WORKLOADS = {
    "A program's call, in turn": ("for n in range(1000):\n    await tools.double(n=n)", 3, 1000),
    "A program's call, gathered": (
        "await asyncio.gather(*[tools.double(n=n) for n in range(1000)])",
        4,
        1000,
    ),
    "A fresh program": ("await tools.double(n=1)", 50, 1),
}


async def double(n: int) -> int:
    return 2 * n


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


async def run_programs(code, count):
    """Return the wall time of each."""
    walls = []
    async with (
        open_runtime([tool(double, timeout=60), CodeMode()]) as runtime,
        runtime.open_session() as session,
    ):
        await trio.sleep(REST)
        for _ in range(count):
            started = time.perf_counter()
            (await session.call("execute", {"code": code})).unwrap()
            walls.append(time.perf_counter() - started)
            await trio.sleep(REST)
    return walls


def timed(code, count):
    """A child's CPU is known exactly only once it has been reaped, so this spans a whole runtime."""
    before = cpu_seconds()
    walls = trio.run(run_programs, code, count)
    return cpu_seconds() - before, walls


def measure():
    opening = min(timed("", 0)[0] for _ in range(ROUNDS))
    for name, (code, count, each) in WORKLOADS.items():
        rounds = [timed(code, count) for _ in range(ROUNDS)]
        cpu = (min(cpu for cpu, _ in rounds) - opening) / count
        wall = min(statistics.median(walls) for _, walls in rounds)
        yield Figure(f"{name}, CPU", 1e6 * cpu / each, "µs")
        yield Figure(f"{name}, wall", 1e6 * wall / each, "µs")
