"""The Monty engine. Each scenario runs on the default engine too, which must answer alike."""

import subprocess
import sys
from datetime import timedelta
from decimal import Decimal
from typing import Any

import psutil
import pytest
import trio

from tests.codemode.harness import is_alive, until
from trio_tools import Denied, Status, Tool, ToolError, tool
from trio_tools.codemode import CodeMode
from trio_tools.testing import assert_no_leaks, open_test_session

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="Monty needs Python 3.11")


@pytest.fixture(params=["monty", "cpython"] if sys.platform == "linux" else ["monty"])
def engine(request):
    return request.param


async def add(a: int, b: int) -> int:
    return a + b


async def echo(value: Any) -> Any:
    return value


async def slow(seconds: float) -> float:
    await trio.sleep(seconds)
    return seconds


async def fail(denied: bool = False) -> None:
    raise Denied("not allowed") if denied else ToolError("it broke")


TOOLS = [
    add,
    echo,
    fail,
    tool(slow, timeout=100),
    tool(add, name="math"),
    tool(add, name="math.deep.plus"),
    Tool.from_schema(
        lambda arguments: arguments, name="mail.2-send", input_schema={"properties": {"from": {}, "self": {}}}
    ),
]


async def run(engine, *programs, **options):
    async with open_test_session(*TOOLS, CodeMode(engine=engine, **options)) as session:
        results = [await session.call("execute", {"code": code}) for code in programs]
    return results if len(results) > 1 else results[0]


VALUES = {
    "": None,
    "# only a comment": None,
    "await tools.add(1, b=2)  # three": 3,
    "```python\n  x = 'é🎉'; x * 2\n```": "é🎉é🎉",
    "tools.add(1, 2)": 3,
    "asyncio.gather(tools.add(1, 2), tools.echo('a'))": [3, "a"],
    "async def main():\n    return await tools.add(1, 2)\nmain()": 3,
    "async def main(): return 3\nif __name__ == '__main__':\n    asyncio.run(main())": 3,
    "for n in range(9):\n    if n == 2: return n, {n}\n": [2, [2]],
    "def f():\n    if 1:\n        return range(2)\nreturn(type(f()).__name__)": "range",
    "match 1:\n    case 1: return\n5": None,
    "if True:\n    5": None,
    "(lambda x=1: x)(x=2), {'a': 1}['a':] if 0 else 0": [2, 0],
    "1, 2,": [1, 2],
    "(\n  await tools\n    .math.deep\n    .plus(1, 2)\n)": 3,
    "await tools.math(1, 2)": 3,
    "await tools.mail._2_send(from_='a', self='b')": {"from": "a", "self": "b"},
    "from tools import (\n  add as plus,\n  ToolError,\n)\nawait plus(1, 2)": 3,
    "from tools.math.deep import *\nimport json, tools.math as m\nawait plus(1, await m(1, 1))": 3,
    "list = type = json = 0\nawait tools.echo({1: 2}.keys())": [1],
    "[await tools.echo(id) for id in range(2)]": [0, 1],
    "[f'{id}' for [id, _] in [(1, 2)]]": ["1"],
    "for n in (1, 2):\n    seen = str(max)\n    max = n\nseen, min(n, 3), dict.fromkeys('a')": [
        "1",
        2,
        {"a": None},
    ],
    "tools = [2]\ntools.append(1)\n(lambda tools: tools.get('a'))({'a': tools})": [2, 1],
    "f'{await tools.add(1, 2)} tools.add(' + '''\nreturn tools.add()'''": "3 tools.add(\nreturn tools.add()",
    "sum(await asyncio.gather(*[tools.add(n, 0) for n in range(1500)]))": 1124250,
    "[t['name'] for t in (await search_tools('plus'))['tools']]": ["tools.math.deep.plus"],
    "import os\ndict(os.environ).get('PATH'), os.getenv('HOME', 'none'), len(os.urandom(3))": [
        None,
        "none",
        3,
    ],
    "import time\nfor _ in range(2000): time.time()\n1": 1,
    "raise SystemExit": None,
}


async def test_values(engine):
    results = await run(engine, *VALUES)
    assert {code: r.value if r.ok else r.text for code, r in zip(VALUES, results, strict=True)} == VALUES


async def test_data_leaves_as_json(engine):
    code = """
import collections, dataclasses, datetime, decimal, pathlib
@dataclasses.dataclass
class Point:
    xs: object
value = [
    Point(range(2)), {datetime.date(2024, 1, 2): {3, 1}}, decimal.Decimal("1.10"), "é".encode(),
    datetime.timedelta(minutes=1), collections.deque([collections.namedtuple("P", "x")(1)]),
    pathlib.Path("a/b"), ValueError("bad"), 2**70, float("inf"),
]
value, await tools.echo(value)
"""
    expected = [
        {"xs": [0, 1]},
        {"2024-01-02": [1, 3]},
        Decimal("1.10"),
        "é".encode(),
        60.0,
        [[1]],
        "a/b",
        "ValueError: bad",
    ]
    assert (await run(engine, code)).value == [[*expected, 2**70, float("inf")]] * 2


async def test_numbers_arrive_as_numbers(engine):
    async def order():
        return [Decimal("9.50"), Decimal("100.25")], timedelta(minutes=9, microseconds=1), 1 - 2j

    code = "prices, wait, z = await tools.order()\nsum(prices), max(prices), wait.total_seconds(), z * 2"
    async with open_test_session(order, CodeMode(engine=engine)) as session:
        result = await session.call("execute", {"code": code})
    assert result.value == [Decimal("109.75"), Decimal("100.25"), 540.000001, 2 - 4j]


async def test_replacements_in_regular_expressions(engine):
    code = r"""
import re, re as regex
class Own:
    def sub(self, text): return text
digits = {"all": [re.compile(r"(\d+)")]}
[
    re.sub(r"([a-z])([A-Z])", r"\1_\2", "camelCase"),
    regex.sub("(?P<x>a)", repl=r"\g<x>\t\\n\\1$1", string="Aa", count=1, flags=re.I),
    "<" + digits["all"][0].sub(r"\1px", re.compile(" ").sub(r"\n", "1 2")),
    "" if not(re).sub("a", "", "a") else "left",
    Own().sub(r"\1_"),
]
"""
    assert (await run(engine, code)).value == ["camel_Case", "A\t\\n\\1$1a", "<1px\n2px", "", r"\1_"]


DIAGNOSTICS = [
    ("x = 1\ny = (", "parse_error", 2, "Nothing ran"),
    ("x = 1\n  y = 2", "parse_error", 2, "Nothing ran"),
    ("1), (2", "parse_error", 1, "Nothing ran"),
    ("x = 1\nx +", "parse_error", 2, "Nothing ran"),
    ("x = 1\neval('1 +')", "uncaught_exception", 2, "SyntaxError"),
    ("def f():\n    return 1 / 0\nf()", "uncaught_exception", 2, "in f\n    return 1 / 0"),
    ("x = [\n  'é',\n  1 / 0,\n]", "uncaught_exception", 3, "ZeroDivisionError"),
    ("from tools import (\n  add,\n)\n[][0]", "uncaught_exception", 4, "IndexError"),
    ("def f(): f()\nf()", "uncaught_exception", 1, "RecursionError"),
    ("add(1, 2)", "uncaught_exception", 1, "await tools.add("),
    ("import requests", "uncaught_exception", 1, "search_tools"),
    ("open('x')", "uncaught_exception", 1, "use a tool"),
    ("\nawait tools.math.deep.plas(1, 2)", "unknown_tool", 2, "Did you mean tools.math.deep.plus?"),
    ("from tools import ad", "unknown_tool", 1, "Did you mean tools.add?"),
    ("await tools.math.deep()", "unknown_tool", 1, "is a namespace"),
    ("\nawait tools.add('one', 2)", "invalid_input", 2, "stub"),
    ("await search_tools(['a'])", "invalid_input", 1, "query"),
    ("\nawait tools.fail()", "tool_failure", 2, "ToolError: "),
    ("await tools.fail(True)", "tool_failure", 1, "Denied: "),
    ("\nawait tools.echo(print)", "unusable_value", 2, "An argument of tools.echo"),
    ("[tools.add(1, 2)]", "unusable_value", ..., "`await` it first"),
    ("{(1, 2): 3}", "unusable_value", ..., "dict key of type tuple"),
    ("x = []\nx.append(x)\nx", "unusable_value", ..., "cannot leave"),
    ("{1: 2, '1': 3}", "unusable_value", ..., "keys"),
    ("x = []\nfor _ in range(300): x = [x]\nx", "unusable_value", ..., "cannot leave"),
    ("'x' * 2**24", "unusable_value", ..., "15 MiB"),
    ("\n'x' * 2**33", "memory_limit", 2, "512 MiB"),
    ("while True:\n    await tools.add(1, 2)", "call_limit", 2, "5 tool calls"),
    ("while True: print('x' * 100_000)", "output_limit", ..., "printed more"),
]


async def test_diagnostics(engine):
    results = await run(engine, *(code for code, *_ in DIAGNOSTICS), max_calls=5)
    for (code, kind, line, text), result in zip(DIAGNOSTICS, results, strict=True):
        assert result.error and result.error.kind == kind, (code, result.text)
        assert line in (..., result.error.line), (code, result.text)
        assert text in result.text and "_trio_tools" not in result.text, (code, result.text)


@pytest.mark.slow
async def test_a_value_with_too_many_parts_cannot_leave(engine):
    result = await run(engine, "[[]] * 1_000_001")
    assert result.error.kind == "unusable_value" and "lists and dicts" in result.text


async def test_failures_can_be_caught(engine, autojump_clock):
    code = """
caught = []
for call in (tools.fail(), tools.fail(True), tools.slow(500)):
    try:
        await call
    except ToolError as error:
        caught.append([isinstance(error, Denied), isinstance(error, ToolTimeoutError)])
caught
"""
    result = await run(engine, code)
    assert (result.value, result.elapsed) == ([[False, False], [True, False], [False, True]], 100)


async def test_loose_ends(engine, autojump_clock):
    unawaited, pending, defined, assigned = await run(
        engine,
        "x = 1\ntools.add(1, 2)\nawait tools.echo(1)",
        "\nasyncio.create_task(tools.slow(50))\nawait tools.slow(1)",
        "async def main():\n    print('hello')",
        "rows: list = await tools.echo([])",
    )
    assert unawaited.warnings == ("Line 2: tools.add() was never awaited, so it did not run.",)
    assert [call.name for call in unawaited.calls] == ["echo"]
    assert pending.warnings == (
        "Line 2: tools.slow() had not finished when the program ended, and was cancelled.",
    )
    assert (pending.value, pending.elapsed) == (1, 1)
    assert defined.warnings == ("Line 1: main() was defined but never called, so it did not run.",)
    assert "assigns to `rows`" in assigned.text


async def test_a_timeout_keeps_the_prints_and_the_calls(engine, autojump_clock):
    result = await run(engine, "print(await tools.add(1, 2), end='')\nawait tools.slow(50)", timeout=5)
    assert (result.status, result.elapsed, result.output) == (Status.TIMEOUT, 5, "3")
    assert [call.status for call in result.calls] == [Status.OK, Status.INTERRUPTED]
    assert "line 2" in result.text.lower()


async def test_a_program_repeats_exactly_under_a_virtual_clock(engine, autojump_clock):
    code = """
async def work(n):
    await tools.slow(n % 3)
    await asyncio.sleep(n % 2)
    print(n, await tools.add(n, n))
await asyncio.gather(*[work(n) for n in range(8)])
"""
    [(output, elapsed)] = {(result.output, result.elapsed) for result in await run(engine, *[code] * 8)}
    assert (output.count("\n"), elapsed) == (8, 3)


async def test_sleeps_and_clocks_follow_trio(engine, autojump_clock):
    code = """
import time
start = time.monotonic()
task = asyncio.create_task(tools.slow(5))
await asyncio.gather(asyncio.sleep(10), asyncio.sleep(30), tools.slow(20))
other = asyncio.create_task(tools.slow(1))
await asyncio.sleep(0)
time.sleep(60)
await task, await other, round(time.monotonic() - start, 3)
"""
    result = await run(engine, code)
    assert (result.value, result.elapsed) == ([5, 1, 90], 90)


async def test_state_outlives_errors_and_stalls_but_not_a_kill(engine):
    deadlock = (
        "async def wait(n): await tasks[n]\n"
        "tasks = [asyncio.create_task(wait(n)) for n in (1, 0)]\nawait tasks[0]"
    )
    programs = ["x = 5\ndef f(): return x / 0", "1 +", "\n\n\nf()", deadlock, "await tools.add(x, 1)"]
    _, _, failed, stalled, kept, killed, reset = await run(
        engine, *programs, "'x' * 2**33", "x", keep_state=True
    )
    assert failed.error.line == 4
    assert (stalled.status, stalled.error.line) == (Status.STALLED, 3)
    assert kept.value == 6
    assert "reset" in killed.text and "NameError" in reset.text


async def test_nothing_is_kept_by_default(engine):
    _, second = await run(engine, "x = 1", "x")
    assert "NameError" in second.text


async def test_extensions(engine):
    assert (await run(engine, "await plus(1, 2)", extensions={"plus": add}, max_calls=0)).value == 3


async def test_a_busy_program_is_stopped_at_its_compute_limit(engine):
    result = await run(engine, "while True: pass", compute_time=0.2)
    assert (result.status, result.error.kind) == (Status.TIMEOUT, "compute_limit")


async def spin_until(engine, stop):
    """Start a program that never ends, and call `stop` once it is busy."""
    busy = trio.Event()

    def listen(event):
        if event.kind == "output":
            busy.set()

    async def stop_when_busy():
        await busy.wait()
        stop(session)

    async with (
        open_test_session(add, CodeMode(engine=engine), on_event=listen) as session,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(stop_when_busy)
        code = "print(await tools.add(1, 2))\nwhile True: pass"
        result = await session.call("execute", {"code": code})
        assert busy.is_set(), result.text
        return result, await session.call("execute", {"code": "1"})


async def test_an_interrupt_kills_the_worker_and_keeps_what_was_done():
    await run("monty", "1")  # Monty's own threads and descriptors start with its first use, and stay
    async with assert_no_leaks():
        result, after = await spin_until("monty", lambda session: session.interrupt())
    assert (result.status, result.output, result.still_running) == (Status.INTERRUPTED, "3\n", False)
    assert [call.value for call in result.calls] == [3]
    assert after.value == 1


async def test_no_process_is_left_between_programs():
    earlier = set(psutil.Process().children())
    async with open_test_session(CodeMode(engine="monty")) as session:
        assert (await session.call("execute", {"code": "1"})).value == 1
        assert set(psutil.Process().children()) <= earlier


async def test_a_worker_that_cannot_start(monkeypatch, tmp_path):
    (tmp_path / "monty").touch()
    monkeypatch.setenv("MONTY_BIN", str(tmp_path / "monty"))
    with pytest.raises(RuntimeError, match="No Monty worker could be started"):
        await run("monty", "1")


async def test_a_worker_that_dies():
    earlier = set(psutil.Process().children())

    def kill_workers(session):
        for process in set(psutil.Process().children()) - earlier:
            process.kill()

    result, after = await spin_until("monty", kill_workers)
    assert (result.error.kind, result.output) == ("worker_crash", "3\n")
    assert after.value == 1


async def test_a_kept_worker_that_died_is_replaced():
    earlier = set(psutil.Process().children())
    async with open_test_session(CodeMode(engine="monty", keep_state=True)) as session:
        await session.call("execute", {"code": "x = 1"})
        workers = set(psutil.Process().children()) - earlier
        for process in workers:
            process.kill()
        await until(lambda: not any(map(is_alive, workers)))
        result = await session.call("execute", {"code": "2"})
    assert result.value == 2 and "reset" in result.text


async def test_more_programs_than_workers():
    async with open_test_session(add, CodeMode(engine="monty", max_workers=2)) as session:
        values = []

        async def one(n):
            values.append((await session.call("execute", {"code": f"await tools.add({n}, 0)"})).value)

        async with trio.open_nursery() as nursery:
            for n in range(12):
                nursery.start_soon(one, n)
    assert sorted(values) == list(range(12))


async def test_odd_characters_in_the_source():
    nul, surrogate = await run("monty", "x = '\0'\nx", "'\ud800'")
    assert (nul.value, surrogate.error.kind) == ("\0", "parse_error")


async def test_a_source_that_would_overflow_the_parser_of_the_host():
    result = await run("monty", "+".join("1" * 100_000))
    assert result.error.kind == "parse_error"


DYING_HOST = """
import os, psutil, trio
from trio_tools.codemode import CodeMode, monty
from trio_tools.testing import open_test_session

def die_once_busy(event):
    if event.kind == "output":
        print(*(child.pid for child in psutil.Process().children()), flush=True)
        input()
        os._exit(0)

async def main():
    async with open_test_session(CodeMode(engine="monty", compute_time=2), on_event=die_once_busy) as session:
        await session.call("execute", {"code": "print(1)\\nwhile True: pass"})

monty.engine._BACKSTOP_MARGIN = 0
trio.run(main)
"""


@pytest.mark.slow
async def test_a_busy_worker_ends_after_its_host_dies():
    command = [sys.executable, "-c", DYING_HOST]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:  # noqa: ASYNC220
        workers = [psutil.Process(int(pid)) for pid in host.stdout.readline().split()]
        host.communicate(b"\n")
    assert workers
    await until(lambda: not any(map(is_alive, workers)))
