import contextvars
import gc
import weakref

import trio

from tests.core.mocks import batch, interrupt_at, nap, naps, relay, statuses
from trio_tools import Context, Timeouts, open_runtime, tool
from trio_tools.testing import open_test_session, shields_cleanup


@tool
async def when() -> float:
    start = trio.current_time()
    await trio.sleep(1)
    return start


alone = tool(when, name="alone", sequential=True)


def values(results):
    return [result.value for result in results]


async def test_sixty_four_run_at_once_and_a_queued_clock_does_not_run(autojump_clock):
    async with open_test_session(when, timeouts=Timeouts(tool=1.5)) as session:
        assert values(await session.run(batch(*["when"] * 130))) == [0] * 64 + [1] * 64 + [2] * 2


async def test_the_runtime_limit_spans_sessions(autojump_clock):
    async with open_runtime([when], max_concurrency=3) as runtime:
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon((await runtime.start_session()).run, batch(*["when"] * 3))
            await trio.sleep(0.5)
            statistics = runtime.statistics()
        assert trio.current_time() == 2
    assert (statistics.sessions, len(statistics.running), len(statistics.queued)) == (2, 3, 3)
    assert {call.elapsed for call in statistics.running} == {0.5}


async def test_a_caller_holds_no_slot_and_its_calls_go_first(autojump_clock):
    async with open_test_session(relay, when, max_concurrency=1) as session:
        nested = ("relay", {"name": "relay", "arguments": {"name": "when"}})
        results = await session.run(batch(nested, "when"))
    assert results[0].calls[0].calls[0].value == 0
    assert results[1].value == 1


async def test_approvals_overlap_but_approved_calls_keep_the_limit(autojump_clock):
    async def ask(call, ctx):
        with ctx.paused():
            await trio.sleep(10)

    async with open_test_session(when, before=ask, max_concurrency=1) as session:
        assert sorted(values(await session.run(batch("when", "when", "when")))) == [10, 11, 12]


async def test_an_interrupt_reaches_a_call_queued_after_its_approval(autojump_clock, nursery):
    async def ask(call, ctx):
        with ctx.paused():
            await trio.sleep(1)

    async with open_test_session(nap, before=ask, max_concurrency=1) as session:
        nursery.start_soon(interrupt_at, 2, session)
        results = await session.run(naps(9, 9))
        assert sorted(result.started for result in results) == [False, True]
        assert (await session.call("nap", {"seconds": 1})).ok


async def test_a_sequential_tool_is_a_barrier(autojump_clock):
    names = ["when", "when", "alone", "when", "when", "alone", "alone"]

    async def program(ctx: Context):
        start = trio.current_time()
        return [(await call.wait()).value - start for call in [ctx.start(name) for name in names]]

    async with open_test_session(when, alone, program) as session:
        assert values(await session.run(batch(*names))) == [0, 0, 1, 2, 2, 3, 4]
        assert (await session.call("program")).value == [0, 0, 1, 2, 2, 3, 4]


async def test_a_sequential_tool_never_overlaps_itself_in_a_session(autojump_clock):
    async with open_test_session(alone, relay) as session:
        results = await session.run(batch(*[("relay", {"name": "alone"})] * 3))
    assert sorted(result.calls[0].value for result in results) == [0, 1, 2]


async def test_while_a_sequential_call_lingers_the_next_fails(autojump_clock):
    async with open_test_session(tool(shields_cleanup, sequential=True, timeout=1)) as session:
        first, second = await session.run(batch("shields_cleanup", "shields_cleanup"))
        assert statuses([first, second]) == ["timeout", "failed"]
        assert "c0 is still running" in second.text
        await trio.sleep(30)
        assert (await session.call("shields_cleanup")).started


async def test_endless_nesting_is_refused():
    async def again(ctx: Context):
        return (await ctx.call("again")).unwrap()

    for sequential, cause in ((False, "nested more than 64 deep"), (True, "inside itself")):
        async with open_test_session(tool(again, sequential=sequential)) as session:
            assert cause in (await session.call("again")).text


async def test_a_queued_call_has_its_own_callers_context_variables(autojump_clock):
    user = contextvars.ContextVar("user")
    seen = {}

    async def whoami():
        await trio.sleep(1)
        return user.get()

    async def request(name):
        user.set(name)
        seen[name] = (await session.call("whoami")).value

    async with open_test_session(whoami, max_concurrency=1) as session, trio.open_nursery() as nursery:
        for name in "abc":
            nursery.start_soon(request, name)
    assert seen == {"a": "a", "b": "b", "c": "c"}


async def test_a_call_cancelled_in_a_full_queue_is_not_kept(autojump_clock):
    class Arguments(dict): ...

    async with open_test_session(nap, max_concurrency=1) as session, trio.open_nursery() as nursery:
        nursery.start_soon(session.call, "nap", {"seconds": 10})
        await trio.sleep(1)
        arguments = Arguments(seconds=1)
        with trio.move_on_after(1):
            await session.call("nap", arguments)
        reference, arguments = weakref.ref(arguments), None
        await trio.sleep(1)
        gc.collect()
        assert reference() is None
