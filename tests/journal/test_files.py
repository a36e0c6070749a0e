"""Which files a journal accepts, and what it leaves on disk."""

import json
import os
import shutil
import sqlite3
from contextlib import closing

import pytest
import trio

from tests.journal.helpers import add, contents, journalled, stored_calls
from trio_tools import Call, open_runtime
from trio_tools.journal import Journal, JournalError, read_journal


def run_sql(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def run_sql_and_crash(path, script):
    """Leave the files as a process would that was killed after `script`."""
    scratch = path.parent.with_name("scratch")
    shutil.copytree(path.parent, scratch)
    with closing(sqlite3.connect(scratch / path.name)) as db:
        db.executescript(script)
        shutil.copytree(scratch, path.parent, dirs_exist_ok=True)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data" / "journal.db"


async def fill(path):
    async with journalled(path) as session:
        await session.run([Call(str(a), "add", {"a": a, "b": 1}) for a in range(100)])


async def assert_refused_untouched(path, reason):
    path.chmod(0o644)
    before = contents(path.parent)
    with pytest.raises(JournalError, match=reason) as caught:
        async with journalled(path):
            pytest.fail("the file was accepted")
    assert str(path) in str(caught.value)
    assert contents(path.parent) == before


@pytest.mark.parametrize("data", [b"some notes\n", b'{"a": 1}\n' * 1000, bytes(8192)], ids=len)
async def test_a_file_that_is_no_database_is_refused(path, data):
    path.write_bytes(data)
    await assert_refused_untouched(path, "not an SQLite database")


@pytest.mark.parametrize("mode", ["DELETE", "WAL"])
@pytest.mark.parametrize("run", [run_sql, run_sql_and_crash])
async def test_another_programs_database_is_refused(path, run, mode):
    run(path, f"PRAGMA journal_mode = {mode}; CREATE TABLE sessions (id); INSERT INTO sessions VALUES (1)")
    await assert_refused_untouched(path, "another program's")


async def test_another_programs_unfinished_transaction_is_not_rolled_back(path):
    run_sql(path, "CREATE TABLE t (a)")
    run_sql_and_crash(path, "PRAGMA cache_size = 1; BEGIN; INSERT INTO t VALUES (zeroblob(1000000))")
    assert "journal.db-journal" in contents(path.parent)
    await assert_refused_untouched(path, "another program's")


@pytest.mark.parametrize("run", [run_sql, run_sql_and_crash])
async def test_a_newer_format_is_refused(path, run):
    await fill(path)
    run(path, "PRAGMA user_version = 3")
    await assert_refused_untouched(path, "format version 3.*upgrade")


DAMAGE = {
    "cut in half": lambda data: data[: len(data) // 2],
    "cut inside the last page": lambda data: data[:-3000],
    "one byte short": lambda data: data[:-1],
    "one byte long": lambda data: data[:1],
    "cut inside the header": lambda data: data[:50],
    "a page of zeros": lambda data: data[:-8192] + bytes(4096) + data[-4096:],
    "noise in the schema": lambda data: data[:100] + b"\xa5" * 3996 + data[4096:],
    "line ends converted": lambda data: data.replace(b"\n", b"\r\n"),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_file_is_refused(path, damage):
    await fill(path)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    await assert_refused_untouched(path, "is damaged")


@pytest.mark.parametrize("change", ["DROP TABLE messages", "ALTER TABLE calls ADD COLUMN extra"])
async def test_an_altered_table_is_refused(path, change):
    await fill(path)
    run_sql(path, change)
    await assert_refused_untouched(path, "is damaged.*missing or was altered")


async def test_an_id_that_cannot_be_stored_refuses_its_session_alone(path):
    async with open_runtime([add], journal=Journal(path)) as runtime, runtime.open_session() as session:
        with pytest.raises(ValueError, match="valid Unicode"):
            await runtime.start_session("report-\udcff")
        assert (await session.call("add", {"a": 1, "b": 1})).value == 2


@pytest.mark.parametrize(
    "odd", ["\udcff", 10**400, 0.1 + 0.2, float("inf"), json.loads("[" * 300 + "]" * 300)], ids=type
)
async def test_any_message_comes_back_as_it_was_stored(path, odd):
    async with journalled(path) as session:
        session.log.add_message({"content": odd})
    async with journalled(path) as session:
        assert session.log.messages == [{"content": odd}]


@pytest.mark.parametrize("body", ["{oops", "[]", "", "{},{}"])
async def test_an_unreadable_message_refuses_its_session_alone(path, body):
    await fill(path)
    run_sql(path, f"INSERT INTO messages VALUES (1, 0, '{body}')")
    with pytest.raises(JournalError, match="is damaged"):
        async with journalled(path):
            pass
    async with journalled(path, id="other") as session:
        assert (await session.call("add", {"a": 1, "b": 1})).value == 2


async def test_what_is_not_a_file_is_refused(path):
    os.mkfifo(path)
    for each in (path, path.parent):
        with pytest.raises(JournalError, match="not a regular file"):
            async with Journal(each):
                pass
    with pytest.raises(JournalError, match="No such file or directory"):
        async with Journal(path.parent / "missing" / "journal.db"):
            pass
    with pytest.raises(ValueError, match="path of a file"):
        Journal(":memory:")


@pytest.mark.parametrize("exists", [False, True])
async def test_every_file_is_private_and_only_one_stays(path, exists):
    if exists:
        path.touch()
        path.chmod(0o666)
    async with journalled(path) as session:
        await session.call("add", {"a": 1, "b": 2})
        assert [file.stat().st_mode & 0o777 for file in path.parent.iterdir()] == [0o600] * 4
    assert os.listdir(path.parent) == ["journal.db"]


async def test_a_file_whose_creator_was_killed_is_taken_as_new(path):
    run_sql_and_crash(path, "PRAGMA journal_mode = WAL; BEGIN; CREATE TABLE sessions (key)")
    with read_journal(path) as view:
        assert view.sessions() == []
    await fill(path)
    assert len(stored_calls(path)) == 100


async def test_a_name_may_hold_what_a_uri_would_read_otherwise(path):
    odd = path.with_name("é 100%41?mode=ro#[x].db")
    await fill(odd)
    assert os.listdir(path.parent) == [odd.name]


async def test_many_journals_may_create_one_file_at_once(path):
    async def use(id):
        async with journalled(path, id=id) as session:
            await session.call("add", {"a": 1, "b": 2})

    async with trio.open_nursery() as nursery:
        for id in "abcdefgh":
            nursery.start_soon(use, id)
    assert [stored_calls(path, id)[0].result.value for id in "abcdefgh"] == [3] * 8


@pytest.mark.skipif(os.getuid() == 0, reason="root may write any file")
async def test_a_read_only_file_is_refused_at_once_and_works_when_put_right(path):
    await fill(path)
    path.chmod(0o400)
    with pytest.raises(JournalError, match="read-only"):
        async with Journal(path):
            pass
    assert list(path.parent.iterdir()) == [path]
    path.chmod(0o600)
    await fill(path)
