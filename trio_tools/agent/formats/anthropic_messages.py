"""The Anthropic Messages format. A reply is the SDK's `Message`, or the same as a dict."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...results import Image, Result
from ...tools import Call, Tool
from . import common, offering
from .common import Message
from .images import as_base64, result_content
from .pairing import NO_RESULT, Dialect, Pairing, Seen

__all__ = ["NAME", "calls", "calls_in", "definitions", "repair", "reply_messages", "result_messages"]

NAME = "anthropic_messages"

THINKING = ("thinking", "redacted_thinking")

_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_MAX_IMAGE_SIDE = 8000
_OPENING = "[The start of this conversation is missing.]"


def definitions(tools: Iterable[Tool]) -> list[Message]:
    """The request's `tools`."""
    described = offering.describe(tools, "input_schema")
    return [{**each, "input_schema": offering.alias_parameters(each["input_schema"])} for each in described]


def reply_messages(reply: Any) -> list[Message]:
    """The reply as it goes into the history, with thinking and every other block kept."""
    reply = common.plain(reply)
    reason = reply.get("stop_reason") or "end_turn"
    blocks = _without_declined_work(list(map(common.without_nulls, blocks_of(reply))))
    for index, block in enumerate(blocks):
        block.pop("parsed_output", None)  # added by the SDK's helpers, refused by the API
        if block.get("type") == "tool_use":
            block["id"] = block.get("id") or f"call_{index}"
            block["input"] = common.arguments_object(block.get("input"))
            if common.is_spoiled(reason, block is blocks[-1] and not reply.get("incomplete_content")):
                block["input"] = common.cut_off(block["input"], reason)
    return [{"role": "assistant", "content": blocks}]


def _without_declined_work(blocks: list[Message]) -> list[Message]:
    """What precedes a `fallback` block is from a model that declined. Its calls must not run or go back."""
    end = max((index for index, block in enumerate(blocks) if block.get("type") == "fallback"), default=0)
    answered = {block.get("tool_use_id") for block in blocks}
    return [
        block
        for block in blocks[:end]
        if block.get("type") not in (*THINKING, "connector_text", "tool_use")
        and (block.get("type") not in _SERVER_CALLS or block.get("id") in answered)
    ] + blocks[end:]


def calls(reply: Any, tools: Iterable[Tool]) -> list[Call]:
    """The reply's calls. `tools` are those the request offered, to turn aliases back into names."""
    return calls_in(reply_messages(reply), tools)


def calls_in(messages: Iterable[Message], tools: Iterable[Tool]) -> list[Call]:
    """Like `calls`, from what `reply_messages` has made."""
    offered = offering.by_alias(tools)
    blocks = (block for message in messages for block in blocks_of(message))
    return [_call(block, offered) for block in blocks if block.get("type") == "tool_use"]


def _call(use: Message, offered: dict[str, Tool]) -> Call:
    name = use.get("name")
    arguments = use["input"]
    if toolset := use.get("toolset_name"):  # its member is not the session's tool of the same name
        name = f"{toolset}.{name}"
    elif name in offered:
        arguments = offering.unalias_arguments(arguments, offered[name].input_schema)
    return common.make_call(use["id"], name, arguments, offered)


def result_messages(results: Iterable[Result], tools: Iterable[Tool] = ()) -> list[Message]:
    """The messages that answer a reply's calls. With `tools`, hints at misspelt names use aliases."""
    blocks = [_result_block(result) for result in offering.with_offered_hints(results, tools)]
    return [{"role": "user", "content": blocks}] if blocks else []


def _result_block(result: Result) -> Message:
    block: Message = {"type": "tool_result", "tool_use_id": result.id}
    text, images = result_content(result, _MAX_IMAGE_SIDE)
    if images:
        # A result with `is_error` may hold only text.
        block["content"] = [_text_block(common.labelled(text, result)), *map(_image_block, images)]
    else:
        block["content"] = text
        if not result.ok:
            block["is_error"] = True
    return block


def _text_block(text: str) -> Message:
    return {"type": "text", "text": text}


def _image_block(image: Image) -> Message:
    source = {"type": "base64", "media_type": image.media_type, "data": as_base64(image)}
    return {"type": "image", "source": source}


def blocks_of(message: Message) -> list[Message]:
    content = message.get("content") or []
    return [_text_block(content)] if isinstance(content, str) else content


def repair(messages: Iterable[Any], seen: Seen | None = None) -> list[Message]:
    """A copy of the history that the API accepts. See `trio_tools.agent.repair`."""
    seen = seen or Seen()
    history = common.copy_history(messages)
    _drop_unpaired_server_blocks(history, seen.item_ids)
    pairing = Pairing(_DIALECT, seen)
    running: set[str] = set()
    for message in history:
        if message.get("role") == "assistant":
            _add_reply(pairing, message)
        else:
            _add_input(pairing, message, running)
    repaired = _assemble(pairing)
    first_role = next((m["role"] for m in repaired if m["role"] != "system"), None)
    if first_role == "assistant" and not seen.opened:
        repaired.insert(0, {"role": "user", "content": _OPENING})
    seen.opened |= first_role is not None
    return repaired


def _add_reply(pairing: Pairing, message: Message) -> None:
    blocks = [block for block in blocks_of(message) if _is_whole(block) and block["type"] != "tool_result"]
    while blocks and blocks[-1]["type"] in THINKING:
        blocks.pop()
    uses = [block for block in blocks if block["type"] == "tool_use"]
    for use in uses:
        streamed = use.pop("partial_json", None)
        use["name"] = common.safe_name(use.get("name"))
        use["input"] = dict(common.arguments_object(use.get("input") or streamed))
    if blocks:
        pairing.add([_with_blocks(message, blocks)], uses)
    for block in blocks_of(message):
        if block.get("type") == "tool_result":
            pairing.add_result(_tidy_result(block))


def _add_input(pairing: Pairing, message: Message, running: set[str]) -> None:
    rest = []
    for block in filter(_is_whole, blocks_of(message)):
        # A result with the status "running" keeps its call open for more, which stay where they are.
        if block["type"] == "tool_result" and block.get("tool_use_id") not in running:
            if block.get("status") == "running":
                running.add(block["tool_use_id"])
            pairing.add_result(_tidy_result(block))
        else:
            rest.append(block)
    if rest:
        pairing.add([_with_blocks(message, rest)])


def _tidy_result(block: Message) -> Message:
    if block.get("content") not in (None, []):
        body = common.result_body(block["content"])
        block["content"] = body if isinstance(body, str) else list(filter(_is_whole, body))
    if block.get("is_error") and not block.get("content"):
        block["content"] = "The call failed."
    return block


def _is_whole(block: Message) -> bool:
    if block.get("type") == "text":
        return bool((block.get("text") or "").strip())
    if block.get("type") == "thinking":
        return block.get("signature") is not None
    return "type" in block


def _with_blocks(message: Message, blocks: list[Message]) -> Message:
    content = message["content"]
    return {"role": message.get("role", "user"), "content": content if isinstance(content, str) else blocks}


def _assemble(pairing: Pairing) -> list[Message]:
    history: list[Message] = []
    open_results: list[Message] = []
    for (message,), results in pairing.exchanges():
        if open_results and message["role"] == "user":
            open_results += blocks_of(message)
        else:
            history.append(message)
            open_results = results
            if results:
                history.append({"role": "user", "content": results})
    return history


def _drop_unpaired_server_blocks(history: list[Message], started: set[str | None]) -> None:
    """Only the provider can answer its own tools, and it will only while their turn is still going."""
    blocks = [block for message in history for block in blocks_of(message)]
    started |= {block.get("id") for block in blocks if block.get("type") in _SERVER_CALLS}
    answered = {block.get("tool_use_id") for block in blocks if _is_server_result(block)}
    turn_is_over = False
    for message in reversed(history):
        if message.get("role") != "assistant":
            turn_is_over |= any(_is_whole(b) and b["type"] != "tool_result" for b in blocks_of(message))
        elif isinstance(message.get("content"), list):
            message["content"] = [
                block
                for block in message["content"]
                if not (
                    turn_is_over and block.get("type") in _SERVER_CALLS and block.get("id") not in answered
                )
                and not (_is_server_result(block) and block.get("tool_use_id") not in started)
            ]


def _is_server_result(block: Message) -> bool:
    return str(block.get("type")).endswith("_tool_result")


def _missing_call(result: Message) -> tuple[Message, Message]:
    call = {"type": "tool_use", "name": common.UNKNOWN_TOOL, "input": {}}
    return {"role": "assistant", "content": [call]}, call


_DIALECT = Dialect(
    call_id_key="id",
    result_id_key="tool_use_id",
    max_id_length=64,
    missing_result=lambda call: {"type": "tool_result", "content": NO_RESULT, "is_error": True},
    missing_call=_missing_call,
    clean_id=common.safe_characters,
    echoed_key="toolset_name",
)
