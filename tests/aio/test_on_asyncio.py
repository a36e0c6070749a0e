"""asyncio tools under a Trio host."""

import asyncio
import contextvars
import functools
import logging
import re
import sys
import threading
import time
from contextlib import asynccontextmanager, suppress

import pytest
import sniffio
import trio
import trio.lowlevel
import trio.testing

from tests.support.waiting import until
from trio_tools import Call, Context, Shell, Timeouts, Tool, ToolError, ToolList, open_runtime, tool
from trio_tools.aio import on_asyncio
from trio_tools.testing import assert_no_leaks


@asynccontextmanager
async def session_of(*sources, grace=5, **options):
    async with (
        assert_no_leaks(),
        open_runtime(map(on_asyncio, sources), timeouts=Timeouts(grace=grace), **options) as runtime,
        runtime.open_session(deps="deps") as session,
    ):
        yield session


async def interrupted(session, name, ready):
    """The result of a call that is interrupted once it has set the threading.Event `ready`."""
    async with session.turn() as turn:
        turn.start(Call("c1", name))
        assert await trio.to_thread.run_sync(ready.wait, 30)
        session.interrupt()
    return turn.results[0]


async def test_every_form_of_tool_runs_on_one_loop():
    async def where(tag: str = "") -> int:
        """Say where."""
        await asyncio.sleep(0)
        assert sniffio.current_async_library() == "asyncio"
        return id(asyncio.get_running_loop())

    async def raw(arguments, ctx):
        return await where(ctx.deps)

    class Service:
        @on_asyncio
        async def method(self, tag: str = "") -> int:
            return await where()

    @asynccontextmanager
    async def toolset():
        entered = await where()

        async def inner() -> int:
            return entered if entered == await where() else 0

        yield [inner]

    sources = [
        where,
        tool(functools.partial(where, tag="x"), name="partial"),
        tool(lambda: where(), name="wrapper"),
        Tool.from_schema(raw, name="raw", input_schema={}),
        Service().method,
        toolset(),
    ]
    async with session_of(*sources) as session:
        results = await session.run(Call(each.name, each.name) for each in session.tools)
    assert len(results) == 6
    assert len({result.unwrap() for result in results}) == 1


def test_it_keeps_the_tool_and_leaves_our_own_alone():
    @on_asyncio
    @tool(timeout=3)
    async def double(number: int) -> int:
        """Double it."""
        return 2 * number

    assert (double.name, double.description, double.timeout) == ("double", "Double it.", 3)
    assert asyncio.run(double(2)) == 4
    assert on_asyncio(double) is double
    assert on_asyncio(shell := Shell()) is shell
    with pytest.raises(TypeError, match=r"asyncio\.run"):
        on_asyncio(tool(double.fn, isolation="process"))
    with pytest.raises(TypeError, match="42"):
        on_asyncio(42)


async def test_the_context_and_context_variables_cross_both_ways():
    user = contextvars.ContextVar("user")

    async def on_trio() -> str:
        await trio.lowlevel.checkpoint()
        return user.get()

    async def outer(ctx: Context) -> list:
        ctx.write("hello")
        seen = [user.get(), ctx.deps, ctx.call_id, ctx.session.id == ctx.session_id]
        user.set("bob")
        told = []
        started = ctx.start("on_trio", on_result=lambda _: told.append(asyncio.get_running_loop()))
        seen += [(await ctx.call("on_trio")).value, (await started.wait()).value, started.result.ok]
        async with ctx.open_session(tools=[tool(asyncio_only)]) as child:
            seen += [(await child.call("asyncio_only")).value, child.parent == ctx.session]
        seen.append((await ctx.run_process([sys.executable, "-c", "print(1)"], echo=False)).stdout.strip())
        with pytest.raises(AttributeError, match="TaskGroup"):
            ctx.nursery  # noqa: B018
        assert told == [asyncio.get_running_loop()]
        return seen

    async def asyncio_only() -> str:
        return await asyncio.sleep(0.001, "child")

    user.set("ann")
    async with open_runtime([on_asyncio(outer), on_trio]) as runtime, runtime.open_session(deps=7) as session:
        result = await session.call("outer", id="c1")
    assert result.unwrap() == ["ann", 7, "c1", True, "bob", "bob", True, "child", True, "1"]
    assert (result.output, len(result.calls), user.get()) == ("hello", 3, "ann")


async def test_a_timeout_arrives_as_cancelled_error_and_clean_up_may_await(mock_clock):
    mock_clock.rate = 1
    steps, token = [], trio.lowlevel.current_trio_token()

    def reach_the_deadline():
        mock_clock.jump(began + 60 - trio.current_time())  # any further would use up the grace

    async def rollback() -> None:
        steps.append("rolled back")

    async def hang(ctx: Context) -> None:
        try:
            token.run_sync_soon(reach_the_deadline)
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0.01)
            await ctx.call("rollback")
            raise

    async with session_of(hang, rollback) as session:
        began = trio.current_time()
        result = await session.call("hang", timeout=60)
        assert (result.status, result.still_running, steps) == ("timeout", False, ["rolled back"])


async def test_virtual_time_waits_for_asyncio_and_it_is_no_stall(autojump_clock):
    @tool(timeout=30, stall_after=0.01)
    async def nap() -> str:
        return await asyncio.sleep(0.05, "done")

    async with session_of(nap) as session:
        assert (await session.call("nap")).value == "done"


@pytest.mark.parametrize(
    ("error", "kind"),
    [(ToolError("no"), "tool_error"), (SystemExit(3), "exception"), (asyncio.CancelledError(), "exception")],
)
async def test_an_error_fails_only_its_call(error, kind):
    async def fail(really: bool) -> None:
        if really:
            raise error

    async with session_of(fail) as session:
        result = await session.call("fail", {"really": True})
        assert (result.status, result.error.kind) == ("failed", kind)
        assert (await session.call("fail", {"really": False})).ok


async def test_a_blocked_loop_delays_no_result(mock_clock):
    ready, release, ran = threading.Event(), threading.Event(), []

    async def block() -> str:
        ready.set()
        release.wait(60)
        return "written"

    async def other() -> None:
        ran.append(1)

    async with session_of(block, other, grace=1) as session:
        async with session.turn() as turn:
            turn.start(Call("c1", "block"))
            assert await trio.to_thread.run_sync(ready.wait, 30)
            turn.start(Call("c2", "other", timeout=1))
            await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(1)
            await trio.testing.wait_all_tasks_blocked()
            session.interrupt()
            with trio.CancelScope(shield=True):
                await trio.testing.wait_all_tasks_blocked()
            mock_clock.jump(1)
        blocker, victim = turn.results
        mock_clock.rate = 1
        release.set()
        late = []
        await until(lambda: late.extend(session.take_late_results()) or late)
    assert (blocker.status, blocker.still_running) == ("interrupted", True)
    assert (victim.status, victim.started, victim.still_running, ran) == ("timeout", False, False, [])
    assert "the asyncio loop" in victim.text
    assert re.search(r"test_on_asyncio.py:\d+ in block", blocker.text)
    assert [(each.status, each.value) for each in late] == [("ok", "written")]


async def test_a_call_that_never_reached_the_loop_has_not_started(mock_clock):
    ran = []

    async def write() -> None:
        ran.append(1)

    def use_up_the_time(event):
        if event.kind == "started":
            mock_clock.jump(1)  # the deadline fires while the loop is being opened

    async with (
        open_runtime([on_asyncio(write)], on_event=use_up_the_time) as runtime,
        runtime.open_session() as session,
    ):
        result = await session.call("write", timeout=1)
    assert (result.status, result.started, ran) == ("timeout", False, [])


async def test_statistics_name_the_users_line():
    ready, release = threading.Event(), threading.Event()

    async def stubborn() -> None:
        ready.set()
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.05)

    async with (
        open_runtime([on_asyncio(stubborn)], timeouts=Timeouts(grace=0.1)) as runtime,
        runtime.open_session() as session,
    ):
        await interrupted(session, "stubborn", ready)
        lingering = runtime.statistics().lingering
        release.set()
    [call] = lingering
    assert re.search(r"test_on_asyncio.py:\d+ in stubborn$", call.where)


async def test_a_value_becomes_data_on_the_tools_own_loop():
    async def rows() -> dict:
        loop = asyncio.get_running_loop()
        return {"rows": (asyncio.get_running_loop() is loop for _ in range(2))}

    async with session_of(rows) as session:
        assert (await session.call("rows")).value == {"rows": [True, True]}


async def test_a_tool_that_stops_the_loop_stops_nothing():
    async def stops() -> str:
        asyncio.get_running_loop().stop()
        return await asyncio.sleep(0.01, "alive")

    async with session_of(stops) as session:
        assert [(await session.call("stops")).value for _ in range(2)] == ["alive"] * 2


async def test_one_that_swallows_its_cancellation_is_named_at_its_line():
    ready, release = threading.Event(), threading.Event()

    async def stubborn() -> None:
        ready.set()
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.05)

    async with session_of(stubborn, grace=0.1) as session:
        result = await interrupted(session, "stubborn", ready)
        release.set()
    assert result.still_running
    assert re.search(r"test_on_asyncio.py:\d+ in stubborn", result.text)


class Client:
    """Answers requests from a task that it starts at first use."""

    reader = None

    def connect(self):
        self.requests = asyncio.Queue()
        self.reader = asyncio.create_task(self.read())

    async def read(self):
        while True:
            (await self.requests.get()).set_result("pong")

    async def ping(self):
        if self.reader is None:
            self.connect()
        self.requests.put_nowait(answer := asyncio.get_running_loop().create_future())
        return await answer


@pytest.mark.parametrize("connects", ["in the toolset", "in a resource", "at first use"])
async def test_a_shared_clients_task_is_spared(connects):
    client = Client()

    @asynccontextmanager
    async def connected():
        client.connect()
        yield

    async def ping(ctx: Context) -> str:
        if connects == "in a resource":
            await ctx.session_resource("client", connected)
        return await client.ping()

    @asynccontextmanager
    async def toolset():
        if connects == "in the toolset":
            client.connect()
        yield [ping]

    async with session_of(toolset()) as session:
        first, second = await session.call("ping"), await session.call("ping")
    assert (first.value, second.value, second.still_running) == ("pong", "pong", False)
    assert (first.still_running, first.text) == (False, "pong")
    assert client.reader.cancelled()


async def test_a_toolsets_tools_may_change():
    async def second() -> str:
        return await asyncio.sleep(0.001, "second")

    @asynccontextmanager
    async def toolset():
        async def first() -> None:
            tools.replace([second])

        tools = ToolList([first])
        yield tools

    async with session_of(toolset()) as session:
        assert (await session.call("first")).ok
        assert [each.name for each in session.tools] == ["second"]
        assert (await session.call("second")).value == "second"


async def test_a_toolset_closes_in_its_own_task_even_after_a_cancellation():
    tasks = []

    @asynccontextmanager
    async def toolset():
        tasks.append(asyncio.current_task())
        yield []
        await asyncio.sleep(0.01)
        tasks.append(asyncio.current_task())

    async with assert_no_leaks():
        with trio.CancelScope() as scope:
            async with open_runtime([on_asyncio(toolset())]):
                scope.cancel()
                await trio.sleep_forever()
    assert tasks == [tasks[0]] * 2


@pytest.mark.parametrize("when", ["entering", "leaving"])
async def test_a_toolsets_error_is_raised_as_itself(when):
    @asynccontextmanager
    async def toolset():
        if when == "leaving":
            yield []
        raise LookupError(when)

    async with assert_no_leaks():
        with pytest.raises(LookupError, match=when):
            async with open_runtime([on_asyncio(toolset())]):
                pass


async def test_a_toolset_that_hangs_as_it_starts_can_be_cancelled():
    @asynccontextmanager
    async def toolset():
        await asyncio.Event().wait()
        yield []

    async with assert_no_leaks():
        with trio.move_on_after(0.1) as scope:
            async with open_runtime([on_asyncio(toolset())]):
                pass
    assert scope.cancelled_caught


@pytest.mark.slow
async def test_a_cancelled_close_gives_up_on_a_toolset_that_never_ends(caplog):
    @asynccontextmanager
    async def toolset():
        yield []
        for _ in range(2):
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

    async with assert_no_leaks():
        with trio.CancelScope() as scope:
            async with open_runtime([on_asyncio(toolset())]):
                scope.cancel()
    assert "an asyncio toolset has not stopped" in caplog.text


async def test_cancellations_near_the_return_lose_nothing(caplog):
    running = set()

    async def work(number: int) -> int:
        running.add(number)
        try:
            await asyncio.sleep(number % 3 / 1000)
            time.sleep(number % 7 / 10_000)  # noqa: ASYNC251
        finally:
            running.remove(number)
        return number

    async with session_of(work, grace=30) as session:
        for number in range(500):
            result = await session.call("work", {"number": number}, timeout=(number % 29 + 1) / 10_000)
            assert result.value == number if result.ok else result.status == "timeout"
            assert not (running or result.still_running)
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []
