"""A journal that the first release wrote opens whole."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.journal.helpers import journalled, walk
from trio_tools import Call
from trio_tools.agent import Agent, Subagents, run_agent
from trio_tools.journal import read_journal
from trio_tools.results import ErrorInfo, Image, Result
from trio_tools.testing.scripted import ScriptedModel

TASK_ID = "helper-dfce4bc1dffe"


@pytest.fixture
def path(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.db")) as db:
        db.executescript(Path(__file__).with_name("format_1.sql").read_text(encoding="utf-8"))
    return tmp_path / "journal.db"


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
