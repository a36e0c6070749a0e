"""What a cancellation does to an asyncio tool and its tasks, on the runtime's own loop or a host's."""

import asyncio
import re
import sys
import threading

import pytest
import trio

from tests.support.waiting import until
from trio_tools import Call, Context, Timeouts, aio, open_runtime
from trio_tools.aio import on_asyncio


@pytest.fixture(params=["trio", "asyncio", "uvloop"])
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
