"""The time of one call of a sync tool, which runs in a thread.

To compare with an earlier release, set TRIO_TOOLS_BASELINE to a Python that has it installed. Each side runs
this file in a fresh process, by turns.
"""

import os
import statistics
import subprocess
import sys
import time

import trio

from trio_tools import open_runtime

ROUNDS, SAMPLES = 9, 2000


def noop(a: int, b: str) -> str:
    return "ok"


async def microseconds(call):
    """The median wall time, and the mean processor time of all threads."""
    samples, processor = [], time.process_time()
    for _ in range(SAMPLES):
        start = time.perf_counter()
        value = await call()
        samples.append(time.perf_counter() - start)
        assert value == "ok"
    return statistics.median(samples) * 1e6, (time.process_time() - processor) / SAMPLES * 1e6


async def through_the_runtime():
    async def call():
        return (await session.call("noop", '{"a": 1, "b": "x"}')).value

    async with open_runtime([noop]) as runtime, runtime.open_session() as session:
        return await microseconds(call)


async def in_a_bare_thread():
    return await microseconds(lambda: trio.to_thread.run_sync(noop, 1, "x"))


def measure():
    from tests.benchmarks.figures import Figure  # the baseline has no need of this package

    sides = {"ours": (sys.executable, "runtime"), "a bare trio.to_thread": (sys.executable, "bare")}
    if baseline := os.environ.get("TRIO_TOOLS_BASELINE"):
        sides["the baseline"] = baseline, "runtime"
    rounds = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, (python, path) in sides.items():
            rounds[name].append(
                list(map(float, subprocess.check_output([python, "-I", __file__, path]).split()))
            )
    for index, label in enumerate(["One call of a sync tool", "One call of a sync tool, processor time"]):
        times = {name: statistics.median(each[index] for each in rounds[name]) for name in sides}
        ours = times.pop("ours")
        for name, theirs in times.items():
            yield Figure(label, ours, "µs", name, theirs, at_most=1 if name == "the baseline" else None)


if __name__ == "__main__":
    print(*trio.run(through_the_runtime if sys.argv[1] == "runtime" else in_a_bare_thread))
