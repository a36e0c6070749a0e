"""The providers' rules for a history, written apart from `repair` so that they can judge it."""

import base64
import json
import re

import jsonschema_rs

from trio_tools.agent import anthropic_messages, openai_chat, openai_responses

FORMATS = [anthropic_messages, openai_chat, openai_responses]
NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class Refused(AssertionError):
    pass


def require(condition, reason):
    if not condition:
        raise Refused(reason)


def check(format, messages):
    json.dumps(messages, ensure_ascii=False).encode()
    {anthropic_messages: _anthropic, openai_chat: _chat, openai_responses: _responses}[format](messages)


OVERFLOWS = {
    anthropic_messages: "prompt is too long: 240000 tokens > 200000 maximum",
    openai_chat: "This model's maximum context length is 128000 tokens.",
    openai_responses: "Your input exceeds the context window of this model.",
}


def check_request(format, body, context):
    """The rules beyond a history's shape, each with the words in which its provider refuses."""
    text, tools = json.dumps(body), body.get("tools", ())
    require(len(text) <= context, OVERFLOWS[format])
    too_many = "Invalid 'tools': array too long. Expected an array with maximum length 128."
    require(format is not openai_chat or len(tools) <= 128, too_many)
    for tool in tools:
        require(NAME.fullmatch(tool.get("function", tool)["name"]), "bad tool name")
    if format is anthropic_messages:
        require(text.count('"cache_control"') <= 4, "A maximum of 4 blocks may be cached.")
        # Not in the provider's words, which would have the adapter send the schema as text instead.
        for schema in (tool["input_schema"] for tool in tools if "input_schema" in tool):
            require(
                all(re.fullmatch(r"[\w.-]{1,64}", key, re.ASCII) for key in schema["properties"]), "bad key"
            )
            require(jsonschema_rs.meta.is_valid(schema), "not draft 2020-12")
        widths = [
            int.from_bytes(base64.b64decode(png)[16:20], "big") for png in re.findall(r"iVBOR[^\"]+", text)
        ]
        crowded = "At least one of the image dimensions exceed max allowed size for many-image requests"
        require(len(widths) <= 20 or max(widths) <= 2000, crowded)


def _new_call(id, name, seen, limit):
    require(isinstance(id, str) and 0 < len(id) <= limit, f"bad call id {id!r}")
    require(id not in seen, f"call ids must be unique: {id}")
    require(NAME.fullmatch(name or ""), f"bad tool name {name!r}")
    seen.add(id)
    return id


def _json_text(arguments):
    try:
        json.loads(arguments, parse_constant=int)
    except (TypeError, ValueError):
        raise Refused(f"arguments are not JSON: {arguments!r}") from None


def _anthropic(messages):
    seen, waiting = set(), []
    require(not messages or messages[0]["role"] == "user", "the first message must be the user's")
    for message in messages:
        require(message.keys() == {"role", "content"}, f"extra fields in {message}")
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        require(blocks, "empty content")
        require(all(b["text"].strip() for b in blocks if b["type"] == "text"), "blank text block")
        results = [block for block in blocks if block["type"] == "tool_result"]
        require(sorted(r["tool_use_id"] for r in results) == sorted(waiting), "calls and results differ")
        require(results == blocks[: len(results)], "tool results must come first")
        require(not results or message["role"] == "user", "only the user sends results")
        for result in results:
            if result.get("is_error"):
                content = result.get("content")
                require(content, "an error result needs content")
                require(isinstance(content, str) or all(b["type"] == "text" for b in content), "error image")
        require(blocks[-1]["type"] != "thinking", "the final block cannot be thinking")
        require(all("signature" in b for b in blocks if b["type"] == "thinking"), "unsigned thinking")
        uses = [block for block in blocks if block["type"] == "tool_use"]
        require(all(isinstance(use.get("input"), dict) for use in uses), "input must be an object")
        waiting = [_new_call(use.get("id"), use.get("name"), seen, 64) for use in uses]
        require(all(NAME.fullmatch(id) for id in waiting), "bad characters in a call id")
    require(not waiting, "a call has no result")


def _chat(messages):
    seen, waiting = set(), []
    for message in messages:
        if message["role"] == "tool":
            require(message["tool_call_id"] in waiting, "a tool message must answer the preceding calls")
            require(isinstance(message["content"], str), "a tool message holds text")
            waiting.remove(message["tool_call_id"])
            continue
        require(not waiting, "a call has no result")
        require(message.get("tool_calls", True), "empty tool_calls")
        require(message.get("content") is not None or "tool_calls" in message, "no content")
        for call in message.get("tool_calls", ()):
            require(call.get("type") == "function", "a call needs its type")
            _json_text(call["function"].get("arguments"))
            waiting.append(_new_call(call.get("id"), call["function"].get("name"), seen, 40))
    require(not waiting, "a call has no result")


def _responses(items):
    seen, waiting = set(), []
    ids = [item["id"] for item in items if "id" in item]
    require(len(ids) == len(set(ids)), "duplicate item")
    for item, following in zip(items, [*items[1:], {}], strict=False):
        kind = item.get("type", "message")
        if kind == "function_call":
            _json_text(item.get("arguments"))
            waiting.append(_new_call(item.get("call_id"), item.get("name"), seen, 64))
        elif kind == "function_call_output":
            require(item["call_id"] in waiting, "no call found for an output")
            waiting.remove(item["call_id"])
        elif kind == "reasoning":
            led_to = (
                following.get("type") in ("function_call", "reasoning")
                or following.get("role") == "assistant"
            )
            require(led_to, "reasoning without its following item")
        elif kind == "message":
            require(item.get("content") not in (None, []), "no content")
            require(item["role"] == "assistant" or not waiting, "a call has no output")
    require(not waiting, "a call has no output")


def answers(messages):
    """(arguments, result content) for each result, in any format. The history must be valid."""
    arguments, found = {}, []
    for message in messages:
        content = message.get("content")
        for part in [
            message,
            *message.get("tool_calls", ()),
            *(content if isinstance(content, list) else ()),
        ]:
            if part.get("type") == "tool_use":
                arguments[part["id"]] = part["input"]
            elif part.get("type") == "function":
                arguments[part["id"]] = json.loads(part["function"]["arguments"])
            elif part.get("type") == "function_call":
                arguments[part["call_id"]] = json.loads(part["arguments"])
            elif id := part.get("tool_use_id") or part.get("tool_call_id") or part.get("call_id"):
                found.append((arguments[id], part.get("content") or part.get("output")))
    return found


def result_texts(messages):
    return [content for _, content in answers(messages)]
