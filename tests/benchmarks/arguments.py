"""Checking arguments: small ones, then the usual large size and ten times that, under a cap on memory.

Each large case runs in a process of its own, so that its peak memory is its own.
"""

import json
import random
import resource
import subprocess
import sys
import time
import timeit
from typing import Literal

import psutil
from pydantic import BaseModel
from typing_extensions import TypedDict

from tests.benchmarks.figures import Figure
from trio_tools import Tool, tool
from trio_tools.tools import InvalidArguments

USUAL = 20_000
CAP = 2 * 2**30


class Row(TypedDict):
    id: int
    name: str
    score: float


class Page(BaseModel):
    size: int = 20


class Eq(BaseModel):
    op: Literal["eq"]


class And(BaseModel):
    op: Literal["and"]
    args: "list[And | Eq]"


def rows(count):
    return [{"id": n, "name": f"row {n}", "score": n / 7} for n in range(count)]


SHAPES = {
    "rows": (list[Row], rows),
    "rows, the last one invalid": (list[Row], lambda count: [*rows(count), {}]),
    "rows with slips": (list[Page], lambda count: [{"size": None} for _ in range(count)]),
    "a recursive union": (list[And | Eq], lambda count: [{"op": "eq"} for _ in range(count)]),
    "a set": (set[int], lambda count: list(range(count))),
}


def twins(fn):
    typed = tool(fn)
    return typed, Tool.from_schema(len, name="raw", input_schema=typed.input_schema)


def is_valid(target, arguments):
    try:
        target.parameters.validate(arguments)
    except InvalidArguments:
        return False
    return True


def check_large(shape, count):
    """CPU time, wall time and added memory for four checks: typed and raw, a mapping and text."""
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    annotation, make = SHAPES[shape]

    def take(items: annotation): ...

    targets = twins(take)
    for target in targets:
        is_valid(target, {"items": make(1)})
    mapping = {"items": make(count)}
    text = json.dumps(mapping)
    before = psutil.Process().memory_info().rss
    cpu = time.process_time()
    wall = time.perf_counter()
    verdicts = {is_valid(target, sent) for target in targets for sent in (mapping, text)}
    assert verdicts == {"invalid" not in shape}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (time.process_time() - cpu) * 1e3, (time.perf_counter() - wall) * 1e3, (peak - before) / 2**20


def in_a_new_process(shape, count):
    command = [sys.executable, "-m", "tests.benchmarks.arguments", shape, str(count)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def cpu_seconds(target, sent, number):
    timer = timeit.Timer(lambda: is_valid(target, sent), timer=time.process_time)
    return min(timer.repeat(3, number)) / number


def measure():
    from tests.core.test_arguments import awkward_case

    def small(a: int, b: str): ...

    mapping = {"a": 1, "b": "x"}
    for kind, target in zip(("typed tool", "raw schema"), twins(small), strict=True):
        for form, sent in (("text", json.dumps(mapping)), ("a mapping", mapping)):
            yield Figure(
                f"Two arguments as {form}, {kind}: CPU", cpu_seconds(target, sent, 20_000) * 1e6, "µs"
            )
    rng = random.Random(0)
    cases = [awkward_case(rng, 10) for _ in range(20)]
    worst = max(cpu_seconds(target, json.dumps(sent), 1) for target, sent in cases)
    yield Figure("Slowest of 20 checks that need a guard: CPU", worst * 1e3, "ms")
    for shape in SHAPES:
        usual = in_a_new_process(shape, USUAL)
        tenfold = in_a_new_process(shape, 10 * USUAL)
        measures = (("CPU", "ms"), ("wall", "ms"), ("memory", "MiB"))
        for (what, unit), large, base in zip(measures, tenfold, usual, strict=True):
            yield Figure(f"{10 * USUAL:,} of {shape}: {what}", large, unit, f"{USUAL:,}", base)


if __name__ == "__main__":
    print(json.dumps(check_large(sys.argv[1], int(sys.argv[2]))))
