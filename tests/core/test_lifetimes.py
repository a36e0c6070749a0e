from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import assert_checkpoints

from tests.core.mocks import add, nap, relay
from trio_tools import Context, ToolList, open_runtime, open_tools, tool
from trio_tools.testing import assert_no_leaks, dead_await, open_test_session, shields_cleanup


@asynccontextmanager
async def toolset(log, *tools, start=0, stop=0):
    await trio.sleep(start)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep_forever)
        try:
            yield tools
            await trio.sleep(stop)
        finally:
            log.append(trio.current_time())
        nursery.cancel_scope.cancel()


def names(session):
    return [each.name for each in session.tools]


async def test_toolsets_start_side_by_side_and_keep_their_order(autojump_clock):
    async with open_test_session(toolset([], nap, start=3), add, toolset([], relay, start=2)) as session:
        assert (trio.current_time(), names(session)) == (3, ["nap", "add", "relay"])


async def test_toolsets_close_after_the_grace_even_when_cancelled(autojump_clock):
    closed = []
    async with assert_no_leaks():
        with trio.move_on_after(5):
            async with open_test_session(toolset(closed, shields_cleanup, stop=1e6)) as session:
                await session.call("shields_cleanup")
    assert closed == [6]


async def test_a_toolset_that_fails_to_start_closes_the_others(autojump_clock):
    @asynccontextmanager
    async def broken():
        await trio.sleep(1)
        raise OSError("no server")
        yield

    closed = []
    async with assert_no_leaks():
        with pytest.raises(OSError, match="no server"):
            async with open_runtime([toolset([], start=1e6), toolset(closed), broken()]):
                pass
    assert closed == [1]


async def test_start_up_can_be_cancelled(autojump_clock):
    async with assert_no_leaks():
        with trio.move_on_after(1) as scope:
            async with open_runtime([toolset([], start=1e6)]):
                pass
    assert (scope.cancelled_caught, trio.current_time()) == (True, 1)


async def test_a_crash_in_one_sessions_toolset_stays_in_that_session(autojump_clock, caplog):
    @asynccontextmanager
    async def fragile():
        try:
            yield []
        finally:
            raise OSError("gone")

    async with open_runtime([add]) as runtime, runtime.open_session() as healthy:
        with pytest.raises(OSError, match="gone"):
            async with runtime.open_session(tools=[fragile()]):
                pass
        assert (await healthy.call("add", {"a": 1, "b": 1})).ok


async def test_a_changed_tool_list_reaches_every_session():
    live = ToolList([add])

    @asynccontextmanager
    async def changing():
        yield live

    async with (
        open_runtime([open_tools([changing()])]) as runtime,
        runtime.open_session(allow="n*") as session,
    ):
        assert names(session) == []
        live.replace([add, nap])
        assert names(session) == ["nap"]
        assert (await session.call("nap", {"seconds": 0})).ok


async def test_allow_narrows_nested_calls_and_child_sessions():
    async def delegate(ctx: Context):
        async with ctx.open_session(allow=["add", "nap"], tools=[dead_await]) as child:
            assert (child.parent, child.depth) == (ctx.session, 1)
            return names(child), (await child.call("add", {"a": 1, "b": 1})).status

    async with open_test_session(add, nap, relay, delegate, allow=["nap", "relay", "delegate"]) as session:
        assert (await session.call("relay", {"name": "add"})).value == "denied"
        assert "add" not in (await session.call("ad")).text
        result = await session.call("delegate")
    assert result.value == (["nap"], "denied")
    assert [call.name for call in result.calls] == ["add"]


async def test_a_child_sessions_tools_shadow_inherited_ones():
    async def delegate(ctx: Context):
        async with ctx.open_session(tools=[tool(lambda: "own", name="add")]) as child:
            return (await child.call("add")).value

    async with open_test_session(add, delegate) as session:
        assert (await session.call("delegate")).value == "own"


async def test_a_function_may_be_listed_twice():
    async with open_test_session(add.fn, open_tools([add.fn])) as session:
        assert names(session) == ["add"]


async def test_a_sessions_own_tools_are_its_own():
    async with (
        open_runtime() as runtime,
        runtime.open_session(tools=[add]) as one,
        runtime.open_session() as two,
    ):
        assert (names(one), names(two)) == (["add"], [])


async def test_a_session_resource_opens_once_and_closes_with_the_session(autojump_clock):
    closed = []

    async def use(ctx: Context):
        return await ctx.session_resource("key", lambda: toolset(closed, object()))

    async with open_runtime([use]) as runtime:
        async with runtime.open_session() as session:
            assert (await session.call("use")).value is (await session.call("use")).value
            await trio.sleep(2)
        assert closed == [2]


async def test_closing_interrupts_calls_in_flight(autojump_clock, nursery):
    results = []

    async def request(session):
        results.append(await session.call("dead_await"))

    async with open_runtime([dead_await]) as runtime:
        session = await runtime.start_session()
        nursery.start_soon(request, session)
        await trio.sleep(1)
    assert [(result.status, result.error.kind) for result in results] == [("interrupted", "shutdown")]
    await session.aclose()
    with pytest.raises(trio.ClosedResourceError):
        await session.call("dead_await")
    with pytest.raises(trio.ClosedResourceError):
        await runtime.start_session()


async def test_the_blocks_own_error_leaves_as_itself():
    error = KeyError("mine")
    with pytest.raises(KeyError) as caught:
        async with open_test_session(toolset([], add)):
            raise error
    assert caught.value is error


@pytest.mark.parametrize(
    ("tools", "options", "cause"),
    [
        ([add, tool(nap, name="add")], {}, "two tools are named 'add'"),
        ([add, tool(add, timeout=1)], {}, "two tools are named 'add'"),
        ([42], {}, "42 is not a tool"),
        ([], {"max_concurrency": 0}, "max_concurrency"),
        ([], {"timeouts": 60}, "Timeouts"),
        ([], {"before": "hook"}, "before"),
        ([], {"text_limit": 1000}, "TextLimit"),
        ([], {"journal": "calls.db"}, "Journal"),
        ([], {"alow": []}, "alow"),
    ],
)
async def test_bad_set_up_names_the_cause(tools, options, cause):
    async with assert_no_leaks():
        with pytest.raises((TypeError, ValueError), match=cause):
            async with open_test_session(*tools, **options):
                pass


async def test_every_wait_is_a_checkpoint():
    async with open_test_session(add) as session:
        with session.turn() as turn:
            for wait in (turn.wait, lambda: session.run([]), lambda: session.call("missing")):
                with assert_checkpoints():
                    await wait()
