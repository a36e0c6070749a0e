"""Real asyncio clients: cut short, and then used again."""

import asyncio
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import pytest
import trio

from trio_tools import Call, open_runtime
from trio_tools.aio import on_asyncio
from trio_tools.testing import assert_no_leaks

aiohttp = pytest.importorskip("aiohttp")
aiosqlite = pytest.importorskip("aiosqlite")
web = pytest.importorskip("aiohttp.web")

ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"


@asynccontextmanager
async def http(waiting):
    async def answer(request):
        if request.path == "/hang":
            waiting.set()
            await asyncio.Event().wait()
        return web.Response(text="1")

    runner = web.ServerRunner(web.Server(answer, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    # With one connection, the next call works only if the cancelled one has given it back.
    url, connector = f"http://127.0.0.1:{runner.addresses[0][1]}", aiohttp.TCPConnector(limit=1)
    async with aiohttp.ClientSession(url, connector=connector) as client:

        async def use(hang: bool) -> int:
            async with client.get("/hang" if hang else "/") as response:
                return int(await response.text())

        yield [use]
    await runner.cleanup()


@asynccontextmanager
async def sqlite(waiting):
    async with aiosqlite.connect(":memory:") as db:
        await db.set_progress_handler(waiting.set, 10_000)

        async def use(hang: bool) -> int:
            try:
                [[value]] = await db.execute_fetchall(ENDLESS if hang else "select 1")
            except asyncio.CancelledError:
                await asyncio.to_thread(waiting.wait, 30)
                await db.interrupt()
                raise
            return value

        yield [use]


@pytest.mark.parametrize("ending", ["timeout", "interrupted"])
@pytest.mark.parametrize("toolset", [http, sqlite])
async def test_a_client_outlives_a_cancelled_call(toolset, ending, mock_clock):
    mock_clock.rate = 1
    waiting = threading.Event()
    async with (
        assert_no_leaks(),
        open_runtime([on_asyncio(toolset(waiting))]) as runtime,
        runtime.open_session() as session,
    ):
        async with session.turn() as turn:
            began = trio.current_time()
            turn.start(Call("c1", "use", {"hang": True}, timeout=60 if ending == "timeout" else None))
            assert await trio.to_thread.run_sync(waiting.wait, 30)
            if ending == "interrupted":
                session.interrupt()
            else:
                mock_clock.jump(began + 60 - trio.current_time())  # any further would use up the grace
            await turn.wait()
        assert [(result.status, result.still_running) for result in turn.results] == [(ending, False)]
        result = await session.call("use", {"hang": False}, timeout=30)
        assert (result.value, result.warnings) == (1, ())


FORGETFUL = """
import asyncio, aiohttp, aiosqlite, trio
from trio_tools import open_runtime
from trio_tools.aio import on_asyncio

async def use() -> None:
    %s

async def main():
    for source in (on_asyncio(use), use):
        async with open_runtime([source]) as runtime, runtime.open_session() as session:
            result = await session.call("use")
            print(result.status, "on_asyncio" in result.text)

trio.run(main)
"""


@pytest.mark.parametrize(
    "line",
    [
        "await asyncio.sleep(0.001)",
        "async with aiohttp.ClientSession(): pass",
        "async with aiosqlite.connect(':memory:'): pass",
    ],
)
@pytest.mark.slow
def test_without_on_asyncio_the_error_names_it(line):
    # In a process of its own, since the libraries are left half made.
    done = subprocess.run(
        [sys.executable, "-c", FORGETFUL % line], capture_output=True, text=True, timeout=100
    )
    assert done.stdout.splitlines() == ["ok False", "failed True"], done.stderr
