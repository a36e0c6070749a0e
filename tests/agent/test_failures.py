"""Providers that fail for a while, or refuse part of a request. Each error goes through a real SDK."""

import json

import pytest
import trio

from tests.agent import streams
from tests.agent.provider import Refuse, Say, open_model
from trio_tools import Image, Reply
from trio_tools.agent import (
    OverloadedError,
    StaleThinkingError,
    Usage,
    anthropic_messages,
    openai_chat,
    read_conversation,
    run_agent,
)
from trio_tools.testing import ScriptedModel, open_test_session

pytestmark = pytest.mark.filterwarnings(
    "ignore:Async generator 'http:ResourceWarning",
    "ignore:Async generator 'anthropic._streaming:ResourceWarning",
)

STALE = Refuse(
    400,
    "messages.1.content.0: Invalid `signature` in `thinking` block. The block is bound to a different "
    "conversation. The schema of tools.0 differs.",
)
LOOK = Say(calls=[("c1", "photo", '{"zoom": 1}')], thinking="Hm.")


async def photo(zoom: int) -> Reply:
    return Reply("a photo", images=[Image(b"GIF89apixels", "image/gif")])


async def test_stale_thinking_is_dropped_and_the_run_goes_on():
    script = LOOK, Say("One.", thinking="So."), STALE, Say("Two.", thinking="New."), Say("Three.")
    async with (
        open_test_session(photo) as session,
        open_model(anthropic_messages, *script) as (model, provider),
    ):
        await run_agent(session, model, "Go.", system="Old rules.")
        assert (await run_agent(session, model, "More.", system="New rules.")).unwrap() == "Two."
        assert (await run_agent(session, model, "More.", system="New rules.")).unwrap() == "Three."
    kept = [[n for n in range(5) if f"sealed-{n}" in json.dumps(each)] for each in provider.requests]
    assert kept == [[], [1], [1, 2], [], [4]]
    assert all(each["tools"] == provider.requests[0]["tools"] for each in provider.requests)


@pytest.mark.parametrize("field", ["reasoning_details", "thinking_blocks"])
async def test_also_behind_a_proxy_that_speaks_chat_completions(field):
    first = [streams.chat_chunk({"content": "One.", field: [{"signature": "sealed"}]}, "stop")]
    script = first, STALE, Say("Two.")
    async with open_test_session() as session, open_model(openai_chat, *script) as (model, provider):
        await run_agent(session, model, "Go.", system="Old rules.")
        assert (await run_agent(session, model, "More.", system="New rules.")).unwrap() == "Two."
    assert ["sealed" in json.dumps(each) for each in provider.requests] == [False, True, False]


async def test_thinking_stays_if_dropping_it_does_not_help():
    script = Say("One.", thinking="So."), STALE, STALE
    async with open_test_session() as session, open_model(anthropic_messages, *script) as (model, _):
        await run_agent(session, model, "Go.")
        result = await run_agent(session, model, "More.")
        assert isinstance(result.exception, StaleThinkingError)
        assert "sealed-1" in json.dumps(read_conversation(session))


@pytest.mark.parametrize(
    "words", ["schema migration in progress", "image store down", "context size unknown"]
)
async def test_a_server_error_changes_no_request(format, words, autojump_clock):
    script = LOOK, Refuse(500, words), Say("Done.")
    async with open_test_session(photo) as session, open_model(format, *script) as (model, provider):
        model.client.max_retries = 0
        assert (await run_agent(session, model, "Go.")).unwrap() == "Done."
    assert provider.requests[1] == provider.requests[2]


@pytest.mark.parametrize("kind", [{"type": "internal_error"}, {"code": "upstream_failure"}, {"code": 429}])
@pytest.mark.parametrize("words", ["image store down", "context size unknown"])
async def test_nor_does_one_in_mid_stream(kind, words, autojump_clock):
    script = LOOK, [{"error": {**kind, "message": words}}], Say("Done.")
    async with open_test_session(photo) as session, open_model(openai_chat, *script) as (model, provider):
        assert (await run_agent(session, model, "Go.")).unwrap() == "Done."
    assert provider.requests[1] == provider.requests[2]


@pytest.mark.parametrize(
    "kind", [{}, {"type": "invalid_request_error"}, {"code": 400}, {"code": "invalid_image"}]
)
async def test_but_a_refusal_in_mid_stream_does(kind):
    script = LOOK, [{"error": {**kind, "message": "Bad image."}}], Say("Done.")
    async with open_test_session(photo) as session, open_model(openai_chat, *script) as (model, provider):
        assert (await run_agent(session, model, "Go.")).unwrap() == "Done."
    assert ["cGl4ZWxz" in json.dumps(each) for each in provider.requests[1:]] == [True, False]


async def test_a_rate_limit_in_mid_stream_is_waited_out(autojump_clock):
    script = [[{"error": {"code": 429, "message": "Slow down."}}]] * 5
    async with open_test_session() as session, open_model(openai_chat, *script, Say("Hi.")) as (model, _):
        assert (await run_agent(session, model, "Go.")).unwrap() == "Hi."


@pytest.mark.parametrize(
    ("words", "gone"),
    [("JSON schema conversion failed", '"required": ["zoom"]'), ("image input is not supported", "cGl4ZWxz")],
)
async def test_but_for_the_refusals_that_llama_cpp_calls_so(words, gone):
    script = LOOK, Refuse(500, words), Say("Done.")
    async with open_test_session(photo) as session, open_model(openai_chat, *script) as (model, provider):
        model.client.max_retries = 0
        assert (await run_agent(session, model, "Go.")).unwrap() == "Done."
    assert [gone in json.dumps(each) for each in provider.requests[1:]] == [True, False]


async def test_a_refused_schema_is_offered_again_in_the_next_run(format):
    script = Refuse(400, "Invalid schema for function 'photo'"), Say("One."), Say("Two.")
    async with open_test_session(photo) as session, open_model(format, *script) as (model, provider):
        for _ in range(2):
            assert (await run_agent(session, model, "Go.")).ok
    first, as_text, later = (each["tools"] for each in provider.requests)
    assert first == later != as_text


@pytest.mark.parametrize("failure", [Refuse(529), Say("It begins, and then", fault="error")])
async def test_an_overload_is_waited_out(format, failure, autojump_clock):
    told = []
    async with open_test_session() as session, open_model(format, *[failure] * 5, Say("Hi.")) as (model, _):
        model.client.max_retries = 0
        result = await run_agent(session, model, "Go.", on_retry=told.append)
    assert (result.unwrap(), len(result.messages)) == ("Hi.", 2)
    assert [type(each) for each in told] == [OverloadedError] * 5


@pytest.mark.parametrize(
    ("failure", "cause"), [(Refuse(529), "HTTP 529"), (Say("It begins.", fault="error"), "overloaded_error")]
)
async def test_one_that_lasts_is_named(failure, cause, autojump_clock):
    async with open_test_session() as session, open_model(anthropic_messages, *[failure] * 9) as (model, _):
        model.client.max_retries = 0
        result = await run_agent(session, model, "Go.")
    assert result.error == f"The model request failed (the provider is overloaded or failing: {cause})."


async def test_the_wait_lasts_a_minute_and_can_be_cut_short(autojump_clock):
    async def interrupt_later():
        await trio.sleep(5)
        session.interrupt()

    model = ScriptedModel(lambda request: OverloadedError("busy"))
    async with open_test_session() as session, trio.open_nursery() as nursery:
        assert ((await run_agent(session, model, "Go.")).status, trio.current_time()) == ("failed", 63.5)
        nursery.start_soon(interrupt_later)
        assert ((await run_agent(session, model)).status, trio.current_time()) == ("interrupted", 68.5)
        late = await run_agent(session, model, request_timeout=10)
        assert late.error == "The model did not reply within 10 s (busy)."
        assert ((await run_agent(session, model, retries=0)).status, trio.current_time()) == ("failed", 78.5)


@pytest.mark.parametrize("details", [{}, {"completion_tokens_details": {"reasoning_tokens": 572}}])
async def test_tokens_that_only_the_total_counts_are_reasoning(details):
    events = list(streams.chat_events(Say("Hi."), 1))
    events[-2]["usage"] = {"prompt_tokens": 20, "completion_tokens": 424, "total_tokens": 1016, **details}
    async with open_test_session() as session, open_model(openai_chat, events) as (model, _):
        assert (await run_agent(session, model, "Go.")).usage == Usage(20, 996, reasoning_tokens=572)
