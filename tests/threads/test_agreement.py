"""The ways in which a tool agrees to be stopped, and `shield=True`, by which it does not."""

import random
import re
import threading
import time

import pytest
import trio

from tests.core.mocks import batch, nap, statuses
from tests.support.processes import ROOT, is_alive, linux_only
from tests.support.waiting import block_until, until
from tests.threads.servers import half_a_reply, serving
from trio_tools import Call, Context, Timeouts, tool
from trio_tools.testing import assert_no_leaks, open_test_session

PATIENT = Timeouts(grace=60)


async def interrupt(fn, ready, arguments=None, **options):
    """The result of a call that is interrupted once `ready()` is true."""
    fn = tool(fn, name="fn")
    async with open_test_session(fn, timeouts=PATIENT, **options) as session, session.turn() as turn:
        call = turn.start(Call("c", "fn", arguments))
        await until(lambda: ready() or call.result)
        session.interrupt()
    return turn.results[0]


def stopped(result):
    return (result.status, result.still_running) == ("interrupted", False)


async def test_the_callback_runs_off_the_loop_and_the_block_waits_for_it():
    def cancel():
        woken.set()
        time.sleep(0.2)
        order.append(threading.get_ident())

    def waits(ctx: Context):
        with ctx.on_cancel(cancel):
            order.append("in")
            woken.wait(60)
        order.append("out")

    order, woken = [], threading.Event()
    async with assert_no_leaks():
        assert stopped(await interrupt(waits, lambda: order))
    assert order[::2] == ["in", "out"]
    assert order[1] != threading.get_ident()


async def test_the_callback_runs_at_once_in_a_cancelled_call_and_never_in_another():
    def late(ctx: Context):
        with ctx.on_cancel(lambda: ran.append("early")):
            pass
        with ctx.on_cancel(cancelled.set):
            ran.append("in")
            cancelled.wait(60)
        with ctx.on_cancel(lambda: ran.append("late")):
            ran.append("block")

    ran, cancelled = [], threading.Event()
    assert stopped(await interrupt(late, lambda: ran))
    assert ran == ["in", "late", "block"]


async def test_an_async_tools_callback_runs_at_its_deadline(autojump_clock):
    async def plain(ctx: Context):
        with ctx.on_cancel(lambda: ran.append("plain")):
            await trio.sleep_forever()

    ran = []
    async with open_test_session(plain) as session:
        for _ in range(20):  # the tool or its supervisor may be first to wake
            result = await session.call("plain", timeout=5)
            assert (result.status, result.elapsed) == ("timeout", 5)
    await until(lambda: len(ran) == 20)


async def test_async_with_waits_for_a_slow_callback_while_the_loop_runs():
    async def waits(ctx: Context):
        try:
            async with ctx.on_cancel(slow):
                order.append("in")
                await trio.sleep_forever()
        finally:
            order.append("out")

    def slow():
        time.sleep(0.2)
        trio.from_thread.run_sync(order.append, "callback", trio_token=token)

    order, token = [], trio.lowlevel.current_trio_token()
    assert stopped(await interrupt(waits, lambda: order))
    assert order == ["in", "callback", "out"]


async def test_a_callback_that_hangs_does_not_hang_the_loop():
    async def waits(ctx: Context):
        with ctx.on_cancel(lambda: release.wait(60)):
            entered.append(True)
            await trio.sleep_forever()

    entered, release = [], threading.Event()
    result = await interrupt(waits, lambda: entered)
    release.set()
    assert (result.still_running, result.warnings) == (True, ("Still running: its on_cancel callback",))


async def test_a_callback_that_raises_is_logged_and_an_async_one_is_refused(caplog):
    async def waits(ctx: Context):
        with pytest.raises(TypeError, match="sync function"):
            ctx.on_cancel(trio.sleep_forever)
        async with ctx.on_cancel(lambda: 1 / 0):
            entered.append(True)
            await trio.sleep_forever()

    entered = []
    assert stopped(await interrupt(waits, lambda: entered))
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("rounds", [300, pytest.param(10_000, marks=pytest.mark.slow)])
async def test_a_callback_never_runs_late_or_twice(rounds):
    def races(ctx: Context, delay: float):
        def callback():
            log.append("begin")
            time.sleep(0)
            log.append("end")

        logs.append(log := [])
        with ctx.on_cancel(callback):
            token.run_sync_soon(session.interrupt)
            if delay > 0:
                time.sleep(delay)
        log.append("left")

    logs, token, rng = [], trio.lowlevel.current_trio_token(), random.Random(0)
    async with assert_no_leaks(), open_test_session(races, timeouts=PATIENT) as session:
        for _ in range(rounds):
            await session.call("races", {"delay": rng.uniform(-0.0001, 0.0004)})
    assert len(logs) == rounds
    assert set(map(tuple, logs)) == {("left",), ("begin", "end", "left")}


async def test_from_thread_follows_the_calls_scope():
    async def clean_up():
        with trio.CancelScope(shield=True):
            await trio.sleep(0.01)
        seen.append("cleaned")

    async def wait():
        seen.append("waiting")
        await trio.sleep_forever()

    def waits():
        for attempt in (wait, trio.lowlevel.checkpoint):
            with pytest.raises(trio.Cancelled):
                trio.from_thread.run(attempt)
        trio.from_thread.run(clean_up)
        while True:
            trio.from_thread.check_cancelled()

    seen = []
    async with assert_no_leaks():
        result = await interrupt(waits, lambda: seen)
    assert stopped(result)
    assert (seen, result.exception) == (["waiting", "cleaned"], None)


async def test_a_thread_that_is_cancelled_first_never_begins_and_many_never_queue():
    def meet():
        barrier.wait(60)

    barrier = threading.Barrier(60)
    async with open_test_session(meet) as session:
        assert statuses(await session.run(batch(*["meet"] * 60))) == ["ok"] * 60
    async with open_test_session(
        meet, on_event=lambda e: e.kind == "started" and session.interrupt()
    ) as session:
        assert not (await session.call("meet")).started
    assert barrier.n_waiting == 0


async def test_a_shielded_async_tool_and_its_tasks_run_to_their_end(autojump_clock):
    async def receipt(sent):
        await trio.sleep(20)
        sent.set()

    async def pay(ctx: Context):
        with ctx.on_cancel(lambda: done.append("cancelled")):
            ctx.nursery.start_soon(receipt, sent := trio.Event())
            ctx.nursery.start_soon(trio.sleep_forever)
            await sent.wait()
        return "paid"

    done = []
    async with assert_no_leaks(), open_test_session(tool(pay, shield=True, stall_after=1), nap) as session:
        result = await session.call("pay", timeout=5)
        assert (result.status, result.elapsed, result.still_running) == ("timeout", 6, True)
        await trio.sleep(100)
        [late] = session.take_late_results()
    assert (late.value, late.elapsed, done) == ("paid", 20, [])


async def test_a_shielded_sync_tool_hears_of_no_cancellation():
    def pay(ctx: Context):
        with ctx.on_cancel(lambda: seen.append("cancelled")):
            trio.from_thread.run_sync(ctx.session.interrupt)
            trio.from_thread.run(trio.sleep, 0.01)
            trio.from_thread.check_cancelled()
        return "paid"

    seen = []
    async with open_test_session(tool(pay, shield=True), timeouts=PATIENT) as session:
        result = await session.call("pay")
    assert (result.status, result.value, seen) == ("interrupted", "paid", [])


@pytest.mark.parametrize("shield", [False, True])
async def test_closing_waits_for_no_thread(shield, caplog):
    def blocks(ctx: Context):
        trio.from_thread.run_sync(ctx.session.interrupt)
        ended.append(release.wait(60))

    ended, release = [], threading.Event()
    async with open_test_session(tool(blocks, shield=shield), timeouts=Timeouts(grace=0)) as session:
        assert (await session.call("blocks")).still_running
    assert (ended, caplog.text) == ([], "")
    release.set()
    block_until(lambda: ended)


# The manual's recipes


@pytest.fixture(scope="module")
def recipes():
    page = (ROOT / "notes" / "timeouts.md").read_text("utf-8")
    names = {"__name__": "recipes"}
    exec(re.search(r"(?s)## Sync tools.*?```python\n(.*?)```", page)[1], names)
    return names


@linux_only
@pytest.mark.parametrize("name", ["build", "convert"])
async def test_a_recipe_ends_its_process(recipes, tmp_path, name):
    file = tmp_path / "pid"
    arguments = {"command": f"setsid sleep 600 & echo $! > {file}; wait"}
    if name == "convert":
        arguments = {"argv": ["sh", "-c", f"echo $$ > {file}; exec sleep 600"]}
    assert stopped(await interrupt(recipes[name], lambda: file.exists() and file.read_text(), arguments))
    assert not is_alive(int(file.read_text()))


async def test_a_recipe_ends_a_download(recipes):
    def handle(connection):
        connected.append(True)
        half_a_reply(connection)

    connected = []
    with serving(handle) as port:
        arguments = {"url": f"http://127.0.0.1:{port}/"}
        result = await interrupt(recipes["download"], lambda: connected, arguments)
    assert stopped(result)
    assert "timed out" not in str(result.exception)


async def test_a_recipe_stops_a_query_on_the_server_and_keeps_the_connection(recipes, postgres):
    from psycopg_pool import ConnectionPool

    def sleepers():
        return other.execute("select pid from pg_stat_activity where wait_event = 'PgSleep'").fetchall()

    with ConnectionPool(postgres.url, min_size=1, open=True) as pool, postgres.connect() as other:
        with pool.connection() as db:
            backend = db.info.backend_pid
        sql = {"sql": "select pg_sleep(600)"}
        assert stopped(await interrupt(recipes["query_postgres"], sleepers, sql, deps=pool))
        assert sleepers() == []
        async with open_test_session(recipes["query_postgres"], deps=pool) as session:
            result = await session.call("query_postgres", {"sql": "select pg_backend_pid()"})
    assert (result.value, result.warnings) == ([(backend,)], ())
