"""Time, memory, output and calls; and virtual time."""

import pydantic
import pytest
import trio

from tests.codemode.harness import ending_of, open_programs, outcomes, run_once, value_of
from trio_tools import CodeMode, Timeouts
from trio_tools.testing import open_test_session, swallows_cancellation

RUNAWAYS = [
    "while True: pass",
    pytest.param("7**7**11", marks=pytest.mark.slow),
    pytest.param("sum(range(10**15))", marks=pytest.mark.slow),  # the host waits a second for its line
    "import threading; threading.Event().wait()",
    "while True: await asyncio.sleep(0)",
]


@pytest.mark.parametrize("program", RUNAWAYS)
async def test_a_runaway_is_stopped_while_the_host_goes_on(program):
    started = trio.Event()
    options = {"on_event": [lambda event: event.kind == "output" and started.set()]}
    order = []

    async def meanwhile():
        await started.wait()
        order.append((await run.session.call("add", {"a": 1, "b": 2})).value)

    async with (
        open_programs(compute_time=0.5, session_options=options) as run,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(meanwhile)
        result = await run(f"print('go')\n{program}")
        order.append(result.error.kind)
        assert (order, result.status, result.output) == ([3, "compute_limit"], "timeout", "go\n")
        assert value_of(await run("1 + 1")) == 2


async def test_compute_time_is_real_under_a_virtual_clock_and_names_the_line(autojump_clock):
    result = await run_once("await tools.slow(100)\nwhile True: pass", compute_time=0.5)
    assert (ending_of(result), result.elapsed) == (("timeout", "compute_limit", 2), 100)


async def test_waiting_is_not_computing():
    assert value_of(await run_once("await tools.slow(0.7)", compute_time=0.5)) == "slept 0.7"


@pytest.mark.slow
async def test_exhausting_memory_stack_or_output_leaves_the_next_program_unharmed():
    async def huge() -> str:
        return "x" * 40 * 2**20

    programs = {
        "x = []\nwhile True: x.append(bytes(10**5))": ("failed", "memory_limit", 2),
        "def f(): f()\nf()": ("failed", "uncaught_exception", 1),
        "while True: print('x' * 1000)": ("failed", "output_limit", 1),
        "while True: print('\\n' * 1000)": ("failed", "output_limit", 1),
        "#" * 2**20 + "!": ("failed", "source_limit", None),
    }
    async with open_programs(
        huge, memory=32 * 2**20, session_options={"timeouts": Timeouts(grace=30)}
    ) as run:
        for program, ending in programs.items():
            result = await run(program)
            assert ending_of(result) == ending, program[:50]
            assert len(result.text) <= 50 * 1024
            assert value_of(await run("len(bytearray(2**24))")) == 2**24
        for program in ("await tools.huge()", "x = None\nwhile True: x = [x]"):
            assert (await run(program)).error.kind == "memory_limit"


async def test_source_that_overwhelms_the_parser_is_refused():
    async with open_programs() as run:
        for program in ("(" * 5000, "+".join("1" * 200_000), "x = '\0'"):
            assert (await run(program)).error.kind in ("parse_error", "worker_crash")


async def test_the_call_limit_cannot_be_caught():
    result = await run_once(
        "while True:\n    try: await tools.echo()\n    except BaseException: pass", max_calls=5
    )
    assert ending_of(result) == ("failed", "call_limit", 2)
    assert outcomes(result) == [("echo", "ok")] * 5


@pytest.mark.slow
async def test_what_the_host_holds_of_a_programs_arguments_is_bounded():
    async def drop(rows: list) -> None:
        pass

    result = await run_once("while True: await tools.drop([',' * 2**20])", drop)
    assert ending_of(result) == ("failed", "call_limit", 1)
    assert "512 MiB of arguments" in result.error.message


async def test_an_inherited_deadline_counts_only_time_with_no_call_in_flight(autojump_clock):
    async with open_programs(session_options={"timeouts": Timeouts(tool=10)}) as run:
        result = await run("for _ in range(5): await tools.slow(9)")
        assert (result.status, result.elapsed) == ("ok", 45)
        result = await run("await tools.slow(9)\nawait asyncio.sleep(100)")
        assert (result.status, result.elapsed) == ("timeout", 19)
        result = await run("for _ in range(5): await tools.slow(9)", timeout=20)
        assert (result.status, result.elapsed) == ("timeout", 20)


async def test_a_wait_for_a_person_inside_a_program_stops_its_clock(autojump_clock):
    async def approve(call, ctx):
        if call.name == "add":
            with ctx.paused():
                await trio.sleep(3)

    program = "await asyncio.gather(tools.add(1, 2), tools.add(3, 4))"
    result = await run_once(program, timeout=1, session_options={"before": [approve]})
    assert (value_of(result), result.elapsed) == ([3, 7], 3)


@pytest.mark.slow
async def test_a_program_repeats_exactly_under_a_virtual_clock(autojump_clock):
    program = """
        import time
        start, log = time.monotonic(), []
        async def work(name, seconds):
            await tools.slow(seconds)
            log.append([name, time.monotonic() - start])
            await asyncio.sleep(1)
            log.append([await tools.echo(name), time.monotonic() - start])
        async def race():
            try:
                await asyncio.wait_for(tools.slow(3), 2.5)
            except asyncio.TimeoutError:
                log.append(["gave up", time.monotonic() - start])
        await asyncio.gather(race(), *[work(name, n % 2 + 1) for n, name in enumerate("abcd")])
        print({"x", "y", "z"})
        log
    """
    async with open_programs() as run:
        results = [await run(program) for _ in range(200)]
    traces = {
        repr((each.text, each.elapsed, [(call.name, call.status, call.elapsed) for call in each.calls]))
        for each in results
    }
    assert len(traces) == 1
    assert results[0].elapsed == 3
    assert value_of(results[0]) == [
        *(["a", 1], ["c", 1], ["b", 2], ["d", 2], ["a", 2], ["c", 2]),
        *(["gave up", 2.5], ["b", 3], ["d", 3]),
    ]


class Tagged(pydantic.BaseModel):
    tags: list[str]


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ("[1] * 400_000", "invalid_input", "items.0: Input should be a valid string\n"),
        ("[], {'tags': [1] * 50_000}", "invalid_input", "more.tags.0: Input should be a valid string\n"),
    ],
)
async def test_a_flood_of_items_is_refused_without_listing_them(arguments, kind, cause):
    async def tag(items: list[str], more: Tagged = Tagged(tags=[])) -> None: ...  # noqa: B008

    result = await run_once(f"await tools.tag({arguments})", tag)
    assert (result.error.kind, cause in result.error.message) == (kind, True)


async def test_an_integer_too_long_for_json_is_no_crash():
    result = await run_once("import sys\ngetattr(sys, 'set_int_max_str_digits', id)(0)\n10**5000")
    assert result.error.kind == "unusable_value"


async def test_a_call_that_spins_on_its_cancellation_does_not_hold_up_a_program(autojump_clock):
    async with open_test_session(swallows_cancellation, CodeMode(), timeouts=Timeouts(grace=0.1)) as session:
        assert (await session.call("swallows_cancellation", timeout=5)).still_running
        result = await session.call("execute", {"code": "await asyncio.sleep(2); await asyncio.sleep(3)"})
    assert (result.status, result.elapsed) == ("ok", 5)


async def test_computing_adds_up_across_calls_for_each_program_alone():
    busy = """
        import time
        while True:
            until = time.perf_counter() + 0.02
            while time.perf_counter() < until: pass
            await tools.add(1, 2)
    """
    results = {}

    async def keep(name, code):
        results[name] = await run(code)

    async with open_programs(compute_time=0.5) as run, trio.open_nursery() as nursery:
        nursery.start_soon(keep, "waiting", "await tools.slow(0.8)")
        nursery.start_soon(keep, "busy", busy)
    assert (results["busy"].error.kind, value_of(results["waiting"])) == ("compute_limit", "slept 0.8")
    assert len(results["busy"].calls) <= 26


async def test_a_tools_long_integer_reaches_the_program_whole():
    async def long() -> list[int]:
        return [-(7**9000), 1]

    assert value_of(await run_once("await tools.long() == [-(7**9000), 1]", long)) is True
