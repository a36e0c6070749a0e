"""What a call may still do in its grace, and what is told of one that outlives it."""

import asyncio
import dataclasses
import sqlite3
import sys
import threading
import time
from contextlib import closing
from typing import Annotated

import pydantic
import pytest
import trio
from trio.testing import wait_all_tasks_blocked
from trio_util import AsyncValue

from tests.core.mocks import add, batch, interrupt_at, nap, statuses
from trio_tools import Call, Context, Timeouts, ToolError, open_runtime, tool
from trio_tools.journal import Journal, read_journal
from trio_tools.testing import assert_no_leaks, dead_await, open_test_session, shields_cleanup


def rolls_back(seconds):
    async def migrate(ctx: Context):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await ctx.call("nap", {"seconds": seconds})

    return migrate


@pytest.mark.parametrize(("takes", "status", "when"), [(0.5, "ok", 5.5), (9, "interrupted", 6)])
@pytest.mark.parametrize("interrupt", [False, True])
async def test_shielded_clean_up_may_make_a_call_within_the_grace(
    autojump_clock, nursery, interrupt, takes, status, when
):
    async with assert_no_leaks(), open_test_session(rolls_back(takes), nap, max_concurrency=1) as session:
        if interrupt:
            nursery.start_soon(interrupt_at, 5, session)
        result = await session.call("migrate", timeout=60 if interrupt else 5)
    assert (result.status, result.elapsed) == ("interrupted" if interrupt else "timeout", when)
    assert [(each.status, each.started) for each in result.calls] == [(status, True)]
    assert not result.still_running


@pytest.mark.parametrize(("takes", "status", "when"), [(5.5, "ok", 5.5), (9, "interrupted", 6)])
async def test_a_shielded_call_in_flight_is_spared_for_the_grace(autojump_clock, takes, status, when):
    async def commit(ctx: Context):
        with trio.CancelScope(shield=True):
            await ctx.call("nap", {"seconds": takes})

    async with open_test_session(commit, nap) as session:
        result = await session.call("commit", timeout=5)
    assert (result.status, result.elapsed, statuses(result.calls)) == ("timeout", when, [status])


async def test_clean_up_without_a_shield_starts_nothing(autojump_clock):
    async def careless(ctx: Context):
        try:
            await trio.sleep_forever()
        finally:
            started.append(ctx.start("add", {"a": 1, "b": 2}))
            await ctx.call("add", {"a": 1, "b": 2})

    started = []
    async with open_test_session(careless, add) as session:
        assert not any(each.started for each in (await session.call("careless", timeout=1)).calls)
    assert (started[0].result.status, started[0].result.started) == ("interrupted", False)


async def test_a_threads_nested_call_is_cancelled_with_it():
    def relay(ctx: Context):
        try:
            trio.from_thread.run(ctx.call, "dead_await")
        finally:
            trio.from_thread.run(ctx.call, "add", {"a": 1, "b": 2})

    def listen(event):
        if event.kind == "output":
            session.interrupt()

    tools, timeouts = (relay, dead_await, add), Timeouts(grace=60)
    async with open_test_session(*tools, on_event=listen, timeouts=timeouts) as session:
        result = await session.call("relay")
    assert (result.status, result.still_running) == ("interrupted", False)
    assert [(each.name, each.status) for each in result.calls] == [("dead_await", "interrupted")]


async def test_a_call_that_only_waited_never_started(autojump_clock):
    async def needs_a_gpu(ctx: Context):
        with ctx.waiting_for("a GPU"):
            await trio.sleep(10)
        await trio.sleep_forever()

    async with open_test_session(needs_a_gpu) as session:
        early, late = [await session.call("needs_a_gpu", timeout=seconds) for seconds in (5, 15)]
    assert (early.status, early.started, late.status, late.started) == ("timeout", False, "timeout", True)
    assert ("waiting for a GPU" in early.text, "waiting for a GPU" in late.text) == (True, False)
    assert ("may be done" in early.text, "try the same call again" in early.text) == (False, True)


async def test_a_pause_and_its_end_are_events(autojump_clock):
    async def asks(ctx: Context):
        with ctx.paused(), ctx.paused():
            await trio.sleep(3)

    events = []
    async with open_test_session(asks, on_event=events.append) as session:
        await session.call("asks")
    assert [(event.kind, event.time) for event in events[2:]] == [
        ("paused", 0),
        ("resumed", 3),
        ("finished", 3),
    ]


async def test_listeners_run_on_the_loop_for_a_tool_with_a_trio_run_of_its_own():
    def nested_run(ctx: Context):
        async def main():
            ctx.write("hello")

        trio.run(main)

    threads = set()
    async with open_test_session(
        nested_run, on_event=lambda _: threads.add(threading.get_ident())
    ) as session:
        assert (await session.call("nested_run")).output == "hello"
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize(
    ("ending", "status"), [("returns", "ok"), ("raises", "failed"), ("obeys", "interrupted")]
)
async def test_the_end_of_a_lingering_call_is_told_once(autojump_clock, ending, status):
    async def write():
        with trio.CancelScope(shield=True):
            await trio.sleep(30)
        if ending == "raises":
            raise ToolError("disk full")
        if ending == "obeys":
            await trio.lowlevel.checkpoint()
        return "written"

    events = []
    async with open_test_session(write, on_event=events.append) as session:
        assert (await session.call("write", timeout=1, id="c")).still_running
        assert session.take_late_results() == []
        await trio.sleep(100)
        [late] = session.take_late_results()
        assert session.take_late_results() == []
    assert (late.id, late.status, late.still_running, late.elapsed) == ("c", status, False, 30)
    assert late.text.startswith({"ok": "written", "failed": "disk full"}.get(status, "write has now stopped"))
    assert (events[-1].kind, events[-1].time, events[-1].key) == ("ended", 30, events[0].key)
    assert events[-1].result is late


async def test_a_lingering_thread_names_its_line_and_its_late_result_passes_the_hooks(mock_clock):
    mock_clock.rate = 1
    release, ended = threading.Event(), trio.Event()

    def write():
        trio.from_thread.run_sync(mock_clock.jump, 60) or release.wait(60)  # one line, wherever it is seen
        return "token hunter2"

    async def redact(result, ctx):
        return dataclasses.replace(result, value=result.value and "token ***")

    def listen(event):
        if event.kind == "ended":
            ended.set()

    async with assert_no_leaks(), open_test_session(write, after=redact, on_event=listen) as session:
        result = await session.call("write", timeout=60)
        release.set()
        await ended.wait()
        [late] = session.take_late_results()
    assert result.still_running
    assert f"{__file__}:{write.__code__.co_firstlineno + 1} in write" in result.text
    assert (late.status, late.text) == ("ok", "token ***")


async def test_a_closed_child_sessions_late_result_goes_to_its_parent(autojump_clock):
    async def delegate(ctx: Context):
        async with ctx.open_session() as child:
            await child.call("shields_cleanup", {"seconds": 30}, timeout=1)

    async with open_test_session(delegate, shields_cleanup) as session:
        assert (await session.call("delegate")).still_running
        await trio.sleep(100)
        assert [each.name for each in session.take_late_results()] == ["shields_cleanup"]


async def test_a_stall_names_each_task_at_the_users_own_line(autojump_clock):
    async def wants(value):
        await value.wait_value(1)

    async def deadlock(ctx: Context):
        for name in ("left", "right"):
            ctx.nursery.start_soon(wants, AsyncValue(0), name=name)
        await trio.sleep_forever()

    async with open_test_session(tool(deadlock, stall_after=1)) as session:
        text = (await session.call("deadlock")).text
    line = f"{__file__}:{wants.__code__.co_firstlineno + 1} in wants"
    assert f"{line} (task left)" in text
    assert f"{line} (task right)" in text
    assert "site-packages" not in text


async def test_a_stall_on_a_healthy_siblings_lock_does_not_claim_that_it_would_recur(autojump_clock):
    lock = trio.Lock()

    async def hold(delay: float):
        await trio.sleep(delay)
        async with lock:
            await trio.sleep(60)

    async with open_test_session(tool(hold, stall_after=5)) as session:
        results = await session.run(batch(("hold", {"delay": 0}), ("hold", {"delay": 1})))
    assert statuses(results) == ["ok", "stalled"]
    assert "stall again" not in results[1].text


@pytest.mark.parametrize("in_child_task", [False, True])
async def test_a_call_that_holds_the_loop_is_named_while_it_does(caplog, in_child_task):
    async def block():
        give_up_at = time.monotonic() + 60
        while not caplog.text and time.monotonic() < give_up_at:
            time.sleep(0.05)  # noqa: ASYNC251

    async def hog():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(block) if in_child_task else await block()

    async with open_test_session(hog) as session:
        await session.call("hog", id="c7")
    [message] = caplog.messages
    assert message.startswith(f"hog (c7) is blocking the event loop at {__file__}:")


async def test_closing_names_the_task_that_holds_it_up(autojump_clock, caplog):
    async with open_test_session(shields_cleanup) as session:
        await session.call("shields_cleanup", {"seconds": 30}, timeout=1, id="c9")
    assert trio.current_time() == 31
    [message] = caplog.messages
    assert message.startswith("closing waits for shields_cleanup (c9), which has not stopped: ")


@pytest.mark.parametrize("wait", [lambda: asyncio.sleep(1), lambda: asyncio.sleep(0)])
async def test_asyncio_code_in_a_plain_tool_is_told_the_fix(wait):
    async def fetch():
        await wait()

    async with open_test_session(fetch) as session:
        assert "trio_tools.aio.on_asyncio" in (await session.call("fetch")).text


def test_opening_the_runtime_under_asyncio_is_told_the_fix():
    async def main():
        async with open_runtime():
            pass

    with pytest.raises(RuntimeError, match=r"trio_tools\.aio\.open_runtime"):
        asyncio.run(main())


@pytest.mark.parametrize("interrupt", [False, True])
async def test_a_locked_journal_keeps_no_result_waiting_for_the_lock(tmp_path, nursery, interrupt):
    path = tmp_path / "journal.db"
    async with open_test_session(add, journal=Journal(path), id="s", timeouts=Timeouts(grace=0.1)) as session:
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            if interrupt:
                nursery.start_soon(interrupt_at, trio.current_time() + 0.2, session)
            result = await session.call("add", {"a": 1, "b": 2}, timeout=None if interrupt else 0.2)
    assert (result.status, result.started) == ("interrupted" if interrupt else "timeout", False)
    assert "waiting for the journal" in result.text
    assert result.warnings == ("This result could not be written to the journal.",)
    with read_journal(path) as view:
        assert [(call.result.status, call.result.started) for call in view.calls("s")] == [
            (result.status, False)
        ]


@pytest.mark.parametrize("depth", [0, 1, 4])
@pytest.mark.parametrize("asker", ["tool", "hook"])
@pytest.mark.parametrize("interrupt", [False, True])
async def test_a_cancellation_reaches_every_nested_call_at_once(nursery, interrupt, asker, depth):
    approval, scope, ran = trio.Event(), trio.CancelScope(), []

    async def ask(call, ctx):
        if asker == "hook" and not call.arguments["depth"]:
            await approval.wait()

    async def deploy(ctx: Context, depth: int):
        if depth:
            await ctx.call("deploy", {"depth": depth - 1})
        elif asker == "tool":
            await approval.wait()
        ran.append(depth)

    async def cancel_then_approve():
        await wait_all_tasks_blocked()
        session.interrupt() if interrupt else scope.cancel()
        approval.set()

    async with open_test_session(deploy, before=ask) as session:
        nursery.start_soon(cancel_then_approve)
        with scope:
            await session.call("deploy", {"depth": depth})
    assert ran == []


async def test_a_validator_or_a_listener_that_exits_ends_nothing_else():
    async def parse(flags: Annotated[str, pydantic.AfterValidator(sys.exit)]):
        pass

    async with open_test_session(parse, on_event=sys.exit) as session:
        result = await session.call("parse", {"flags": "--help"})
    assert (result.status, type(result.exception)) == ("failed", SystemExit)


async def test_a_tool_that_gave_up_a_wait_and_went_on_has_started(autojump_clock):
    async def falls_back(ctx: Context):
        with trio.move_on_after(1), ctx.waiting_for("a GPU"):
            await trio.sleep_forever()
        await trio.sleep_forever()

    async with open_test_session(falls_back) as session:
        assert (await session.call("falls_back")).started


async def test_a_late_results_hook_runs_nothing_in_a_closed_session(autojump_clock):
    async def audit(result, ctx):
        if result.name == "shields_cleanup":
            started.append((await ctx.call("add", {"a": 1, "b": 2})).started)

    started = []
    async with open_runtime([shields_cleanup, add], after=audit) as runtime:
        async with runtime.open_session() as session:
            await session.call("shields_cleanup", {"seconds": 30}, timeout=1)
        await trio.sleep(100)
    assert started == [True, False]


async def test_a_late_results_hook_that_lingers_does_not_keep_the_runtime_open(autojump_clock):
    async def slow_audit(result, ctx):
        if not result.still_running:
            await shields_cleanup(20)

    async with (
        open_runtime([shields_cleanup], after=slow_audit) as runtime,
        runtime.open_session() as session,
    ):
        await session.call("shields_cleanup", {"seconds": 5}, timeout=1)
        await trio.sleep(100)
        assert runtime.statistics().lingering == ()


async def test_a_task_that_reaches_the_nursery_after_the_tool_has_returned_is_cancelled(
    autojump_clock, nursery
):
    async def server(task_status):
        await trio.sleep(2)
        task_status.started()
        await trio.sleep_forever()

    async def hands_out_its_nursery(ctx: Context):
        nursery.start_soon(ctx.nursery.start, server)
        await trio.sleep(1)

    async with open_test_session(hands_out_its_nursery) as session:
        assert (await session.call("hands_out_its_nursery")).ok
    assert trio.current_time() == 2


async def test_a_turn_that_is_being_left_starts_nothing(autojump_clock, nursery):
    async def start_late():
        await trio.sleep(1.25)
        with pytest.raises(RuntimeError, match="needs an open"):
            turn.start(Call("late", "shields_cleanup"))

    async with open_test_session(shields_cleanup) as session, session.turn() as turn:
        turn.start(Call("early", "shields_cleanup", {"seconds": 0.5}))
        nursery.start_soon(start_late)
        await trio.sleep(1)
    assert [result.id for result in turn.results] == ["early"]
