"""What an asyncio tool leaves on its loop: the one that the runtime owns, or a host's."""

import asyncio
import concurrent.futures
import functools
import sys
import threading
import time

import pytest
import trio

from tests.aio.hosting import on_each_loop, session_of
from trio_tools import Timeouts, aio, open_runtime, tool
from trio_tools.aio import on_asyncio

needs_eager_tasks = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs eager tasks")


@pytest.fixture(params=["trio", "asyncio", "uvloop"])
def run(request):
    """Runs `await scenario(session, sleep)` in each kind of host."""

    def run(scenario, *tools, grace=30, **options):
        async def main(opener, sleep):
            async with (
                opener(map(on_asyncio, tools), timeouts=Timeouts(grace=grace), **options) as runtime,
                runtime.open_session() as session,
            ):
                return await scenario(session, sleep)

        if request.param == "trio":
            return trio.run(main, open_runtime, trio.sleep)
        return pytest.importorskip(request.param).run(main(aio.open_runtime, asyncio.sleep))

    return run


async def until(condition, sleep):
    give_up_at = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up_at
        await sleep(0.01)


def test_its_own_bare_task_ends_with_the_call(run):
    kept, fired = [], []

    async def leave() -> None:
        asyncio.get_running_loop().call_later(0.001, fired.append, "in time")
        await asyncio.sleep(0.01)
        kept.append(asyncio.Task(asyncio.sleep(60)))

    async def scenario(session, sleep):
        result = await session.call("leave")
        assert (result.status, result.still_running, fired) == ("ok", False, ["in time"])
        assert kept[0].cancelled()

    run(scenario, leave)


def test_its_own_timer_is_reported_and_still_fires(run):
    quota = asyncio.Semaphore(1)

    async def limited() -> None:
        await quota.acquire()
        loop = asyncio.get_running_loop()
        loop.call_later(0.5, quota.release)
        loop.call_at(when=loop.time() + 60, callback=print)

    async def scenario(session, sleep):
        for _ in range(2):
            result = await session.call("limited", timeout=30)
            assert (result.status, "Still running: the timer for print" in result.text) == ("ok", True)

    run(scenario, limited)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs task groups")
def test_a_task_that_it_hands_to_the_hosts_group_is_spared():
    async def main():
        release = asyncio.Event()

        async def submit() -> None:
            jobs.append(group.create_task(release.wait()))

        async with session_of(submit) as session, asyncio.TaskGroup() as group:
            result = await session.call("submit")
            release.set()
        assert result.still_running and jobs[0].result()

    jobs = []
    asyncio.run(main())


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs a pool of interpreters")
def test_a_pool_of_interpreters_works(run):
    async def compute() -> int:
        with concurrent.futures.InterpreterPoolExecutor(1) as pool:
            return await asyncio.get_running_loop().run_in_executor(pool, abs, -1)

    async def scenario(session, sleep):
        assert (await session.call("compute")).value == 1

    run(scenario, compute)


def test_a_timer_of_a_library_in_another_environment_is_not_reported(run):
    library = {"__name__": "client", "__file__": "/base/lib/site-packages/client.py"}
    exec("def keep_alive(loop): loop.call_later(60, keep_alive, loop)", library)

    async def fetch() -> None:
        library["keep_alive"](asyncio.get_running_loop())

    async def scenario(session, sleep):
        assert not (await session.call("fetch")).still_running

    run(scenario, fetch)


@on_each_loop
async def test_the_hosts_loop_is_left_as_it_was():
    loop = asyncio.get_running_loop()
    loop.call_later = hosts = functools.partial(loop.call_later)
    async with session_of():
        pass
    assert (loop.call_later, "call_soon" in vars(loop)) == (hosts, False)


def test_a_task_of_the_hosts_that_it_wakes_is_left_alone(run):
    class Worker:
        def start(self):
            self.wake = asyncio.Event()
            self.task = asyncio.create_task(self.work())

        async def work(self):
            await self.wake.wait()
            await asyncio.sleep(60)

    async def start() -> None:
        worker.start()

    async def wake() -> None:
        worker.wake.set()

    async def scenario(session, sleep):
        await session.call("start")
        assert not (await session.call("wake")).still_running
        assert not worker.task.done()

    worker = Worker()
    run(scenario, start, wake)


class Helper:
    """Code other than the tool's. All that it starts goes on until `release` is set."""

    def __init__(self):
        self.release, self.landed = threading.Event(), []

    def timer(self):
        if self.release.is_set():
            self.landed.append(1)
        else:
            asyncio.get_running_loop().call_later(0.01, self.timer)

    def bare_task(self):
        self.task = asyncio.Task(self.write())

    def eager_task(self):
        self.task = asyncio.Task(self.write(), loop=asyncio.get_running_loop(), eager_start=True)

    def timer_then_task(self):
        asyncio.get_running_loop().call_later(0.01, self.bare_task)

    def thread(self):
        asyncio.get_running_loop().run_in_executor(None, lambda: self.landed.append(self.release.wait(60)))

    async def write(self):
        while not self.release.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self.landed.append(1)


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("timer", "the timer for Helper.timer"),
        ("bare_task", "the task Helper.write"),
        pytest.param("eager_task", "the task Helper.write", marks=needs_eager_tasks),
        ("timer_then_task", "the task Helper.write"),
        ("thread", "in a thread"),
    ],
)
def test_what_other_code_starts_is_spared_and_reported(run, kind, named):
    helper = Helper()

    @tool(sequential=True)
    async def save(really: bool) -> None:
        if really:
            getattr(helper, kind)()

    async def scenario(session, sleep):
        try:
            result = await session.call("save", {"really": True}, id="c1")
            assert (result.status, result.still_running, named in result.text) == ("ok", True, True)
            assert (await session.call("save", {"really": False})).ok
        finally:
            helper.release.set()
        await until(lambda: helper.landed, sleep)

    run(scenario, save)


@pytest.mark.parametrize("name", ["forgets", "gives_up", "shields"])
def test_its_own_work_lingers_and_its_end_is_told(run, name):
    helper, events = Helper(), []

    def write():
        helper.landed.append(helper.release.wait(60))

    async def through_a_library():
        await asyncio.to_thread(write)

    async def forgets() -> None:
        asyncio.get_running_loop().run_in_executor(None, write)

    async def gives_up() -> None:
        await asyncio.wait([asyncio.create_task(through_a_library())], timeout=0.3)

    async def shields() -> None:
        asyncio.shield(helper.write())

    async def scenario(session, sleep):
        try:
            result = await session.call(name, id="c1")
            assert (result.still_running, helper.landed) == (True, [])
            assert name == "shields" or "write, in a thread" in result.text
        finally:
            helper.release.set()
        await until(lambda: any(event.kind == "ended" for event in events), sleep)
        assert ([each.id for each in session.take_late_results()], helper.landed) == (["c1"], [1])

    run(scenario, forgets, gives_up, shields, grace=1, on_event=events.append)


def test_closing_waits_for_no_thread(run):
    release, events = threading.Event(), []

    async def forgets() -> None:
        asyncio.get_running_loop().run_in_executor(pool, release.wait, 60)

    async def scenario(session, sleep):
        assert (await session.call("forgets")).still_running

    with concurrent.futures.ThreadPoolExecutor() as pool:
        run(scenario, forgets, grace=0.1, on_event=events.append)
        release.set()
    assert (events[-1].result.status, "without waiting" in events[-1].result.text) == ("failed", True)


def test_a_timer_that_other_code_has_cancelled_is_not_reported(run):
    def guard():
        return asyncio.get_running_loop().call_later(60, print)

    async def work() -> None:
        for _ in range(100):
            guard().cancel()

    async def scenario(session, sleep):
        assert (await session.call("work")).warnings == ()

    run(scenario, work)
