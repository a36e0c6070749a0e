"""Turning a value into data, at the usual size and at ten times that, under a cap on memory.

`python tests/benchmarks/values.py [PYTHON]` prints CPU and wall time for each form of value. With the
interpreter of another installation, it measures that one beside this.
"""

import csv
import dataclasses
import datetime
import itertools
import json
import resource
import sqlite3
import subprocess
import sys
import time
from decimal import Decimal

import pydantic
import trio

from trio_tools import open_runtime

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


class Account(pydantic.BaseModel):
    id: int
    name: str


class Payment(pydantic.BaseModel):
    id: int
    amount: Decimal


def frame(count):
    import pandas as pd

    return pd.DataFrame({"id": range(count), "name": map(str, range(count))})


VALUES = {
    "dicts": lambda count: [{"id": n, "name": f"user {n}", "tags": ["a", "b"]} for n in range(count)],
    "flat dicts": lambda count: [{"id": n, "name": f"user {n}", "score": n / 7} for n in range(count)],
    "dataclasses": lambda count: [User(n, f"user {n}") for n in range(count)],
    "pydantic models": lambda count: [Account(id=n, name=f"user {n}") for n in range(count)],
    "a CSV reader": lambda count: {"rows": csv.DictReader(f"{n},user {n}" for n in range(count + 1))},
    "an SQLite cursor": cursor,
    "a DataFrame": frame,
    "bytes in rows": lambda count: [{"id": n, "key": b"\xff" * 16} for n in range(count)],
    "decimals in rows": lambda count: [{"day": datetime.date.min, "sum": Decimal(n)} for n in range(count)],
    "decimals in models": lambda count: [Payment(id=n, amount=n) for n in range(count)],
}
REFUSED = {
    "an endless generator": lambda count: (f"row {n}" for n in itertools.count()),
    "sublists shared 9 wide and 8 deep": lambda count: [[[[[[[[0] * 9] * 9] * 9] * 9] * 9] * 9] * 9] * 9,
    "an integer of 8,000,000 bits": lambda count: 1 << 8_000_000,
}


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


async def call_once(name, count):
    """An async tool returns a value that is ready, and the model's text is read."""
    value = (VALUES | REFUSED)[name](count)

    async def give():
        return value

    async with open_runtime([give]) as runtime, runtime.open_session() as session:
        cpu, wall, memory = time.process_time(), time.perf_counter(), peak_megabytes()
        result = await session.call("give")
        text = result.text
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    assert (result.ok, result.warnings) == (name in VALUES, ()), text[:500]
    return 1000 * cpu, 1000 * wall, peak_megabytes() - memory


def in_a_process(name, counts, python=sys.executable):
    """So that its peak memory is its own. Gives CPU, wall time and memory for each count."""
    command = [python, "-IB", __file__, name, json.dumps(counts)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def measure():
    from tests.benchmarks.figures import Figure

    for name in VALUES:
        (cpu, _, memory), (cpu_10, _, memory_10) = in_a_process(name, [USUAL, 10 * USUAL])
        yield Figure(f"200,000 rows as {name}: CPU", cpu_10, "ms", "20,000 rows", cpu)
        yield Figure(f"200,000 rows as {name}: memory", memory_10, "MB", "20,000 rows", max(memory, 1))
    for name in REFUSED:
        [(cpu, _, memory)] = in_a_process(name, [0])
        yield Figure(f"refusing {name}: CPU", cpu, "ms")
        yield Figure(f"refusing {name}: memory", memory, "MB")


def print_table(other_python=None):
    shown = "{:6.0f} ms CPU {:6.0f} ms wall {:4.0f} MB".format
    for name in VALUES:
        usual, large = in_a_process(name, [USUAL, 10 * USUAL])
        line = f"{name:18} 20,000: {shown(*usual)} | 200,000: {shown(*large)}"
        if other_python:
            _, other = in_a_process(name, [USUAL, 10 * USUAL], other_python)
            line += f" | the other: {shown(*other)}, {other[0] / large[0]:.1f} times the CPU"
        print(line)
    for name in REFUSED:
        print(f"refusing {name}: {shown(*in_a_process(name, [0])[0])}")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
        print(json.dumps([trio.run(call_once, sys.argv[1], count) for count in json.loads(sys.argv[2])]))
    else:
        print_table(*sys.argv[1:])
