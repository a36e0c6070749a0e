import math
import time
from contextlib import aclosing, asynccontextmanager

import pytest
import trio

from tests.core.mocks import nap, relay
from trio_tools import Context, StalledError, Timeouts, fail_after_stall, move_on_after_stall, tool
from trio_tools.testing import assert_no_leaks, dead_await, open_test_session, shields_cleanup


@pytest.mark.parametrize("active_for", [0, 0.5, 10, 25, 1e9])
async def test_it_fires_one_window_after_the_last_activity(autojump_clock, active_for):
    async with assert_no_leaks(), move_on_after_stall(10) as scope:
        await trio.sleep(active_for)
        await trio.Event().wait()
    assert (scope.stalled, trio.current_time()) == (True, active_for + 10)


async def test_a_child_that_has_ended_counts_as_activity(autojump_clock):
    async with move_on_after_stall(10) as scope:
        scope.nursery.start_soon(trio.sleep, 7)
        await trio.sleep(math.inf)
    assert trio.current_time() == 17


async def test_the_diagnostic_shows_each_parked_task(autojump_clock):
    async def consumer():
        await trio.Event().wait()

    with pytest.raises(StalledError, match=r"(?s)test_stalls.py:\d+ in consumer") as caught:
        async with fail_after_stall(1) as scope:
            scope.nursery.start_soon(consumer)
    assert "1 s" in str(caught.value)


async def test_tasks_outside_the_scope_do_not_count(autojump_clock):
    async def tick():
        while True:  # noqa: ASYNC110
            await trio.sleep(1)

    async with trio.open_nursery() as outside:
        async with move_on_after_stall(5):
            outside.start_soon(tick)
            await trio.sleep_forever()
        outside.cancel_scope.cancel()
    assert trio.current_time() == 5


async def test_a_wake_up_at_the_very_end_of_the_window_is_in_time(autojump_clock, nursery):
    async def wake(event):
        await trio.sleep(5)
        event.set()

    for _ in range(20):
        nursery.start_soon(wake, event := trio.Event())
        async with fail_after_stall(5):
            await event.wait()
    assert trio.current_time() == 100


async def test_trackers_nest(autojump_clock):
    async with move_on_after_stall(100) as outer:
        async with move_on_after_stall(3) as inner:
            await trio.sleep_forever()
        await trio.sleep_forever()
    assert (inner.stalled, outer.stalled, trio.current_time()) == (True, True, 103)


async def test_threads_io_busy_blocks_and_busy_loops_never_trip_it(nursery):
    async def later(action):
        await trio.sleep(0.1)
        await action()

    near, far = trio.socket.socketpair()
    event = trio.Event()
    with near, far:
        async with fail_after_stall(0.02) as scope:
            await trio.to_thread.run_sync(time.sleep, 0.1)
            nursery.start_soon(later, lambda: far.send(b"x"))
            await near.recv(1)
            nursery.start_soon(later, lambda: trio.to_thread.run_sync(trio.from_thread.run_sync, event.set))
            with scope.busy():
                await event.wait()
            time.sleep(0.1)  # noqa: ASYNC251
            until = time.monotonic() + 0.1
            while time.monotonic() < until:
                await trio.lowlevel.checkpoint()
    assert not scope.stalled


async def test_an_error_leaves_as_itself():
    with pytest.raises(KeyError):
        async with move_on_after_stall(1):
            raise KeyError


async def test_a_slow_call_is_pending(autojump_clock):
    async with open_test_session(dead_await) as session, fail_after_stall(1):
        assert (await session.call("dead_await")).elapsed == 600


async def test_a_stalled_tool(autojump_clock):
    async with open_test_session(tool(dead_await, stall_after=5), shields_cleanup) as session:
        result = await session.call("dead_await")
        assert (result.status, result.elapsed, result.output) == ("stalled", 5, "waiting\n")
        assert "in dead_await" in result.text
        with pytest.raises(StalledError):
            result.unwrap()
        assert (await session.call("shields_cleanup")).status == "timeout"


async def test_a_stubborn_stalled_tool_ends_after_the_grace(autojump_clock):
    async with open_test_session(shields_cleanup, timeouts=Timeouts(stall_after=5)) as session:
        result = await session.call("shields_cleanup")
    assert (result.status, result.elapsed, result.still_running) == ("stalled", 6, True)


async def test_slow_calls_hooks_and_pauses_never_stall_a_tool(autojump_clock, nursery):
    async def slow_hook(call, ctx):
        with trio.move_on_after(50):
            await trio.Event().wait()

    async def starts(ctx: Context):
        done = trio.Event()
        ctx.start("nap", {"seconds": 50}, on_result=lambda result: done.set())
        await done.wait()
        with ctx.paused(), trio.move_on_after(50):
            await trio.Event().wait()

    async with open_test_session(
        nap, relay, starts, before=slow_hook, timeouts=Timeouts(stall_after=1)
    ) as session:
        assert (await session.call("relay", {"name": "starts"})).value == "ok"


async def test_progress_from_outside_counts_as_activity(autojump_clock, nursery):
    async def report(ctx):
        for _ in range(10):
            await trio.sleep(0.5)
            ctx.progress()

    async def waits(ctx: Context):
        nursery.start_soon(report, ctx)
        await trio.sleep_forever()

    async with open_test_session(tool(waits, stall_after=1)) as session:
        result = await session.call("waits")
    assert (result.status, result.elapsed) == ("stalled", 6)


async def test_a_sleep_behind_an_opaque_awaitable_or_in_a_resource_is_pending(autojump_clock):
    async def slowly():
        await trio.sleep(50)
        yield []

    async def patient(ctx: Context):
        async with aclosing(slowly()) as items:
            await anext(items, None)
        await ctx.session_resource("key", asynccontextmanager(slowly))
        async with ctx.open_session(tools=[asynccontextmanager(slowly)()]):
            await trio.sleep_forever()

    async with open_test_session(tool(patient, stall_after=1)) as session:
        result = await session.call("patient")
    assert (result.status, result.elapsed) == ("stalled", 151)
