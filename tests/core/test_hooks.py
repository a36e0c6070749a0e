import dataclasses
from typing import Annotated

import pydantic
import pytest
import trio

from tests.core.mocks import add, batch, interrupt_at, nap, naps, relay, statuses
from trio_tools import Call, Context, Denied, ErrorInfo, Result, Timeouts, open_runtime, tool
from trio_tools.testing import dead_await, open_test_session, shields_cleanup

ONE_TWO = {"a": 1, "b": 2}


def approval(seconds, only="nap"):
    async def ask(call, ctx):
        if call.name == only:
            with ctx.paused():
                await trio.sleep(seconds)

    return ask


async def broken(*_):
    raise RuntimeError("secret")


async def hangs(*_):
    await trio.sleep_forever()


async def stubborn(*_):
    await shields_cleanup(30)


async def says_no(*_):
    return False


async def test_before_sees_validated_arguments_and_may_replace_them():
    async def double(call, ctx):
        assert (call.arguments, ctx.tool) == (ONE_TWO, add)
        return dataclasses.replace(call, arguments={**call.arguments, "a": "10"})

    async with open_test_session(add, before=double) as session:
        assert (await session.call("add", '{"a": "1", "b": 2}')).value == 12


async def test_a_replacement_is_validated_but_untouched_arguments_only_once():
    async def scale(cents: Annotated[int, pydantic.AfterValidator(lambda n: n * 100)], n: int, tag: str = 0):
        return cents, n, tag

    async def change(call, ctx):
        return {**call.arguments, "n": ctx.deps}

    async with open_runtime([scale], before=change) as runtime:
        async with runtime.open_session(deps="5") as session:
            assert (await session.call("scale", {"cents": 1, "n": 0})).value == (100, 5, 0)
        async with runtime.open_session(deps="x") as session:
            result = await session.call("scale", {"cents": 1, "n": 0})
    assert (result.status, result.started) == ("failed", False)


async def test_a_denial_covers_nested_calls_too():
    async def policy(call, ctx):
        if call.name == "add":
            raise Denied("not today")

    async with open_test_session(add, relay, before=policy) as session:
        result = await session.call("add", ONE_TWO)
        assert (result.status, result.started) == ("denied", False)
        assert "not today" in result.text
        assert (await session.call("relay", {"name": "add", "arguments": ONE_TWO})).value == "denied"


@pytest.mark.parametrize(
    ("hook", "status", "when"),
    [(broken, "failed", 0), (says_no, "failed", 0), (hangs, "timeout", 5), (stubborn, "timeout", 6)],
)
@pytest.mark.parametrize("side", ["before", "after"])
async def test_a_hook_that_goes_wrong_fails_closed(autojump_clock, side, hook, status, when):
    async def reveal():
        return "secret"

    async with open_test_session(reveal, **{side: hook}) as session:
        result = await session.call("reveal", timeout=5)
        assert trio.current_time() == when
    assert (result.status, result.started, result.value) == (status, side == "after", None)
    assert "secret" not in result.text
    assert ("ended as ok" in result.text) == (side == "after")


async def test_a_hook_that_is_not_async_is_named_as_the_cause():
    async with open_test_session(add, before=lambda call, ctx: None) as session:
        assert "must be an async function" in (await session.call("add", ONE_TWO)).text


async def test_each_hook_has_the_timeout_for_itself(autojump_clock):
    async def slow(*_):
        await trio.sleep(4)

    async with open_test_session(nap, before=[slow, slow], after=slow) as session:
        assert (await session.call("nap", {"seconds": 4}, timeout=5)).ok
        assert trio.current_time() == 16


async def test_hooks_nest_around_the_tool():
    order = []

    def mark(label):
        async def hook(*_):
            order.append(label)

        return hook

    async with (
        open_runtime([add], before=mark(1), after=mark(4)) as runtime,
        runtime.open_session(before=mark(2), after=mark(3)) as session,
    ):
        await session.call("add", ONE_TWO)
    assert order == [1, 2, 3, 4]


@pytest.mark.parametrize("field", ["value", "text"])
async def test_a_redacted_result_does_not_leak_through_its_text(field):
    async def reveal():
        return "secret"

    async def redact(result, ctx):
        return dataclasses.replace(result, **{field: "redacted " * 10_000})

    async with open_test_session(reveal, after=redact) as session:
        result = await session.call("reveal")
    assert "secret" not in result.text
    assert result.text.startswith("redacted")
    assert len(result.text) <= 50 * 1024


async def test_after_sees_the_partial_output_of_a_timeout(autojump_clock):
    async def redact(result, ctx):
        return dataclasses.replace(result, output="[redacted]")

    async with open_test_session(dead_await, after=redact) as session:
        result = await session.call("dead_await")
    assert result.status == "timeout"
    assert "[redacted]" in result.text
    assert "waiting" not in result.text


@pytest.mark.parametrize(("takes", "status", "when"), [(1.5, "ok", 1.5), (100, "interrupted", 2)])
async def test_an_interrupt_leaves_an_after_hook_the_grace(autojump_clock, nursery, takes, status, when):
    async def slow(*_):
        await trio.sleep(takes)

    async with open_test_session(add, after=slow) as session:
        nursery.start_soon(interrupt_at, 1, session)
        assert (await session.call("add", ONE_TWO)).status == status
        assert trio.current_time() == when


async def test_a_pause_stops_the_clock(autojump_clock):
    async def asks(ctx: Context):
        await trio.sleep(0.25)
        with ctx.paused():
            await trio.sleep(3)
        await trio.sleep_forever()

    async with open_test_session(nap, asks, before=approval(3), timeouts=Timeouts(tool=1)) as session:
        assert statuses(await session.run(naps(0.5, 0.5))) == ["ok", "ok"]
        assert (await session.call("asks")).elapsed == 4


@pytest.mark.parametrize("sequential", [False, True])
async def test_an_ancestors_clock_stops_while_all_its_calls_are_paused(autojump_clock, sequential):
    async def both(ctx: Context):
        calls = [ctx.start("nap", {"seconds": 0.25}) for _ in range(2)]
        return [(await call.wait()).status for call in calls]

    tools = (tool(nap, sequential=sequential), both, relay)
    async with open_test_session(*tools, before=approval(3), timeouts=Timeouts(tool=1)) as session:
        result = await session.call("relay", {"name": "both"})
    assert (result.value, result.calls[0].value) == ("ok", ["ok", "ok"])
    assert result.elapsed == (6.5 if sequential else 3.25)


async def test_an_ancestors_clock_runs_while_any_call_does(autojump_clock):
    async def both(ctx: Context):
        ctx.start("dead_await")
        await ctx.call("nap", {"seconds": 0})

    async with open_test_session(nap, dead_await, both, before=approval(30)) as session:
        result = await session.call("both", timeout=2)
    assert (result.status, result.elapsed) == ("timeout", 2)
    assert not result.calls[1].started


async def test_an_unanswered_approval_fails_closed(autojump_clock):
    async with open_test_session(nap, before=approval(1e9)) as session:
        result = await session.call("nap", {"seconds": 0})
    assert (result.elapsed, result.started, result.error.kind) == (3600, False, "unanswered")
    assert "unanswered" in result.text
    assert "denied" not in result.text


async def test_an_approval_after_cancellation_runs_nothing(autojump_clock, nursery):
    ran = []

    async def late(call, ctx):
        with ctx.paused(), trio.CancelScope(shield=True):
            await trio.sleep(call.arguments["seconds"])

    async def act(seconds: float):
        ran.append(seconds)

    async with open_test_session(act, before=late) as session:
        nursery.start_soon(interrupt_at, 1, session)
        results = await session.run(batch(("act", {"seconds": 1.5}), ("act", {"seconds": 9})))
    assert (statuses(results), ran) == (["interrupted"] * 2, [])


async def test_an_expired_deadline_is_never_revived(autojump_clock):
    async def too_late(ctx: Context):
        autojump_clock.jump(2)
        with ctx.paused():
            await trio.sleep(5)

    async with open_test_session(too_late) as session:
        result = await session.call("too_late", timeout=1)
    assert (result.error.kind, result.elapsed) == ("timeout", 2)


async def test_events_tell_the_life_of_a_call_and_a_bad_listener_is_only_logged(autojump_clock, caplog):
    events = []

    async def work(ctx: Context):
        ctx.write("hi")
        await trio.sleep(1)
        ctx.progress(1, 2, "half")

    async with open_test_session(
        work, relay, on_event=[lambda event: 1 / 0, events.append], id="s"
    ) as session:
        [result] = await session.run([Call("c", "relay", {"name": "work"})])
    assert [(event.kind, event.call_id, event.parent_id, event.time) for event in events] == [
        ("queued", "c", None, 0),
        ("started", "c", None, 0),
        ("queued", "c.1", "c", 0),
        ("started", "c.1", "c", 0),
        ("output", "c.1", "c", 0),
        ("progress", "c.1", "c", 1),
        ("finished", "c.1", "c", 1),
        ("finished", "c", None, 1),
    ]
    assert {event.session_id for event in events} == {"s"}
    assert events[-1].result is result
    assert result.ok
    assert "ZeroDivisionError" in caplog.text


async def test_a_sync_tool_uses_its_context_from_its_thread():
    def work(ctx: Context):
        ctx.write("one ")
        with ctx.paused(), ctx.busy():
            ctx.write("two")
        return trio.from_thread.run(ctx.call, "add", ONE_TWO).value

    async with open_test_session(work, add) as session:
        result = await session.call("work")
    assert (result.output, result.value) == ("one two", 3)


async def leaky(ctx: Context):
    ctx.note("note hunter2")
    return {"token": "hunter2"}


async def redacts_text(result, ctx):
    return dataclasses.replace(result, text=result.text.replace("hunter2", "***"))


async def adds_a_warning(result, ctx):
    return dataclasses.replace(result, warnings=("audited",))


async def changes_the_value(result, ctx):
    return dataclasses.replace(result, value={**result.value, "seen": True})


async def empties_the_text(result, ctx):
    return dataclasses.replace(result, text="")


async def starts_afresh(result, ctx):
    return Result("any", result.name, "denied", error=ErrorInfo("policy", "Blocked."))


@pytest.mark.parametrize(
    ("hooks", "shown"),
    [
        ([redacts_text, adds_a_warning], "Warning: audited"),
        ([redacts_text, changes_the_value], "withheld"),
        ([empties_the_text], "no text"),
        ([starts_afresh], "Blocked."),
    ],
)
async def test_no_redaction_is_undone(hooks, shown):
    async with open_test_session(leaky, after=hooks) as session:
        result = await session.call("leaky", id="c")
    assert (result.id, shown in result.text, "hunter2" in result.text) == ("c", True, False)


async def test_a_value_redacted_in_place_is_redacted_in_the_text():
    async def reveal():
        return {"token": "hunter2"}

    async def redact(result, ctx):
        result.value["token"] = "***"

    async with open_test_session(reveal, after=redact) as session:
        assert (await session.call("reveal")).text == '{"token":"***"}'


async def test_after_hooks_share_the_subtrees_one_grace(autojump_clock, nursery):
    async def layer(ctx: Context, depth: int):
        if depth:
            await ctx.call("layer", {"depth": depth - 1})
        await trio.sleep_forever()

    async with open_test_session(layer, after=hangs) as session:
        nursery.start_soon(interrupt_at, 1, session)
        assert (await session.call("layer", {"depth": 8})).status == "interrupted"
        assert trio.current_time() == 2


async def test_a_quick_after_hook_passes_a_result_whose_grace_is_spent(autojump_clock, nursery):
    async with open_test_session(shields_cleanup, after=adds_a_warning) as session:
        nursery.start_soon(interrupt_at, 1, session)
        assert (await session.call("shields_cleanup")).warnings == ("audited",)


async def test_one_callers_approval_does_not_time_out_another(autojump_clock):
    async with open_test_session(tool(nap, sequential=True), relay, before=approval(30)) as session:
        nested = {"name": "nap", "arguments": {"seconds": 1}}
        results = await session.run([Call(id, "relay", nested, timeout=5) for id in "ab"])
    assert sorted((result.value, result.elapsed) for result in results) == [("ok", 31), ("ok", 32)]


async def test_a_replacement_keeps_the_timeout_and_may_change_an_aliased_argument(autojump_clock):
    async def wait(ctx: Context, from_: Annotated[str, pydantic.Field(alias="from")]):
        ctx.write(from_)
        await trio.sleep_forever()

    async def change(call, ctx):
        return Call(call.id, call.name, {"from_": "hook"})

    async with open_test_session(wait, before=change) as session:
        result = await session.call("wait", {"from": "model"}, timeout=5)
    assert (result.output, result.elapsed) == ("hook", 5)
