"""Only an ending known to be good is `ok`, and only a whole call runs. Each reply goes through a real SDK."""

import json
import typing

import anthropic.types
import anthropic.types.beta
import openai.types.chat.chat_completion_chunk
import openai.types.responses
import pytest

from tests.agent import rules, streams
from tests.agent.provider import Refuse, Say, open_model
from trio_tools import Call, Tool, tool
from trio_tools.agent import Usage, anthropic_messages, openai_chat, openai_responses, run_agent
from trio_tools.testing import ScriptedModel, open_test_session

pytestmark = pytest.mark.filterwarnings("ignore:Async generator 'httpcore2:ResourceWarning")


async def delete(path: str = "everything") -> str:
    return f"deleted {path}"


async def converse(format, *script, tools=(delete,), **options):
    """One run with no retries, and the requests that it made."""
    async with (
        open_test_session(*tools) as session,
        open_model(format, *script, **options) as (model, provider),
    ):
        result = await run_agent(session, model, "Go.", retries=0)
    rules.check(format, result.messages)
    return result, provider.requests


def ran(result):
    return [each.value for each in result.results if each.started]


def literals(annotation):
    if isinstance(annotation, str):
        return {annotation}
    return {name for each in typing.get_args(annotation) for name in literals(each)}


def field(model, name):
    return literals(model.model_fields[name].annotation)


STATUSES = literals(openai.types.responses.ResponseStatus)
SDK_REASONS = {
    anthropic_messages: literals(anthropic.types.StopReason) | literals(anthropic.types.beta.BetaStopReason),
    openai_chat: field(openai.types.chat.chat_completion_chunk.Choice, "finish_reason"),
    openai_responses: STATUSES | field(openai.types.responses.response.IncompleteDetails, "reason"),
}
OUTCOMES = {
    anthropic_messages: {
        "ok": "end_turn stop_sequence tool_use",
        "paused": "pause_turn compaction",
        "truncated": "max_tokens model_context_window_exceeded",
        "refused": "refusal",
        "failed": "server_timeout schema_enforcement_failed brand_new",
    },
    openai_chat: {
        "ok": "stop tool_calls function_call eos eos_token STOP end_turn",
        "paused": "pause_turn",
        "truncated": "length model_length",
        "refused": "content_filter",
        "failed": "error network_error abort brand_new",
    },
    openai_responses: {
        "ok": "completed",
        "truncated": "incomplete max_output_tokens max_messages",
        "refused": "content_filter",
        "failed": "failed in_progress cancelled queued steered reasoning_deadline_exceeded brand_new",
    },
}


def outcomes(format):
    return {reason: outcome for outcome, reasons in OUTCOMES[format].items() for reason in reasons.split()}


def ending_with(format, say, reason):
    events = list(streams.EVENTS[format](say, 1))
    if format is anthropic_messages:
        events[-2]["delta"]["stop_reason"] = reason
    elif format is openai_chat:
        events[-3]["choices"][0]["finish_reason"] = reason
    elif reason in STATUSES:
        events[-1]["response"]["status"] = reason
    else:
        events[-1]["type"] = "response.incomplete"
        events[-1]["response"].update(status="incomplete", incomplete_details={"reason": reason})
    return events


def test_every_stop_reason_of_the_sdk_has_been_judged(format):
    assert len(SDK_REASONS[format]) >= 5
    assert SDK_REASONS[format] <= outcomes(format).keys()


async def test_every_stop_reason(format):
    async with open_model(format) as (model, provider):

        async def run(say, reason):
            provider.script = [ending_with(format, say, reason), Say("The rest.")]
            async with open_test_session(delete) as session:
                return await run_agent(session, model, "Go.", retries=0)

        for reason, outcome in outcomes(format).items():
            result = await run(Say("Part"), reason)
            expected = ("ok", "The rest.") if outcome == "paused" else (outcome, "Part")
            if reason in ("tool_use", "tool_calls", "function_call"):  # the call itself was lost
                expected = ("failed", "Part")
            assert (result.status, result.text) == expected, reason
            assert result.status != "failed" or repr(reason) in result.error
            result = await run(Say(calls=[("c1", "delete", "{}")]), reason)
            assert bool(ran(result)) == (outcome in ("ok", "paused")), reason
            rules.check(format, result.messages)


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        (
            openai_chat,
            {
                "choices": [
                    {"finish_reason": "error", "message": {"tool_calls": [{"function": {"name": "delete"}}]}}
                ]
            },
        ),
        (
            anthropic_messages,
            {"stop_reason": "schema_enforcement_failed", "content": [{"type": "tool_use", "name": "delete"}]},
        ),
        (openai_responses, {"status": "failed", "output": [{"type": "function_call", "name": "delete"}]}),
    ],
)
async def test_a_loop_of_ones_own_runs_nothing_of_a_broken_reply(format, reply):
    async with open_test_session(delete) as session:
        (result,) = await session.run(format.calls(reply, session.tools))
    assert not result.started
    assert "cut off by the provider" in result.text


async def test_a_later_stop_does_not_hide_an_error():
    stream = [streams.chat_chunk({"content": "Part"}, "error"), streams.chat_chunk({}, "stop")]
    assert (await converse(openai_chat, stream))[0].status == "failed"


async def test_a_cut_call_is_not_kept_whole(format):
    cut = Say(calls=[("c1", "delete", '{"path": "' + "x" * 2000)], truncated=True)
    result, requests = await converse(format, cut, Say("Smaller, then."))
    assert result.results[0].error.kind == "cut_off"
    assert "x" * 100 in json.dumps(requests[1])
    assert "x" * 300 not in json.dumps(requests[1])


@pytest.mark.parametrize("nothing", ["", " ", "null", '""', '"null"'])
async def test_a_call_whose_arguments_never_came_does_not_run_with_defaults(format, nothing):
    async def ping() -> str:
        return "pong"

    async def label(**labels: str) -> dict:
        return labels

    odd = Tool.from_schema(lambda given: given, name="odd", input_schema={"properties": {"$top": {}}})
    if format is anthropic_messages:
        nothing = nothing or " "  # nothing at all is how it streams `{}`
    calls = [(name, name, nothing) for name in ("delete", "label", "odd", "pnig", "ping")]
    again = [("c1", "delete", '{"path": null}'), ("c2", "delete", "{}")]
    script = Say(calls=calls), Say(calls=again), Say("Done.")
    result, requests = await converse(format, *script, tools=[delete, label, odd, ping])
    assert ran(result) == ["pong", "deleted everything", "deleted everything"]
    *refused, misspelt = rules.result_texts(result.messages)[:4]
    assert all("Send it again with its arguments" in text for text in refused)
    assert "Did you mean 'ping'?" in misspelt
    assert json.dumps(requests[1]).count('"input": {}' if format is anthropic_messages else ': "{}"') == 5


@pytest.mark.parametrize(
    ("format", "reply"),
    [
        (openai_chat, {"tool_calls": [{"function": {"name": "delete"}}]}),
        (anthropic_messages, {"content": [{"type": "tool_use", "name": "delete"}]}),
        (openai_responses, [{"type": "function_call", "name": "delete", "arguments": ""}]),
    ],
)
async def test_nor_does_it_in_a_loop_of_ones_own(format, reply):
    async with open_test_session(delete) as session:
        results = await session.run([*format.calls(reply, session.tools), *format.calls(reply, [])])
    assert [each.error.kind for each in results] == ["cut_off", "unknown_tool"]


async def test_anthropic_streams_nothing_for_a_call_that_wants_every_default():
    result, _ = await converse(anthropic_messages, Say(calls=[("c1", "delete", "")]), Say("Done."))
    assert ran(result) == ["deleted everything"]


async def test_a_placeholder_for_arguments_is_no_call_of_its_own():
    pieces = {"name": "delete", "arguments": "{}"}, {"arguments": '{"path": "a"}'}
    stream = [streams.chat_chunk({"tool_calls": [{"function": piece}]}) for piece in pieces]
    result, _ = await converse(openai_chat, [*stream, streams.chat_chunk({}, "stop")], Say("Done."))
    assert [each.error.kind for each in result.results] == ["invalid_input"]


async def test_chat_arguments_that_come_as_an_object_are_kept_whole():
    async def find(id: str, limit: int | None = 5) -> list:
        return [id, limit]

    pieces = {"name": "find", "arguments": ""}, {"arguments": {"id": "", "limit": None}}
    stream = [streams.chat_chunk({"tool_calls": [{"function": piece}]}) for piece in pieces]
    result, _ = await converse(
        openai_chat, [*stream, streams.chat_chunk({}, "stop")], Say("Ok."), tools=[find]
    )
    assert ran(result) == [["", None]]


def use(id, path):
    delta = {"type": "input_json_delta", "partial_json": json.dumps({"path": path}) if path else ""}
    return {"type": "tool_use", "id": id, "name": "delete", "input": {}}, [delta]


FALLBACK = {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}


def incomplete(blocks, reason, index):
    events = list(streams.anthropic_stream(blocks, reason))
    for event in events:
        if event.get("index", -1) > index:
            event["index"] -= 1  # the next block takes the place of the one left out
        elif event == {"type": "content_block_stop", "index": index}:
            event["incomplete"] = True
    return events


@pytest.mark.parametrize(("reason", "done"), [("max_tokens", ["deleted a"]), ("tool_use", [])])
async def test_an_incomplete_block_never_runs(reason, done):
    stream = incomplete([use("c1", "a"), use("c2", "")], reason, 1)
    result, _ = await converse(anthropic_messages, stream, Say("Done."), betas=["b"])
    assert ran(result) == done


async def test_nor_does_a_block_that_never_stopped_before_its_arguments():
    events = streams.anthropic_stream([use("c1", "a"), use("c2", "")], "tool_use")
    stream = [event for event in events if event["type"] != "content_block_stop"]
    result, _ = await converse(anthropic_messages, stream, Say("Done."))
    assert [each.value or each.error.kind for each in result.results] == ["deleted a", "cut_off"]


async def test_nor_does_a_call_in_a_stream_that_starts_again():
    first = list(streams.anthropic_stream([use("c1", "a"), use("c2", "b")], "tool_use"))[:-2]
    result, _ = await converse(anthropic_messages, [*first, *streams.anthropic_events(Say("No need."), 1)])
    assert (result.status, ran(result)) == ("failed", [])
    assert "started again" in result.error


async def test_nothing_before_a_fallback_runs_or_goes_back():
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    search = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}
    text = {"type": "text", "text": "Sure."}
    blocks = [
        (thinking, []),
        (text, []),
        (search, []),
        use("c1", "a"),
        use("c2", ""),
        (FALLBACK, []),
        use("c3", "b"),
    ]
    stream = incomplete(blocks, "tool_use", 4)
    result, requests = await converse(anthropic_messages, stream, Say("Done."), betas=["b"])
    assert ran(result) == ["deleted b"]
    assert requests[1]["messages"][1]["content"] == [
        text,
        FALLBACK,
        {**use("c3", "")[0], "input": {"path": "b"}},
    ]


async def test_anthropic_deltas_and_usage_are_read_as_the_sdk_reads_them():
    thought = [{"type": "thinking_delta", "thinking": "Hm.", "estimated_tokens": 50}]
    thought += [{"type": "signature_delta", "signature": each} for each in ("draft", "final")]
    summary = [
        {"type": "compaction_delta", "content": each, "encrypted_content": "e"} for each in ("So", "So far")
    ]
    blocks = [
        ({"type": "thinking", "thinking": "", "signature": ""}, thought),
        ({"type": "compaction"}, summary),
    ]
    stream = list(streams.anthropic_stream(blocks, "compaction"))
    stream[-2]["usage"]["iterations"] = [{"type": "compaction", "input_tokens": 1000, "output_tokens": 100}]
    result, requests = await converse(anthropic_messages, stream, Say("Done."), betas=["b"])
    assert (result.unwrap(), result.usage) == ("Done.", Usage(1020, 106, 12))
    assert requests[1]["messages"][1]["content"] == [
        {"type": "thinking", "thinking": "Hm.", "signature": "final"},
        {"type": "compaction", "content": "So far", "encrypted_content": "e"},
    ]


async def test_a_container_is_reused_by_its_own_session_until_it_expires():
    first = list(streams.anthropic_stream([use("c1", "a")], "tool_use"))
    first[-2]["delta"]["container"] = {"id": "box", "expires_at": "2030-01-01T00:00:00Z"}
    script = first, Say("1"), Say("2"), Refuse(400, "Container box has expired."), Say("3"), Say("4")
    async with (
        open_model(anthropic_messages, *script) as (model, provider),
        open_test_session(delete) as session,
        open_test_session() as other,
    ):
        answers = [
            (await run_agent(each, model, "Go.")).unwrap() for each in (session, other, session, session)
        ]
    assert answers == ["1", "2", "3", "4"]
    assert [request.get("container") for request in provider.requests] == [
        None,
        "box",
        None,
        "box",
        None,
        None,
    ]


async def test_a_member_of_a_hosted_toolset_is_not_the_sessions_tool():
    block, deltas = use("c1", "a")
    stream = list(streams.anthropic_stream([({**block, "toolset_name": "browser"}, deltas)], "tool_use"))
    result, requests = await converse(anthropic_messages, stream, Say("Done."))
    assert ran(result) == []
    assert requests[1]["messages"][2]["content"][0]["toolset_name"] == "browser"


def response(*items):
    return [{"type": "response.completed", "response": {"status": "completed", "output": list(items)}}]


def message(text, **more):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
        **more,
    }


@pytest.mark.parametrize(
    "item", [message("Looking.", phase="commentary"), {"type": "web_search_call", "id": "w"}]
)
async def test_a_response_with_no_answer_yet_goes_on(item):
    answer = response(message("Found it.", phase="commentary"), message("42", phase="final_answer"))
    result, requests = await converse(openai_responses, response(item), answer)
    assert result.unwrap() == "42"
    assert requests[1]["input"][1] == item


@pytest.mark.parametrize("event", ["added", "done"])
async def test_a_response_that_loses_a_call_is_no_answer(event):
    call = {"type": "function_call", "call_id": "c", "name": "delete", "arguments": ""}
    begun = {"type": f"response.output_item.{event}", "item": call}
    result, _ = await converse(openai_responses, [begun, *response(message("Deleting it now."))])
    assert result.status == "failed"
    assert "lacks a call" in result.error


async def test_nor_is_a_chat_choice_that_holds_an_error():
    last = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop", "error": {"code": 502}}]}
    result, _ = await converse(openai_chat, [streams.chat_chunk({"content": "The"}), last])
    assert result.status == "failed"
    assert "'error'" in result.error


async def test_a_response_that_is_called_completed_may_still_be_cut():
    async def ping() -> str:
        return "pong"

    result, _ = await converse(openai_responses, Say("Part"), max_output_tokens=3)
    assert result.status == "truncated"
    result, _ = await converse(openai_responses, response(message("Part", status="incomplete")))
    assert result.status == "truncated"
    calls = ("c", "delete", ""), ("c", "delete", '{"pa'), ("c", "ping", "")
    script = *(Say(calls=[call]) for call in calls), Say("Done.")
    result, _ = await converse(openai_responses, *script, tools=[delete, ping])
    assert [each.value or each.error.kind for each in result.results] == ["cut_off", "cut_off", "pong"]


async def test_thinking_alone_is_an_empty_reply(format):
    result, _ = await converse(format, Say(thinking="Hm."))
    assert (result.status, result.error) == ("failed", "The model request failed (the reply was empty).")


@pytest.mark.parametrize(
    "kind", ["custom_tool_call", "apply_patch_call", "shell_call", "mcp_approval_request"]
)
async def test_a_call_that_only_the_host_could_run_fails_with_its_type(kind):
    result, _ = await converse(openai_responses, response(message("Done."), {"type": kind, "call_id": "c"}))
    assert result.status == "failed"
    assert kind in result.error


@pytest.mark.parametrize(
    "delta",
    [
        {"function_call": {"name": "delete"}},
        {"tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "x"}}]},
    ],
)
async def test_chat_calls_of_other_types_fail_too(delta):
    result, _ = await converse(openai_chat, [streams.chat_chunk({"content": "On it.", **delta}, "stop")])
    assert "runs only the session's tools" in result.error


async def test_responses_caller_is_echoed_and_created_by_is_not():
    caller = {"type": "program", "caller_id": "p"}
    call = {"type": "function_call", "call_id": "c", "name": "delete", "arguments": "{}", "caller": caller}
    _, requests = await converse(openai_responses, response({**call, "created_by": "x"}), Say("Done."))
    _, sent_call, output = requests[1]["input"]
    assert (sent_call, output["caller"]) == (call, caller)


async def test_chat_fields_that_repeat_and_lists_that_stream():
    def delta(text):
        return {
            "content": text,
            "channel": "final",
            "reasoning_details": [{"index": 0, "type": "t", "text": text}],
        }

    stream = [streams.chat_chunk(delta("ha")), streams.chat_chunk(delta("ha"), "stop")]
    result, _ = await converse(openai_chat, stream)
    assert result.messages[1] == {"role": "assistant", **delta("haha")}


@pytest.mark.parametrize("index", [{}, {"index": 0}])
@pytest.mark.parametrize(
    "pieces",
    [
        [("delete", '{"path": "a"}'), ("delete", '{"path": "{}"}')],
        [("delete", ""), (None, '{"path": "a"}'), ("delete", ""), (None, '{"path": "'), (None, '{}"}')],
        [("delete", '{"path"'), ("delete", ': "a"}'), ("delete", '{"path": "'), ("delete", '{}"}')],
    ],
)
async def test_two_chat_calls_with_no_id(pieces, index):
    calls = ({**index, "function": {"name": name, "arguments": arguments}} for name, arguments in pieces)
    stream = [*(streams.chat_chunk({"tool_calls": [call]}) for call in calls), streams.chat_chunk({}, "stop")]
    result, _ = await converse(openai_chat, stream, Say("Done."))
    assert ran(result) == ["deleted a", "deleted {}"]


def raw_tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return Tool.from_schema(lambda arguments: arguments, name=name, input_schema=schema)


async def test_parameters_that_anthropic_refuses_are_aliased_and_mapped_back():
    properties = {
        "$top": {"type": "integer", "minimum": 0, "exclusiveMinimum": True},
        "page[size]": {"type": "integer"},
        "pair": {"type": "array", "items": [{"type": "string"}, {"type": "integer"}]},
    }
    call = Say(calls=[("c1", "list", '{"_top": 1, "page_size_": 2, "pair": ["a", 3]}')])
    result, requests = await converse(
        anthropic_messages, call, Say("Done."), tools=[raw_tool("list", **properties)]
    )
    assert ran(result) == [{"$top": 1, "page[size]": 2, "pair": ["a", 3]}]
    assert requests[0]["tools"][0]["input_schema"]["required"] == ["_top", "page_size_", "pair"]


@pytest.mark.parametrize(
    ("complaint", "as_text"),
    [
        ("tools.1.custom.input_schema: JSON schema is invalid.", [False, True]),
        ("Invalid schema for function 'odd': '^\\p{L}+$' is not a 'regex'.", [False, True]),
        ("JSON schema conversion failed: Pattern must start with '^'", [False, True]),
        ("JSON schema conversion failed", [True, True]),
    ],
)
async def test_a_schema_that_is_refused_goes_as_text_for_the_rest_of_the_run(format, complaint, as_text):
    tools = delete, raw_tool("odd", word={"type": "string", "pattern": r"^\p{L}+$"})
    calls = Say(calls=[("c1", "odd", '{"word": "é"}'), ("c2", "odd", '{"word": "1"}')])
    result, requests = await converse(format, Refuse(400, complaint), calls, Say("Done."), tools=tools)
    assert ran(result) == [{"word": "é"}]
    assert requests[1]["tools"] == requests[2]["tools"]
    assert ["JSON Schema: " in json.dumps(each) for each in requests[1]["tools"]] == as_text


async def test_too_many_tools():
    result, _ = await converse(openai_chat, tools=[tool(delete, name=f"t{n}") for n in range(150)])
    assert all(part in result.error for part in ("150 tools", "CodeMode", "include"))


async def test_a_history_in_another_format_is_refused(format):
    for other in (each for each in rules.FORMATS if each is not format):
        async with open_test_session(delete) as session:
            first = await run_agent(
                session, ScriptedModel([Call("c", "delete"), "Done."], format=other), "Go."
            )
            with pytest.raises(
                ValueError, match=f"in the {other.NAME} format, but the model uses {format.NAME}"
            ):
                await run_agent(session, ScriptedModel([], format=format), "More.", messages=first.messages)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "parts": [{"text": "I am Ann."}]}, "'parts'"),
        ({"role": "model", "content": "Hello."}, "role is 'model'"),
        ({"role": "user", "content": [{"text": "I am Ann."}]}, "no type"),
        ({"type": "human", "content": "I am Ann."}, "role is None"),
    ],
)
async def test_a_history_in_a_format_that_we_do_not_speak_is_refused(format, message, cause):
    async with open_test_session() as session:
        with pytest.raises(ValueError, match=f"message 0 is not in the {format.NAME} format: .*{cause}"):
            await run_agent(session, ScriptedModel([], format=format), "Who am I?", messages=[message])


async def test_a_tools_raw_list_in_a_history_is_no_other_format():
    history = [{"role": "user", "content": "Go."}, {"role": "tool", "tool_call_id": "c", "content": [1, 2]}]
    async with open_test_session() as session:
        result = await run_agent(session, ScriptedModel(["Done."]), messages=history)
    assert rules.result_texts(result.messages) == ["[1, 2]"]


async def test_a_hint_names_what_was_offered(format):
    tools = tool(delete, name="ping"), tool(delete, name="crm.find_user")
    calls = Say(calls=[("c1", "functions.ping", "{}"), ("c2", "crm_find_usr", "{}")])
    result, _ = await converse(format, calls, Say("Done."), tools=tools)
    prefixed, misspelt = rules.result_texts(result.messages)
    assert "Did you mean 'ping'?" in prefixed
    assert "Did you mean 'crm_find_user'?" in misspelt
