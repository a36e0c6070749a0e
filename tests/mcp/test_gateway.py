"""`serve`, as the SDK's own client and a bare pipe see it."""

import base64
import json
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from unittest.mock import ANY

import pytest
import trio
from mcp import Client, MCPError, StdioServerParameters, types

from tests.mcp.servers import SDK_SERVER, Reports, list_tools, open_gateway, text_of
from tests.support.processes import is_alive
from tests.support.waiting import read_until, until

SERVE = ["-m", "trio_tools", "serve"]
TOOLS = """
import os, sys, threading, time, trio
from trio_tools import Context, Image, tool

print("importing", end="")
os.system("printf 'from a child'; cat")

def heartbeat():
    for _ in range(2000):
        os.write(1, b".")
        time.sleep(0.002)

threading.Thread(target=heartbeat, daemon=True).start()

@tool
def chatty(ctx: Context):
    print('{"jsonrpc": "2.0", "id": 2, "result": {"content": []}}')
    os.system("printf 'no newline'")
    ctx.progress("one")
    ctx.progress(2, float("inf"), "two")
    return {"stdin": sys.stdin.read()}

@tool
async def picture():
    return Image(b"pixels", "image/png")

@tool(timeout=0.5, shield=True)
def slow(until: str):
    while not os.path.exists(until):
        time.sleep(0.01)
    return "saved"

@tool
async def stubborn(ctx: Context):
    ctx.progress("here to stay")
    with trio.CancelScope(shield=True):
        await trio.sleep_forever()

@tool
async def fail():
    raise ValueError("a secret")
"""
REDACTING_HOST = """
import dataclasses, sys, trio
from trio_tools.mcp import McpServer, serve

async def redact(result, ctx):
    return dataclasses.replace(result, text=result.text.replace("secret", "***"))

trio.run(lambda: serve([McpServer.stdio("u", sys.executable, sys.argv[1:])], after=redact))
"""


@pytest.fixture
def settings(tmp_path, unruly):
    def write(mode="plain", **others):
        servers = {"u": unruly.arguments(mode), **others}
        entries = {name: {"command": sys.executable, "args": args} for name, args in servers.items()}
        path = tmp_path / "servers.json"
        path.write_text(json.dumps({"mcpServers": entries}))
        return [*SERVE, "--mcp", str(path)]

    return write


def connect(arguments, **options):
    return Client(StdioServerParameters(command=sys.executable, args=arguments), cache=None, **options)


class Pipe:
    """A client with no SDK, which sees every byte."""

    def __init__(self, process):
        self.process = process
        self.unread = b""

    async def send(self, method, id=None, **params):
        message = {"jsonrpc": "2.0", "method": method, "params": params} | ({"id": id} if id else {})
        await self.process.stdin.send_all(json.dumps(message).encode() + b"\n")

    async def receive(self):
        while b"\n" not in self.unread:
            chunk = await self.process.stdout.receive_some()
            assert chunk, "the gateway has gone"
            self.unread += chunk
        line, _, self.unread = self.unread.partition(b"\n")
        return json.loads(line)


@asynccontextmanager
async def open_pipe(arguments, stderr=None):
    command = [sys.executable, *arguments]
    process = await trio.lowlevel.open_process(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr
    )
    try:
        async with process.stdin, process.stdout:
            pipe = Pipe(process)
            about = {"name": "pipe", "version": "1"}
            await pipe.send("initialize", 1, protocolVersion="2025-06-18", capabilities={}, clientInfo=about)
            assert (await pipe.receive())["result"]["capabilities"]["tools"] == {"listChanged": True}
            await pipe.send("notifications/initialized")
            yield pipe
    finally:
        with trio.move_on_after(60, shield=True):
            await process.wait()
        process.kill()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.slow
async def test_what_a_server_says_passes_through(settings, unruly, mode):
    changed = trio.Event()

    async def hear(message):
        if isinstance(message, types.ToolListChangedNotification):
            changed.set()

    async with connect(settings(s=[SDK_SERVER, "stdio"]), mode=mode, message_handler=hear) as client:
        assert "# The tools of u\n\nHandle with care." in client.instructions
        while "s_add" not in (tools := await list_tools(client)):  # noqa: ASYNC110
            await trio.sleep(0.1)  # on a loaded machine it comes late
        add = tools["s_add"]
        assert (add.title, add.description) == ("Addition", "Add two numbers.")
        assert add.annotations.read_only_hint
        assert add.output_schema["anyOf"][1]["properties"]["result"]["type"] == "integer"
        assert list(tools["s_diagonal"].output_schema["$defs"]) == ["Point"]
        assert len((await client.call_tool("s_diagonal", {"length": 2})).structured_content["result"]) == 2
        assert (await client.call_tool("s_add", {"a": 1, "b": 2})).structured_content == {"result": 3}
        assert (await client.call_tool("s_refuse")).is_error

        content = [
            {"type": "text", "text": "long " * 50_000, "annotations": {"audience": ["user"]}},
            {"type": "image", "data": "AAAA", "mimeType": "image/png"},
            {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"},
            {"type": "resource", "resource": {"uri": "file:///b.txt", "text": "inside"}},
        ]
        result = await client.call_tool("u_reply", {"result": {"content": content}})
        assert [block.model_dump(by_alias=True, exclude_none=True) for block in result.content] == content

        reports = Reports()
        await client.call_tool("u_tick", {"count": 3, "interval": 0.05}, progress_callback=reports)
        assert reports[:2] == [(1, 3, "step 1"), (2, 3, "step 2")]

        changed = trio.Event()
        if mode == "legacy":
            await client.call_tool("u_grow")
            await changed.wait()
        else:
            async with client.listen(tools_list_changed=True):
                await client.call_tool("u_grow")
                await changed.wait()
        assert "u_sprout" in await list_tools(client)
        with pytest.raises(MCPError, match="Did you mean u_echo"):
            await client.call_tool("u_ecoh")


@pytest.mark.slow
async def test_a_hung_call_times_out_and_a_dead_server_is_replaced(settings, unruly):
    async with connect([*settings(), "--tool-timeout", "3"]) as client:
        result = await client.call_tool("u_park")
        assert (result.is_error, "3 s" in text_of(result)) == (True, True)
        result = await client.call_tool("u_crash")
        assert ("exited with code 3" in text_of(result), "disk on fire" in text_of(result)) == (True, False)
        with trio.fail_after(60):
            while (await client.call_tool("u_echo")).is_error:  # a loaded machine may need a second try
                pass
    assert len(unruly.received("launched")) == 2


async def test_cancellation_reaches_the_server_and_a_broken_schema_loses_nothing(unruly):
    async with open_gateway([unruly.server()], mode="auto") as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "u_park")
            await until(unruly.calls)
            nursery.cancel_scope.cancel()
        await until(lambda: unruly.received("notifications/cancelled"))

        for data in (None, {"n": "one"}):
            sent = {"content": [{"type": "text", "text": "Created order 812"}], "structuredContent": data}
            result = await client.call_tool("u_typed", {"result": sent})
            assert ("Created order 812" in text_of(result), "succeeded" in text_of(result)) == (True, True)
            assert (result.is_error, result.structured_content) == (False, data or {"_text": ANY})


@pytest.mark.slow
async def test_a_server_that_never_starts_does_not_keep_the_others_from_the_client(settings, unruly):
    async with connect(settings(mute=unruly.arguments("silent")), mode="legacy") as client:
        assert not (await client.call_tool("u_echo")).is_error
        assert [is_alive(entry["pid"]) for entry in unruly.received("launched")] == [True, True]


@pytest.mark.skipif(sys.platform != "linux", reason="the default engine needs Linux")
@pytest.mark.slow
async def test_code_mode_offers_one_tool(settings):
    async with connect([*settings(), "--code-mode"]) as client:
        ((name, execute),) = (await list_tools(client)).items()
        assert (name, "tick" in execute.description) == ("execute", True)
        reports = Reports()
        code = 'print("begun")\n{"ticked": await tools.u.tick(count=2, interval=0.05)}'
        result = await client.call_tool("execute", {"code": code}, progress_callback=reports)
        assert ("begun" in text_of(result), '{"ticked":"done"}' in text_of(result)) == (True, True)
        assert (result.structured_content, reports[0]) == (None, (1, None, "u.tick: step 1"))
        with pytest.raises(MCPError, match="no tool named"):
            await client.call_tool("u_echo")


async def test_the_users_own_tools_cannot_corrupt_the_stream(tmp_path):
    (tmp_path / "mine.py").write_text(TOOLS)
    async with open_pipe([*SERVE, "--tools", str(tmp_path / "mine.py")]) as pipe:
        await pipe.send("tools/call", 2, name="chatty", _meta={"progressToken": "t"})
        for number, word in enumerate(["one", "two"], 1):
            assert (await pipe.receive())["params"] == {
                "progressToken": "t",
                "progress": number,
                "message": word,
            }
        assert (await pipe.receive())["result"]["structuredContent"] == {"stdin": ""}

        await pipe.send("tools/call", 3, name="picture")
        assert base64.b64decode((await pipe.receive())["result"]["content"][1]["data"]) == b"pixels"
        await pipe.send("tools/call", 4, name="fail")
        result = (await pipe.receive())["result"]
        assert (result["isError"], "secret" in str(result)) == (True, False)
        await pipe.send(None, 5)
        assert (await pipe.receive())["error"]["data"] == "malformed request"
    assert pipe.process.returncode == 0


@pytest.mark.slow
async def test_the_end_of_a_call_that_lingered_comes_with_a_later_result(tmp_path):
    (tmp_path / "mine.py").write_text(TOOLS)
    async with connect([*SERVE, "--tools", str(tmp_path / "mine.py")]) as client:
        assert "still running" in text_of(await client.call_tool("slow", {"until": str(tmp_path / "gate")}))
        (tmp_path / "gate").touch()
        with trio.fail_after(60):
            while "slow has now ended (ok):\nsaved" not in text_of(await client.call_tool("picture")):
                pass


@pytest.mark.slow
async def test_odd_schemas_are_listed_in_a_form_that_strict_clients_take(settings):
    async with open_pipe(settings("dialects")) as pipe:
        await pipe.send("tools/list", 2)
        schemas = {tool["name"]: tool["inputSchema"] for tool in (await pipe.receive())["result"]["tools"]}
    assert schemas["u_empty"] == {"type": "object", "properties": {}}
    assert schemas["u_draft4"]["type"] == "object"
    assert schemas["u_dangling"]["properties"] == {"n": {}, "any": {}}


@pytest.mark.slow
async def test_hooks_see_all_that_reaches_the_client(unruly):
    async with connect(["-c", REDACTING_HOST, *unruly.arguments()]) as client:
        await client.list_tools()
        sent = {"content": [{"type": "text", "text": "a secret"}], "structuredContent": {"word": "secret"}}
        result = await client.call_tool("u_typed", {"result": sent})
    assert text_of(result) == 'a ***\n{"word":"***"}'
    assert result.structured_content is None


@pytest.mark.skipif(sys.platform != "linux", reason="other systems get process groups only")
@pytest.mark.parametrize("ending", ["end of input", "SIGTERM", "SIGKILL"])
@pytest.mark.slow
async def test_it_ends_with_its_client_and_leaves_nothing(settings, unruly, ending):
    async with open_pipe(settings()) as pipe:
        pids = []
        for id, name in enumerate(["u_spawn", "u_wedge"], 2):
            await pipe.send("tools/call", id, name=name)
            pids.append((await pipe.receive())["result"]["content"][0]["text"])
        await pipe.send("tools/call", 4, name="u_park")
        if ending != "end of input":
            pipe.process.send_signal(getattr(signal, ending))
            await pipe.process.wait()
    if ending == "SIGKILL":
        await until(lambda: not any(map(is_alive, pids)))
    else:
        assert (pipe.process.returncode, [is_alive(pid) for pid in pids]) == (0, [False, False])


@pytest.mark.slow
async def test_a_tool_that_will_not_stop_does_not_keep_it_alive(tmp_path):
    (tmp_path / "mine.py").write_text(TOOLS)
    async with open_pipe([*SERVE, "--tools", str(tmp_path / "mine.py")]) as pipe:
        await pipe.send("tools/call", 2, name="stubborn", _meta={"progressToken": 1})
        await pipe.receive()
    assert pipe.process.returncode == 1


@pytest.mark.slow
async def test_a_second_signal_ends_it_at_once(tmp_path):
    (tmp_path / "mine.py").write_text(TOOLS)
    async with open_pipe([*SERVE, "--tools", str(tmp_path / "mine.py")]) as pipe:
        await pipe.send("tools/call", 2, name="stubborn", _meta={"progressToken": 1})
        await pipe.receive()
        pipe.process.send_signal(signal.SIGINT)
        pipe.process.send_signal(signal.SIGTERM)
        assert await pipe.process.wait() == 130


@pytest.mark.slow
async def test_a_second_signal_ends_it_though_its_standard_error_is_full(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "from trio_tools import tool\n@tool\ndef shout(): print('x' * 10_000_000)"
    )
    async with (
        open_pipe([*SERVE, "--tools", str(tmp_path / "noisy.py")], stderr=subprocess.PIPE) as pipe,
        pipe.process.stderr as errors,
    ):
        await pipe.send("tools/call", 2, name="shout")
        await read_until(errors, b"xxx")
        pipe.process.send_signal(signal.SIGINT)
        pipe.process.send_signal(signal.SIGTERM)
        with trio.fail_after(30):
            assert await pipe.process.wait() == 130


@pytest.mark.slow
async def test_with_stall_after_only_silence_ends_a_call(settings):
    async with connect([*settings(), "--stall-after", "2"]) as client:
        assert text_of(await client.call_tool("u_tick", {"count": 30, "interval": 0.1})) == "done"
        result = await client.call_tool("u_park")
        assert (result.is_error, "2 s" in text_of(result)) == (True, True)


@pytest.mark.skipif(sys.platform != "linux", reason="the default engine needs Linux")
@pytest.mark.slow
async def test_the_description_of_execute_is_not_cut_by_claude_code(settings):
    async with connect([*settings("many"), "--code-mode"]) as client:
        description = (await list_tools(client))["execute"].description
    assert 2500 < len(description) <= 4096
    assert "search" in description


@pytest.mark.slow
def test_check_reports_each_server_and_fails_if_one_did(settings):
    def check(arguments):
        return subprocess.run([sys.executable, *arguments, "--check"], capture_output=True, text=True)

    done = check(settings())
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("u: ready\n  u.echo, u.pid")
    done = check(settings(broken=["-c", "raise SystemExit('no licence')"]))
    assert (done.returncode, done.stderr) == (1, "")
    assert "broken: failed\n  MCP server 'broken' exited with code 1" in done.stdout
    assert "no licence" in done.stdout
    assert "The client gets: u_echo" in done.stdout


@pytest.mark.slow
async def test_a_file_that_lists_the_gateway_does_not_start_it_again(settings, unruly, tmp_path):
    command = settings()
    hidden = ["-c", f"import os, sys; os.execv(sys.executable, [sys.executable, *{command}])"]
    async with connect(settings(plain=command, hidden=hidden)) as client:
        assert {name.partition("_")[0] for name in await list_tools(client)} == {"u", "gateway"}
    assert len(unruly.received("launched")) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "nothing to serve"),
        (["--mcp", "absent.json"], "absent.json"),
        (["--code-mode", "--stall-after", "-1"], "--stall-after"),
        (["--mcp", "a.json", "--timeout", "5"], "--tool-timeout"),
        pytest.param(
            ["--code-mode", "--package", "absent"],
            "'absent'",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="the default engine needs Linux"),
        ),
    ],
)
@pytest.mark.slow
def test_bad_usage_names_the_cause(arguments, cause):
    done = subprocess.run([sys.executable, *SERVE, *arguments], input="", capture_output=True, text=True)
    assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True)
