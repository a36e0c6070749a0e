"""How a server's tools and results look from our side."""

import base64
import json
import math
import sys

import pytest
import trio

from tests.mcp.servers import SDK_SERVER, names, open_checked_session
from tests.support.waiting import until
from trio_tools import Call, Image, open_runtime
from trio_tools.mcp import McpServer
from trio_tools.testing import assert_no_leaks


def text(words):
    return {"type": "text", "text": words}


async def test_schemas_annotations_and_results_of_an_sdk_server():
    async with open_checked_session(McpServer.stdio("s", sys.executable, [SDK_SERVER, "stdio"])) as session:
        tools = {tool.name: tool for tool in session.tools}
        add = tools["s.add"]
        assert add.description == "Add two numbers."
        assert add.input_schema["required"] == ["a", "b"]
        assert add.output_schema["type"] == "integer"
        assert add.metadata == {"server": "s", "title": "Addition", "annotations": {"readOnlyHint": True}}
        assert list(tools["s.diagonal"].output_schema["$defs"]) == ["Point"]

        assert (await session.call("s.add", {"a": 0, "b": 0})).unwrap() == 0
        assert (await session.call("s.add", {"a": 1, "b": 0, "_whole": True})).unwrap() == {"result": 1}
        assert (await session.call("s.origin")).unwrap() == {"x": 0, "y": 0}
        assert (await session.call("s.diagonal", {"length": 2})).unwrap()[1] == {"x": 1, "y": 1}
        empty = await session.call("s.diagonal", {"length": 0})
        assert (empty.value, empty.text) == ([], "[]")
        assert (await session.call("s.picture", {"size": 3})).images == (Image(b"\x89" * 3, "image/png"),)

        refusal = await session.call("s.refuse")
        assert (refusal.status, refusal.error.kind) == ("failed", "tool_error")
        assert "no such city" in refusal.text
        assert not (await session.call("s.add", {"a": "one", "b": 2})).started

        assert (await session.call("s.learn", {"name": "plus"})).ok
        await until(lambda: "s.plus" in names(session))


async def test_every_kind_of_content(unruly):
    encoded = base64.b64encode(b"pixels").decode()
    content = [
        text("first"),
        {"type": "chart", "points": 2},
        {"type": "image", "data": encoded, "mimeType": "image/png"},
        {"type": "image", "data": "not base64!", "mimeType": "image/png"},
        {"type": "audio", "data": encoded, "mimeType": "audio/wav"},
        {"type": "resource_link", "uri": "file:///a.txt", "name": "a", "description": "Notes"},
        {"type": "resource", "resource": {"uri": "file:///b.txt", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "file:///c.gif", "blob": encoded, "mimeType": "image/gif"}},
    ]
    async with open_checked_session(unruly.server()) as session:
        result = await session.call("u.reply", {"result": {"content": content}})
    assert result.images == (Image(b"pixels", "image/png"), Image(b"pixels", "image/gif"))
    assert result.text.splitlines() == [
        "first",
        '{"type": "chart", "points": 2}',
        "[image left out: not valid base64]",
        "[audio: audio/wav, 6 bytes, not shown]",
        "[resource a: file:///a.txt] Notes",
        "[resource file:///b.txt]",
        "inside",
    ]


async def test_a_value_is_the_structured_content_and_is_unwrapped_only_by_schema(unruly):
    async with open_checked_session(unruly.server()) as session:
        sent = {"content": [text("One row.")], "structuredContent": {"result": 1}}
        result = await session.call("u.reply", {"result": sent})
        assert (result.value, result.text) == ({"result": 1}, 'One row.\n{"result":1}')
        assert (await session.call("u.reply", {"result": {"content": [text("[1]")]}})).value == "[1]"


async def test_text_that_restates_the_data_is_not_doubled(unruly):
    cases = [
        (['{\n  "n": 1\n}'], {"n": 1}),
        (["a file"], {"content": "a file"}),
        (['{"n": 1}', '{"n": 2}'], {"result": [{"n": 1}, {"n": 2}]}),
        (["a", "b"], {"result": ["a", "b"]}),
    ]
    async with open_checked_session(unruly.server()) as session:
        for texts, data in cases:
            sent = {"content": [text(each) for each in texts], "structuredContent": data}
            result = await session.call("u.reply", {"result": sent})
            assert (result.value, result.text) == (data, "\n".join(texts))


async def test_a_blob_is_text_or_bytes(unruly):
    def blob(data, media_type):
        encoded = base64.b64encode(data).decode()
        return {"type": "resource", "resource": {"uri": "file:///a", "blob": encoded, "mimeType": media_type}}

    pdf = b"%PDF\xff\x00"
    cases = [
        ({"content": [blob("é".encode(), "text/plain")]}, "[resource file:///a]\né"),
        ({"content": [blob(b"\xe9", "text/csv; charset=latin-1")]}, "[resource file:///a]\né"),
        ({"content": [blob(b"\xe9", "text/plain")]}, b"\xe9"),
        ({"content": [blob(pdf, "application/pdf")]}, pdf),
        (
            {"content": [text("Here."), blob(pdf, "application/pdf")]},
            ["Here.\n[resource file:///a: application/pdf, 6 bytes, not shown]", pdf],
        ),
        (
            {"content": [blob(pdf, "application/pdf")], "structuredContent": {"n": 1}},
            {"n": 1, "_blobs": [pdf]},
        ),
    ]
    async with open_checked_session(unruly.server()) as session:
        for sent, value in cases:
            assert (await session.call("u.reply", {"result": sent})).unwrap() == value
        for data in ([1], {"_blobs": 1}):
            sent = {"content": [blob(pdf, "application/pdf")], "structuredContent": data}
            result = await session.call("u.reply", {"result": sent})
            assert result.value == {"result": data, "_blobs": [pdf]}
        result = await session.call("u.listy", {"result": {**sent, "structuredContent": [1]}})
        assert (result.value, result.metadata["blobs"]) == ([1], [pdf])


async def test_a_result_that_breaks_its_schema_is_kept_with_a_warning(unruly):
    cases = [({}, "no structured content"), ({"structuredContent": {"n": "one"}}, "integer")]
    cases.append(({"structuredContent": [812]}, "object"))
    async with open_checked_session(unruly.server()) as session:
        for structured, problem in cases:
            result = await session.call(
                "u.typed", {"result": {"content": [text("Created order 812")], **structured}}
            )
            (warning,) = result.warnings
            assert (result.status, problem in warning) == ("ok", True)
            assert result.text.startswith("Created order 812")


@pytest.mark.slow
async def test_many_rows_are_checked_for_repeats(unruly):
    async with open_checked_session(unruly.server()) as session:
        # Comparing each pair of so many would take hours.
        distinct = await session.call("u.table", {"length": 50_000, "distinct": 50_000})
        repeated = await session.call("u.table", {"length": 50_000, "distinct": 49_999})
    assert (len(distinct.value["rows"]), distinct.warnings) == (50_000, ())
    assert (repeated.status, len(repeated.warnings)) == ("ok", 1)


@pytest.mark.slow
async def test_a_result_too_large_to_check_is_not_said_to_break_its_schema(unruly):
    async with open_checked_session(unruly.server()) as session:
        result = await session.call("u.table", {"length": 400_000, "distinct": 400_000})
    assert (len(result.value["rows"]), result.warnings) == (400_000, ())


async def test_a_schema_in_any_dialect_works(unruly):
    valid = {"empty": 1, "null": 1, "draft4": 0.5, "nullable": None, "dangling": [1], "misspelt": 1}
    async with open_checked_session(unruly.server("dialects")) as session:
        for name, n in valid.items():
            result = await session.call(f"u.{name}", {"n": n})
            assert (result.unwrap(), result.warnings) == ({"n": n}, ())
        assert (await session.call("u.draft4", {"n": 0})).error.kind == "invalid_input"


async def test_tools_that_need_tasks_or_an_app_are_left_out(unruly):
    async with open_checked_session(unruly.server("audiences")) as session:
        assert names(session) == ["u.maybe_task", "u.both"]


async def test_errors_of_each_kind_fail_one_call_and_keep_the_server(unruly):
    cases = [
        ("u.reply", {"result": {"content": [], "isError": True}}, "The tool reported an error."),
        (
            "u.reply",
            {"error": {"code": -32602, "message": "No", "data": {"why": 1}}},
            '-32602: No {"why": 1}',
        ),
        ("u.reply", {"result": None}, "not valid JSON-RPC"),
        ("u.reply", {"result": {"content": "words"}}, "invalid result"),
        ("u.echo", {"n": "\ud83d"}, "cannot be sent as JSON"),
        ("u.echo", {"n": math.nan}, "cannot be sent as JSON"),
    ]
    async with open_checked_session(unruly.server()) as session:
        for name, arguments, expected in cases:
            result = await session.call(name, arguments, timeout=60)
            assert result.status == "failed"
            assert expected in result.text
        assert (await session.call("u.echo")).ok
    assert len(unruly.received("launched")) == 1


async def test_a_javascript_pattern_costs_neither_the_tool_nor_its_result(unruly):
    async with open_checked_session(unruly.server()) as session:
        sent = {"content": [], "structuredContent": {"word": "été"}}
        assert (await session.call("u.typed", {"result": sent})).unwrap() == {"word": "été"}


async def test_concurrent_calls_keep_their_own_arguments(unruly):
    sent = [{"n": index, "none": None, "text": "a\nb\u2028é"} for index in range(200)]
    async with open_checked_session(unruly.server()) as session:
        results = await session.run([Call(f"c{index}", "u.echo", each) for index, each in enumerate(sent)])
    assert [json.loads(result.unwrap()) for result in results] == sent


async def test_all_pages_are_read(unruly):
    async with open_checked_session(unruly.server(name="whole"), unruly.server("paged")) as session:
        whole = [name.removeprefix("whole.") for name in names(session) if name.startswith("whole.")]
        assert len(whole) > 10
        assert [name.removeprefix("u.") for name in names(session) if name.startswith("u.")] == whole


@pytest.mark.parametrize(("mode", "cause"), [("endless", "1000 pages"), ("vast", "10000 tools")])
@pytest.mark.slow
async def test_paging_has_a_bound(unruly, mode, cause):
    server = unruly.server(mode, startup_timeout=100)
    async with open_checked_session(server):
        assert f"more than {cause}" in server.error


async def test_a_bad_or_repeated_tool_does_not_spoil_the_rest(unruly, caplog):
    async with open_checked_session(unruly.server("sloppy", exclude=["crash"])) as session:
        assert names(session).count("u.echo") == 1
        assert {"u.\n", "u.crash"}.isdisjoint(names(session))
    assert r"left out '\n'" in caplog.text


async def test_what_servers_often_leave_out_is_supplied(unruly):
    async with open_checked_session(unruly.server("terse")) as session:
        assert names(session) == ["u.echo", "u.pid", "u.park", "u.reply"]
        assert (await session.call("u.reply", {"result": {"structuredContent": {"n": 1}}})).value == {"n": 1}


async def test_tools_are_chosen_by_pattern_and_a_misspelt_one_is_reported(unruly, caplog):
    server = unruly.server(include=["echo", "re*"], exclude=["*tire", "*port", "ehco"])
    async with open_checked_session(server) as session:
        assert names(session) == ["u.echo", "u.reply"]
    assert caplog.messages == ["MCP server 'u' has no tool like 'ehco'"]


async def test_a_server_with_no_tools_is_ready(unruly):
    server = unruly.server("toolless")
    async with open_checked_session(server) as session:
        assert (server.state, server.instructions, names(session)) == ("ready", "Handle with care.", [])


async def test_a_changed_tool_list_is_picked_up_and_a_replacement_brings_its_own(unruly):
    async with open_checked_session(unruly.server()) as session:
        await session.call("u.grow")
        await until(lambda: "u.sprout" in names(session))
        assert "u.pid" not in names(session)
        assert (await session.call("u.sprout")).ok

        await session.call("u.crash")
        assert "was started anew" in (await session.call("u.echo")).text
        assert (await session.call("u.echo")).warnings == ()
        assert ("u.pid" in names(session), "u.sprout" in names(session)) == (True, False)


async def test_endless_announcements_are_paced_and_leave_the_tools_alone(unruly):
    start = trio.current_time()
    async with open_checked_session(unruly.server("restless")) as session:
        before = list(session.tools)
        await until(lambda: len(unruly.received("tools/list")) >= 6)
        assert trio.current_time() - start >= 0.3
        assert (await session.call("u.echo")).ok
        assert list(session.tools) == before


async def test_a_server_gets_the_given_environment_and_not_the_hosts(unruly, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "hunter2")
    async with open_checked_session(unruly.server(env={"TOKEN": "t"}, cwd=tmp_path)) as session:
        seen = json.loads((await session.call("u.surroundings")).unwrap())
    assert seen["cwd"] == str(tmp_path.resolve())
    assert seen["env"]["TOKEN"] == "t"
    assert "HOST_SECRET" not in seen["env"]


async def test_sessions_that_share_a_description_get_a_server_each(unruly):
    server = unruly.server()
    async with assert_no_leaks(), open_runtime([]) as runtime, runtime.open_session(tools=[server]) as first:
        async with runtime.open_session(tools=[server]) as second:
            other = (await second.call("u.pid")).unwrap()
        assert (await first.call("u.pid")).unwrap() != other
        assert server.state == "ready"


async def test_the_hosts_own_error_leaves_the_block_as_itself(unruly):
    async with assert_no_leaks():
        with pytest.raises(KeyError):
            async with unruly.server():
                raise KeyError


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: McpServer.stdio("", "server"), "name"),
        (lambda: McpServer.stdio("s", ""), "command"),
        (lambda: McpServer.stdio("s", ["server", "-v"]), "command"),
        (lambda: McpServer.stdio("s", "server", "-v"), "args"),
        (lambda: McpServer.stdio("s", "server", env={"PORT": 1}), "PORT"),
        (lambda: McpServer.stdio("s", "server", timeout="60"), "timeout"),
        (lambda: McpServer.stdio("s", "server", startup_timeout=-1), "startup_timeout"),
        (lambda: McpServer.stdio("s", "server", exclude="crash"), "exclude"),
        (lambda: McpServer.http("s", "localhost/secret"), "url"),
        (lambda: McpServer.http("s", "http://localhost", headers={"Key": "secret\r\nEvil: 1"}), "Key"),
        (lambda: McpServer.http("s", "http://localhost", headers={"Key: secret": ""}), "header's name"),
    ],
)
def test_bad_settings_are_refused_by_name(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause) as caught:
        make()
    assert "secret" not in str(caught.value)
