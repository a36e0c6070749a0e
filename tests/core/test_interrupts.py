import os
import random
import signal
import threading

import pytest
import trio

from tests.core.mocks import add, batch, interrupt_at, nap, naps, relay, statuses
from trio_tools import Call, Context, Timeouts, open_runtime, tool
from trio_tools.testing import assert_no_leaks, dead_await, open_test_session, shields_cleanup


async def test_done_running_and_queued(autojump_clock, nursery):
    async with open_test_session(nap, max_concurrency=1) as session:
        nursery.start_soon(interrupt_at, 5, session)
        with session.turn() as turn:
            results = await session.run(naps(1, 100, 1))
        assert turn.interrupted
        assert turn.results == results
        assert [(each.status, each.started) for each in results] == [
            ("ok", True),
            ("interrupted", True),
            ("interrupted", False),
        ]
        assert "never started" in results[2].text
        assert "timeout" not in results[1].metadata
        assert trio.current_time() == 5
        assert (await session.call("nap", {"seconds": 1})).ok


async def test_an_interrupt_reaches_a_tool_as_a_timeout_does(autojump_clock, nursery):
    seen = []

    async def watch():
        try:
            await trio.sleep_forever()
        except BaseException as error:
            seen.append(type(error))
            raise

    async with open_test_session(watch) as session:
        nursery.start_soon(interrupt_at, 2, session)
        results = [await session.call("watch", timeout=1), await session.call("watch")]
    assert seen == [trio.Cancelled, trio.Cancelled]
    assert statuses(results) == ["timeout", "interrupted"]


async def test_an_idle_interrupt_is_not_remembered():
    async with open_test_session(add) as session:
        session.interrupt()
        with session.turn() as turn:
            assert (await session.call("add", {"a": 1, "b": 2})).ok
        assert not turn.interrupted


@pytest.mark.parametrize("later", [lambda s: s.call("nap", {"seconds": 1}), lambda s: s.run([])])
async def test_a_call_entered_after_the_interrupt_starts_nothing(later):
    events = []
    async with open_test_session(nap, on_event=events.append) as session:
        with session.turn() as turn:
            session.interrupt()
            await later(session)
            pytest.fail("the turn went on")
    assert (turn.interrupted, turn.results, events) == (True, [], [])


async def test_an_interrupt_reaches_nested_calls(autojump_clock, nursery):
    async with open_test_session(relay, dead_await) as session:
        nursery.start_soon(interrupt_at, 2, session)
        result = await session.call("relay", {"name": "dead_await"})
    assert statuses([result, *result.calls]) == ["interrupted", "interrupted"]
    assert result.calls[0].error.kind == "interrupted"


@pytest.mark.parametrize("how", ["call", "run", "start"])
async def test_an_interrupt_in_an_async_turn_is_the_users(autojump_clock, nursery, how):
    async with open_test_session(relay, dead_await) as session:
        nursery.start_soon(interrupt_at, 2, session)
        async with session.turn() as turn:
            if how == "start":
                turn.start(Call("c", "relay", {"name": "dead_await"}))
                await turn.wait()
            elif how == "run":
                await session.run(batch(("relay", {"name": "dead_await"})))
            else:
                await session.call("relay", {"name": "dead_await"})
    [result] = turn.results
    assert [each.error.kind for each in (result, *result.calls)] == ["interrupted"] * 2


async def test_an_interrupt_leaves_other_sessions_alone(autojump_clock, nursery):
    async with open_runtime([nap]) as runtime, runtime.open_session() as one, runtime.open_session() as two:
        nursery.start_soon(interrupt_at, 1, one)
        assert (await two.call("nap", {"seconds": 2})).ok


async def test_an_outer_cancellation_tears_down_then_propagates(autojump_clock):
    async with assert_no_leaks(), open_test_session(nap, shields_cleanup) as session:
        with trio.move_on_after(5) as outer, session.turn() as turn:
            await session.run(batch(("nap", {"seconds": 1}), "shields_cleanup", ("nap", {"seconds": 9})))
        assert outer.cancelled_caught
        assert not turn.interrupted
        assert statuses(turn.results) == ["ok", "interrupted", "interrupted"]
        assert trio.current_time() == 6


async def test_calls_can_start_while_the_model_streams(autojump_clock):
    async with open_test_session(nap) as session:
        async with session.turn() as turn:
            for call in naps(5, 1):
                turn.start(call)
                await trio.sleep(1)
            assert [result.value for result in await turn.wait()] == [5, 1]
        assert trio.current_time() == 5


async def test_an_interrupt_while_streaming_completes_the_results(autojump_clock, nursery):
    async with open_test_session(nap, shields_cleanup) as session:
        nursery.start_soon(interrupt_at, 2, session)
        async with session.turn() as turn:
            for call in batch(("nap", {"seconds": 1}), ("shields_cleanup", {"seconds": 0.5})):
                turn.start(call)
            await trio.sleep_forever()
        assert [(each.status, each.still_running) for each in turn.results] == [
            ("ok", False),
            ("interrupted", False),
        ]
        assert trio.current_time() == 2.5


async def test_a_turn_left_by_an_error_cancels_its_calls(autojump_clock):
    events = []
    async with (
        assert_no_leaks(),
        open_test_session(relay, nap, dead_await, on_event=events.append) as session,
    ):
        with pytest.raises(ConnectionError):
            async with session.turn() as turn:
                turn.start(Call("running", "relay", {"name": "dead_await"}))
                await trio.sleep(1)
                turn.start(Call("new", "nap", {"seconds": 1}))
                raise ConnectionError
        assert [(each.status, each.started, each.still_running) for each in turn.results] == [
            ("interrupted", True, False),
            ("interrupted", False, False),
        ]
    assert sorted(event.call_id for event in events if event.kind == "finished") == [
        "new",
        "running",
        "running.1",
    ]


async def test_an_async_turn_left_early_waits_out_the_grace(autojump_clock):
    async with open_test_session(shields_cleanup) as session:
        with trio.move_on_after(1):
            async with session.turn() as turn:
                turn.start(Call("c", "shields_cleanup", {"seconds": 0.5}))
                await trio.sleep_forever()
        [result] = turn.results
        assert (result.status, result.still_running, result.elapsed) == ("interrupted", False, 1.5)


async def test_a_plain_turn_cannot_start_calls():
    async with open_test_session(nap) as session:
        with session.turn() as turn, pytest.raises(RuntimeError, match="async with"):
            turn.start(Call("c", "nap", {"seconds": 1}))


async def test_one_turn_at_a_time():
    async with open_test_session() as session:
        with session.turn(), pytest.raises(RuntimeError, match="already in a turn"), session.turn():
            pass


async def test_another_tasks_call_is_no_part_of_the_turn(autojump_clock, nursery):
    results = []

    async def other(session):
        await trio.sleep(1)
        results.append(await session.call("nap", {"seconds": 5}))

    async with open_test_session(nap) as session:
        with session.turn() as turn:
            nursery.start_soon(other, session)
            await trio.sleep(2)
        await trio.sleep(10)
    assert (turn.results, statuses(results)) == ([], ["ok"])


async def test_a_listener_may_interrupt_a_batch_as_it_is_queued():
    async with open_test_session(
        nap, on_event=lambda e: e.call_id == "c0" and session.interrupt()
    ) as session:
        results = await session.run(naps(100, 100))
    assert [(each.status, each.started) for each in results] == [("interrupted", False)] * 2


async def test_interrupt_from_another_thread():
    def listen(event):
        if event.kind == "output":
            thread.start()

    async with open_test_session(dead_await, on_event=listen) as session:
        thread = threading.Thread(target=session.interrupt)
        assert (await session.call("dead_await")).status == "interrupted"
    thread.join()


@pytest.mark.parametrize("where", ["tool", "listener"])
def test_keyboard_interrupt_is_never_a_result(where):
    finished = []

    async def press():
        if where == "tool":
            signal.raise_signal(signal.SIGINT)
        await trio.sleep_forever()

    def listen(event):
        if event.kind == "finished":
            finished.append(event.result.status)
        elif where == "listener" and event.kind == "queued" and event.name == "press":
            signal.raise_signal(signal.SIGINT)

    async def main():
        async with open_test_session(press, dead_await, on_event=listen) as session:
            await session.run(batch("dead_await", "press"))
            await trio.sleep_forever()

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert finished == ["interrupted", "interrupted"]


@pytest.mark.parametrize("where", ["before", "tool", "after"])
def test_ctrl_c_while_the_main_task_waits_for_a_call(where):
    finished = []

    async def wait(*_):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        await trio.sleep_forever()

    async def work():
        if where == "tool":
            await wait()

    async def main():
        hooks = {} if where == "tool" else {where: wait}
        options = {"on_event": lambda event: finished.append(event.result), "timeouts": Timeouts(grace=0.05)}
        async with open_test_session(work, **hooks, **options) as session:
            await session.call("work")

    with pytest.raises(KeyboardInterrupt):
        trio.run(main)
    assert (finished[-1].status, "Ctrl-C" in finished[-1].text) == ("interrupted", True)


@pytest.mark.parametrize("batched", [False, True])
async def test_a_tool_passes_no_checkpoint_once_its_caller_is_cancelled(batched):
    async def work():
        scope.cancel()
        await trio.lowlevel.checkpoint()
        passed.append(True)

    passed = []
    async with open_test_session(work) as session:
        for _ in range(50):  # Trio's order of tasks is random
            with trio.CancelScope() as scope:
                await (session.run(batch("work")) if batched else session.call("work"))
            assert scope.cancelled_caught
    assert passed == []


async def test_clean_up_in_an_interrupted_turn_obeys_its_own_scope(autojump_clock):
    async with open_test_session(dead_await) as session:
        with session.turn():
            session.interrupt()
            with trio.move_on_after(2, shield=True):
                await session.call("dead_await")
    assert trio.current_time() == 2


# Python drops an exception raised in a finalizer, so a press can be lost; like a user, press again.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_closes_the_runtime():
    async def busy(ctx: Context):
        with ctx.paused():
            await trio.sleep(0.0002)
        await ctx.call("dead_await", timeout=0.0005)

    def press(delay, armed, done):
        armed.wait()
        while not done.wait(delay):
            os.kill(os.getpid(), signal.SIGINT)
            delay = 5

    async def main(armed):
        async with open_test_session(tool(busy, stall_after=1), dead_await, max_concurrency=2) as session:
            armed.set()
            while True:
                await session.run(batch(*["busy"] * 8))

    rng = random.Random(0)
    for _ in range(100):
        armed, done = threading.Event(), threading.Event()
        user = threading.Thread(target=press, args=(rng.uniform(0.005, 0.015), armed, done))
        user.start()
        try:
            with pytest.raises(KeyboardInterrupt):
                trio.run(main, armed)
        finally:
            done.set()
            armed.set()
            user.join()
