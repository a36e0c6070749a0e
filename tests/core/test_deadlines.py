import math
import subprocess
import sys
import threading
import time

import pytest
import trio
from trio.testing import MockClock

from tests.core.mocks import add, batch, nap, relay, statuses
from trio_tools import Call, Context, Timeouts, ToolTimeoutError, open_runtime, tool
from trio_tools.testing import (
    assert_no_leaks,
    blocks_loop,
    dead_await,
    leaks_task,
    open_test_session,
    shields_cleanup,
    swallows_cancellation,
)


async def test_a_timeout_is_a_result_and_the_session_goes_on(autojump_clock):
    async with assert_no_leaks(), open_test_session(dead_await, add) as session:
        result = await session.call("dead_await")
        assert (result.status, result.elapsed, trio.current_time()) == ("timeout", 600, 600)
        assert (result.started, result.still_running) == (True, False)
        assert result.metadata["timeout"] is True
        assert result.output == "waiting\n"
        for words in ("timed out after 600 s", "waiting", "different way"):
            assert words in result.text
        with pytest.raises(ToolTimeoutError):
            result.unwrap()
        assert (await session.call("add", {"a": 1, "b": 2})).value == 3


@pytest.mark.parametrize(
    ("on_call", "on_tool", "agent", "kind", "expected"),
    [
        (1, 2, "fast", "task", 1),
        (None, 2, "fast", "task", 2),
        (None, None, "fast", "task", 3),
        (None, None, "other", "task", 4),
        (None, None, "other", "tool", 5),
        (None, None, None, "tool", 5),
    ],
)
async def test_the_first_deadline_that_is_set_wins(autojump_clock, on_call, on_tool, agent, kind, expected):
    hang = tool(dead_await, timeout=on_tool, kind=kind)
    timeouts = Timeouts(tool=5, task=4, agents={"fast": 3})
    async with open_test_session(hang, timeouts=timeouts, agent=agent) as session:
        assert (await session.call("dead_await", timeout=on_call)).elapsed == expected


@pytest.mark.parametrize("off", [0, math.inf])
async def test_a_limit_can_be_turned_off(autojump_clock, off):
    async with open_test_session(
        nap, tool(nap, name="own", timeout=off), timeouts=Timeouts(tool=1)
    ) as session:
        assert (await session.call("own", {"seconds": 1e6})).ok
        assert (await session.call("nap", {"seconds": 1e6}, timeout=math.inf)).ok
    async with open_test_session(nap, timeouts=Timeouts(tool=off)) as session:
        assert (await session.call("nap", {"seconds": 1e6})).ok


@pytest.mark.parametrize("bad", [0, -1, math.nan, "5", True])
async def test_a_bad_call_timeout_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="timeout"):
        Call("c", "add", timeout=bad)
    async with open_test_session(add) as session:
        with pytest.raises((TypeError, ValueError), match="timeout"):
            await session.call("add", timeout=bad)


async def test_a_tool_sees_its_deadline(autojump_clock):
    async def look():
        return trio.current_effective_deadline()

    async with open_test_session(look) as session:
        assert (await session.call("look", timeout=7)).value == 7


@pytest.mark.parametrize("stubborn", [swallows_cancellation, shields_cleanup])
async def test_a_stubborn_tool_times_out_at_deadline_plus_grace(autojump_clock, caplog, stubborn):
    async with assert_no_leaks(), open_runtime([stubborn, nap]) as runtime:
        async with runtime.open_session() as session:
            result = await session.call(stubborn.name, {"seconds": 30}, timeout=5)
            assert (result.status, result.elapsed, result.still_running) == ("timeout", 6, True)
            assert "still running" in result.text
            assert (await session.call("nap", {"seconds": 2})).elapsed == 2
        assert trio.current_time() == 8
        [lingering] = runtime.statistics().lingering
        assert f"in {stubborn.name}" in lingering.where
    assert trio.current_time() >= 30
    assert f"closing waits for {stubborn.name}" in caplog.text
    assert "hangs.py" in caplog.text


async def test_catching_the_cancellation_and_returning_is_never_ok(autojump_clock):
    async def sly():
        try:
            await trio.sleep_forever()
        except trio.Cancelled:
            return "fine"

    async with open_test_session(sly) as session:
        result = await session.call("sly", timeout=3)
    assert (result.status, result.elapsed, result.still_running) == ("timeout", 3, False)
    assert result.value == "fine"
    assert "in spite of the cancellation" in result.text


async def test_cleanup_within_the_grace_is_waited_for(autojump_clock):
    async with open_test_session(shields_cleanup) as session:
        result = await session.call("shields_cleanup", {"seconds": 0.5}, timeout=3)
    assert (result.status, result.elapsed, result.still_running) == ("timeout", 3.5, False)


async def test_with_no_grace_a_cooperative_tool_still_unwinds(autojump_clock):
    async with open_test_session(dead_await, relay, timeouts=Timeouts(grace=0)) as session:
        result = await session.call("relay", {"name": "dead_await"}, timeout=3)
    assert (result.status, result.elapsed, result.still_running) == ("timeout", 3, False)


@pytest.mark.parametrize("error", [TimeoutError, trio.TooSlowError])
async def test_a_tools_own_timeout_is_a_failure(error):
    async def impatient():
        raise error

    async with open_test_session(impatient) as session:
        result = await session.call("impatient")
    assert result.status == "failed"
    assert "timeout" not in result.metadata


async def test_a_batch_keeps_each_outcome(autojump_clock):
    async def boom():
        raise ValueError

    async with open_test_session(add, boom, dead_await) as session:
        results = await session.run(batch(("add", {"a": 1, "b": 2}), "boom", "dead_await"))
    assert statuses(results) == ["ok", "failed", "timeout"]
    assert [result.id for result in results] == ["c0", "c1", "c2"]
    assert results[0].value == 3


async def test_hung_threads_use_up_nothing():
    release = threading.Event()

    def stuck():
        release.wait(60)

    def quick():
        return "quick"

    async with (
        assert_no_leaks(),
        open_runtime([stuck, quick], timeouts=Timeouts(grace=0.1)) as runtime,
        runtime.open_session() as session,
    ):
        first = await session.call("stuck", timeout=1)
        assert (first.status, first.still_running) == ("timeout", True)
        assert 1 <= first.elapsed < 30
        results = await session.run([Call(str(n), "stuck", timeout=0.2) for n in range(200)])
        assert set(statuses(results)) == {"timeout"}
        assert all(result.still_running == result.started for result in results)
        assert (await session.call("quick")).value == "quick"
        assert trio.to_thread.current_default_thread_limiter().borrowed_tokens == 0
        assert len(runtime.statistics().lingering) == 1 + sum(result.started for result in results)
        release.set()
        while runtime.statistics().lingering:  # noqa: ASYNC110
            await trio.sleep(0.01)


def test_the_interpreter_does_not_wait_for_a_hung_thread():
    program = """
import trio
from trio.testing import MockClock
from trio_tools.testing import blocks_thread, open_test_session
async def main():
    async with open_test_session(blocks_thread) as session:
        print((await session.call("blocks_thread", {"seconds": 3600}, timeout=0.1)).status)
trio.run(main)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("timeout\n", "")


async def test_a_thread_is_not_timed_out_early_by_autojump(autojump_clock):
    def slow():
        time.sleep(0.05)
        return "done"

    async with open_test_session(slow, dead_await) as session:
        result = await session.call("slow")
        assert result.ok
        assert 0.05 <= result.elapsed < 60
        assert (autojump_clock.rate, autojump_clock.autojump_threshold) == (0, 0)
        assert (await session.call("dead_await")).elapsed == 600


async def test_delivery_releases_the_clock_from_a_lingering_call(autojump_clock):
    async def holds_on(ctx: Context):
        with ctx.busy(), trio.CancelScope(shield=True):
            await trio.sleep(3600)

    async with open_test_session(holds_on, timeouts=Timeouts(grace=0.01)) as session:
        assert (await session.call("holds_on", timeout=0.01)).still_running
        assert (autojump_clock.rate, autojump_clock.autojump_threshold) == (0, 0)


async def test_a_tool_that_blocks_the_loop_keeps_its_value(caplog):
    async with open_test_session(blocks_loop) as session:
        result = await session.call("blocks_loop", {"seconds": 0.2}, timeout=0.1)
    assert (result.status, result.value) == ("ok", "done")
    assert "blocks_loop" in result.warnings[0]
    assert "blocks_loop" in caplog.text


async def test_what_a_tool_leaves_in_its_nursery_is_cancelled(autojump_clock):
    async with open_test_session(leaks_task) as session, assert_no_leaks():
        result = await session.call("leaks_task")
    assert (result.status, result.elapsed, result.still_running) == ("ok", 0, False)


async def test_a_parent_that_had_returned_stays_ok(autojump_clock):
    async def parent(ctx: Context):
        ctx.nursery.start_soon(shields_cleanup.fn, 30)
        await trio.sleep(1)
        return "value"

    async with open_test_session(parent) as session:
        result = await session.call("parent")
    assert (result.status, result.value, result.elapsed, result.still_running) == ("ok", "value", 2, True)


async def test_a_subtree_shares_one_grace_and_children_finish_first(autojump_clock):
    finished = []

    async def layer(ctx: Context, depth: int):
        ctx.start("layer", {"depth": depth - 1}) if depth else None
        await shields_cleanup(30)

    def listen(event):
        if event.kind == "finished":
            finished.append((event.call_id, event.result.status, event.time))

    async with open_test_session(layer, on_event=listen) as session:
        result = await session.call("layer", {"depth": 2}, timeout=5, id="top")
    assert finished == [("top.1.1", "interrupted", 6), ("top.1", "interrupted", 6), ("top", "timeout", 6)]
    assert result.calls[0].still_running
    assert "because its caller timed out" in result.calls[0].text


async def test_a_lingering_call_can_start_nothing_and_holds_no_slot(autojump_clock):
    late = []

    async def zombie(ctx: Context):
        with trio.CancelScope(shield=True):
            await trio.sleep(10)
            late.append(await ctx.call("add", {"a": 1, "b": 2}))
            ctx.write("too late")

    async with open_test_session(zombie, add, max_concurrency=1) as session:
        result = await session.call("zombie", timeout=1)
        assert (await session.call("add", {"a": 1, "b": 2})).ok
        assert trio.current_time() == 2
    assert (late[0].status, late[0].started) == ("interrupted", False)
    assert result.output == ""


async def test_a_finished_call_leaves_no_deadline_for_the_clock_to_jump_to(autojump_clock):
    async with open_test_session(add) as session:
        await session.call("add", {"a": 1, "b": 2})
        await trio.to_thread.run_sync(time.sleep, 0.02)
        assert trio.current_time() == 0


@pytest.mark.parametrize("clock", [None, MockClock(autojump_threshold=0)], ids=["real", "virtual"])
def test_a_program_spends_no_inherited_time_on_its_calls(clock):
    async def program(ctx: Context):
        for _ in range(2):
            await ctx.call("nap", {"seconds": 0.6}, timeout=60)
        await trio.sleep_forever()

    async def main():
        async with open_test_session(
            nap, tool(program, kind="program"), timeouts=Timeouts(tool=0.5)
        ) as session:
            return await session.call("program")

    result = trio.run(main, clock=clock)
    assert (result.status, statuses(result.calls)) == ("timeout", ["ok", "ok"])
    assert result.elapsed == 1.7 if clock else 1.7 <= result.elapsed < 60
