"""Conversations that outlive their host."""

import json
import re
import subprocess
import sys

import pytest
import trio

from tests.agent import rules
from tests.agent.host import open_host
from trio_tools import Call
from trio_tools.agent import ModelReply, run_agent
from trio_tools.testing import ScriptedModel

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the host ends by SIGKILL")


async def crash(folder, format, scene):
    command = [sys.executable, "-m", "tests.agent.host", str(folder), format.NAME, scene]
    host = await trio.run_process(command, check=False, stderr=subprocess.STDOUT, capture_stdout=True)
    assert host.returncode == -9, host.stdout.decode()


@pytest.mark.slow
async def test_killed_while_a_tool_appends(format, tmp_path):
    await crash(tmp_path, format, "tool")
    model = ScriptedModel(["Checked."], format=format)
    async with open_host(tmp_path) as runtime:
        async with runtime.open_session("main") as session:
            result = await run_agent(session, model)
        async with runtime.open_session("main") as session:
            assert (await run_agent(session, model)).messages == result.messages
    assert (result.unwrap(), result.results) == ("Checked.", [])
    rules.check(format, model.requests[0].messages)
    earlier, finished, running, queued = rules.result_texts(result.messages)
    assert (earlier, finished) == ("found a", "found b")
    assert "unknown" in running
    assert "never started" in queued
    assert (tmp_path / "lines").read_text() == "once\n"


@pytest.mark.slow
@pytest.mark.parametrize("scene", ["child_tool", "child_request"])
async def test_killed_inside_a_sub_agent(scene, tmp_path):
    def resume(request):
        (text,) = rules.result_texts(request.messages)
        task_id = re.search(r'task_id="([^"]+)"', text)[1]
        return Call("t", "task", {"agent": "helper", "prompt": "Go on.", "task_id": task_id})

    child, model = ScriptedModel(["Finished."]), ScriptedModel([resume, "Done."])
    await crash(tmp_path, model.format, scene)
    async with open_host(tmp_path, child) as runtime:
        async with runtime.open_session("main") as session:
            result = await run_agent(session, model)
        async with runtime.open_session("stranger") as stranger:
            stolen = await stranger.call("task", resume(model.requests[0]).arguments)
    assert stolen.error.kind == "unknown_task"
    crashed, resumed = rules.result_texts(result.messages)
    assert resumed.startswith("Finished.")
    history = child.requests[0].messages
    rules.check(child.format, history)
    assert "Help." in json.dumps(history)
    if scene == "child_tool":
        assert all(part in crashed for part in ("Starting.", "found a", "append"))
        assert "unknown" in rules.result_texts(history)[2]
        assert (tmp_path / "lines").read_text() == "once\n"


async def test_a_cancelled_run_and_a_replaced_history_are_stored(tmp_path):
    model = ScriptedModel(["Old.", Call("c", "find", {"thing": "a"}), "New."])
    async with open_host(tmp_path) as runtime, runtime.open_session("main") as session:
        await run_agent(session, model, "First.")
        with trio.CancelScope() as scope:
            await run_agent(
                session, model, "Second.", messages=[], on_reply=lambda text, calls: scope.cancel()
            )
    async with open_host(tmp_path) as runtime, runtime.open_session("main") as session:
        result = await run_agent(session, model)
    assert [message["role"] for message in result.messages] == ["user", "assistant", "tool", "assistant"]
    assert result.messages[0]["content"] == "Second."
    assert "never started" in result.messages[2]["content"]


async def test_closing_the_session_under_a_run_interrupts_it(tmp_path):
    async def close_mid_reply(request):
        request.on_text("Half a")
        with trio.CancelScope(shield=True):
            await session.aclose()
        await trio.sleep_forever()

    model = ScriptedModel([Call("c", "find", {"thing": "a"}), close_mid_reply, "Done."])
    async with open_host(tmp_path) as runtime:
        session = await runtime.start_session("main")
        result = await run_agent(session, model, "Go.")
        assert (result.status, result.text) == ("interrupted", "Half a")
        async with runtime.open_session("main") as session:
            assert rules.result_texts((await run_agent(session, model)).messages) == ["found a"]


async def test_a_reply_that_cannot_be_stored_runs_nothing(tmp_path):
    call = {"id": "c", "function": {"name": "find", "arguments": '{"thing": "a"}'}}
    model = ScriptedModel([ModelReply({"tool_calls": [call], "extra": object()})])
    async with open_host(tmp_path) as runtime, runtime.open_session("main") as session:
        result = await run_agent(session, model, "Go.")
    assert (result.status, result.error) == ("failed", "The conversation could not be stored (TypeError).")
    assert not result.results[0].started
