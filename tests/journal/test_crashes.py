"""Real hosts, killed with SIGKILL."""

import dataclasses
import os
import random
import re
import signal
import sys
import time
from collections import Counter

import pytest
import trio

from tests.journal import workload
from tests.journal.helpers import (
    enter,
    journalled,
    lines,
    run_sql,
    stored_bytes,
    stored_calls,
    wait_until_free,
    walk,
)
from tests.journal.hosts import make_tools
from tests.support.waiting import block_until
from trio_tools import Call
from trio_tools.agent import Agent, Subagents, run_agent
from trio_tools.journal import SessionInUseError, read_journal
from trio_tools.testing.scripted import ScriptedModel


def crash(hosts, scenario, folder, place):
    with hosts.running(scenario, folder, place):
        pass
    wait_until_free(place)


def tool_texts(request):
    texts = [message["content"] for message in request.messages if message["role"] == "tool"]
    return [text.removeprefix("[interrupted] ") for text in texts]


async def test_a_recovered_result_passes_the_after_hooks(tmp_path, place, hosts):
    seen = []

    async def drop_output(result, ctx):
        seen.append(result.name)
        return dataclasses.replace(result, output="[removed]")

    async def redact(result, ctx):
        return dataclasses.replace(result, text=result.text.replace("hunter2", "***"))

    async def broken(result, ctx):
        raise RuntimeError

    crash(hosts, "with_notes", tmp_path, place)
    async with journalled(place, after=[drop_output, redact]) as session:
        outer = session.log.recovered[-1]
    assert seen == ["inner", "outer"]
    assert "Resume with token ***." in outer.text
    assert "Its password is ***." in outer.calls[1].text
    async with journalled(place, after=broken) as session:
        assert "withheld" in session.log.recovered[-1].text
        assert "hunter2" not in repr(list(session.log.recovered))


async def test_a_kill_in_a_tool_is_reported_and_nothing_runs_again(tmp_path, place, hosts):
    crash(hosts, "in_a_tool", tmp_path, place)
    async with journalled(place, *make_tools(tmp_path)) as session:
        first_reading = list(session.log.recovered)
    model = ScriptedModel(["Carrying on."])
    async with journalled(place, *make_tools(tmp_path)) as session:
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
    assert set(os.listdir(tmp_path)) <= {"effects", "journal.db"}


async def test_a_live_process_keeps_its_session_but_shares_the_file(tmp_path, place, hosts):
    with hosts.running("in_a_tool", tmp_path, place) as pid:
        os.kill(pid, signal.SIGSTOP)  # It is alive all the same, on PostgreSQL until its lease ends.
        with pytest.raises(SessionInUseError, match=f"'s' is open in process {pid}"):
            async with journalled(place):
                pass
        async with journalled(place, id="other") as session:
            assert (await session.call("add", {"a": 1, "b": 2})).value == 3
        assert [call.result is None for call in stored_calls(place)] == [False, True, True]


async def test_output_that_after_hooks_have_not_seen_is_not_stored(tmp_path, place, hosts):
    crash(hosts, "with_redaction", tmp_path, place)
    assert b"half way" not in stored_bytes(place)
    async with journalled(place) as session:
        assert "outcome is unknown" in session.log.recovered[1].text


async def test_an_ordinary_tools_nested_calls_are_named_but_not_quoted(tmp_path, place, hosts):
    crash(hosts, "beneath_a_tool", tmp_path, place)
    async with journalled(place) as session:
        (outer,) = session.log.recovered
    assert outer.calls[0].value == "wrote private"
    assert "append: ok" in outer.text
    assert "private" not in outer.text
    assert "kept in the session 'side'" in outer.text


@pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")
async def test_a_kill_in_a_program_lists_the_writes_that_it_had_made(tmp_path, place, hosts):
    crash(hosts, "in_a_program", tmp_path, place)
    async with journalled(place) as session:
        (program,) = session.log.recovered
    assert re.search(r'1\. append\(.*"one".*\): ok', program.text)
    assert re.search(r'2\. append_and_hang\(.*"two".*\): interrupted', program.text)
    assert program.output == "one is written\n"


async def resume_task(tmp_path, place):
    """Continue as a model would, from the text alone. Gives the recovered result and the child's request."""

    def resume(request):
        (text,) = tool_texts(request)
        (task_id,) = re.findall(r'task_id="(.+?)"', text)
        return Call("t", "task", {"agent": "helper", "prompt": "Go on.", "task_id": task_id})

    child = ScriptedModel(["All written."])
    tools = [*make_tools(tmp_path), Subagents([Agent("helper", child)])]
    async with journalled(place, *tools) as session:
        (task,) = session.log.recovered
        run = await run_agent(session, ScriptedModel([resume, "Finished."]))
    assert run.unwrap() == "Finished."
    assert [result.value for result in run.results] == ["All written."]
    with read_journal(place) as view:
        _, child_session = view.sessions()
    assert (task.status, task.metadata["sessions"]) == ("interrupted", [child_session.id])
    assert f'task_id="{child_session.id.removeprefix("s/")}"' in task.text
    return task, child.requests[0]


async def test_a_kill_in_a_subagents_tool(tmp_path, place, hosts):
    crash(hosts, "in_a_subagents_tool", tmp_path, place)
    task, request = await resume_task(tmp_path, place)
    assert [(call.name, call.status) for call in task.calls] == [
        ("append", "ok"),
        ("append_and_hang", "interrupted"),
    ]
    assert "I begin with one." in task.text
    assert re.search(r'append\(.*"one".*\): ok: wrote one', task.text)
    assert re.search(r'append_and_hang\(.*"two".*\): interrupted.*outcome is unknown', task.text)
    assert tool_texts(request) == [call.text for call in task.calls]
    assert lines(tmp_path / "effects") == ["one", "two"]


async def test_a_kill_in_a_subagents_first_request(tmp_path, place, hosts):
    crash(hosts, "in_a_subagents_request", tmp_path, place)
    task, request = await resume_task(tmp_path, place)
    assert task.calls == ()
    assert "Write two lines." in str(request.messages)


def check_against_witnesses(folder, place):
    with read_journal(place) as view:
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


@pytest.mark.parametrize("kills", [6, pytest.param(50, marks=pytest.mark.slow)])
def test_kills_at_random_moments(tmp_path, place, hosts, kills):
    moments = random.Random(kills)
    for kill in range(kills):
        effects = lines(tmp_path / "effects")
        with hosts.running("at_work", tmp_path, place):
            # Most kills land in mid-work; the others while the journal is created, checked or recovered.
            if kill % 5:
                block_until(lambda: lines(tmp_path / "effects") != effects)  # noqa: B023
            time.sleep(moments.uniform(0, 0.06))
        if kill:
            wait_until_free(place)
            check_against_witnesses(tmp_path, place)
        else:
            trio.run(enter, place)
            wait_until_free(place)

    trio.run(workload.work, tmp_path, place, 2)
    calls = check_against_witnesses(tmp_path, place)
    assert {call.result.status for call in calls} == {"ok", "interrupted"}
    assert not run_sql(place, "SELECT * FROM calls WHERE status IS NULL")


@pytest.mark.slow
def test_a_host_works_on_through_kills_of_the_server(tmp_path, postgres, postgres_url, hosts, monkeypatch):
    def wait_for_work():
        goal = len(lines(tmp_path / "delivered")) + moments.randint(10, 30)
        block_until(lambda: len(lines(tmp_path / "delivered")) > goal)

    moments = random.Random(0)
    monkeypatch.setattr("trio_tools.journal.postgres.RESTART_GRACE", 0)
    with hosts.running("at_work", tmp_path, postgres_url):
        for _ in range(8):
            wait_for_work()
            postgres.kill()
            postgres.start()
        wait_for_work()
    wait_until_free(postgres_url)
    calls = check_against_witnesses(tmp_path, postgres_url)
    assert all(call.result.ok or call.result.metadata.get("recovered") for call in calls)
