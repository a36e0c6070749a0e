"""What a cancellation does to an asyncio tool and its tasks, on the runtime's own loop or a host's."""

import asyncio
import re
import sys
import threading
from contextlib import AsyncExitStack

import pytest
import trio

from tests.support.waiting import until
from trio_tools import Call, Context, Timeouts, aio, open_runtime, tool
from trio_tools.aio import on_asyncio


@pytest.fixture(params=["trio", "asyncio", pytest.param("uvloop", marks=pytest.mark.slow)])
def run(request):
    """Runs `await scenario(session)` in each kind of host."""

    def run(scenario, *tools, grace=30, **options):
        async def main(opener):
            async with (
                opener(map(on_asyncio, tools), timeouts=Timeouts(grace=grace), **options) as runtime,
                runtime.open_session() as session,
            ):
                return await scenario(session)

        if request.param == "trio":
            return trio.run(main, open_runtime)
        return pytest.importorskip(request.param).run(main(aio.open_runtime))

    run.sees_tasks = request.param == "trio" or sys.version_info >= (3, 12)
    return run


async def be_interrupted(ctx):
    ctx.session.interrupt()
    await asyncio.Event().wait()


@pytest.mark.parametrize("cut_short", [False, True])
def test_a_reader_that_it_starts_at_first_use_lives(run, cut_short):
    requests, readers = asyncio.Queue(), []

    async def read():
        while True:
            (await requests.get()).set_result("pong")

    async def ping(ctx: Context, hang: bool = False) -> str:
        if not readers:
            readers.append(asyncio.create_task(read()))
        if hang:
            await be_interrupted(ctx)
        requests.put_nowait(answer := asyncio.get_running_loop().create_future())
        return await answer

    async def scenario(session):
        first = await session.call("ping", {"hang": cut_short})
        is_named = bool(re.search(r"Still running: an asyncio task, at .*py:\d+ in read", first.text))
        assert first.still_running == is_named == (cut_short and run.sees_tasks)
        assert cut_short or (first.status, first.text) == ("ok", "pong")
        assert (await session.call("ping", timeout=30)).text == "pong"
        assert not (await session.call("ping", {"hang": True})).still_running  # the reader is not this call's

    run(scenario, ping)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs task groups")
def test_a_task_group_ends_with_the_call(run):
    steps = []

    async def child():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            steps.append("cleaned up")

    async def work(ctx: Context) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(child())
            await be_interrupted(ctx)

    async def scenario(session):
        result = await session.call("work")
        assert (result.status, result.still_running, steps) == ("interrupted", False, ["cleaned up"])

    run(scenario, work)


def test_tasks_that_are_cancelled_with_it_are_not_named(run):
    async def child():
        try:
            await asyncio.Event().wait()
        finally:
            for _ in range(10):
                await asyncio.sleep(0)

    async def work(ctx: Context) -> None:
        await asyncio.gather(child(), be_interrupted(ctx))

    async def scenario(session):
        result = await session.call("work")
        assert (result.status, result.still_running) == ("interrupted", False)

    run(scenario, work)


def test_of_calls_that_are_cancelled_together_each_names_its_own_tasks(run):
    if not run.sees_tasks:
        pytest.skip("needs Task.get_context")
    release, started, written = threading.Event(), [], []

    async def write():
        await until(release.is_set)
        written.append(1)

    async def save(ctx: Context, shielded: bool) -> None:
        started.append(1)
        if len(started) == 20:
            ctx.session.interrupt()
        await (asyncio.shield(write()) if shielded else write())

    async def scenario(session):
        shields = [False, True] * 10
        results = await session.run(Call(f"c{n}", "save", {"shielded": s}) for n, s in enumerate(shields))
        release.set()
        assert [result.still_running for result in results] == shields
        await until(lambda: len(written) == 10)

    run(scenario, save)


@pytest.mark.parametrize("form", ["with", "async with"])
def test_on_cancel_runs_once_off_the_loop_before_its_block_is_left(run, form):
    stops = []

    def stop():
        stops.append(threading.current_thread())

    async def work(ctx: Context, hang: bool) -> None:
        threads.append(threading.current_thread())
        try:
            async with AsyncExitStack() as exits:
                if form == "with":
                    exits.enter_context(ctx.on_cancel(stop))
                else:
                    await exits.enter_async_context(ctx.on_cancel(stop))
                if hang:
                    await be_interrupted(ctx)
        finally:
            at_exit.append(len(stops))

    async def scenario(session):
        assert (await session.call("work", {"hang": False})).ok
        for _ in range(20):
            result = await session.call("work", {"hang": True})
            assert (result.status, result.still_running) == ("interrupted", False)

    threads, at_exit = [], []
    run(scenario, work)
    assert at_exit == list(range(21))
    assert not set(stops) & set(threads)


def test_the_loop_turns_while_async_with_waits_for_the_callback(run):
    async def work(ctx: Context) -> None:
        loop = asyncio.get_running_loop()

        def stop():
            answers.append(asyncio.run_coroutine_threadsafe(asyncio.sleep(0.05, "stopped"), loop).result(30))

        async with ctx.on_cancel(stop):
            await be_interrupted(ctx)

    async def scenario(session):
        result = await session.call("work")
        assert (result.status, result.still_running, answers) == ("interrupted", False, ["stopped"])

    answers = []
    run(scenario, work)


def test_a_shielded_tool_is_never_cancelled_and_its_ending_is_told(run):
    release, late = threading.Event(), []

    @tool(shield=True)
    async def pay(ctx: Context) -> str:
        ctx.session.interrupt()
        while not release.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return "paid"

    async def scenario(session):
        try:
            result = await session.call("pay")
        finally:
            release.set()
        assert (result.status, result.still_running) == ("interrupted", True)
        assert re.search(r"test_cancellation.py:\d+ in pay", result.text)
        await until(lambda: late.extend(session.take_late_results()) or late)
        assert (late[0].status, late[0].value) == ("ok", "paid")

    run(scenario, pay, grace=0.05)


def test_a_pool_of_postgres_connections_that_opens_at_first_use(run, postgres):
    pool = pytest.importorskip("psycopg_pool").AsyncConnectionPool(postgres.url, min_size=1, open=False)

    async def query(sql: str) -> list:
        await pool.open()
        async with pool.connection() as db:
            return await (await db.execute(sql)).fetchall()

    async def close() -> None:
        await pool.close()

    async def scenario(session):
        first = await session.call("query", {"sql": "select 1"})
        assert (first.text, first.still_running) == ("[[1]]", False)
        slow = await session.call("query", {"sql": "select pg_sleep(60)"}, timeout=0.3)
        assert (slow.status, slow.still_running) == ("timeout", False)
        sleepers = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'"
        assert (await session.call("query", {"sql": sleepers})).text == "[[0]]"
        (await session.call("close")).unwrap()

    run(scenario, query, close)
