import json
import struct

import anthropic.types
import openai.types.chat
import openai.types.responses
import pydantic
import pytest

from tests.agent import rules
from trio_tools import Image, Result, Tool, tool
from trio_tools.agent import anthropic_messages, openai_chat, openai_responses

THINKING = {"type": "thinking", "thinking": "hm", "signature": "sealed"}
USE = {"type": "tool_use", "id": "c1", "name": "files_read", "input": {"path": None}}
FUNCTION = {"name": "files_read", "arguments": '{"path": null}'}
CHAT = {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": FUNCTION}]}
ITEMS = [
    {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "sealed"},
    {"type": "function_call", "id": "fc", "call_id": "c1", **FUNCTION},
]
REPLIES = {
    anthropic_messages: (anthropic.types.Message, {"role": "assistant", "content": [THINKING, USE]}),
    openai_chat: (openai.types.chat.ChatCompletion, {"choices": [{"message": {**CHAT, "annotations": []}}]}),
    openai_responses: (openai.types.responses.Response, {"output": ITEMS}),
}
STORED = {
    anthropic_messages: [{"role": "assistant", "content": [THINKING, USE]}],
    openai_chat: [CHAT],
    openai_responses: ITEMS,
}
SDK_TYPES = {
    anthropic_messages: (anthropic.types.ToolParam, anthropic.types.ToolResultBlockParam),
    openai_chat: (
        openai.types.chat.ChatCompletionFunctionToolParam,
        openai.types.chat.ChatCompletionMessageParam,
    ),
    openai_responses: (
        openai.types.responses.FunctionToolParam,
        openai.types.responses.response_input_item_param.FunctionCallOutput,
    ),
}


async def read(path: str | None) -> str:
    """Read a file."""
    return ""


TOOLS = [tool(read, name="files.read")]


def conforms(sdk_type, value):
    """Whether the SDK's type takes the value with nothing left over."""
    adapter = pydantic.TypeAdapter(sdk_type)
    return json.loads(json.dumps(adapter.validate_python(value), default=list)) == value


@pytest.mark.parametrize("form", ["dict", "object", "dumped"])
def test_calls_and_messages_out_of_a_reply(format, form):
    sdk_type, reply = REPLIES[format]
    if form != "dict":
        reply = sdk_type.construct(**reply)
    if form == "dumped":
        reply = reply.model_dump(by_alias=True)
    (call,) = format.calls(reply, TOOLS)
    assert (call.id, call.name) == ("c1", "files.read")
    assert call.arguments in ({"path": None}, '{"path": null}')
    assert format.reply_messages(reply) == STORED[format]


def test_repair_takes_sdk_objects():
    message = anthropic.types.Message.construct(**REPLIES[anthropic_messages][1], id="msg")
    for stored in (message, {"role": "assistant", "content": message.content}):
        history = anthropic_messages.repair([{"role": "user", "content": "go"}, stored])
        assert history[1:2] == STORED[anthropic_messages]


def test_the_sdks_partial_parse_of_a_cut_call_is_not_trusted():
    reply = {"content": [{**USE, "input": {"path": "ha"}}], "stop_reason": "max_tokens"}
    (call,) = anthropic_messages.calls(reply, TOOLS)
    assert (call.name, call.arguments, call.error.kind) == ("files.read", '{"path": "ha"', "cut_off")


def test_definitions_and_results_fit_the_sdks_types(format):
    tool_type, result_type = SDK_TYPES[format]
    assert conforms(tool_type, format.definitions(TOOLS)[0])
    image = (Image(b"GIF89apixels", "image/gif"),)
    results = [
        Result("a", "t", "ok", 1),
        Result("b", "t", "timeout"),
        Result("c", "t", "failed", images=image),
    ]
    messages = format.result_messages(results)
    parts = messages[0]["content"] if format is anthropic_messages else messages
    assert all(conforms(result_type, part) for part in parts)
    assert "cGl4ZWxz" in json.dumps(parts[-1])
    assert parts[1].get("is_error") or "[timeout]" in json.dumps(parts[1])
    assert "[failed]" in json.dumps(parts[2])
    assert format.result_messages([]) == []


def png(height):
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", 1280, height) + b"IEND"


def jpeg(height):
    return b"\xff\xd8\xff\xe0\x00\x06JFIF\xff\xc2" + struct.pack(">HBHH", 17, 8, height, 1280) + b"\xff\xd9"


def sent_for(format, data, media_type):
    return json.dumps(format.result_messages([Result("a", "t", "ok", images=(Image(data, media_type),))]))


def test_an_image_is_labelled_by_its_bytes(format):
    sent = sent_for(format, jpeg(720), "image/png")
    assert "image/jpeg" in sent
    assert "image/png" not in sent
    assert "was left out" in sent_for(format, b"<html>Not found</html>", "image/png")


@pytest.mark.parametrize("make", [png, jpeg])
def test_a_full_page_screenshot_is_left_out_where_it_would_be_refused(format, make):
    assert "was left out" not in sent_for(format, make(8000), "image/png")
    assert ("8,000 pixels" in sent_for(format, make(8001), "image/png")) == (format is anthropic_messages)


@pytest.mark.parametrize("make", [png, jpeg])
def test_half_an_image_is_left_out(format, make):
    assert "stops before the end" in sent_for(format, make(720)[:-2], "image/png")


def test_every_array_says_what_it_holds():
    pair = {"type": "array", "prefixItems": [{"type": ["array", "null"]}], "default": {"type": "array"}}
    schema = {"type": "object", "properties": {"default": pair}}
    (definition,) = openai_responses.definitions([Tool.from_schema(read, name="t", input_schema=schema)])
    assert definition["parameters"]["properties"] == {
        "default": {**pair, "prefixItems": [{"type": ["array", "null"], "items": {}}], "items": {}}
    }
    assert "items" not in pair


def test_images_that_would_be_refused_are_named_instead(format):
    images = (Image(b"<svg/>", "image/svg+xml"), Image(png(1).ljust(4_000_000), "image/png"))
    sent = json.dumps(format.result_messages([Result("a", "t", "ok", images=images)]))
    assert "image/svg+xml, 6 bytes" in sent
    assert "image/png, 4,000,000 bytes" in sent
    assert len(sent) < 1000


def test_refused_names_get_stable_distinct_aliases():
    names = ["a_b", "a.b", "a b", "größe", "x" * 70 + "1", "x" * 70 + "2"]
    tools = [tool(read, name=name) for name in names]
    aliases = [definition["name"] for definition in anthropic_messages.definitions(tools)]
    assert aliases[0] == "a_b"
    assert all(map(rules.NAME.fullmatch, aliases))
    assert [definition["name"] for definition in openai_responses.definitions(tools[::-1])] == aliases[::-1]
    reply = {"content": [{**USE, "name": alias} for alias in aliases]}
    assert [call.name for call in anthropic_messages.calls(reply, tools)] == names


def test_schema_keywords_that_providers_refuse_move_to_the_description():
    schema = {"type": "object", "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    (definition,) = anthropic_messages.definitions([Tool.from_schema(read, name="t", input_schema=schema)])
    assert definition["input_schema"] == {"type": "object", "properties": {}}
    assert json.dumps(schema["anyOf"]) in definition["description"]
    assert "anyOf" in schema
