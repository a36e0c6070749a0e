"""Turning a value into data, at the usual size and at ten times that, under a cap on memory.

Each size runs in a process of its own, with a journal, so that its peak memory is its own.
"""

import csv
import dataclasses
import gc
import itertools
import json
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from functools import partial

import pandas as pd
import trio

from tests.benchmarks.figures import Figure
from trio_tools import open_runtime, tool
from trio_tools.journal import Journal

USUAL = 20_000
CAP = 2 * 2**30


@dataclasses.dataclass
class User:
    id: int
    name: str


def cursor(count):
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    numbers = "WITH RECURSIVE n (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n LIMIT ?)"
    return db.execute(f"{numbers} SELECT id, 'user ' || id AS name FROM n", (count,))


VALUES = {
    "dicts": lambda count: [{"id": n, "name": f"user {n}", "tags": ["a", "b"]} for n in range(count)],
    "dataclasses": lambda count: [User(n, f"user {n}") for n in range(count)],
    "a CSV reader": lambda count: {"rows": csv.DictReader(f"{n},user {n}" for n in range(count + 1))},
    "an SQLite cursor": cursor,
    "a DataFrame": lambda count: pd.DataFrame({"id": range(count), "name": map(str, range(count))}),
    "bytes in rows": lambda count: [{"id": n, "key": b"\xff" * 16} for n in range(count)],
}
HUGE = {
    "a string of 100 MB": lambda: "a line of text\n" * 6_666_666,
    "a Series of a million labels": lambda: pd.Series(0, [f"key {n}" for n in range(1_000_000)]),
    "a dict of a million keys": lambda: {f"key {n}": n for n in range(1_000_000)},
}
REFUSED = {
    "an endless generator": lambda count: (f"row {n}" for n in itertools.count()),
    "sublists shared 9 wide and 8 deep": lambda count: [[[[[[[[0] * 9] * 9] * 9] * 9] * 9] * 9] * 9] * 9,
    "an integer of 8,000,000 bits": lambda count: 1 << 8_000_000,
}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


async def call_once(name, count, folder):
    give = tool(lambda: (VALUES | REFUSED)[name](count), name="give")
    async with (
        open_runtime([give], journal=Journal(f"{folder}/journal.db")) as runtime,
        runtime.open_session() as session,
    ):
        started, before = time.process_time(), peak_megabytes()
        result = await session.call("give")
        figures = 1000 * (time.process_time() - started), peak_megabytes() - before
    assert (result.ok, result.warnings) == (name in VALUES, ()), result.text[:500]
    return figures


def in_a_process(name, count):
    command = [sys.executable, "-m", "tests.benchmarks.values", name, str(count)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


class LongestTick(trio.abc.Instrument):
    seconds = 0.0

    def after_io_wait(self, timeout):
        self.began = time.thread_time()

    def before_io_wait(self, timeout):
        self.seconds = max(self.seconds, time.thread_time() - self.began)


async def milliseconds_held(value):
    async def give():
        return value

    async with open_runtime([give]) as runtime, runtime.open_session() as session:
        gc.collect()
        trio.lowlevel.add_instrument(tick := LongestTick())
        tick.after_io_wait(0)
        assert (await session.call("give")).ok
        await trio.lowlevel.checkpoint()
    return 1000 * tick.seconds


def longest_holds():
    values = {f"200,000 rows as {name}": partial(make, 10 * USUAL) for name, make in VALUES.items()} | HUGE
    for name, make in values.items():
        held = trio.run(milliseconds_held, make())
        yield Figure(f"{name}: longest hold of the loop", held, "ms", at_most=100)


def measure():
    for name in VALUES:
        (cpu, memory), (cpu_10, memory_10) = (in_a_process(name, count) for count in (USUAL, 10 * USUAL))
        yield Figure(f"200,000 rows as {name}: CPU", cpu_10, "ms", "20,000 rows", cpu, at_most=15)
        yield Figure(f"200,000 rows as {name}: memory", memory_10, "MB", "20,000 rows", max(memory, 1))
    for name in REFUSED:
        cpu, memory = in_a_process(name, 0)
        yield Figure(f"refusing {name}: CPU", cpu, "ms")
        yield Figure(f"refusing {name}: memory", memory, "MB")
    yield from longest_holds()  # last: a child's peak memory starts at this process's


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(trio.run(call_once, sys.argv[1], int(sys.argv[2]), folder)))
