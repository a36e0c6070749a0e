"""Programs as models send them."""

import sys

import pytest

from tests.codemode.harness import ending_of, open_programs, outcomes, run_once, value_of
from trio_tools.tools import tool

MAIN = "import asyncio\nasync def main():\n    return await tools.add(1, 2)\n"


def test_every_usual_way_to_call_main_gives_its_value(run_shared):
    endings = [
        "asyncio.run(main())",
        "await main()",
        "main()",
        "return await main()",
        "return main()",
        "asyncio.create_task(main())",
        'if __name__ == "__main__":\n    asyncio.run(main())',
        "asyncio.get_event_loop().run_until_complete(main())",
        "loop = asyncio.new_event_loop()\nasyncio.set_event_loop(loop)\nx = loop.run_until_complete(main())\n"
        "loop.close()\nx",
        "def outer():\n    asyncio.run(main())\n    return asyncio.run(main())\nouter()",
    ]
    if sys.version_info >= (3, 11):
        endings.append("with asyncio.Runner() as runner:\n    return runner.run(main())")
    for ending in endings:
        assert value_of(run_shared(MAIN + ending)) == 3, ending


async def test_wrappings_run_and_keep_line_numbers():
    wrappings = {
        "```python\nx = 1\n{}\n```": 3,
        "\n```\nx = 1\n{}```\n": 4,
        "~~~py\nx = 1\n{}\n~~~": 3,
        "    x = 1\n    {}": 2,
        "# note\n\tx = 1\n\t{}": 3,
        "  ```python\n  x = 1\n  {}\n  ```": 3,
        "\ufeffx = 1\r\n\r\n{}\r\n": 3,
        "# -*- coding: latin-1 -*-\nx = len('é')\n{}": 3,
        "    x = len('''\n''')\n    {}": 3,
    }
    async with open_programs() as run:
        for wrapping, line in wrappings.items():
            assert value_of(await run.session.call("execute", {"code": wrapping.format("x + 1")})) == 2
            failed = await run.session.call("execute", {"code": wrapping.format("x / 0")})
            assert failed.error.line == line, wrapping


async def test_a_fence_inside_a_string_is_left_alone():
    assert value_of(await run_once('text = """\n```\na\n```\n"""\ntext')) == "\n```\na\n```\n"


async def test_tools_can_be_imported_and_take_any_style_of_argument():
    async def find(query: str, max_results: int = 1) -> list:
        return [query, max_results]

    programs = [
        "from tools import add\nawait add(1, b=2)",
        "from tools import *\nawait add(a=1, b=2)",
        "import tools as t\nawait t.add(1, 2)",
        "await tools.add({'a': 1, 'b': 2})",
        "await getattr(tools, 'add')(**{'a': 1, 'b': 2})",
        "tools.add(1, 2)",
        "from tools.web import find_page\n(await find_page('x', 3))[1]",
        "import tools.web\n(await tools.web.find_page('x', max_results=3))[1]",
        "from tools import ToolError, search_tools\n3",
        "3 if 'web' in dir(tools) and not hasattr(tools, 'nothing') else 0",
    ]
    async with open_programs(tool(find, name="web.find-page")) as run:
        for program in programs:
            assert value_of(await run(program)) == 3, program
        assert value_of(await run("await tools.echo({'value': 1})")) == {"value": 1}


def test_a_top_level_return_unwinds_as_it_does_in_a_function(run_shared):
    program = """
        {}
        for a in range(3):
            try:
                for b in range(3):
                    if b == 1:
                        return [a, b]
                else:
                    print("else")
            except BaseException:
                print("caught")
            finally:
                print("finally")
        print("after")
    """
    for first_line in ("pass", "globals()", "from __future__ import annotations", "'Docstring.'"):
        result = run_shared(program.format(first_line))
        assert (value_of(result), result.output) == ([0, 1], "finally\n")


def test_a_loop_does_not_change_what_names_mean(run_shared):
    programs = {
        "def f(): return n\nfor n in range(3): pass\nf()": 2,
        "for n in range(3): last = n\neval('last')": 2,
        "for n in range(3): last = n\nglobals()['last']": 2,
        "for n in range(2): sum = sum([1, 2]) if n == 0 else sum + 1\nsum": 4,
        "for n in []: pass\ntry: n\nexcept Exception as e: return str(e)": "name 'n' is not defined",
        "t: int = 0\nfor n in range(3):\n    u: int = n\n    t += u\nt": 3,
        "for n in range(3):\n    class A: pass\nA.__qualname__": "A",
        "c = 0\ndef up():\n    global c\n    c += 1\nfor n in range(3):\n    c += 1\n    up()\nc": 6,
        "for n in range(2):\n    g = (n for _ in 'a')\n    n = 7\nlist(g)": [7],
        "for n in range(2):\n    m = [(k := v) for v in (n, 5)]\nk": 5,
        "for e in range(2):\n    try: 1/0\n    except Exception as e: pass\n"
        "try: e\nexcept Exception as x: return type(x).__name__": "NameError",
    }
    for program, value in programs.items():
        assert value_of(run_shared(program)) == value, program
    assert ending_of(run_shared("for n in range(3):\n    yield n")) == ("failed", "parse_error", 2)


def test_recursion_goes_as_deep_as_in_a_script(run_shared):
    assert value_of(run_shared("def depth(n): return n and depth(n - 1) + 1\ndepth(995)")) == 995


def test_the_standard_library_works(run_shared):
    program = """
        import textwrap, io, enum, uuid, urllib.parse, zoneinfo, hashlib, sqlite3, gzip, logging, os.path
        import xml.etree.ElementTree as ET
        from datetime import datetime
        tokyo = zoneinfo.ZoneInfo("Asia/Tokyo")
        noon = datetime.strptime("2024-07-01 12", "%Y-%m-%d %H").replace(tzinfo=tokyo)
        logging.warning("logged")
        [
            noon,
            "Europe/Paris" in zoneinfo.available_timezones(),
            urllib.parse.quote("a b"),
            uuid.uuid4().version,
            hashlib.md5(b"").hexdigest()[:4],
            sqlite3.connect(":memory:").execute("select 1 + 1").fetchone(),
            gzip.decompress(gzip.compress("é".encode("cp1252"))).decode("cp1252"),
            ET.fromstring("<a>b</a>").text,
            os.path.abspath("a"),
        ]
    """
    result = run_shared(program)
    assert value_of(result) == ["2024-07-01T12:00:00+09:00", True, "a%20b", 4, "d41d", [2], "é", "b", "/a"]
    assert result.output == "WARNING:root:logged\n"


def test_every_module_that_only_computes_can_be_imported(run_shared):
    program = """
        import importlib, sys, warnings
        warnings.simplefilter("ignore")
        refused = []
        for name in sorted(sys.stdlib_module_names - {"antigravity", "this", "idlelib", "turtledemo"}):
            try:
                name.startswith("_") or importlib.import_module(name)
            except Exception:
                refused.append(name)
        refused
    """
    for_devices = {"tkinter", "turtle", "curses", "readline", "syslog", "nis", "spwd", "ossaudiodev", "crypt"}
    for_windows = {"msilib", "msvcrt", "nt", "winreg", "winsound"}
    for_files = {"ensurepip", "lib2to3", "distutils"}
    assert set(value_of(run_shared(program))) <= for_devices | for_windows | for_files


def test_workers_share_a_hash_seed_but_no_random_numbers(run_shared):
    first, second = [value_of(run_shared("import random\n[hash('a'), random.random()]")) for _ in range(2)]
    assert first[0] == second[0]
    assert first[1] != second[1]


async def test_local_time_is_the_hosts(monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    program = "import datetime, time\ntime.mktime(time.gmtime(0)), datetime.datetime.fromtimestamp(0).hour"
    assert value_of(await run_once(program)) == [-9 * 3600, 9]


def test_executors_run_inline_and_threads_are_refused(run_shared):
    pooled = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as pool:
            squares = list(pool.map(lambda n: n * n, range(3)))
        squares + [await asyncio.to_thread(abs, -5)]
    """
    assert value_of(run_shared(pooled)) == [0, 1, 4, 5]
    assert "asyncio.gather" in (run_shared("import threading\nthreading.Thread().start()")).error.message


def test_exit_is_an_ending_like_any_other(run_shared):
    assert (run_shared("print('a')\nexit()\nprint('b')")).text == "a\n"
    assert ending_of(run_shared("import sys\nsys.exit('bad')")) == ("failed", "uncaught_exception", 2)
    in_a_task = "import sys\nasync def f(): sys.exit(3)\nawait asyncio.gather(f())"
    assert ending_of(run_shared(in_a_task)) == ("failed", "uncaught_exception", 2)


async def test_asyncio_means_what_it_does_elsewhere(autojump_clock):
    programs = {
        "await asyncio.gather(tools.slow(2), tools.fail(), tools.slow(3), return_exceptions=True)": (
            ["slept 2", "ToolError: no luck", "slept 3"],
            3,
        ),
        "gate = asyncio.Semaphore(2)\nasync def one():\n    async with gate: await tools.slow(1)\n"
        "len(await asyncio.gather(*[one() for _ in range(6)]))": (6, 3),
        "[await each for each in asyncio.as_completed([tools.slow(2), tools.slow(1)])]": (
            ["slept 1", "slept 2"],
            2,
        ),
        "import time\nt = time.time(), time.monotonic()\ntime.sleep(5)\nawait asyncio.sleep(2)\n"
        "[time.time() - t[0], time.monotonic() - t[1]]": ([7, 7], 7),
    }
    async with open_programs() as run:
        for program, expected in programs.items():
            result = await run(program)
            assert (value_of(result), result.elapsed) == expected, program


@pytest.mark.skipif(sys.version_info < (3, 11), reason="TaskGroup is new in Python 3.11")
async def test_a_task_group_cancels_its_calls_and_reports_the_first_failure(autojump_clock):
    result = await run_once("""
        async with asyncio.TaskGroup() as group:
            group.create_task(tools.slow())
            group.create_task(tools.fail())
    """)
    assert (ending_of(result), result.elapsed) == (("failed", "tool_failure", 1), 0)
    assert "no luck" in result.error.message
    assert outcomes(result) == [("slow", "interrupted"), ("fail", "failed")]


async def test_cancelling_in_the_program_cancels_the_host_call(autojump_clock):
    result = await run_once("""
        try:
            await asyncio.wait_for(tools.slow(), 0.1)
        except asyncio.TimeoutError:
            await asyncio.sleep(5)
    """)
    assert (value_of(result), result.elapsed) == (None, 5.1)
    assert [(call.status, call.elapsed) for call in result.calls] == [("interrupted", 0.1)]


def test_main_can_wait_for_all_other_tasks(run_shared):
    program = """
        async def main():
            asyncio.create_task(tools.add(1, 2))
            return await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        asyncio.run(main())
    """
    assert value_of(run_shared(program)) == [3]


async def test_a_busy_program_still_hears_from_its_calls():
    program = (
        "t = asyncio.create_task(tools.add(1, 2))\nwhile not t.done(): await asyncio.sleep(0)\nt.result()"
    )
    assert value_of(await run_once(program)) == 3


async def test_prints_through_a_buffered_stream_of_its_own_are_kept():
    program = "import io, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer, 'utf-8')\nprint('heard')\n"
    for keep_state in (False, True):
        async with open_programs(keep_state=keep_state) as run:
            for ending in ("", "1/0", "await asyncio.Future()"):
                assert (await run(program + ending)).output == "heard\n"


PAGES = """
async def pages():
    try:
        yield 1
        yield 2
    finally:
        print(await tools.echo("closed"))
async def first():
    async for page in pages():
        break
"""


async def test_a_half_read_asynchronous_generator_is_closed():
    outputs = {
        "await first()": "closed\n",
        "asyncio.run(first())\nprint('after')": "closed\nafter\n",
        "held = pages()\nawait anext(held)": "closed\n",
    }
    async with open_programs() as run:
        for ending, output in outputs.items():
            result = await run(PAGES + ending)
            assert (result.status, result.output, result.warnings) == ("ok", output, ()), ending
    async with open_programs(keep_state=True) as run:
        await run(PAGES + "held = pages()\nawait anext(held)")
        assert value_of(await run("await anext(held)")) == 2


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it still takes coroutines")
def test_wait_is_explained(run_shared):
    assert "create_task" in (run_shared("await asyncio.wait([tools.add(1, 2)])")).error.message
