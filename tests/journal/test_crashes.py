"""Real hosts, killed with SIGKILL. Set JOURNAL_KILLS for more kills at random moments."""

import dataclasses
import os
import random
import re
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing

import pytest
import trio

from tests.journal import workload
from tests.journal.helpers import host, journalled, stored_calls, walk
from tests.journal.hosts import make_tools
from trio_tools import Call
from trio_tools.agent import Agent, Subagents, run_agent
from trio_tools.journal import SessionInUseError, read_journal
from trio_tools.testing.scripted import ScriptedModel


def lines(file):
    return file.read_text().splitlines() if file.exists() else []


def tool_texts(request):
    texts = [message["content"] for message in request.messages if message["role"] == "tool"]
    return [text.removeprefix("[interrupted] ") for text in texts]


async def test_a_recovered_result_passes_the_after_hooks(tmp_path):
    path, seen = tmp_path / "journal.db", []

    async def drop_output(result, ctx):
        seen.append(result.name)
        return dataclasses.replace(result, output="[removed]")

    async def redact(result, ctx):
        return dataclasses.replace(result, text=result.text.replace("hunter2", "***"))

    async def broken(result, ctx):
        raise RuntimeError

    with host("with_notes", tmp_path):
        pass
    async with journalled(path, after=[drop_output, redact]) as session:
        outer = session.log.recovered[-1]
    assert seen == ["inner", "outer"]
    assert "Resume with token ***." in outer.text
    assert "Its password is ***." in outer.calls[1].text
    async with journalled(path, after=broken) as session:
        assert "withheld" in session.log.recovered[-1].text
        assert "hunter2" not in repr(list(session.log.recovered))


async def test_a_kill_in_a_tool_is_reported_and_nothing_runs_again(tmp_path):
    path = tmp_path / "journal.db"
    with host("in_a_tool", tmp_path):
        pass
    async with journalled(path, *make_tools(tmp_path)) as session:
        first_reading = list(session.log.recovered)
    model = ScriptedModel(["Carrying on."])
    async with journalled(path, *make_tools(tmp_path)) as session:
        done, running, queued = session.log.recovered
        assert (await run_agent(session, model)).unwrap() == "Carrying on."

    assert [done, running, queued] == first_reading
    assert (done.status, done.value) == ("ok", "wrote first")
    assert (running.status, running.started, running.output) == ("interrupted", True, "half way\n")
    assert "outcome is unknown" in running.text
    assert "half way" in running.text
    assert (queued.status, queued.started) == ("interrupted", False)
    assert "never started" in queued.text
    assert tool_texts(model.requests[0]) == [done.text, running.text, queued.text]
    assert lines(tmp_path / "effects") == ["first", "second"]
    assert sorted(os.listdir(tmp_path)) == ["effects", "journal.db"]


async def test_a_live_process_keeps_its_session_but_shares_the_file(tmp_path):
    path = tmp_path / "journal.db"
    with host("in_a_tool", tmp_path) as process:
        with pytest.raises(SessionInUseError, match=f"'s' is open in process {process.pid}"):
            async with journalled(path):
                pass
        async with journalled(path, id="other") as session:
            assert (await session.call("add", {"a": 1, "b": 2})).value == 3
        assert [call.result is None for call in stored_calls(path)] == [False, True, True]


async def test_output_that_after_hooks_have_not_seen_is_not_stored(tmp_path):
    with host("with_redaction", tmp_path):
        pass
    assert not any(b"half way" in file.read_bytes() for file in tmp_path.iterdir())
    async with journalled(tmp_path / "journal.db") as session:
        assert "outcome is unknown" in session.log.recovered[1].text


async def test_an_ordinary_tools_nested_calls_are_named_but_not_quoted(tmp_path):
    with host("beneath_a_tool", tmp_path):
        pass
    async with journalled(tmp_path / "journal.db") as session:
        (outer,) = session.log.recovered
    assert outer.calls[0].value == "wrote private"
    assert "append: ok" in outer.text
    assert "private" not in outer.text
    assert "kept in the session 'side'" in outer.text


@pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")
async def test_a_kill_in_a_program_lists_the_writes_that_it_had_made(tmp_path):
    with host("in_a_program", tmp_path):
        pass
    async with journalled(tmp_path / "journal.db") as session:
        (program,) = session.log.recovered
    assert re.search(r'1\. append\(.*"one".*\): ok', program.text)
    assert re.search(r'2\. append_and_hang\(.*"two".*\): interrupted', program.text)
    assert program.output == "one is written\n"


async def resume_task(tmp_path):
    """Continue as a model would, from the text alone. Gives the recovered result and the child's request."""

    def resume(request):
        (text,) = tool_texts(request)
        (task_id,) = re.findall(r'task_id="(.+?)"', text)
        return Call("t", "task", {"agent": "helper", "prompt": "Go on.", "task_id": task_id})

    child = ScriptedModel(["All written."])
    tools = [*make_tools(tmp_path), Subagents([Agent("helper", child)])]
    async with journalled(tmp_path / "journal.db", *tools) as session:
        (task,) = session.log.recovered
        run = await run_agent(session, ScriptedModel([resume, "Finished."]))
    assert run.unwrap() == "Finished."
    assert [result.value for result in run.results] == ["All written."]
    with read_journal(tmp_path / "journal.db") as view:
        _, child_session = view.sessions()
    assert (task.status, task.metadata["sessions"]) == ("interrupted", [child_session.id])
    assert f'task_id="{child_session.id.removeprefix("s/")}"' in task.text
    return task, child.requests[0]


async def test_a_kill_in_a_subagents_tool(tmp_path):
    with host("in_a_subagents_tool", tmp_path):
        pass
    task, request = await resume_task(tmp_path)
    assert [(call.name, call.status) for call in task.calls] == [
        ("append", "ok"),
        ("append_and_hang", "interrupted"),
    ]
    assert "I begin with one." in task.text
    assert re.search(r'append\(.*"one".*\): ok: wrote one', task.text)
    assert re.search(r'append_and_hang\(.*"two".*\): interrupted.*outcome is unknown', task.text)
    assert tool_texts(request) == [call.text for call in task.calls]
    assert lines(tmp_path / "effects") == ["one", "two"]


async def test_a_kill_in_a_subagents_first_request(tmp_path):
    with host("in_a_subagents_request", tmp_path):
        pass
    task, request = await resume_task(tmp_path)
    assert task.calls == ()
    assert "Write two lines." in str(request.messages)


def check_against_witnesses(folder):
    with read_journal(folder / "journal.db") as view:
        sessions = view.sessions()
        calls = [call for each in sessions if not each.parent_id for call in walk(view.calls(each.id))]
    assert len(calls) == sum(each.calls for each in sessions), "a call is missing from its tree"
    assert not any(each.held_by for each in sessions)
    assert all(call.result for call in calls), "a call is left running"

    effects = Counter(lines(folder / "effects"))
    assert [label for label, times in effects.items() if times > 1] == [], "an effect was repeated"
    started = [call for call in calls if call.name == "effect" and call.result.started]
    labels = {re.search(r"(direct|agent)[\w.-]+", str(call.arguments))[0] for call in started}
    assert set(effects) <= labels, "a tool ran unrecorded"
    values = {call.result.value for call in started}
    assert set(lines(folder / "delivered")) <= values, "a delivered result was lost"
    return calls


def test_kills_at_random_moments(tmp_path):
    kills = int(os.environ.get("JOURNAL_KILLS", "6"))
    moments = random.Random(kills)
    for kill in range(kills):
        effects = len(lines(tmp_path / "effects"))
        with host("at_work", tmp_path) as process:
            # Most kills land in mid-work; the others while the file is created, checked or recovered.
            while kill % 5 and len(lines(tmp_path / "effects")) == effects and process.poll() is None:
                time.sleep(0.005)
            time.sleep(moments.uniform(0, 0.06))
        if (tmp_path / "journal.db").exists():
            check_against_witnesses(tmp_path)

    trio.run(workload.work, tmp_path, 2)
    calls = check_against_witnesses(tmp_path)
    outcomes = Counter((call.result.status.value, call.result.started) for call in calls)
    print(f"{kills} kills; {len(lines(tmp_path / 'effects'))} effects; (status, started): {dict(outcomes)}")
    assert {status for status, _ in outcomes} == {"ok", "interrupted"}
    with closing(sqlite3.connect(tmp_path / "journal.db")) as db:
        assert not db.execute("SELECT * FROM calls WHERE status IS NULL").fetchall()
