"""What only a server brings: setting up, restarts, hosts that fall silent, and its address."""

import os
import shutil
import signal
import socket
import subprocess
import threading
import traceback
from contextlib import ExitStack

import pytest
import trio

from tests.journal.helpers import (
    add,
    connect,
    enter,
    journalled,
    lines,
    opened,
    run_sql,
    stored_calls,
    wait_until_free,
)
from tests.support.waiting import block_until, until
from trio_tools import Call, Timeouts, open_runtime
from trio_tools.journal import Journal, JournalError, SessionInUseError, read_journal

pytest.importorskip("psycopg")


async def test_many_hosts_make_the_tables_at_once_apart_from_the_applications(postgres):
    run_sql(postgres.url, "CREATE DATABASE app")
    url = postgres.url.removesuffix("postgres") + "app"
    run_sql(url, "CREATE TABLE sessions (cookie text)")
    with pytest.raises(JournalError, match="has no journal"):
        stored_calls(url)

    async def use(id):
        async with journalled(url, id=id) as session:
            await session.call("add", {"a": 1, "b": 2})

    async with trio.open_nursery() as nursery:
        for id in "abcdefgh":
            nursery.start_soon(use, id)
    assert [stored_calls(url, id)[0].result.value for id in "abcdefgh"] == [3] * 8
    assert run_sql(url, "SELECT version FROM trio_tools.trio_tools_format") == [(2,)]
    run_sql(url, "UPDATE trio_tools.trio_tools_format SET version = 3")
    with pytest.raises(JournalError, match=r"format version 3.*upgrade"):
        await enter(url)


async def test_commits_are_synced_though_the_url_says_otherwise(postgres_url):
    await enter(postgres_url)
    run_sql(postgres_url, "ALTER TABLE calls ADD synced text DEFAULT current_setting('synchronous_commit')")
    async with journalled(f"{postgres_url}%20-csynchronous_commit%3Doff") as session:
        await session.call("add", {"a": 1, "b": 2})
    assert run_sql(postgres_url, "SELECT synced FROM calls") == [("on",)]


async def test_an_opening_that_waits_for_a_lock_holds_up_no_other_session(postgres_url, monkeypatch):
    monkeypatch.setattr("trio_tools.journal.jobs.BUSY_TIMEOUT", 3600)
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    async with opened(postgres_url, "locked"):
        pass
    async with open_runtime([add], journal=Journal(postgres_url)) as runtime, trio.open_nursery() as nursery:
        session = await runtime.start_session()
        with connect(postgres_url) as other, other.transaction():
            other.execute("SELECT 1 FROM sessions WHERE id = 'locked' FOR UPDATE")
            nursery.start_soon(runtime.start_session, "locked")
            await until(lambda: run_sql(postgres_url, waiting))
            result = await session.call("add", {"a": 1, "b": 2}, timeout=20)
    assert (result.value, result.warnings) == (3, ())


async def test_an_id_that_the_server_cannot_hold_refuses_its_session_alone(postgres_url):
    async with (
        open_runtime([add], journal=Journal(postgres_url)) as runtime,
        runtime.open_session() as session,
    ):
        with pytest.raises(JournalError, match="NUL"):
            await runtime.start_session("a\0b")
        assert (await session.call("add", {"a": 1, "b": 1})).value == 2


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tests:hunter2@{address}/postgres",
        "postgresql://tests@{address}/postgres?password=hunter2",
        "postgresql://tests:hunter2@{address}/postgres?nonsense=1",
        "postgresql://tests:x@hunter2@{address}/postgres",
        "postgresql://tests:x/hunter2@{address}/postgres",
        "postgresql://tests:hunter2%@{address}/postgres",
        "postgresql://tests:hunter2@[{address}/postgres",
        "postgresql+asyncpg://tests:hunter2@{address}/postgres",
        '"postgresql://tests:hunter2@{address}/postgres"',
        "postgresql:/tests:hunter2@{address}/postgres",
        "user=tests password=hunter2",
        "Host=127.0.0.1;Password=hunter2",
        "postgresql://127.0.0.1:hunter2/postgres",
        "postgresql://tests%3Ahunter2@{address}/postgres",
        "postgresql://tests@{address}/postgres&password=hunter2",
        "postgresql://tests?password=hunter2@{address}",
    ],
)
async def test_no_error_shows_the_password(postgres, url):
    with pytest.raises((JournalError, ValueError), match=r"authentication failed|postgresql://") as caught:
        journal = Journal(url.format(address=f"127.0.0.1:{postgres.port}"))
        assert "hunter2" not in repr(journal)
        async with journal:
            pass
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


async def test_a_pooler_is_refused(postgres, tmp_path):
    pgbouncer = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if pgbouncer is None:
        pytest.skip("PgBouncer is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "settings").write_text(
        f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=tests password={postgres.password}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\n"
    )
    account = ["-u", "nobody"] if os.getuid() == 0 else []
    with subprocess.Popen([pgbouncer, *account, tmp_path / "settings"], stderr=subprocess.PIPE) as pooler:  # noqa: ASYNC220
        try:
            assert any(b"process up" in line for line in pooler.stderr)
            with pytest.raises(JournalError, match="is a connection pooler"):
                await enter(f"postgresql://tests@127.0.0.1:{port}/postgres")
        finally:
            pooler.kill()


async def test_deadlines_and_interrupts_hold_while_the_server_is_down(postgres, postgres_url, caplog):
    async def wait():
        heard.append(await calls.log.wait_for_answer("q"))

    heard = []
    async with (
        journalled(postgres_url, timeouts=Timeouts(grace=0.05)) as session,
        opened(postgres_url, "t") as calls,
    ):
        calls.ask(calls.queue("refund"), "q")
        await calls.log.flush()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait)
            postgres.kill()
            late = await session.call("add", {"a": 1, "b": 1}, timeout=0.1)
            async with session.turn() as turn:
                running = turn.start(Call("c", "add", {"a": 2, "b": 2}))
                await trio.sleep(0.1)
                session.interrupt()
            stopped = await running.wait()
            nursery.start_soon(trio.to_thread.run_sync, postgres.start)
            assert (await session.call("add", {"a": 3, "b": 3})).value == 6
            async with Journal(postgres_url) as other:
                await other.answer("q", "true")
    assert [(each.status, each.started) for each in (late, stopped)] == [
        ("timeout", False),
        ("interrupted", False),
    ]
    assert [call.result.status for call in stored_calls(postgres_url)] == ["timeout", "interrupted", "ok"]
    assert heard == ["true"]
    assert postgres.password not in caplog.text


@pytest.fixture
def impatient_url(postgres_url, monkeypatch):
    monkeypatch.setattr("trio_tools.journal.connection.TIMEOUT", 1)
    monkeypatch.setattr("trio_tools.journal.jobs.BUSY_TIMEOUT", 0.5)
    return f"{postgres_url}&connect_timeout=2"


@pytest.mark.slow
async def test_a_server_that_hangs_does_not_keep_the_runtime_from_closing(postgres, impatient_url):
    with ExitStack() as stack, pytest.raises(JournalError, match=r"did not answer|timeout expired"):
        async with journalled(impatient_url) as session:
            await session.call("add", {"a": 1, "b": 2})
            stack.enter_context(postgres.frozen())
            refused = await session.call("add", {"a": 2, "b": 2})
    assert (refused.error.kind, refused.started) == ("journal", False)
    assert not [each for each in threading.enumerate() if each.name.startswith("trio_tools journal")]
    assert stored_calls(impatient_url)[0].result.value == 3


@pytest.mark.slow
async def test_the_runtime_goes_on_after_a_hang_and_a_reader_gives_up(postgres, impatient_url, monkeypatch):
    async with journalled(impatient_url) as session:
        with read_journal(impatient_url) as view, postgres.frozen():
            with pytest.raises(JournalError, match="did not answer for 1 s"):
                view.sessions()
            await session.call("add", {"a": 1, "b": 1})
        monkeypatch.setattr("trio_tools.journal.jobs.BUSY_TIMEOUT", 60)
        await session.call("add", {"a": 1, "b": 2})
    assert [call.result.value for call in stored_calls(impatient_url)] == [None, 3]


def rows_read(url):
    """A backend reports its counts as it ends."""
    backends = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'trio_tools'"
    block_until(lambda: not run_sql(url, backends))
    total = "sum(seq_tup_read + idx_tup_fetch)"
    return run_sql(url, f"SELECT {total} FROM pg_stat_user_tables WHERE schemaname = current_schema()")[0][0]


async def test_the_rows_read_grow_with_the_job_though_the_statistics_are_stale(postgres_url):
    async def store(id):
        async with opened(postgres_url, id) as calls:
            for _ in range(300):
                calls.start("nested", parent=calls.start("program"))

    await store("first")
    run_sql(postgres_url, "ANALYZE calls")
    await store("s")
    before = rows_read(postgres_url)
    async with opened(postgres_url) as calls:
        assert len(calls.log.recovered) == 300
    assert rows_read(postgres_url) - before < 30 * 600

    run_sql(
        postgres_url,
        """INSERT INTO sessions (id, created, used)
        SELECT n, 0, CASE WHEN n <= 100 THEN 0 ELSE 1e10 END FROM generate_series(1, 3000) n""",
    )
    before = rows_read(postgres_url)
    async with Journal(postgres_url) as journal:
        assert len(await journal.delete_sessions(older_than=3600)) == 100
    assert rows_read(postgres_url) - before < 3 * 3000


def test_after_a_restart_a_session_is_kept_for_a_host_that_has_yet_to_reconnect(
    postgres, postgres_url, hosts, tmp_path, monkeypatch
):
    async def take():
        async with opened(postgres_url):
            pass

    monkeypatch.setattr("trio_tools.journal.postgres.RESTART_GRACE", 3600)
    with hosts.running("in_a_tool", tmp_path, postgres_url) as pid:
        os.kill(pid, signal.SIGSTOP)
        postgres.stop()
        postgres.start()
        with pytest.raises(SessionInUseError, match=f"process {pid} on {socket.gethostname()}"):
            trio.run(take)
        monkeypatch.setattr("trio_tools.journal.postgres.RESTART_GRACE", 0)
        trio.run(take)


def stall_before_the_disk(url, table):
    run_sql(
        url,
        f"""CREATE SEQUENCE once;
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN IF nextval(''once'') = 1 THEN PERFORM pg_sleep(60); END IF; RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER stall AFTER INSERT OR UPDATE ON {table} INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION stall()""",
    )


def stall_after_the_disk(url, table):
    """The commit waits for a standby that does not exist, so it takes effect and is never acknowledged."""
    run_sql(url, "ALTER SYSTEM SET synchronous_standby_names = absent")
    run_sql(url, "SELECT pg_reload_conf()")
    block_until(lambda: run_sql(url, "SHOW synchronous_standby_names") == [("absent",)])
    run_sql(url, "CHECKPOINT")  # It is the checkpointer that puts the setting into force.


def kill_in_the_commit(postgres, url):
    query = "SELECT 1 FROM pg_stat_activity WHERE query = 'COMMIT' AND wait_event IN ('PgSleep', 'SyncRep')"
    block_until(lambda: run_sql(url, query))
    run_sql(url, "ALTER SYSTEM RESET synchronous_standby_names")
    run_sql(url, "CHECKPOINT")  # so that the sequence keeps its count
    postgres.kill()
    postgres.start()


STALLS = [stall_before_the_disk, stall_after_the_disk]


@pytest.mark.slow
@pytest.mark.parametrize("stall", STALLS)
@pytest.mark.parametrize("commit", ["start", "result"])
async def test_a_call_runs_once_though_the_server_is_killed_in_a_commit(
    postgres, postgres_url, stall, commit
):
    async def pay() -> int:
        paid.append(True)
        if commit == "result":
            stall(postgres_url, "calls")
        return len(paid)

    paid = []
    async with journalled(postgres_url, pay) as session, trio.open_nursery() as nursery:
        await session.call("add", {"a": 1, "b": 2})
        if commit == "start":
            stall(postgres_url, "calls")
        nursery.start_soon(trio.to_thread.run_sync, kill_in_the_commit, postgres, postgres_url)
        session.log.add_message({"n": 1})
        result = await session.call("pay")
    assert (result.value, paid) == (1, [True])
    with read_journal(postgres_url) as view:
        assert ([call.result.value for call in view.calls("s")], view.messages("s")) == ([3, 1], [{"n": 1}])


@pytest.mark.parametrize("stall", STALLS)
async def test_an_answer_whose_commit_was_cut_off_says_so(postgres, postgres_url, stall):
    async with opened(postgres_url) as calls:
        calls.ask(calls.queue("refund"), "q")
        await calls.log.flush()
        stall(postgres_url, "questions")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, kill_in_the_commit, postgres, postgres_url)
            with pytest.raises(JournalError, match="may have taken effect"):
                await calls.journal.answer("q", "1")
        assert await calls.log.read_answer("q") == ("1" if stall is stall_after_the_disk else None)


@pytest.mark.parametrize("lease", ["is cut short", pytest.param("runs out", marks=pytest.mark.slow)])
async def test_a_frozen_host_is_replaced_and_does_nothing_more_when_it_wakes(
    postgres_url, hosts, tmp_path, lease
):
    with hosts.running("to_be_frozen", tmp_path, postgres_url, 2 if lease == "runs out" else 30) as pid:
        os.kill(pid, signal.SIGSTOP)
        if lease == "is cut short":
            run_sql(
                postgres_url, "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'"
            )
        wait_until_free(postgres_url)
        async with journalled(postgres_url) as session:
            assert session.log.recovered[0].status == "interrupted"
            session.log.add_message({"from": "the successor"})
            await session.call("add", {"a": 1, "b": 2})
        before = [
            run_sql(postgres_url, f"SELECT * FROM {table}") for table in ("calls", "messages", "sessions")
        ]
        (tmp_path / "go").touch()
        os.kill(pid, signal.SIGCONT)
        await until(lambda: "closed" in lines(tmp_path / "log"))
    assert lines(tmp_path / "log") == ["journal", "journal", "SessionInUseError", "journal", "closed"]
    assert lines(tmp_path / "effects") == ["before"]
    assert before == [
        run_sql(postgres_url, f"SELECT * FROM {table}") for table in ("calls", "messages", "sessions")
    ]


@pytest.mark.slow
async def test_a_live_host_keeps_its_connection_for_longer_than_the_lease(postgres_url, monkeypatch):
    monkeypatch.setattr("trio_tools.journal.postgres.LEASE", 3)
    query = "SELECT pid FROM pg_stat_activity WHERE application_name = 'trio_tools'"
    async with opened(postgres_url):
        (backend,) = run_sql(postgres_url, f"{query} ORDER BY backend_start DESC LIMIT 1")
        await trio.sleep(5)
        assert backend in run_sql(postgres_url, query)
