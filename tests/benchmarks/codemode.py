"""Programs under `CodeMode`, with validation and deadlines on, beside pydantic-monty's `AsyncMonty`.

Monty is run at its defaults and with `stream_async_calls`. For calls, its defaults are the peer;
for the other workloads, the faster of the two is the peer.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from typing import NamedTuple

import psutil
import trio
from pydantic_monty import AsyncMonty

from tests.benchmarks import floor
from tests.benchmarks.figures import Figure
from trio_tools.codemode import CodeMode
from trio_tools.testing import open_test_session

ROUNDS = 5
REST = 0.01  # between programs, for either side to get its next worker ready
BACK_TO_BACK = 200
ROWS = [{"id": n, "name": f"user {n}", "score": n * 0.5, "tags": ["a", "b"]} for n in range(20_000)]


async def add(a: int, b: int) -> int:
    return a + b


async def rows() -> list[dict]:
    return ROWS


class Workload(NamedTuple):
    name: str
    code: str
    value: object
    repeats: int = 3


DATA_PROCESSING = """
import json, re
data = [{"id": n, "name": f"user-{n * 7919 % 30000}", "score": n * 31 % 1000} for n in range(30000)]
data = json.loads(json.dumps(data))
data = sorted(data, key=lambda row: (row["score"], row["name"]))
pattern = re.compile(r"-(\\d*7)$")
len([row for row in data if pattern.search(row["name"])])
"""
WORKLOADS = [
    Workload(
        "1,000 sequential calls",
        "total = 0\nfor n in range(1000):\n    total = await tools.add(a=total, b=n)\ntotal",
        499_500,
    ),
    Workload(
        "1,000 gathered calls",
        "import asyncio\nsum(await asyncio.gather(*[tools.add(a=n, b=1) for n in range(1000)]))",
        500_500,
    ),
    Workload("fib(25)", "def fib(n):\n    return n if n < 2 else fib(n - 1) + fib(n - 2)\nfib(25)", 75_025),
    Workload(
        "a 20,000-row result",
        "found = await tools.rows()\n[len(found), found[-1]['id']]",
        [20_000, 19_999],
    ),
    Workload("JSON, sort and regex over 30,000 rows", DATA_PROCESSING, 3000),
    Workload(
        "a top-level loop of 400,000 steps",
        "total = 0\nfor n in range(400000):\n    total += n % 7\ntotal",
        1_199_997,
    ),
    Workload(
        "a three-call program, warm spare",
        "x = await tools.add(a=1, b=2)\ny = await tools.add(a=x, b=3)\nawait tools.add(a=y, b=4)",
        10,
        repeats=20,
    ),
]


async def time_workloads(run, sleep, samples, workloads):
    for workload in workloads:
        for _ in range(workload.repeats):
            await sleep(REST)
            started = time.perf_counter()
            value = await run(workload.code)
            samples[workload.name].append(1000 * (time.perf_counter() - started))
            assert value == workload.value, (workload.name, value)
    started = time.perf_counter()
    for n in range(BACK_TO_BACK):
        assert await run(f"{n} + 1") == n + 1
    samples["rate"].append(BACK_TO_BACK / (time.perf_counter() - started))


async def time_code_mode(samples, workloads=WORKLOADS):
    others = set(psutil.Process().children(recursive=True))
    started = time.perf_counter()
    async with open_test_session(add, rows, CodeMode()) as session:

        async def run(code):
            return (await session.call("execute", {"code": code})).unwrap()

        assert await run("await tools.add(a=1, b=1)") == 2
        samples["cold"].append(1000 * (time.perf_counter() - started))
        await time_workloads(run, trio.sleep, samples, workloads)
        await trio.sleep(0.2)
        (server,) = set(psutil.Process().children()) - others
        samples["memory"].append(max(worker.memory_full_info().uss for worker in server.children()) / 1e6)


async def time_monty(samples, stream_async_calls, workloads=WORKLOADS):
    async with AsyncMonty(stream_async_calls=stream_async_calls) as pool:

        async def run(code):
            async with pool.checkout(limits={"max_suspensions": 100_000}) as session:
                return await session.feed_run(
                    code.replace("tools.", ""), external_lookup={"add": add, "rows": rows}
                )

        assert await run("await tools.add(a=1, b=1)") == 2
        await time_workloads(run, asyncio.sleep, samples, workloads)


def time_floors(samples):
    sequential, gathered, *_, three_calls = WORKLOADS
    for name, code, value, repeats in (sequential, three_calls):
        samples[name] += [floor.time_program(code, add, value, REST) for _ in range(repeats)]
    samples[gathered.name] += [trio.run(floor.time_tasks, add, 1000) for _ in range(gathered.repeats)]


def measure_beside_busy_cores():
    """With an endless loop on every core but one."""
    ours, peer, workloads = defaultdict(list), defaultdict(list), [WORKLOADS[0], WORKLOADS[-1]]
    spinners = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"])
        for _ in range(len(os.sched_getaffinity(0)) - 1)
    ]
    try:
        for _ in range(ROUNDS):
            trio.run(time_code_mode, ours, workloads)
            asyncio.run(time_monty(peer, False, workloads))
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    for name, *_ in workloads:
        times = statistics.median(ours[name]), statistics.median(peer[name])
        yield Figure(f"{name}, with one core free", times[0], "ms", "AsyncMonty", times[1])


def measure():
    ours, plain, streaming, floors = (defaultdict(list) for _ in range(4))
    for _ in range(ROUNDS):
        trio.run(time_code_mode, ours)
        asyncio.run(time_monty(plain, False))
        asyncio.run(time_monty(streaming, True))
        time_floors(floors)
    median = statistics.median
    calls = [workload.name for workload in WORKLOADS[:2]]
    for name, *_ in WORKLOADS:
        peer = median(plain[name]) if name in calls else min(median(plain[name]), median(streaming[name]))
        yield Figure(name, median(ours[name]), "ms", "AsyncMonty", peer)
        if name in calls:
            yield Figure(
                f"{name}, peer streaming", median(ours[name]), "ms", "AsyncMonty", median(streaming[name])
            )
        if name in floors:
            yield Figure(f"{name}: the floor", median(floors[name]), "ms", "AsyncMonty", peer)
    yield from measure_beside_busy_cores()
    rate, peer_rate = median(ours["rate"]), max(median(plain["rate"]), median(streaming["rate"]))
    yield Figure("fresh programs back to back", rate, "/s")
    yield Figure("the same, beside a peer that reuses its process", rate, "/s", "AsyncMonty", peer_rate)
    yield Figure("first result from a cold start", median(ours["cold"]), "ms")
    yield Figure("private memory of an idle worker", median(ours["memory"]), "MB")
