"""Journals of format 1 open whole, and are brought to the present format."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import trio

from tests.journal.helpers import contents, enter, journalled, opened, walk
from trio_tools import Call
from trio_tools.agent import Agent, Subagents, run_agent
from trio_tools.journal import read_journal
from trio_tools.results import ErrorInfo, Image, Result
from trio_tools.testing.scripted import ScriptedModel

TASK_ID = "helper-dfce4bc1dffe"


def restore(dump, path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.executescript(Path(__file__).with_name(dump).read_text(encoding="utf-8"))
    return path


@pytest.fixture
def path(tmp_path):
    return restore("format_1.sql", tmp_path / "journal.db")


def everything(path):
    with read_journal(path) as view:
        assert view.questions() == []
        return [(each, view.messages(each.id), view.calls(each.id)) for each in view.sessions()]


def version(path):
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


@pytest.mark.parametrize("dump", ["format_1.sql", "format_1_from_0.2.0.sql"])
async def test_reading_changes_nothing_and_upgrading_loses_nothing(tmp_path, dump):
    path = restore(dump, tmp_path / "journal.db")
    files = contents(tmp_path)
    before = everything(path)
    assert contents(tmp_path) == files
    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(enter, path)
    assert version(path) == 2
    assert everything(path) == before


def test_what_0_2_0_added_to_format_1_is_read(tmp_path):
    path = restore("format_1_from_0.2.0.sql", tmp_path / "journal.db")
    trio.run(enter, path)
    ((_, messages, (blob, stubborn, asking)),) = everything(path)
    assert messages == [{"text": "é\0\udcff"}]
    assert blob.result.value == [b"\xff", {"$bytes": "aGk="}]
    assert (stubborn.result.status, stubborn.late_result.value) == ("timeout", "late")
    assert (asking.result.status, asking.result.output) == ("interrupted", "waiting\n")


@pytest.mark.parametrize("statement", ["CREATE TABLE questions", "COMMIT"])
def test_a_kill_in_the_upgrade_leaves_format_1_whole(path, statement, hosts):
    before = everything(path)
    assert hosts.wait(hosts.start("killed_in_the_upgrade", path.parent, path, statement)) == -9
    assert (everything(path), version(path)) == (before, 1)
    trio.run(enter, path)
    assert (everything(path), version(path)) == (before, 2)


async def test_a_process_of_an_earlier_release_goes_on_but_cannot_harm_a_parked_call(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as old:
        old.execute("SELECT * FROM sessions").fetchall()
        async with opened(path) as calls:
            calls.park(calls.queue("refund"), {})
        # These are its statements.
        old.execute("INSERT OR IGNORE INTO sessions (id, parent_id, created) VALUES ('old', NULL, 1)")
        old.execute("INSERT INTO messages VALUES (5, 0, '{}')")
        old.execute(
            "INSERT INTO calls VALUES (5, 0, NULL, NULL, 0, 1, NULL, 'interrupted', '{}', NULL, NULL)"
        )
        for harm in ("UPDATE calls SET status = 'interrupted'", "DELETE FROM calls"):
            with pytest.raises(sqlite3.IntegrityError, match="upgrade trio_tools"):
                old.execute(f"{harm} WHERE session = 4")
    async with opened(path) as calls, calls.journal.open_session("old") as log:
        assert (len(calls.log.parked), log.messages) == (1, [{}])


def test_every_row_can_be_read(path):
    with read_journal(path) as view:
        sessions = view.sessions()
        assert [len(view.messages(each.id)) for each in sessions] == [0, 4, 4]
        calls = list(walk([*view.calls("closed"), *view.calls("crashed")]))
    assert [(each.id, each.agent, each.parent_id, each.calls, each.held_by) for each in sessions] == [
        ("closed", None, None, 5, None),
        ("crashed", "build", None, 2, None),
        (f"crashed/{TASK_ID}", "helper", "crashed", 3, None),
    ]
    assert [(call.name, call.result.status, call.result.started) for call in calls] == [
        ("chart", "ok", True),
        ("add", "ok", True),
        ("parse", "failed", True),
        ("wait", "timeout", True),
        ("add", "failed", False),
        ("add", "ok", True),
        ("task", "interrupted", True),
        ("add", "ok", True),
        ("deploy", "interrupted", True),
        ("add", "interrupted", False),
    ]
    assert (calls[1].arguments, calls[4].arguments) == ({"a": 1, "b": 2}, '{"a":')


async def test_results_keep_every_field(path):
    async with journalled(path, id="closed") as session:
        chart, parse, wait, _ = session.log.recovered
    assert chart.text.startswith("drawing\n\nResult:\nA chart.")
    assert chart == Result(
        "c1",
        "chart",
        "ok",
        value={"points": [1.5, None]},
        text=chart.text,
        images=(Image(b"\x89PNG", "image/png"),),
        output="drawing\n",
        calls=(Result("c1.1", "add", "ok", 3, "3"),),
        warnings=("no legend", "Still running: a preview server"),
        still_running=True,
        metadata={"unit": "°C"},
    )
    assert parse.error == ErrorInfo("syntax", "Bad input.", 3)
    assert (wait.elapsed, wait.metadata) == (5, {"timeout": True})


async def test_its_conversations_continue(path):
    child = ScriptedModel(["Deployed."])
    parent = ScriptedModel(
        [Call("c1", "task", {"agent": "helper", "prompt": "Go on.", "task_id": TASK_ID}), "Done."]
    )
    async with journalled(path, Subagents([Agent("helper", child)]), id="crashed") as session:
        run = await run_agent(session, parent)
    assert (run.unwrap(), run.results[0].value) == ("Done.", "Deployed.")
    told = parent.requests[0].messages[-1]["content"]
    assert all(part in told for part in ("Checking first.", "staging", f'task_id="{TASK_ID}"'))
    added, deploying, queued = [m["content"] for m in child.requests[0].messages if m["role"] == "tool"]
    assert added == "4"
    assert "uploading" in deploying
    assert "never started" in queued
