"""Kept state, the cap on workers, and that no process outlives its use."""

import itertools
import subprocess
import sys
import time
from decimal import Decimal
from pathlib import Path

import psutil
import pytest
import trio

from tests.codemode.harness import open_programs, run_in, slow, value_of, worker_of
from tests.support.processes import is_alive
from tests.support.waiting import until
from trio_tools import Call, Context, Timeouts, open_runtime
from trio_tools.codemode import CodeMode
from trio_tools.testing import assert_no_leaks, open_test_session


def programs(*codes):
    return [Call(id=str(n), name="execute", arguments={"code": code}) for n, code in enumerate(codes)]


async def test_by_default_nothing_is_kept():
    async with open_programs() as run:
        await run("import json\nx = json.kept = 1")
        assert value_of(await run("import json\n['x' in globals(), hasattr(json, 'kept')]")) == [False, False]


async def test_kept_state_survives_errors_and_stalls(autojump_clock):
    async with open_programs(keep_state=True) as run:
        await run(
            "for n in range(3): total = n\nasync def more(k):\n    return await tools.add(total, 6 // k)"
        )
        assert (await run("total += 1\n1/0")).status == "failed"
        assert (await run("def f(:")).status == "failed"
        assert (await run("gate = asyncio.Event()\nawait gate.wait()\ntotal = 99")).status == "stalled"
        assert value_of(await run("gate.set()\nawait asyncio.sleep(1)\nawait more(1)")) == 9
        assert (
            await run("import decimal\ndecimal.getcontext().prec = 3\nprint('heard')")
        ).output == "heard\n"
        assert value_of(await run("decimal.Decimal(1) / 3")) == Decimal("0.333")
        failed = await run("pass\nawait more(0)")
        assert failed.error.line == 2
        assert "6 // k" in failed.text


async def test_a_kept_coroutine_is_reported_only_by_the_program_that_made_it():
    async with open_programs(keep_state=True) as run:
        assert len((await run("async def f(): pass\nheld = f()")).warnings) == 1
        assert value_of(await run("1")) == 1


async def test_after_a_kill_the_result_says_that_state_was_reset(autojump_clock):
    async with open_programs(keep_state=True, timeout=5) as run:
        for program in ("await tools.slow()", "import os; os._exit(1)", "bytearray(2**33)"):
            await run("x = 1")
            assert "variables were reset" in (await run(program)).text
            assert value_of(await run("'x' in globals()")) is False


async def test_a_call_that_uses_up_the_grace_does_not_cost_the_line_or_the_word_of_the_reset(autojump_clock):
    async def stubborn() -> None:
        run.session.interrupt()
        with trio.CancelScope(shield=True):
            await released.wait()

    released = trio.Event()
    options = {"timeouts": Timeouts(grace=30)}
    async with open_programs(stubborn, keep_state=True, session_options=options) as run:
        result = await run("x = 1\nawait tools.stubborn()")
        released.set()
    assert (result.still_running, result.error.line) == (True, 2)
    assert "variables were reset" in result.text


async def test_programs_of_one_session_take_turns_on_its_state(autojump_clock):
    async with open_programs(keep_state=True) as run:
        results = await run.session.run(programs("x = await tools.slow(2)", "x"))
    assert results[1].value == "slept 2"


async def test_an_idle_worker_is_released_and_the_model_is_told(autojump_clock):
    async with open_programs(keep_state=True, idle_timeout=100) as run:
        await run("x = 1")
        await trio.sleep(99)
        assert value_of(await run("x")) == 1
        await trio.sleep(101)
        result = await run("x")
        assert "reset" in result.text
        assert "idle for 100 s" in result.text
        assert "reset" not in (await run("1")).text


async def test_a_kept_worker_cannot_compute_between_programs_and_ends_with_its_session():
    async with open_runtime([CodeMode(keep_state=True)]) as runtime:
        async with runtime.open_session() as session:
            worker = await worker_of(lambda code: run_in(session, code))
            await until(lambda: worker.status() == psutil.STATUS_STOPPED)
        await until(lambda: not worker.is_running())


async def test_programs_past_the_cap_wait_their_turn(autojump_clock):
    async def run_in_a_session():
        async with runtime.open_session() as session:
            results.append(await run_in(session, "await tools.slow(10)"))

    results = []
    async with open_runtime([slow, CodeMode(max_workers=2)]) as runtime, trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(run_in_a_session)
    assert sorted(result.elapsed for result in results) == [10, 10, 20, 20, 30]


@pytest.mark.slow
async def test_no_session_takes_the_whole_pool_and_a_program_that_waited_in_vain_never_started(
    autojump_clock,
):
    async def crowd():
        results.extend(await first.run(programs(*["await asyncio.sleep(100)"] * 64)))

    results = []
    async with (
        open_runtime([CodeMode()]) as runtime,
        runtime.open_session(max_concurrency=100) as first,
        runtime.open_session() as second,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(crowd)
        await trio.sleep(1)
        other = await run_in(second, "1 + 1")
        late = await run_in(first, "1 + 1", timeout=5)
    assert (other.value, other.elapsed) == (2, 0)
    assert (late.status, late.started, late.elapsed) == ("timeout", False, 5)
    assert "a sandbox" in late.text
    assert "may be done" not in late.text
    assert sorted(result.elapsed for result in results) == [100] * 48 + [200] * 16


async def delegate(ctx: Context, code: str) -> object:
    await trio.sleep(1)
    async with ctx.open_session() as child:
        result = await run_in(child, code)
    return result.value if result.ok else result.error.message


async def test_sub_agents_count_as_their_session(autojump_clock):
    async with (
        open_runtime([delegate, CodeMode(max_workers=4)]) as runtime,
        runtime.open_session() as first,
        runtime.open_session() as second,
        trio.open_nursery() as nursery,
    ):
        for _ in range(4):
            nursery.start_soon(first.call, "delegate", {"code": "await asyncio.sleep(100)"})
        await trio.sleep(2)
        assert (await run_in(second, "1 + 1")).elapsed == 0


@pytest.mark.parametrize("max_workers", [2, 4, pytest.param(64, marks=pytest.mark.slow)])
async def test_programs_that_await_programs_all_run(autojump_clock, max_workers):
    async with open_programs(delegate, max_workers=max_workers) as run:
        results = await run.session.run(programs(*["await tools.delegate('6 * 7')"] * max_workers))
    assert [value_of(result) for result in results] == [42] * max_workers


async def test_a_program_that_could_never_get_a_sandbox_is_refused_with_the_cause(autojump_clock):
    async def run_in_a_session():
        async with runtime.open_session() as session:
            results.append(await run_in(session, "await tools.delegate('6 * 7')"))

    results = []
    async with open_runtime([delegate, CodeMode(max_workers=3)]) as runtime, trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(run_in_a_session)
    refused, *others = sorted(results, key=lambda result: result.value == 42)
    assert "all 3 (max_workers)" in refused.value
    assert [result.value for result in others] == [42, 42]
    assert [result.elapsed for result in results] == [1, 1, 1]


async def test_one_code_mode_can_be_entered_twice_in_one_task():
    mode = CodeMode()
    async with assert_no_leaks(), mode as outer:
        async with mode as inner, open_test_session(*inner) as session:
            assert value_of(await run_in(session, "1")) == 1
        async with open_test_session(*outer) as session:
            assert value_of(await run_in(session, "2")) == 2


async def test_a_kept_worker_gives_way_at_the_cap(autojump_clock):
    async with (
        open_runtime([slow, CodeMode(keep_state=True, max_workers=1)]) as runtime,
        runtime.open_session() as first,
        runtime.open_session() as second,
    ):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run_in, first, "secret = await tools.slow(5)")
            await trio.sleep(1)
            result = await run_in(second, "'secret' in globals()")
        assert (value_of(result), result.elapsed) == (False, 4)
        assert "needed for another session" in (await run_in(first, "secret")).text


async def test_sandboxes_are_counted_while_they_run_or_keep_variables():
    async def count() -> int:
        return mode.sandboxes_in_use

    for keep_state in (False, True):
        mode = CodeMode(keep_state=keep_state)
        async with open_test_session(count, mode) as session:
            assert mode.sandboxes_in_use == 0
            assert value_of(await run_in(session, "await tools.count()")) == 1
            assert mode.sandboxes_in_use == int(keep_state)
        assert mode.sandboxes_in_use == 0


async def test_a_dead_fork_server_is_replaced():
    async with open_programs(keep_state=True, max_workers=1) as run:
        for _ in range(2):
            worker = await worker_of(run)
            server = worker.parent()
            family = [server, *server.children()]
            server.kill()
            await until(lambda family=family: not any(map(is_alive, family)))
            result = await run("await tools.add(1, 2)")
            assert value_of(result) == 3
            assert "reset" in result.text


async def test_dead_spares_are_passed_over():
    async def my_server(pid: int) -> None:
        servers.append(psutil.Process(pid).parent())

    servers = []
    async with open_programs(my_server) as run:
        await run("import os\nawait tools.my_server(os.getpid())")
        (server,) = servers
        assert server.parent() == psutil.Process()
        await until(lambda: len(server.children()) == 2)
        family = [server, *server.children()]
        server.kill()
        await until(lambda: not any(map(is_alive, family)))
        assert value_of(await run("1")) == 1


async def test_nothing_is_left_however_it_closes():
    async def reached() -> None:
        scope.cancel()

    async with assert_no_leaks():
        async with open_programs():
            pass
        for keep_state in (False, True):
            with trio.CancelScope() as scope:
                async with open_programs(reached, keep_state=keep_state) as run:
                    await run("1")
                    await run(
                        "asyncio.create_task(tools.reached())\nawait asyncio.sleep(0.001)\nwhile True: pass"
                    )
            assert scope.cancelled_caught
        with trio.move_on_after(0.01):
            async with open_programs() as run:
                await run("while True: pass")


HOST = """
import trio
from trio_tools import CodeMode, open_runtime

def announce(event):
    if event.kind == "output":
        print("running", flush=True)

async def main():
    async with open_runtime([CodeMode()], on_event=announce) as runtime, runtime.open_session() as session:
        for code in ("1", "print(1)\\nwhile True: pass"):
            await session.call("execute", {"code": code})

trio.run(main)
"""


def test_the_server_and_its_workers_end_when_the_host_is_killed():
    root = Path(__file__).parents[2]
    with subprocess.Popen([sys.executable, "-c", HOST], stdout=subprocess.PIPE, cwd=root) as host:
        try:
            assert host.stdout.readline() == b"running\n"
            family = psutil.Process(host.pid).children(recursive=True)
        finally:
            host.kill()
    assert len(family) >= 2
    trio.run(until, lambda: not any(map(is_alive, family)))


def test_a_host_needs_no_standard_error():
    host = """import os, trio
from trio_tools import CodeMode, open_runtime

async def main():
    async with open_runtime([CodeMode()]) as runtime, runtime.open_session() as session:
        print((await session.call("execute", {"code": "6 * 7"})).text)

os.close(2)
trio.run(main)
"""
    command = [sys.executable, "-c", host]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=60) == b"42\n"


@pytest.mark.slow
async def test_an_interrupt_in_the_turn_in_which_a_worker_greets_harms_no_later_program():
    async def interrupt_and_stay_busy(interrupt_at, busy_at):
        for turn in range(busy_at):
            if turn == interrupt_at:
                run.session.interrupt()
            await trio.lowlevel.checkpoint()
        time.sleep(0.03)  # noqa: ASYNC251 (the greetings all arrive before the host's next turn)

    async with open_programs() as run:
        for interrupt_at, later in itertools.product(range(3, 9), (1, 2, 3)):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(interrupt_and_stay_busy, interrupt_at, interrupt_at + later)
                await run.session.run(programs(*"123456"))
        assert value_of(await run("1 + 1")) == 2
