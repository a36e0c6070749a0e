"""The OpenAI Chat Completions format. A reply is the SDK's `ChatCompletion` or its message, or a dict."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from ...results import Result
from ...tools import Call, Tool
from . import common, offering
from .common import Message
from .images import as_url, result_content
from .pairing import NO_RESULT, Dialect, Pairing, Seen

__all__ = ["NAME", "calls", "calls_in", "definitions", "repair", "reply_messages", "result_messages"]

NAME = "openai_chat"


def definitions(tools: Iterable[Tool]) -> list[Message]:
    """The request's `tools`."""
    return [{"type": "function", "function": function} for function in offering.describe(tools, "parameters")]


def reply_messages(reply: Any) -> list[Message]:
    """The reply as it goes into the history, with a server's own fields (reasoning, signatures) kept."""
    reply = common.plain(reply)
    choice = reply["choices"][0] if "choices" in reply else {"message": reply}
    message = {"role": "assistant", **common.without_nulls(choice["message"])}
    for output_only in ("annotations", "parsed"):
        message.pop(output_only, None)
    tool_calls = _tidy_calls(message)
    reason = "refusal" if message.get("refusal") else str(choice.get("finish_reason") or "stop")
    for index, call in enumerate(tool_calls):
        call["id"] = call.get("id") or f"call_{index}"
        if call["type"] == "function" and common.is_spoiled(reason, call is tool_calls[-1]):
            function = call["function"]
            function["arguments"] = json.dumps(common.cut_off(function["arguments"], reason))
    return [message]


def calls(reply: Any, tools: Iterable[Tool]) -> list[Call]:
    """The reply's calls. `tools` are those the request offered, to turn aliases back into names."""
    return calls_in(reply_messages(reply), tools)


def calls_in(messages: Iterable[Message], tools: Iterable[Tool]) -> list[Call]:
    """Like `calls`, from what `reply_messages` has made."""
    offered = offering.by_alias(tools)
    return [
        common.make_call(call["id"], call["function"].get("name"), call["function"]["arguments"], offered)
        for message in messages
        for call in message.get("tool_calls", ())
        if call["type"] == "function"
    ]


def result_messages(results: Iterable[Result], tools: Iterable[Tool] = ()) -> list[Message]:
    """The messages that answer a reply's calls. Tool messages hold only text, so images follow them."""
    messages: list[Message] = []
    attached: list[Message] = []
    for result in offering.with_offered_hints(results, tools):
        text, images = result_content(result)
        messages.append({"role": "tool", "tool_call_id": result.id, "content": common.labelled(text, result)})
        if images:
            attached.append({"type": "text", "text": f"Images returned by tool call {result.id}:"})
            attached += ({"type": "image_url", "image_url": {"url": as_url(i)}} for i in images)
    return [*messages, {"role": "user", "content": attached}] if attached else messages


def repair(messages: Iterable[Any], seen: Seen | None = None) -> list[Message]:
    """A copy of the history that the API accepts. See `trio_tools.agent.repair`."""
    pairing = Pairing(_DIALECT, seen or Seen())
    for message in common.copy_history(messages):
        if message.get("role") == "tool":
            message["content"] = common.result_body(message.get("content"))
            pairing.add_result(message)
        elif message.get("role") == "assistant":
            _add_reply(pairing, message)
        elif message.get("content") not in (None, []):
            pairing.add([message])
    return pairing.history()


def _add_reply(pairing: Pairing, message: Message) -> None:
    tool_calls = _tidy_calls(message)
    for call in tool_calls:
        if call["type"] == "function":
            call["function"]["name"] = common.safe_name(call["function"].get("name"))
    if not tool_calls and not message.get("content") and message.get("refusal"):
        message["content"] = message["refusal"]
    if tool_calls or any(message.get(key) for key in ("content", "audio", "function_call")):
        pairing.add([message], tool_calls)


def _tidy_calls(message: Message) -> list[Message]:
    tool_calls: list[Message] = message.get("tool_calls") or []
    if not tool_calls:
        message.pop("tool_calls", None)  # an empty list is refused
    for call in tool_calls:
        call.pop("index", None)
        call["type"] = call.get("type") or "function"
        if call["type"] == "function":
            function = call["function"] = call.get("function") or {}
            function.pop("parsed_arguments", None)
            function["arguments"] = common.arguments_text(function.get("arguments"))
    return tool_calls


def _missing_call(result: Message) -> tuple[Message, Message]:
    call = {"type": "function", "function": {"name": common.UNKNOWN_TOOL, "arguments": "{}"}}
    return {"role": "assistant", "tool_calls": [call]}, call


_DIALECT = Dialect(
    call_id_key="id",
    result_id_key="tool_call_id",
    max_id_length=40,
    missing_result=lambda call: {"role": "tool", "content": NO_RESULT},
    missing_call=_missing_call,
)
