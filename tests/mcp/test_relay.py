"""What passes through the gateway, between clients and servers of either style of protocol."""

import json
import os
import sys

import pytest
import trio
from mcp import MCPError, types
from trio_util import run_and_cancelling

from tests.mcp.servers import (
    Reports,
    list_tools,
    open_gateway,
    open_pipes_to_gateway,
    over_http,
    plain,
    text_of,
)
from tests.support.waiting import read_until, until
from trio_tools import Context
from trio_tools.mcp import load_servers

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="the tests' pipes are POSIX's"),
    pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning"),
]
either_style = pytest.mark.parametrize("mode", ["auto", "legacy"])


def libraries(unruly):
    return [unruly.server(f"library {shelf}", name=shelf.lower()) for shelf in "AB"]


async def send(requests, id, method, **params):
    await requests.send_all(
        json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).encode() + b"\n"
    )


async def shake_hands(requests, replies):
    about = {"name": "pipe", "version": "1"}
    await send(requests, 0, "initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=about)
    return json.loads(await read_until(replies, b"\n"))["result"]


async def test_tools_and_results_change_only_in_name(unruly):
    sent = {
        "content": [{"type": "chart", "points": 2}],
        "structuredContent": [1, None],
        "_meta": {"trace": 1},
        "fieldOfTheFuture": 2,
    }
    async with open_pipes_to_gateway([unruly.server()]) as (requests, replies):
        assert (await shake_hands(requests, replies))["capabilities"] == {"tools": {"listChanged": True}}
        await send(requests, 1, "tools/list")
        tools = json.loads(await read_until(replies, b"\n"))["result"]["tools"]
        await send(requests, 2, "tools/call", name="u_reply", arguments={"result": sent}, _meta={"user": 7})
        assert json.loads(await read_until(replies, b"\n"))["result"] == sent
    assert unruly.received("tools/call")[0]["params"]["_meta"]["user"] == 7
    assert {
        "name": "u_guarded",
        "inputSchema": {"type": "object", "properties": {}},
        "_meta": {"anthropic/requiresUserInteraction": True},
        "icons": [{"src": "data:image/png;base64,AAAA"}],
        "fieldOfTheFuture": 1,
    } in tools


async def test_progress_is_unchanged_and_in_order(unruly):
    steps = [0.2, 0.2, 0.6, 1.0]
    async with open_pipes_to_gateway([unruly.server()]) as (requests, replies):
        await shake_hands(requests, replies)
        await send(
            requests, 1, "tools/call", name="u_report", arguments={"steps": steps}, _meta={"progressToken": 0}
        )
        *reports, _ = (await read_until(replies, b'"done"}]}}\n')).splitlines()
    assert [json.loads(each)["params"] for each in reports] == [
        {"progressToken": 0, "progress": step, "total": 1} for step in steps
    ]


@either_style
async def test_a_servers_error_keeps_its_code_and_data(unruly, mode):
    error = {"code": -32042, "message": "Open this page", "data": {"elicitations": []}}
    async with open_gateway([unruly.server()], mode=mode) as client:
        with pytest.raises(MCPError) as caught:
            await client.call_tool("u_reply", {"error": error})
    assert plain(caught.value.error) == error


async def test_a_newer_client_gets_an_array_as_structured_content(unruly):
    async with open_gateway([unruly.server()], mode="auto") as client:
        result = await client.call_tool("u_reply", {"result": {"content": [], "structuredContent": [1, 2]}})
    assert result.structured_content == [1, 2]


@either_style
async def test_resources_prompts_and_completions_find_their_server(unruly, mode):
    async def read(uri):
        return (await client.read_resource(uri)).contents[0].text

    async with open_gateway(libraries(unruly), mode=mode) as client:
        assert [await read(uri) for uri in ("book://B/2", "loan://B/7", "unlisted://B")] == ["from B"] * 3
        assert len(unruly.received("resources/read")) == 4  # only the last was a guess
        assert (await client.read_resource("book://A/1")).meta["shelf"] == "A"
        link = {"type": "resource_link", "name": "it", "uri": "both://it"}
        await client.call_tool("b_reply", {"result": {"content": [link]}})
        assert await read("both://it") == "from B"
        with pytest.raises(MCPError, match="Not on B"):
            await read("book://C/1")

        uris = [each.uri for each in (await client.list_resources()).resources]
        assert uris == ["book://A/1", "book://A/2", "book://B/1", "book://B/2"]
        assert len((await client.list_resource_templates()).resource_templates) == 2

        assert (await client.get_prompt("b_review", {"x": "1"})).messages[
            0
        ].content.text == "B review {'x': '1'}"
        assert [each.name for each in (await client.list_prompts()).prompts] == ["a_review", "b_review"]
        with pytest.raises(MCPError, match="no prompt named 'review'"):
            await client.get_prompt("review")

        argument = {"name": "id", "value": ""}
        prompt = types.PromptReference(name="b_review")
        template = types.ResourceTemplateReference(uri="loan://B/{id}")
        assert (await client.complete(prompt, argument)).completion.values == ["B", "review"]
        assert (await client.complete(template, argument)).completion.values == ["B", ""]


async def test_methods_and_notifications_that_we_do_not_know_pass(unruly):
    async with open_pipes_to_gateway(libraries(unruly)) as (requests, replies):
        await shake_hands(requests, replies)
        await send(requests, 1, "shelf/B")
        assert json.loads(await read_until(replies, b"\n"))["result"] == {}
        await send(requests, 2, "shelf/C")
        assert json.loads(await read_until(replies, b"\n"))["error"]["code"] == types.METHOD_NOT_FOUND
        for method in ("notifications/initialized", "notifications/dust"):
            await requests.send_all(b'{"jsonrpc": "2.0", "method": "%s"}\n' % method.encode())
        await until(lambda: len(unruly.received("notifications/dust")) == 2)
        await send(
            requests, 3, "tools/call", name="a_announce", arguments={"method": "notifications/closing"}
        )
        assert b'"notifications/closing"' in await read_until(replies, b'"announced"}]}}\n')


@either_style
async def test_a_relayed_request_has_a_deadline_and_can_be_cancelled(unruly, mode, mock_clock):
    async def jump_once_received():
        await until(lambda: unruly.received("resources/read"))
        mock_clock.jump(30)

    mock_clock.rate = 1
    async with (
        open_gateway([unruly.server("library A", timeout=30)], mode=mode) as client,
        run_and_cancelling(jump_once_received),
    ):
        with pytest.raises(MCPError, match="30 s"):
            await client.read_resource("loan://A/hang")
    async with open_gateway([unruly.server("library A")], mode=mode, list_roots_callback=Reports()) as client:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.read_resource, "loan://A/hang")
            await until(lambda: len(unruly.received("resources/read")) == 2)
            nursery.cancel_scope.cancel()
        await until(lambda: len(unruly.received("notifications/cancelled")) == 2)


@over_http
async def test_an_older_client_hears_of_resources_and_logs_also_after_a_restart(unruly, site):
    heard = Reports()
    update = {"method": "notifications/resources/updated", "params": {"uri": "book://A/1"}}
    log = {"method": "notifications/message", "params": {"level": "info", "data": "hello"}}
    servers = [unruly.server("library A"), site.server(name="s")]
    async with open_gateway(servers, mode="legacy", message_handler=heard) as client:
        await until(lambda: servers[1].state == "ready")
        for uri in ("book://A/1", "note://today"):
            await client.subscribe_resource(uri)
        await client.set_logging_level("info")
        await client.call_tool("u_crash")
        await client.call_tool("u_announce", update)
        await client.call_tool("u_announce", log)
        await client.call_tool("s_touch")
        await until(lambda: "note://today" in str(heard))
    assert all(each in [plain(message) for (message,) in heard] for each in (update, log))
    assert len({entry["pid"] for entry in unruly.received("resources/subscribe")}) == 2
    assert unruly.received("logging/setLevel")


async def test_the_log_level_reaches_a_restarted_server_and_one_that_starts_late(unruly):
    def levels():
        return {entry["pid"]: entry["params"]["level"] for entry in unruly.received("logging/setLevel")}

    unruly.refuse_to_start()
    async with open_gateway([unruly.server("library A")], mode="legacy") as client:
        await client.set_logging_level("debug")
        unruly.repair()
        await client.call_tool("gateway_status")
        first = int(text_of(await client.call_tool("u_pid")))
        assert levels() == {first: "debug"}

        await client.set_logging_level("error")
        await client.call_tool("u_crash")
        await client.call_tool("u_echo")
    assert levels() == {first: "error", unruly.received("launched")[-1]["pid"]: "error"}


async def test_a_result_that_looks_like_a_tool_list_is_unchanged(unruly):
    sent = {"content": [], "tools": [{"name": "saw", "outputSchema": 1}]}
    async with open_pipes_to_gateway([unruly.server()]) as (requests, replies):
        await shake_hands(requests, replies)
        await send(requests, 1, "tools/call", name="u_reply", arguments={"result": sent})
        assert json.loads(await read_until(replies, b"\n"))["result"] == sent


async def test_a_newer_client_listens_to_an_older_server(unruly):
    async with (
        open_gateway([unruly.server("library A")], mode="auto") as client,
        client.listen(resource_subscriptions=["book://A/1"]) as changes,
    ):
        assert unruly.received("resources/subscribe")
        await client.call_tool(
            "u_announce", {"method": "notifications/resources/updated", "params": {"uri": "book://A/1"}}
        )
        assert (await anext(changes)).uri == "book://A/1"


@either_style
@over_http
async def test_roots_reach_servers_of_either_style(unruly, site, mode):
    roots = [{"uri": "file:///project"}]

    async def list_roots(_):
        return types.ListRootsResult(roots=roots)

    servers = [unruly.server("library A rooted"), site.server(name="s")]
    async with open_gateway(servers, mode=mode, list_roots_callback=list_roots) as client:
        await until(lambda: servers[1].state == "ready")
        if mode == "legacy":
            await until(lambda: any(entry.get("id") == "roots" for entry in unruly.entries()))
        await client.list_resources()
        assert json.loads(text_of(await client.call_tool("u_known_roots"))) == roots
        assert text_of(await client.call_tool("s_first_root")) == "file:///project"
        if mode == "legacy":
            roots = [{"uri": "file:///other"}]
            await client.send_roots_list_changed()
            await until(lambda: "file:///other" in unruly.log.read_text())
    assert list(unruly.received("initialize")[0]["params"]["capabilities"]) == ["roots"]


async def test_servers_inherit_the_gateways_environment_and_the_host_is_unchanged(unruly, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "unix:///nowhere")
    monkeypatch.setenv("UNWANTED", "1")
    before = sys.stdout, os.fstat(0).st_ino, os.fstat(1).st_ino
    async with open_gateway([unruly.server(env={"UNWANTED": None})], mode="auto") as client:
        seen = json.loads(text_of(await client.call_tool("u_surroundings")))["env"]
        assert (sys.stdout, os.fstat(0).st_ino, os.fstat(1).st_ino) == before
    assert (seen["DOCKER_HOST"], "UNWANTED" in seen) == ("unix:///nowhere", False)


async def test_the_model_is_told_of_failed_servers_and_can_have_them_tried_again(unruly, tmp_path):
    unruly.refuse_to_start()
    path = tmp_path / "mcp.json"
    entries = {
        "typo": {"command": "npz", "args": ["sk-secret-key"]},
        "odd": {"command": "x", "key": "sk-secret"},
    }
    path.write_text(json.dumps({"mcpServers": entries}))
    async with open_gateway([unruly.server(), *load_servers(path)], mode="auto") as client:
        tools = await list_tools(client)
        for told in (client.instructions, tools["gateway_status"].description):
            assert "'u' exited with code 1" in told
            assert "npz" in told
            assert "'odd': key: not a setting" in told
            assert ("licence" in told, "sk-secret" in told) == (False, False)
        unruly.repair()
        assert text_of(await client.call_tool("gateway_status")).startswith("Ready: u.")
        assert "u_echo" in await list_tools(client)


async def test_every_server_has_its_share_of_the_instructions(unruly):
    servers = [unruly.server("wordy", name=name) for name in "ab"] + [unruly.server(name="c")]
    async with open_gateway(servers, mode="legacy") as client:
        assert 3900 < len(client.instructions) <= 4096
        assert client.instructions.endswith(
            "call gateway_status for the rest)\n\n# The tools of c\n\nHandle with care."
        )
        assert "gateway_status" in await list_tools(client)
        assert text_of(await client.call_tool("gateway_status")).count("The end.") == 2


async def test_names_leave_room_for_a_clients_prefix(unruly):
    async with open_gateway([unruly.server("odd", name="x" * 49)], mode="auto") as client:
        names = list(await list_tools(client))
        assert max(len(f"mcp__trio-tools__{name}") for name in names) == 64
        assert text_of(await client.call_tool(names[1])) == "get_item"


async def test_always_load_becomes_each_tools_own_mark(unruly, tmp_path):
    path = tmp_path / ".mcp.json"
    entry = {"command": sys.executable, "args": unruly.arguments(), "alwaysLoad": True}
    path.write_text(json.dumps({"mcpServers": {"u": entry}}))
    async with open_gateway(load_servers(path), mode="auto") as client:
        assert (await list_tools(client))["u_echo"].meta == {"anthropic/alwaysLoad": True}


async def test_with_after_hooks_nothing_passes_that_they_have_not_seen(unruly):
    async def redact(result, ctx):
        return result

    async with open_gateway(libraries(unruly), mode="auto", serving={"after": redact}) as client:
        assert client.server_capabilities.resources is None
        with pytest.raises(MCPError, match="Method not found"):
            await client.read_resource("book://A/1")


@pytest.mark.slow
async def test_a_client_that_stops_reading_holds_back_its_own_calls(unruly):
    total = 400

    async def write():
        for id in range(total):
            await send(requests, id, "tools/call", name="u_echo", arguments={"text": "x" * 9000})

    async with (
        open_pipes_to_gateway([unruly.server()]) as (requests, replies),
        trio.open_nursery() as nursery,
    ):
        await shake_hands(requests, replies)
        nursery.start_soon(write)
        await until(lambda: len(unruly.calls()) > 32)
        await trio.sleep(1)
        assert len(unruly.calls()) < 150
        answered = 0
        while answered < total:
            answered += (await replies.receive_some()).count(b"\n")
    assert len(unruly.calls()) == total


async def test_one_servers_malformed_list_does_not_hide_the_others(unruly):
    servers = [unruly.server("library bare"), unruly.server("library A", name="a")]
    async with open_gateway(servers, mode="legacy") as client:
        assert [each.name for each in (await client.list_resources()).resources] == ["1", "2"]
        assert [each.name for each in (await client.list_prompts()).prompts] == ["a_review"]


async def test_a_prompt_stays_known_while_its_server_is_too_busy_to_list_it(unruly, tmp_path, monkeypatch):
    async def release_later():
        await trio.sleep(0.3)
        (tmp_path / "released").touch()

    async with open_gateway([unruly.server("library A")], mode="legacy") as client:
        assert len((await client.list_prompts()).prompts) == 1
        monkeypatch.setattr("trio_tools.mcp.relay.WAIT_FOR_SERVERS", 0.05)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.call_tool, "u_block", {"until": str(tmp_path / "released")})
            await until(unruly.calls)
            assert (await client.list_prompts()).prompts == []
            nursery.start_soon(release_later)
            assert (await client.get_prompt("u_review")).messages


async def test_gateways_that_share_a_description_each_relay_to_their_own_server(unruly):
    async def get_prompt():
        async with open_gateway([server], mode="legacy") as client:
            await client.get_prompt("u_review")
            await until(lambda: len(unruly.received("prompts/get")) == 2)

    server = unruly.server("library A")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(get_prompt)
        nursery.start_soon(get_prompt)
    assert len({entry["pid"] for entry in unruly.received("prompts/get")}) == 2


async def test_a_null_meta_is_none_and_a_call_without_an_id_is_not_relayed(unruly):
    async with open_pipes_to_gateway([unruly.server()]) as (requests, replies):
        await shake_hands(requests, replies)
        call = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "park", "arguments": {}}}
        await requests.send_all(json.dumps(call).encode() + b"\n")
        await send(requests, 1, "tools/call", name="u_report", arguments={"steps": [1]}, _meta=None)
        assert json.loads(await read_until(replies, b"\n"))["result"]["content"][0]["text"] == "done"
    assert unruly.calls() == ["report"]


@pytest.mark.parametrize("repeats_itself", [False, True])
async def test_only_an_answer_to_this_question_approves_it(repeats_itself):
    async def confirm(ctx: Context):
        return [await ctx.ask("Look?"), await ctx.ask("Delete?")]

    async def call(id, **params):
        meta = {
            types.PROTOCOL_VERSION_META_KEY: "2026-07-28",
            types.CLIENT_CAPABILITIES_META_KEY: {"elicitation": {}},
        }
        await send(requests, id, "tools/call", name="confirm", _meta=meta, **params)
        return json.loads(await read_until(replies, b"\n"))["result"]

    async with open_pipes_to_gateway([confirm]) as (requests, replies):
        first = await call(1)
        yes = {key: {"action": "accept"} for key in first["inputRequests"]}
        state = (await call(2, requestState=first["requestState"], inputResponses=yes))["requestState"]
        last = await call(3, requestState=state, inputResponses=yes if repeats_itself else None)
    assert json.loads(last["content"][0]["text"]) == [True, False]
