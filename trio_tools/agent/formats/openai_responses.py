"""The OpenAI Responses format. A reply is the SDK's `Response` or its list of items, or the same as data."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from ...results import Result
from ...tools import Call, Tool
from . import common, offering
from .common import Message
from .images import as_url, result_content
from .pairing import NO_RESULT, Dialect, Pairing, Seen

__all__ = ["NAME", "calls", "calls_in", "definitions", "repair", "reply_messages", "result_messages"]

NAME = "openai_responses"

_CALLS = ("function_call", "custom_tool_call")
RESULTS = ("function_call_output", "custom_tool_call_output")


def definitions(tools: Iterable[Tool]) -> list[Message]:
    """The request's `tools`. Strict mode is off, since it makes every optional parameter required."""
    return [{"type": "function", **tool, "strict": False} for tool in offering.describe(tools, "parameters")]


def reason_of(response: Message) -> str:
    """Why a response is incomplete, or else its status."""
    return (response.get("incomplete_details") or {}).get("reason") or response.get("status") or "completed"


def reply_messages(reply: Any) -> list[Message]:
    """The reply's items as they go into the history, with reasoning and every other item kept."""
    reply = common.plain(reply)
    response = reply if isinstance(reply, dict) else {"output": reply}
    items = list(map(common.without_nulls, response["output"]))
    for index, item in enumerate(items):
        if item.get("type") == "function_call":
            item["call_id"] = item.get("call_id") or f"call_{index}"
            _tidy_call(item, reason_of(response), last=item is items[-1])
        # The API refuses the fields that it assigns itself, and those that the SDK's helpers add.
        item.pop("created_by", None)
        for parts in (item.get("content"), item.get("output")):
            for part in parts if isinstance(parts, list) else ():
                part.pop("created_by", None)
                part.pop("parsed", None)
    return items


def _tidy_call(item: Message, reason: str = "completed", last: bool = False) -> None:
    item.pop("parsed_arguments", None)
    unfinished = item.pop("status") if item.get("status") not in (None, "completed") else ""
    if unfinished or common.is_spoiled(reason, last):
        cause = unfinished if reason == "completed" else reason
        item["arguments"] = common.cut_off(item.get("arguments"), cause)
    item["arguments"] = common.arguments_text(item.get("arguments"))


def calls(reply: Any, tools: Iterable[Tool]) -> list[Call]:
    """The reply's calls. `tools` are those the request offered, to turn aliases back into names."""
    return calls_in(reply_messages(reply), tools)


def calls_in(messages: Iterable[Message], tools: Iterable[Tool]) -> list[Call]:
    """Like `calls`, from what `reply_messages` has made."""
    offered = offering.by_alias(tools)
    return [
        common.make_call(item["call_id"], item.get("name"), item["arguments"], offered)
        for item in messages
        if item.get("type") == "function_call"
    ]


def result_messages(results: Iterable[Result], tools: Iterable[Tool] = ()) -> list[Message]:
    """The items that answer a reply's calls."""
    results = offering.with_offered_hints(results, tools)
    return [{"type": "function_call_output", "call_id": r.id, "output": _output(r)} for r in results]


def _output(result: Result) -> str | list[Message]:
    text, images = result_content(result)
    text = common.labelled(text, result)
    parts = [{"type": "input_image", "image_url": as_url(image)} for image in images]
    return [{"type": "input_text", "text": text}, *parts] if parts else text


def repair(messages: Iterable[Any], seen: Seen | None = None) -> list[Message]:
    """A copy of the history that the API accepts. See `trio_tools.agent.repair`."""
    seen = seen or Seen()
    pairing = Pairing(_DIALECT, seen)
    items = _with_unique_item_ids(common.copy_history(messages), seen.item_ids)
    for from_model, group in groupby(items, is_from_model):
        if from_model:
            _add_reply(pairing, list(group))
            continue
        for item in group:
            if item.get("type") in RESULTS:
                item["output"] = common.result_body(item.get("output"))
                pairing.add_result(item)
            else:
                pairing.add([item])
    return pairing.history()


def is_from_model(item: Message) -> bool:
    if "role" in item:
        return bool(item["role"] == "assistant")
    return not str(item.get("type")).endswith(("_output", "_response"))


def _with_unique_item_ids(items: Iterable[Message], seen: set[str | None]) -> Iterable[Message]:
    for item in items:
        if "role" in item and item.get("content") in (None, []):
            continue
        if item.get("id") in seen:
            if "role" not in item and item.get("type") not in (*_CALLS, *RESULTS):
                continue  # the id is all that such an item is known by
            del item["id"]
        elif item.get("id"):
            seen.add(item["id"])
        yield item


def _add_reply(pairing: Pairing, items: list[Message]) -> None:
    while items and items[-1].get("type") == "reasoning":
        items.pop()  # refused without the item that it led to
    for item in items:
        if item.get("type") == "function_call":
            item["name"] = common.safe_name(item.get("name"))
            _tidy_call(item)
    pairing.add(items, [item for item in items if item.get("type") in _CALLS])


def _missing_call(result: Message) -> tuple[Message, Message]:
    kind = result["type"].removesuffix("_output")
    call = {
        "type": kind,
        "name": common.UNKNOWN_TOOL,
        "arguments" if kind == "function_call" else "input": "{}",
    }
    return call, call


_DIALECT = Dialect(
    call_id_key="call_id",
    result_id_key="call_id",
    max_id_length=64,
    missing_result=lambda call: {"type": f"{call['type']}_output", "output": NO_RESULT},
    missing_call=_missing_call,
    echoed_key="caller",
)
