"""Each way in which a program can go wrong, and what the model is told."""

import math

import trio

from tests.codemode.harness import ending_of, open_programs, outcomes, run_once, slow, value_of
from trio_tools import Timeouts
from trio_tools.results import Denied
from trio_tools.tools import tool

MISTAKES = {
    "def f(:": ("parse_error", "Nothing ran"),
    "help(tools.add)": ("uncaught_exception", "search_tools"),
    "import nest_asyncio": ("uncaught_exception", "Leave it out"),
    "await asyncio.gather([tools.add(1, 2)])": ("uncaught_exception", "gather(*calls)"),
    "for n in range(2): pass\nnext(iter([]))": ("uncaught_exception", ": StopIteration"),
    "const x = 1;": ("parse_error", "only Python"),
    "break": ("parse_error", "outside loop"),
    "for x in 'a': break\nreturn 1\nbreak": ("parse_error", "outside loop"),
    "await tools.ad(1, 2)": ("unknown_tool", "Did you mean tools.add?"),
    "from tools import ad": ("unknown_tool", "Did you mean tools.add?"),
    "await tools.web()": ("unknown_tool", "tools.web.wait"),
    "await tools.zzz()": ("unknown_tool", "search_tools"),
    "await tools.execute('1')": ("unknown_tool", "no tool named tools.execute"),
    "await tools.add('x', 2)": ("invalid_input", "valid integer"),
    "await tools.add(1, 2, 3)": ("invalid_input", "tools.add(a, b) takes 2"),
    "await tools.add(1, a=2)": ("invalid_input", "two values for 'a'"),
    "await tools.fail()": ("tool_failure", "no luck"),
    "import requests": ("uncaught_exception", "Use a tool instead"),
    "open('x')": ("uncaught_exception", "use a tool"),
    "import subprocess; subprocess.run(['true'])": ("uncaught_exception", "use a tool"),
    "input()": ("uncaught_exception", "no standard input"),
    "add(1, 2)": ("uncaught_exception", "`await tools.add(...)`"),
    "web.wait()": ("uncaught_exception", "`tools.web`"),
    "json.dumps(1)": ("uncaught_exception", "`import json`"),
    "tools.echo()['a']": ("uncaught_exception", "only when awaited"),
    "(await tools.echo({'a': 1})).a": ("uncaught_exception", 'item["key"]'),
    "raise asyncio.CancelledError": ("uncaught_exception", "CancelledError"),
    "raise KeyboardInterrupt": ("uncaught_exception", "KeyboardInterrupt"),
    "raise ValueError('\\ud800' * 10**6)": ("uncaught_exception", "990,000 more characters"),
    "raise type('E', (Exception,), {'__str__': None})": ("uncaught_exception", "__str__ failed"),
}


async def test_mistakes_have_a_kind_a_line_and_a_hint():
    async with open_programs(tool(slow, name="web.wait")) as run:
        for program, (kind, hint) in MISTAKES.items():
            result = await run(f"pass\n{program}")
            assert ending_of(result) == ("failed", kind, 2 + program.count("\n")), program
            assert hint in result.error.message, program


async def test_failures_timeouts_and_denials_are_catchable(autojump_clock):
    async def refuse_add(call, ctx):
        if call.name == "add":
            raise Denied("not today")

    async def leak():
        raise ValueError("the password")

    program = """
        seen = []
        for call, error_type in [
            (tools.fail(), ToolError),
            (tools.leak(), Exception),
            (tools.slow(), ToolTimeoutError),
            (tools.slow(), asyncio.TimeoutError),
            (tools.add(1, 2), tools.Denied),
        ]:
            try:
                await call
            except error_type as error:
                seen.append(error.kind)
                print(error)
        seen
    """
    options = {"before": [refuse_add], "timeouts": Timeouts(tool=10)}
    result = await run_once(program, leak, session_options=options)
    assert value_of(result) == ["tool_failure", "tool_failure", "timeout", "timeout", "denied"]
    assert "not today" in result.output
    assert "password" not in result.output


async def test_a_traceback_shows_only_the_programs_lines():
    result = await run_once("""
        import json
        def parse(text):
            try:
                return json.loads(text)
            except ValueError as error:
                raise RuntimeError("bad row") from error
        parse("{")
    """)
    assert result.error.line == 6
    assert "JSONDecodeError" in result.text
    assert 'line 7, in <module>\n    parse("{")' in result.text
    assert ".py" not in result.text


WRITES = "await tools.add(1, 2)\nawait tools.add(3, 4)\nprint('written', end='')\n"


def assert_keeps_its_work(result):
    assert result.output == "written"
    assert outcomes(result)[:2] == [("add", "ok")] * 2
    for fact in ("written", 'add({"a":1,"b":2}): ok', 'add({"a":3,"b":4}): ok'):
        assert fact in result.text


async def test_every_ending_keeps_the_prints_and_the_calls(autojump_clock):
    endings = {
        "1/0": ("failed", "uncaught_exception", 4),
        "await asyncio.Future()": ("stalled", "stalled", 4),
        "bytearray(2**33)": ("failed", "memory_limit", 4),
        "await asyncio.gather(*[tools.echo() for _ in range(9)])": ("failed", "call_limit", 4),
        "import ctypes; ctypes.string_at(0)": ("failed", "worker_crash", None),
        "import os; os._exit(0)": ("failed", "worker_crash", None),
    }
    async with open_programs(max_calls=10) as run:
        for last_line, ending in endings.items():
            result = await run(WRITES + last_line)
            assert ending_of(result) == ending
            assert_keeps_its_work(result)
            assert len(result.calls) == 2


async def test_a_timeout_keeps_the_prints_and_the_calls(autojump_clock):
    result = await run_once(
        WRITES + "await tools.slow()", timeout=5, session_options={"timeouts": Timeouts(grace=30)}
    )
    assert (ending_of(result), result.elapsed, result.still_running) == (
        ("timeout", "timeout", 4),
        5,
        False,
    )
    assert "at line 4" in result.text
    assert outcomes(result)[2] == ("slow", "interrupted")
    assert_keeps_its_work(result)


async def test_an_interrupt_stops_a_computing_program_and_keeps_its_work():
    def interrupt_on_output(event):
        if event.kind == "output":
            run.session.interrupt()

    options = {"on_event": [interrupt_on_output], "timeouts": Timeouts(grace=30)}
    async with open_programs(session_options=options) as run:
        result = await run(WRITES + "while True: pass")
    assert (result.status, result.still_running) == ("interrupted", False)
    assert_keeps_its_work(result)


STALLS = {
    "await asyncio.Future()": 3,
    "await asyncio.Event().wait()": 3,
    "await asyncio.Queue().get()": 3,
    "await asyncio.sleep(float('inf'))": 3,
    "try:\n    await asyncio.Future()\nexcept BaseException:\n    print('caught')": 4,
    "async def main():\n    await asyncio.Future()\ntry:\n    asyncio.run(main())\n"
    "except BaseException:\n    print('caught')\n    await tools.add(0, 0)": 4,
    "async def a(): await y\nasync def b(): await x\n"
    "x, y = asyncio.create_task(a()), asyncio.create_task(b())\nawait x": 6,
}


async def test_a_stall_is_reported_at_once_with_its_line(autojump_clock):
    for keep_state in (False, True):
        async with open_programs(keep_state=keep_state) as run:
            for program, line in STALLS.items():
                result = await run(f"await tools.slow(7)\nprint('before')\n{program}")
                assert ending_of(result) == ("stalled", "stalled", line), program
                assert (result.output, result.elapsed, outcomes(result)) == ("before\n", 7, [("slow", "ok")])
            assert "line 3: async def a(): await y" in result.text


async def test_stall_after_waits_a_window_first(autojump_clock):
    result = await run_once("await asyncio.Future()", stall_after=4)
    assert (result.status, result.elapsed) == ("stalled", 4)
    result = await run_once("await asyncio.Future()", stall_after=math.inf)
    assert (result.status, result.elapsed) == ("timeout", 600)


async def test_slow_work_is_no_stall(autojump_clock):
    async def ponder(call, ctx):
        await trio.sleep(50 if call.name == "slow" else 0)

    options = {"before": [ponder], "timeouts": Timeouts(stall_after=1)}
    program = "await tools.slow(100)\nawait asyncio.sleep(10)\nsum(range(10**6))"
    result = await run_once(program, stall_after=1, session_options=options)
    assert (value_of(result), result.elapsed) == (499_999_500_000, 160)


UNAWAITED, UNFINISHED, UNSEEN = "was never awaited, so it did not run.", "had not finished", "never observed"
SPAWN = "asyncio.create_task"
LOOSE_ENDS = {
    "tools.add(1, 2)\n1": f"Line 1: tools.add() {UNAWAITED}",
    "x = tools.add(1, 2)\n1": f"Line 1: tools.add() {UNAWAITED}",
    "for n in range(3): tools.echo(n)": f"Line 1: tools.echo() {UNAWAITED} (3 times)",
    "async def f(): pass\nf()\n1": f"Line 2: f() {UNAWAITED}",
    "async def f(): pass\nx = f()\n1": f"Line 2: f() {UNAWAITED}",
    "x = 1\nasync def go():\n    await go()": "Line 2: go() was defined but never called, so it did not run.",
    f"{SPAWN}(tools.slow())\nawait tools.echo()": f"Line 1: tools.slow() {UNFINISHED}",
    f"{SPAWN}(tools.add(1, 2))\n1": f"Line 1: tools.add() {UNFINISHED}",
    f"async def dead(): await asyncio.Future()\n{SPAWN}(dead())": f"Line 2: dead() {UNFINISHED}",
    f"async def a(n): await ts[n]\nts = [{SPAWN}(a(n)) for n in (1, 0)]\nawait tools.echo()": (
        f"Line 2: a() {UNFINISHED}"
    ),
    f"async def main(): {SPAWN}(tools.slow())\nasyncio.run(main())": f"Line 1: tools.slow() {UNFINISHED}",
    f"{SPAWN}(tools.fail())\nawait tools.slow(1)": f"Line 1: A failure was {UNSEEN}: ToolError: no luck",
    "both = asyncio.gather(tools.fail())\nawait tools.slow(1)": f"A failure was {UNSEEN}: ToolError: no luck",
    f"async def f():\n    1/0\n{SPAWN}(f())\nawait tools.echo()": f"Line 2: A failure was {UNSEEN}",
}


async def test_loose_ends_are_warnings(autojump_clock):
    async with open_programs() as run:
        for program, warning in LOOSE_ENDS.items():
            result = await run(program)
            assert result.ok, result.text
            assert [each[: len(warning)] for each in result.warnings] == [warning], program
            assert warning in result.text
            assert result.elapsed <= 1


async def test_work_that_the_program_cancelled_is_no_loose_end(autojump_clock):
    programs = [
        "t = asyncio.create_task(tools.slow())\nawait asyncio.sleep(1)\nt.cancel()",
        "t = asyncio.create_task(tools.slow())\nt.cancel()",
        "_, rest = await asyncio.wait(map(asyncio.create_task, [tools.slow(1), tools.slow()]), timeout=2)\n"
        "for t in rest: t.cancel()",
    ]
    async with open_programs() as run:
        for program in programs:
            assert (await run(program)).warnings == (), program


async def test_pending_tasks_may_clean_up_but_cannot_hold_the_result(autojump_clock):
    result = await run_once("""
        async def tidy():
            try:
                await tools.slow()
            finally:
                await tools.echo("released")
        async def stubborn():
            while True:
                try:
                    await asyncio.sleep(1)
                except BaseException:
                    pass
        tasks = asyncio.create_task(tidy()), asyncio.create_task(stubborn())
        await asyncio.sleep(1, "done")
    """)
    assert (result.value, result.elapsed, len(result.warnings)) == ("done", 6, 2)
    assert outcomes(result) == [("slow", "interrupted"), ("echo", "ok")]


async def test_a_closing_assignment_is_named():
    result = await run_once("rows = await tools.echo([1])")
    assert value_of(result) is None
    assert "no value" in result.text
    assert "`rows`" in result.text
