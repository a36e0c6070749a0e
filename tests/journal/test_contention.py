"""Other writers and a full disk, and what the journal keeps of a call that waits or lingers."""

import shutil
import sqlite3
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.journal.helpers import add, journalled, opened, stored_calls, write_lock
from tests.support.waiting import until
from trio_tools import Context, Timeouts, open_runtime
from trio_tools.journal import Journal, JournalError, file, log, read_journal, rows
from trio_tools.journal.errors import BusyError
from trio_tools.journal.store import Store
from trio_tools.results import Result, Status


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("trio_tools.journal.writer._RETRY", 0.02)


def messages(path):
    with read_journal(path) as view:
        return view.messages("s")


async def test_a_deadline_falls_under_a_held_lock_and_the_rows_are_stored_later(place, autojump_clock):
    async with journalled(place, timeouts=Timeouts(grace=0.05)) as session:
        with write_lock(place):
            session.log.add_message({"n": 1})
            with trio.move_on_after(0.1) as scope:
                await session.log.flush()
            assert scope.cancelled_caught
            result = await session.call("add", {"a": 1, "b": 2}, timeout=0.1)
            assert (result.status, result.started) == ("timeout", False)
        await until(lambda: messages(place) and stored_calls(place))
        assert stored_calls(place)[0].result.status == "timeout"


async def test_other_sessions_commit_while_a_long_one_is_being_read(place, monkeypatch):
    reading, may_finish = threading.Event(), threading.Event()

    def slowly(bodies):
        reading.set()
        assert may_finish.wait(30)
        return rows.decode_messages(bodies)

    async with journalled(place) as session:
        session.log.add_message({"n": 1})
    monkeypatch.setattr("trio_tools.journal.journal.decode_messages", slowly)
    async with open_runtime([add], journal=Journal(place)) as runtime, trio.open_nursery() as nursery:
        other = await runtime.start_session()
        nursery.start_soon(runtime.start_session, "s")
        await until(reading.is_set)
        result = await other.call("add", {"a": 1, "b": 2})
        may_finish.set()
    assert (result.value, result.warnings) == (3, ())


async def test_rows_are_stored_unasked_after_a_lock_that_outlasted_all_patience(place, monkeypatch):
    async with journalled(place) as session:
        monkeypatch.setattr("trio_tools.journal.jobs.BUSY_TIMEOUT", 0.1)
        with write_lock(place):
            session.log.add_message({"n": 1})
            with pytest.raises(JournalError, match=r"another process holds its write lock|lock timeout"):
                await session.log.flush()
        await until(lambda: messages(place) == [{"n": 1}])


async def test_a_held_lock_holds_neither_a_cancelled_opening_nor_a_closing(place, monkeypatch):
    monkeypatch.setattr("trio_tools.journal.jobs.BUSY_TIMEOUT", 3600)
    monkeypatch.setattr("trio_tools.journal.journal._RELEASE_PATIENCE", 0.05)
    async with open_runtime(journal=(journal := Journal(place))) as runtime:
        session = await runtime.start_session("s")
        with write_lock(place):
            with trio.move_on_after(0.1) as scope:
                await runtime.start_session("late")
            assert scope.cancelled_caught
            session.log.add_message({"n": 1})
            await session.aclose()
        assert {each.held_by for each in await journal.sessions()} == {None}
        assert messages(place) == [{"n": 1}]


async def test_an_opening_does_not_overtake_a_cancelled_deletion_that_found_a_lock(path, monkeypatch):
    attempts, delete = [], Store.delete

    def busy_at_first(store, id):
        attempts.append(id)
        if len(attempts) < 10:
            raise BusyError("locked")
        return delete(store, id)

    async with opened(path) as calls:
        calls.log.add_message({"n": 1})
    monkeypatch.setattr(Store, "delete", busy_at_first)
    async with Journal(path) as journal:
        with trio.move_on_after(0):
            await journal.delete_session("s")
        async with journal.open_session("s") as reopened:
            assert reopened.messages == []


async def test_an_opening_does_not_overtake_a_cancelled_deletion_by_joining_an_earlier_opening(path):
    found = {}

    async def visit(id):
        async with journal.open_session(id) as session:
            found[id] = session.messages

    async with opened(path) as calls:
        calls.log.add_message({"n": 1})
    async with Journal(path) as journal, trio.open_nursery() as nursery:
        with journal._writer.lock:  # so that all three fall in one turn of the writer's thread
            nursery.start_soon(visit, "other")
            await wait_all_tasks_blocked()
            with trio.move_on_after(0):
                await journal.delete_session("s")
            nursery.start_soon(visit, "s")
            await wait_all_tasks_blocked()
    assert found == {"other": [], "s": []}


async def test_calls_that_end_alike_in_one_tick_of_the_clock_each_keep_their_ending(path, monkeypatch):
    monkeypatch.setattr(log, "time", SimpleNamespace(time=lambda: 1e9))
    async with opened(path) as calls:
        keys = [calls.start("stubborn"), calls.start("stubborn")]
        for key in keys:
            calls._record("finished", key, result=Result("c", "", Status.TIMEOUT, still_running=True))
        for key in keys:
            calls._record("ended", key, result=Result("c", "", Status.OK))
    assert [call.ended for call in stored_calls(path)] == [1e9, 1e9]


async def test_every_checkpoint_runs_under_the_write_lock(path, monkeypatch):
    locked, connect = [], file._connect

    def on_statement(sql):
        if "wal_checkpoint" in sql:
            with closing(sqlite3.connect(path, timeout=0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                except sqlite3.OperationalError:
                    locked.append(True)
                else:
                    locked.append(False)

    def traced(*arguments):
        db = connect(*arguments)
        db.set_trace_callback(on_statement)
        return db

    monkeypatch.setattr(file, "_connect", traced)
    async with journalled(path) as session:
        for _ in range(20):
            before = path.stat().st_size, len(locked)
            session.log.add_message({"text": "x" * 2**20})
            await session.log.flush()
            assert (path.stat().st_size > before[0]) == (len(locked) > before[1])  # SQLite made none itself
            assert path.with_name("journal.db-wal").stat().st_size < 2 * file.LOG_SIZE
    assert len(locked) >= 3
    assert all(locked)
    assert len(messages(path)) == 20


async def test_a_result_with_no_room_holds_up_no_other_session(path, monkeypatch):
    async def large() -> str:
        return "x" * 10_000_000

    nearly_full = shutil.disk_usage(path.parent)._replace(free=8_000_000)
    async with (
        open_runtime([add, large], journal=Journal(path)) as runtime,
        runtime.open_session("s") as session,
    ):
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda folder: nearly_full)
            assert "could not be written" in (await session.call("large")).text
            async with runtime.open_session("other") as other:
                result = await other.call("add", {"a": 1, "b": 2})
            assert (result.ok, result.warnings) == (True, ())
        await until(lambda: stored_calls(path)[0].result)


async def test_a_pause_is_shown_while_it_lasts(place):
    approved, seen = trio.Event(), []

    async def ask(call, ctx: Context):
        with ctx.paused():
            await approved.wait()

    async def look() -> None:
        seen.append(stored_calls(place)[0].paused)

    async with journalled(place, look, before=ask) as session, trio.open_nursery() as nursery:
        nursery.start_soon(session.call, "look")
        await until(lambda: any(call.paused for call in stored_calls(place)))
        approved.set()
    assert seen == [False]


@pytest.mark.parametrize("session_is", ["open", "closed", "deleted"])
async def test_a_lingering_calls_ending_is_stored(place, session_is, autojump_clock):
    go_on, ended = trio.Event(), trio.Event()

    async def stubborn() -> str:
        with trio.CancelScope(shield=True):
            await go_on.wait()
        return "done after all"

    def listen(event):
        if event.kind == "ended":
            ended.set()

    journal = Journal(place)
    async with open_runtime([add, stubborn], journal=journal, on_event=listen) as runtime:
        session = await runtime.start_session("s")
        result = await session.call("stubborn", timeout=1)
        try:
            assert result.still_running
            if session_is != "open":
                await session.aclose()
            if session_is == "deleted":
                await journal.delete_session("s")
                async with runtime.open_session("s") as successor:
                    await successor.call("add", {"a": 1, "b": 2})
        finally:
            go_on.set()
        await ended.wait()
    (call,) = stored_calls(place)
    if session_is == "deleted":
        assert (call.name, call.late_result) == ("add", None)
    else:
        assert (call.result, call.late_result.value) == (result, "done after all")
        assert call.ended >= call.started


def test_bytes_that_are_not_utf_8_in_the_schema_are_damage(path):
    async def use():
        async with journalled(path):
            pass

    trio.run(use)
    path.write_bytes(path.read_bytes().replace(b"CREATE TABLE messages", b"CREATE \xff\xfeBLE messages"))
    with pytest.raises(JournalError, match="is damaged"):
        trio.run(use)
    with pytest.raises(JournalError, match="is damaged"):
        stored_calls(path)
