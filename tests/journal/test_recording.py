"""What is stored, and when."""

import asyncio
import dataclasses
import datetime
import math
import threading
import time

import pytest
import trio

from tests.journal.helpers import (
    Calls,
    add,
    journalled,
    opened,
    run_sql,
    stored_bytes,
    stored_calls,
    write_lock,
)
from trio_tools import Call, Context, aio, open_runtime
from trio_tools.journal import Journal, JournalError, SessionInUseError, read_journal, rows
from trio_tools.results import Image, Reply, ToolError
from trio_tools.testing import assert_no_leaks


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


async def test_the_start_is_stored_before_the_tool_runs_and_the_result_before_delivery(place):
    async def look(n: int) -> bool:
        call = stored_calls(place)[n]
        return call.started is not None and call.result is None and call.arguments == {"n": n}

    async with journalled(place, look) as session:
        for n in range(20):
            result = await session.call("look", {"n": n})
            assert result.value is True
            assert stored_calls(place)[n].result == result


async def test_results_come_back_equal(place, autojump_clock):
    async def rich(ctx: Context) -> Reply:
        ctx.write("working\n")
        ctx.warn("careful")
        ctx.metadata['a "key"'] = [1, 2]
        await ctx.call("add", {"a": 1, "b": 2})
        await ctx.call("refuse")
        return Reply({"k": "é\0"}, text="done", images=[Image(b"\x89PNG\xff", "image/png")])

    async def refuse() -> None:
        raise ToolError("no", kind="quota")

    async def hang() -> None:
        await trio.sleep_forever()

    calls = [Call("same", name, {}) for name in ("rich", "refuse", "hang", "unknown", "add")]
    async with journalled(place, rich, refuse, hang) as session:
        results = await session.run(calls)
    assert [result.status for result in results] == ["ok", "failed", "timeout", "failed", "failed"]
    async with journalled(place) as session:
        assert list(session.log.recovered) == results
        assert session.log.recovered[1:-1] == results[1:-1]


@dataclasses.dataclass
class Point:
    x: int


class Opaque:
    def __repr__(self):
        return "<opaque>"


CYCLE = []
CYCLE.append(CYCLE)
VALUES = {
    "dataclass": (Point(1), {"x": 1}),
    "date": (datetime.date(2020, 1, 2), "2020-01-02"),
    "object": ([Opaque()], ["<opaque>"]),
    "surrogate": ({"name": "a\udcffb"}, {"name": "a\udcffb"}),
    "bytes": ([b"\xff", {"$bytes": "aGk="}], [b"\xff", {"$bytes": "aGk="}]),
    "infinity": (math.inf, math.inf),
    "long number": (10**5000, 10**5000),
    "cycle": (CYCLE, "[[...]]"),
}


@pytest.mark.parametrize("kind", VALUES)
async def test_any_value_can_be_stored(place, kind):
    value, expected = VALUES[kind]

    async def give():
        return value

    async with journalled(place, give) as session:
        result = await session.call("give")
    (call,) = stored_calls(place)
    assert result.value is value
    assert (call.result.value, call.result.text) == (expected, result.text)


async def test_storing_does_not_use_up_an_iterator(place):
    async def give():
        return iter([1, 2])

    async with journalled(place, give) as session:
        assert list((await session.call("give")).value) == [1, 2]


async def test_a_value_past_the_limit_is_left_out_but_its_text_is_kept(place, monkeypatch):
    monkeypatch.setattr(rows, "MAX_FIELD", 100_000)

    async def give() -> str:
        return "x" * 200_000

    async with journalled(place, give) as session:
        result = await session.call("give")
    (call,) = stored_calls(place)
    assert "not stored" in call.result.value
    assert call.result.text == result.text


async def test_a_models_malformed_call_is_stored_as_it_came(place):
    async with journalled(place) as session:
        await session.run([Call("\ud800'); DROP TABLE calls; --", "\udfff\0", '{"n":')])
    (call,) = stored_calls(place)
    assert (call.id, call.name, call.arguments) == ("\ud800'); DROP TABLE calls; --", "\udfff\0", '{"n":')


async def test_recovered_holds_the_calls_that_no_message_follows(place):
    release = trio.Event()

    async def slow() -> None:
        await release.wait()

    async with journalled(place, slow) as session, session.turn() as turn:
        await session.run([Call("before", "add", {"a": 1, "b": 1})])
        turn.start(Call("across", "slow", {}))
        session.log.add_message({"text": "é\ud800"})
        with pytest.raises(TypeError, match="not JSON serializable"):
            session.log.add_message({"text": object()})
        await session.run([Call("after", "add", {"a": 1, "b": 1})])
        release.set()
        await turn.wait()
    for _ in range(2):
        async with journalled(place) as session:
            assert list(session.log.messages) == [{"text": "é\ud800"}]
            assert [result.id for result in session.log.recovered] == ["across", "after"]
    async with journalled(place) as session:
        session.log.add_message({"text": "seen"})
    async with journalled(place) as session:
        assert (len(session.log.messages), len(session.log.recovered)) == (2, 0)


async def test_a_long_history_comes_back_in_order(place):
    messages = [{"n": n, "text": "x" * n} for n in range(2000)]
    async with journalled(place) as session:
        for message in messages:
            session.log.add_message(message)
    async with journalled(place) as session:
        assert list(session.log.messages) == messages


async def test_what_nobody_flushes_is_stored_soon(place):
    async with journalled(place) as session:
        session.log.add_message({"n": 1})
        with trio.fail_after(60):
            while True:
                with read_journal(place) as view:
                    if view.messages("s") == [{"n": 1}]:
                        break
                await trio.sleep(0.01)


async def test_virtual_times_stay_exact(place, autojump_clock):
    async def nap(ctx: Context) -> None:
        await trio.sleep(3)
        await ctx.call("add", {"a": 1, "b": 2}, timeout=0.001)
        await trio.sleep(4)

    with trio.fail_after(100):
        async with journalled(place, nap) as session:
            done, late = await session.run([Call("1", "nap", {}), Call("2", "nap", {}, timeout=5)])
    assert (done.status, done.elapsed, done.calls[0].status) == ("ok", 7, "ok")
    assert (late.status, late.elapsed) == ("timeout", 5)
    assert trio.current_time() == 7


async def test_it_needs_none_of_trios_thread_tokens(place):
    limiter = trio.to_thread.current_default_thread_limiter()
    for borrower in range(limiter.total_tokens):
        limiter.acquire_on_behalf_of_nowait(borrower)
    with trio.fail_after(60):
        async with journalled(place) as session:
            assert (await session.call("add", {"a": 1, "b": 2})).value == 3


async def test_calls_at_one_moment_share_commits(path):
    async with journalled(path) as session:
        await session.run([Call(str(n), "add", {"a": n, "b": 0}) for n in range(300)])
        log = path.with_name("journal.db-wal").read_bytes()
    # Each frame of the log has a 24-byte header, whose second word is zero unless it ends a commit.
    commits = sum(log[at + 4 : at + 8] != bytes(4) for at in range(32, len(log), 24 + 4096))
    assert 2 < commits < 150


async def test_the_loop_runs_while_a_commit_waits(place):
    ran = []

    async def mark() -> None:
        ran.append(True)

    async with journalled(place, mark) as session, session.turn() as turn:
        with write_lock(place):
            turn.start(Call("1", "mark", {}))
            await trio.sleep(0.1)
            assert not ran
        await turn.wait()
    assert ran


async def test_outer_cancellation_still_stores_results_and_frees_everything(place):
    async def cancel_all() -> None:
        scope.cancel()
        await trio.sleep_forever()

    async with assert_no_leaks():
        with trio.CancelScope() as scope:
            async with journalled(place, cancel_all) as session:
                await session.call("cancel_all")
    (call,) = stored_calls(place)
    assert call.result.status == "interrupted"
    assert "recovered" not in call.result.metadata


async def test_cancelled_opening_holds_nothing(place):
    threads = threading.active_count()
    journal = Journal(place)
    with trio.move_on_after(0):
        async with journal:
            pytest.fail("entering was not cancelled")
    assert threading.active_count() <= threads
    async with journal:
        with trio.move_on_after(0):
            async with journal.open_session("s"):
                pytest.fail("opening was not cancelled")
        async with Journal(place) as other, other.open_session("s") as log:
            assert not log.messages


async def test_a_session_is_open_in_one_place_at_a_time(place, path):
    link = place
    if place == path:
        link = path.with_name("link.db")
        link.symlink_to(path)
    async with Journal(place) as first, Journal(link) as second:
        async with first.open_session("s") as log:
            for journal in (first, second, second):
                with pytest.raises(SessionInUseError, match="'s' is open in"):
                    async with journal.open_session("s"):
                        pass
            log.add_message({"n": 1})
        with pytest.raises(JournalError, match="closed"):
            log.add_message({"n": 2})
        async with second.open_session("s") as log:
            assert list(log.messages) == [{"n": 1}]


async def test_a_child_belongs_to_its_parent(place):
    async with Journal(place) as journal:
        async with journal.open_session("root"), journal.open_session("child", parent_id="root") as log:
            log.add_message({})
        for id in ("root", "child"):
            with pytest.raises(JournalError, match="not a child of session 'stranger'"):
                async with journal.open_session(id, parent_id="stranger"):
                    pass


async def test_sessions_can_be_listed_and_deleted_with_their_children(place):
    async def delegate(ctx: Context) -> None:
        async with ctx.open_session("child", agent="helper") as child:
            child.log.add_message({"text": "a secret"})
            await child.call("add", {"a": 1, "b": 2})

    journal = Journal(place)
    async with open_runtime([add, delegate], journal=journal) as runtime:
        async with runtime.open_session("kept"), runtime.open_session("root", agent="lead") as session:
            await session.call("delegate")
            with pytest.raises(SessionInUseError):
                await journal.delete_session("root")
        listed = [
            (s.id, s.agent, s.parent_id, s.messages, s.calls, s.held_by) for s in await journal.sessions()
        ]
        assert listed == [
            ("kept", None, None, 0, 0, None),
            ("root", "lead", None, 0, 1, None),
            ("child", "helper", "root", 1, 1, None),
        ]
        assert [await journal.delete_session("root") for _ in range(2)] == [True, False]
    with read_journal(place) as view:
        assert [each.id for each in view.sessions()] == ["kept"]
    assert b"a secret" not in stored_bytes(place)


async def test_old_sessions_are_deleted_unless_they_are_still_needed(place, monkeypatch):
    async def use(id, *, parent_id=None, expires=None):
        async with journal.open_session(id, parent_id=parent_id) as log:
            calls = Calls(journal, log)
            key = calls.queue("refund")
            if expires is not None:
                calls.ask(key, id, expires=expires)
            calls.park(key, {})

    now = time.time()
    async with Journal(place) as journal:
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now - 1000)
            for id in [*map(str, range(40)), "used again", "parent of a question"]:
                await use(id)
            await use("child", parent_id="7")
            await use("expired", expires=now - 1)
            await use("answered", expires=now - 1)
            await journal.answer("answered", "true")
            await use("asking child", parent_id="parent of a question", expires=math.inf)
            elsewhere = opened(place, "open")
            await elsewhere.__aenter__()
        try:
            await use("used again")
            assert await journal.delete_sessions(older_than=datetime.timedelta(hours=1)) == []
            assert await journal.delete_sessions(older_than=500) == [*map(str, range(40)), "expired"]
        finally:
            await elsewhere.__aexit__(None, None, None)
        kept = [each.id for each in await journal.sessions()]
        with pytest.raises(ValueError, match="older_than"):
            await journal.delete_sessions(older_than=-1)
    assert kept == ["used again", "parent of a question", "answered", "asking child", "open"]
    assert (
        run_sql(place, "SELECT count(*) FROM parked")
        == run_sql(place, "SELECT count(*) FROM calls")
        == [(5,)]
    )


def test_sessions_can_be_listed_and_deleted_from_asyncio(place):
    async def main():
        journal = Journal(place)
        async with aio.open_runtime([add], journal=journal) as runtime:
            for id in "abc":
                async with runtime.open_session(id) as session:
                    await session.call("add", {"a": 1, "b": 2})
            assert await journal.delete_session("a")
            assert [each.id for each in await journal.sessions()] == ["b", "c"]
        async with Journal(place) as alone:
            assert await alone.delete_sessions(older_than=0) == ["b", "c"]

    asyncio.run(main())


@pytest.mark.parametrize("name", ["journal.db", "journal.db-wal"])
@pytest.mark.parametrize("replaced", [False, True])
async def test_no_tool_runs_once_the_file_is_gone(path, name, replaced):
    with pytest.raises(JournalError, match="was replaced" if replaced else "No such file"):
        async with journalled(path) as session:
            path.with_name(name).unlink()
            if replaced:
                path.with_name(name).touch()
            result = await session.call("add", {"a": 1, "b": 2})
    assert (result.status, result.started) == ("failed", False)


async def test_misuse_is_named(place):
    journal = Journal(place)
    with pytest.raises(JournalError, match="not open"):
        await journal.sessions()
    async with journal:
        with pytest.raises(JournalError, match="open already"):
            await journal.__aenter__()
