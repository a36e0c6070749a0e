"""Whole calls whose time goes on their arguments: JSON text, against a typed tool and a raw schema."""

import itertools
import json
import random
import statistics
import time
import typing

import jsonschema
import trio
from typing_extensions import TypedDict

from tests.benchmarks.figures import Figure
from tests.core.test_arguments import LEAF, And, Eq, Or, Page, awkward_case, outcome, twins
from tests.core.test_random_schemas import random_case
from trio_tools import Tool, tool
from trio_tools.testing import open_test_session

ROUNDS = 7


class Row(TypedDict):
    id: int
    name: str
    score: float


SHAPES = {
    "numbers as strings": (list[int], str),
    "rows": (list[Row], lambda n: {"id": n, "name": f"row {n}", "score": n / 7}),
    "rows with slips": (list[Page], lambda n: {"size": None, "after": "a"}),
    "tagged models": (list[And | Or | Eq], lambda n: {**LEAF}),
    "a wide object": (dict[str, int], int),
    "a set": (set[int], int),
}


@tool
async def typed(a: int, b: str, rows: list[Row] | None = None) -> str:
    return "ok"


async def handler(arguments):
    return "ok"


raw = Tool.from_schema(handler, name="raw", input_schema=typed.input_schema)


def with_rows(count):
    rows = [{"id": n, "name": f"row {n}", "score": n / 7} for n in range(count)]
    return json.dumps({"a": 1, "b": "x", "rows": rows})


async def seconds(target, text, samples):
    async with open_test_session(target) as session:
        assert not (await session.call(target.name, text.replace('"a": 1', '"a": "no"'))).ok
        times = []
        for _ in range(samples):
            start = time.perf_counter()
            result = await session.call(target.name, text)
            times.append(time.perf_counter() - start)
            assert result.ok
    return statistics.median(times)


def seconds_for_jsonschema(text):
    validator = jsonschema.Draft202012Validator(raw.input_schema)
    start = time.perf_counter()
    validator.validate(json.loads(text))
    return time.perf_counter() - start


def milliseconds_held(target, text):
    times = []
    for _ in range(3):
        start = time.thread_time()
        outcome(target, text)
        times.append(time.thread_time() - start)
    return statistics.median(times) * 1e3


def longest_holds():
    for scale, count in ((1, 60), (10, 20)):
        rng = random.Random(scale)
        cases = [awkward_case(rng, scale) for _ in range(count)]
        worst = max(milliseconds_held(target, json.dumps(sent)) for target, sent in cases)
        yield Figure(f"Slowest of {count} awkward checks, size x{scale}", worst, "ms", at_most=100)
    for widest in (3000, 30_000):
        rng = random.Random(widest)
        cases = (random_case(rng, widest, deepest=90) for _ in range(500))
        worst = max(milliseconds_held(target, json.dumps(sent)) for target, sent in cases)
        yield Figure(f"Slowest of 500 random schemas, up to {widest:,} wide", worst, "ms", at_most=100)
    for name, (annotation, item) in SHAPES.items():
        worst = max(milliseconds_held(*case) for case in near_the_limit(annotation, item))
        yield Figure(f"Slowest check of {name}, up to the limit", worst, "ms", at_most=100)


def near_the_limit(annotation, item):
    """Both kinds of tool, as text and as a mapping, valid and not, at sizes that grow until it is refused."""

    def take(items: annotation): ...

    for target, encode, last in itertools.product(twins(take), (json.dumps, dict), ([], [[[1]]])):
        for count in (int(8000 * 1.4**step) for step in itertools.count()):
            items = [*map(item, range(count)), *last]
            is_object = typing.get_origin(annotation) is dict
            sent = encode({"items": {f"k{n}": each for n, each in enumerate(items)} if is_object else items})
            yield target, sent
            if isinstance(said := outcome(target, sent), str) and "too much to check" in said:
                break


def measure():
    yield from longest_holds()
    small, large, huge = '{"a": 1, "b": "x"}', with_rows(2000), with_rows(20_000)
    paths = {
        "typed": lambda: trio.run(seconds, typed, small, 3000) * 1e6,
        "raw": lambda: trio.run(seconds, raw, small, 3000) * 1e6,
        "large": lambda: trio.run(seconds, raw, large, 30) * 1e3,
        "jsonschema": lambda: seconds_for_jsonschema(large) * 1e3,
        "huge": lambda: trio.run(seconds, raw, huge, 5) * 1e3,
    }
    rounds = [{name: run() for name, run in paths.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in paths}
    yield Figure(
        "One call with a raw schema", times["raw"], "µs", "a typed tool", times["typed"], at_most=1.2
    )
    yield Figure("2,000 rows", times["large"], "ms", "jsonschema alone", times["jsonschema"], at_most=0.05)
    yield Figure("20,000 rows", times["huge"], "ms", "2,000 rows", times["large"], at_most=15)
