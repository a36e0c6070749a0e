"""MCP tools as a provider and a program see them."""

import dataclasses
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mcp.servers import open_checked_session
from tests.support.waiting import until
from trio_tools import Call
from trio_tools.agent import anthropic_messages
from trio_tools.codemode import CodeMode

needs_sandbox = pytest.mark.skipif(sys.platform != "linux", reason="the default engine needs Linux")
ODD_NAMES = ["get-item", "get_item", "get.item", "class", "3d", "x" * 100 + "a", "x" * 100 + "b"]


async def test_a_provider_reaches_every_oddly_named_tool_by_a_stable_alias(unruly):
    async with open_checked_session(unruly.server("odd", name="my.server")) as session:
        aliases = [each["name"] for each in anthropic_messages.definitions(session.tools)]
        assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", alias) for alias in aliases)
        assert [each["name"] for each in anthropic_messages.definitions(session.tools[::-1])] == aliases[::-1]

        blocks = [{"type": "tool_use", "id": alias, "name": alias, "input": {}} for alias in aliases]
        calls = anthropic_messages.calls({"role": "assistant", "content": blocks}, session.tools)
        assert [result.unwrap() for result in await session.run(calls)] == ODD_NAMES


@needs_sandbox
async def test_a_program_reaches_every_oddly_named_tool(unruly):
    async with open_checked_session(unruly.server("odd", name="my-server"), CodeMode()) as session:
        (execute,) = session.tools
        paths = []
        for namespace, stubs in re.findall(r"# Call as (\S+)<name>([^#]*)", execute.description):
            paths += [namespace + name for name in re.findall(r"def (\w+)", stubs)]
        code = "[" + ", ".join(f"await {path}()" for path in paths) + "]"
        assert sorted((await session.call("execute", {"code": code})).unwrap()) == sorted(ODD_NAMES)


@needs_sandbox
async def test_a_program_survives_a_crash_and_its_interruption_reaches_the_server(unruly):
    code = (
        "try:\n    await tools.u.crash()\nexcept Exception as error:\n    print(error)\nawait tools.u.park()"
    )
    async with open_checked_session(unruly.server(), CodeMode()) as session:
        async with session.turn() as turn:
            turn.start(Call("c", "execute", {"code": code}))
            await until(lambda: unruly.calls() == ["crash", "park"])
            session.interrupt()
        (result,) = turn.results
        assert [call.status for call in result.calls] == ["failed", "interrupted"]
        assert "exited with code 3" in result.output
        await until(lambda: unruly.received("notifications/cancelled"))


@needs_sandbox
async def test_a_program_gets_the_text_beside_the_data_and_is_told_to_parse_json_text(unruly):
    both = {"content": [{"type": "text", "text": "Two rows."}], "structuredContent": {"rows": [1, 2]}}
    async with open_checked_session(unruly.server(), CodeMode()) as session:
        result = await session.call("execute", {"code": f"await tools.u.reply(result={both})"})
        assert result.unwrap() == {"rows": [1, 2], "_text": "Two rows."}
        assert (
            "json.loads" in (await session.call("execute", {"code": '(await tools.u.echo(n=1))["n"]'})).text
        )


@needs_sandbox
@pytest.mark.parametrize("data", [[1, 2], {"_text": "its own"}])
async def test_a_value_with_no_place_for_the_text_is_wrapped(unruly, data):
    both = {"content": [{"type": "text", "text": "Page 1 of 9."}], "structuredContent": data}
    async with open_checked_session(unruly.server(), CodeMode()) as session:
        result = await session.call("execute", {"code": f"await tools.u.reply(result={both})"})
    assert result.unwrap() == {"result": data, "_text": "Page 1 of 9."}


@needs_sandbox
async def test_a_value_keeps_the_shape_of_its_schema_unless_the_program_asks_for_the_whole(unruly):
    audio = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}
    both = {"content": [{"type": "text", "text": "Page 1 of 9."}, audio], "structuredContent": [1, 2]}
    async with open_checked_session(unruly.server(), CodeMode()) as session:
        result = await session.call("execute", {"code": f"await tools.u.listy(result={both})\n" * 2})
        whole = await session.call("execute", {"code": f"await tools.u.listy(result={both}, _whole=True)"})
    (warning,) = result.warnings
    assert (result.unwrap(), "Page 1 of 9." in warning, "_whole=True" in warning) == ([1, 2], True, True)
    assert whole.value.pop("_text").startswith("Page 1 of 9.")
    assert (whole.value, whole.warnings) == ({"result": [1, 2], "_blobs": [bytes(3)]}, ())


@needs_sandbox
async def test_text_that_a_hook_redacts_does_not_return_as_a_warning(unruly):
    async def redact(result, ctx):
        redacted = dataclasses.replace(result, text=result.text.replace("secret", "***"))
        return redacted if result.name == "u.listy" else None

    both = {"content": [{"type": "text", "text": "a secret"}], "structuredContent": [1]}
    async with open_checked_session(unruly.server(), CodeMode(), after=redact) as session:
        result = await session.call("execute", {"code": f"await tools.u.listy(result={both})"})
    assert (result.unwrap(), "secret" in result.text) == ([1], False)


@needs_sandbox
@pytest.mark.skipif(shutil.which("git") is None, reason="the git server needs git")
@pytest.mark.slow
def test_the_example_combines_two_published_servers(tmp_path):
    example = Path(__file__).parents[2] / "notes" / "examples" / "mcp_time_and_git.py"
    done = subprocess.run(
        [sys.executable, example], cwd=tmp_path, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    assert '{"Fix the build":"22:40","Start":"10:15"}' in done.stdout
