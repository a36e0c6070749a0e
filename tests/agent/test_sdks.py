"""The real SDKs, under Trio, against a server that enforces the pairing rules."""

import json

import anthropic
import openai
import pytest
import trio

from tests.agent import rules, streams
from tests.agent.provider import SILENCE, Refuse, Say, open_model
from trio_tools import Image, Reply, ToolError, tool
from trio_tools.agent import (
    AnthropicModel,
    BrokenReplyError,
    ModelRequest,
    OpenAIChatModel,
    Usage,
    anthropic_messages,
    openai_chat,
    openai_responses,
    run_agent,
)
from trio_tools.testing import open_test_session

# At "[DONE]" the OpenAI SDK drains the response through a second iterator and drops its first.
pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'httpcore2:ResourceWarning")


@tool(name="math.add")
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def broken() -> None:
    raise ToolError("out of order")


async def photo() -> Reply:
    return Reply("a photo", images=[Image(b"GIF89apixels", "image/gif")])


def sent(provider):
    return provider.requests[-1].get("messages") or provider.requests[-1]["input"]


async def test_a_streamed_conversation(format):
    calls = [("c1", "math_add", '{"a": 1, "b": 2}'), ("c2", "broken", ""), ("c3", "photo", "{}")]
    script = Say("Let me see.", calls, "I should add."), Say(calls=[("c1", "math_add", '{"a": 3, "b": 4}')])
    pieces, thoughts = [], []
    async with (
        open_test_session(add, broken, photo) as session,
        open_model(format, *script, Say("Three, then seven: ✓")) as (model, provider),
    ):
        result = await run_agent(
            session, model, "Add.", system="Be brief.", on_text=pieces.append, on_thinking=thoughts.append
        )
    assert thoughts == ["I sh", "ould", " add", "."]
    assert result.unwrap() == "Three, then seven: ✓"
    assert pieces[:3] == ["Let ", "me s", "ee."]
    assert result.usage == Usage(30, 9, cache_read_tokens=18 if format is anthropic_messages else 0)
    three, error, _, seven = rules.result_texts(sent(provider))
    assert (three, seven) == ("3", "7")
    assert "out of order" in error
    request = json.dumps(provider.requests[-1])
    for kept in ("Be brief.", "I should add.", "sealed-1", "cGl4ZWxz", "Add two numbers."):
        assert request.count(kept) == 1
    rules.check(format, result.messages)


async def test_the_server_refuses_a_dangling_call(format):
    async with open_model(format, Say(calls=[("c1", "math_add", "{}")]), Say("Fine.")) as (model, _):
        history = [{"role": "user", "content": "Add."}]
        reply = await model.respond(ModelRequest(history, [add], None, print))
        history += format.reply_messages(reply.body)
        with pytest.raises((anthropic.BadRequestError, openai.BadRequestError), match="a call has no"):
            await model.respond(ModelRequest(history, [add], None, print))
        assert (await model.respond(ModelRequest(format.repair(history), [add], None, print))).stop == "end"


@pytest.mark.parametrize("fault", ["drop", "end", "error"])
async def test_a_cut_stream_runs_nothing_and_is_asked_for_again(format, fault, autojump_clock):
    cut = Say(
        "Adding now.", [("c1", "math_add", '{"a": 1, "b": 2}'), ("c2", "math_add", '{"a": 5}')], fault=fault
    )
    retried = []
    async with (
        open_test_session(add) as session,
        open_model(format, cut, cut, Say("Done.")) as (model, provider),
    ):
        failed = await run_agent(session, model, "Add.", retries=0)
        assert (failed.status, failed.text, failed.results) == ("failed", "Adding now.", [])
        assert isinstance(failed.exception, BrokenReplyError)
        result = await run_agent(session, model, on_retry=retried.append)
    assert (result.unwrap(), result.results, len(retried)) == ("Done.", [], 1)
    assert provider.requests[1] == provider.requests[2]


@pytest.mark.parametrize("arguments", ['{"text": "half', '{"text": "half"', "", " "])
async def test_a_call_cut_by_the_token_limit_never_runs(format, arguments):
    written = []

    async def write(text: str = "") -> None:
        written.append(text)

    cut = Say(calls=[("c1", "write", '{"text": "whole"}'), ("c2", "write", arguments)], truncated=True)
    async with (
        open_test_session(write) as session,
        open_model(format, cut, Say("So", truncated=True)) as (model, _),
    ):
        result = await run_agent(session, model, "Write.")
    assert written == ["whole"]
    assert "cut off by the output limit" in result.results[1].text
    assert (result.status, result.text) == ("truncated", "So")


@pytest.mark.parametrize("arguments", ['{"a": 1e999}', '{"a": "\\ud83d"}', "[1]", "[" * 300])
async def test_arguments_that_cannot_be_sent_back_do_not_end_the_conversation(format, arguments):
    script = Say(calls=[("c1", "no such tool", "{}"), ("c2", "math_add", arguments)]), Say("Sorry.")
    async with open_test_session(add) as session, open_model(format, *script) as (model, _):
        result = await run_agent(session, model, "Add.")
    assert result.unwrap() == "Sorry."
    assert [each.status for each in result.results] == ["failed", "failed"]


async def test_rate_limit(format):
    script = Refuse(429), Say("One."), *[Refuse(429)] * 3, Say("Two.")
    async with open_test_session() as session, open_model(format, *script) as (model, provider):
        assert (await run_agent(session, model, "First.")).unwrap() == "One."
        limited = await run_agent(session, model, "Second.")
        assert isinstance(limited.exception, anthropic.RateLimitError | openai.RateLimitError)
        assert limited.error == "The model request failed (RateLimitError)."
        assert (await run_agent(session, model)).unwrap() == "Two."
    assert len(provider.requests) == 6


@pytest.mark.parametrize(
    "silence", [SILENCE, Say("It begins, and then...", fault="hang")], ids=["head", "body"]
)
async def test_a_silent_server_meets_the_deadline(format, silence, mock_clock):
    async def skip_ahead():
        await provider.waiting.wait()
        mock_clock.jump(600)

    async with open_test_session() as session, open_model(format, silence, Say("Back.")) as (model, provider):
        model.client.timeout = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(skip_ahead)
            result = await run_agent(session, model, "Hello?")
        assert (result.status, result.error) == ("timeout", "The model did not reply within 600 s.")
        await provider.hung_up.wait()
        assert (await run_agent(session, model)).unwrap() == "Back."


async def test_interrupting_a_stream_hangs_up_and_keeps_the_text(format):
    script = Say("It begins, and then goes on.", fault="hang"), Say("Sorry.")
    async with open_test_session() as session, open_model(format, *script) as (model, provider):
        result = await run_agent(session, model, "Talk.", on_text=lambda text: session.interrupt())
        assert result.status == "interrupted"
        assert result.text.startswith("It b")
        assert (await run_agent(session, model, "Stop.")).unwrap() == "Sorry."
        await provider.hung_up.wait()
    typed = {"type": "message"} if format is openai_responses else {}  # llama.cpp refuses it untyped
    assert {"role": "assistant", "content": result.text, **typed} in sent(provider)


async def test_autojump_does_not_expire_a_real_request(format, autojump_clock):
    async with open_test_session() as session, open_model(format, Say("Hi.")) as (model, _):
        assert (await run_agent(session, model, "Hi.")).unwrap() == "Hi."


async def test_anthropic_server_tools_pauses_and_citations():
    search = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
    redacted = {"type": "redacted_thinking", "data": "opaque"}
    found = {"type": "web_search_tool_result", "tool_use_id": "srv", "content": []}
    citation = {"type": "web_search_result_location", "cited_text": "x", "url": "u", "encrypted_index": "i"}
    query = [{"type": "input_json_delta", "partial_json": '{"query": "trio"}'}]
    cited = [{"type": "citations_delta", "citation": citation}, {"type": "text_delta", "text": "Found."}]
    script = (
        list(streams.anthropic_stream([(redacted, []), (search, query)], "pause_turn")),
        list(streams.anthropic_stream([(found, []), ({"type": "text", "text": ""}, cited)], "end_turn")),
    )
    web = {"type": "web_search_20250305", "name": "web_search"}
    async with (
        open_test_session(add) as session,
        open_model(anthropic_messages, *script, tools=[web], max_tokens=99) as (model, provider),
    ):
        result = await run_agent(session, model, "Search.")
    assert result.unwrap() == "Found."
    assert sent(provider)[1]["content"] == [redacted, {**search, "input": {"query": "trio"}}]
    assert result.messages[2]["content"] == [
        found,
        {"type": "text", "text": "Found.", "citations": [citation]},
    ]
    assert [tool["name"] for tool in provider.requests[0]["tools"]] == ["math_add", "web_search"]
    assert provider.requests[0]["max_tokens"] == 99


async def test_chat_servers_that_do_not_number_their_calls():
    def whole(id, a):
        function = {"name": "math_add", "arguments": json.dumps({"a": a, "b": 1})}
        return streams.chat_chunk({"role": "assistant", "tool_calls": [{"id": id, "function": function}]})

    stream = [whole("x", 1), whole("y", 2), streams.chat_chunk({}, "stop")]
    async with open_test_session(add) as session, open_model(openai_chat, stream, Say("Done.")) as (model, _):
        result = await run_agent(session, model, "Add.")
    assert [each.value for each in result.results] == [2, 3]


async def test_chat_servers_that_stream_content_as_parts():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    contents = ["", [thinking], [{"type": "text", "text": "Hel"}], "lo."]
    stream = [*(streams.chat_chunk({"content": each}) for each in contents), streams.chat_chunk({}, "stop")]
    pieces = []
    async with open_test_session() as session, open_model(openai_chat, stream) as (model, _):
        result = await run_agent(session, model, "Hi.", on_text=pieces.append)
    assert (result.unwrap(), pieces) == ("Hello.", ["Hel", "lo."])
    assert result.messages[1]["content"] == [thinking, {"type": "text", "text": "Hello."}]


async def test_a_refusal_is_not_an_answer_and_runs_nothing():
    call = {"index": 0, "id": "c", "function": {"name": "math_add", "arguments": '{"a": 1, "b": 2}'}}
    stream = [streams.chat_chunk({"refusal": "No.", "tool_calls": [call]}), streams.chat_chunk({}, "stop")]
    async with open_test_session(add) as session, open_model(openai_chat, stream) as (model, _):
        result = await run_agent(session, model, "Do it.")
    assert (result.status, result.text) == ("refused", "No.")
    assert not result.results[0].started
    rules.check(openai_chat, result.messages)


async def test_a_response_that_cannot_succeed_is_not_retried():
    error = {"code": "invalid_prompt", "message": "Too long."}
    stream = [{"type": "response.failed", "response": {"status": "failed", "error": error}}]
    async with open_test_session() as session, open_model(openai_responses, stream) as (model, provider):
        result = await run_agent(session, model, "Go.")
    assert "Too long." in str(result.exception)
    assert len(provider.requests) == 1


def test_a_sync_client_is_refused():
    with (
        openai.OpenAI(api_key="test") as client,
        pytest.raises(TypeError, match="async SDK client, not OpenAI"),
    ):
        OpenAIChatModel(client, "m")
    with pytest.raises(TypeError, match="async SDK client, not str"):
        AnthropicModel("m", "m")


async def test_anthropic_betas_use_the_beta_endpoint():
    async with (
        open_test_session() as session,
        open_model(anthropic_messages, Say("Hi.", thinking="Hm."), betas=["some-beta"]) as (model, _),
    ):
        assert (await run_agent(session, model, "Hi.")).unwrap() == "Hi."
