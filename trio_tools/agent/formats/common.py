"""What the three provider formats share: names, arguments and text."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import pydantic_core

from ...results import ErrorInfo, Result
from ...tools import Call, Tool

Message = dict[str, Any]
Finish = Literal["end", "paused", "truncated", "refused", "broken"]

UNKNOWN_TOOL = "unknown_tool"
MAX_NAME_LENGTH = 64
ANNOUNCE_CALLS = ("tool_use", "tool_calls", "function_call")
# The servers that imitate one provider, or stand in front of it, borrow the reasons of the others.
_ENDINGS: dict[Finish, tuple[str, ...]] = {
    "end": ("end_turn", "stop_sequence", "stop", "eos", "eos_token", "completed", *ANNOUNCE_CALLS),
    "paused": ("pause_turn", "compaction"),
    "truncated": (
        "max_tokens",
        "model_context_window_exceeded",
        "length",
        "model_length",
        "incomplete",
        "max_output_tokens",
        "max_messages",
    ),
    "refused": ("refusal", "content_filter", "safety"),
}
_UNSAFE = re.compile(r"[^a-zA-Z0-9_-]")
_BROKEN_ARGUMENTS = "INVALID_JSON"
_CUT_OFF = "CUT_OFF_BY"
_FRAGMENT = "start"
_FRAGMENT_KEPT = 200
_OUTPUT_LIMIT = "the output limit"
_NAME_PARAMETERS = ("properties", "patternProperties", "additionalProperties", "oneOf", "anyOf", "allOf")
_NO_ARGUMENTS = (
    "This call arrived with no arguments, and they may have been lost. Send it again with its arguments. "
    "If you want the defaults, give one parameter all the same: its default value, or null if it shows none."
)


class _Unsent(dict[str, Any]):
    """The `{}` that a history holds for arguments that never arrived. `make_call` knows it by its type."""


class _UnsentText(str):
    """The same, as JSON text."""


def plain(value: Any, mend: bool = False) -> Any:
    """Turn SDK objects, however nested, into the JSON data that the provider sent.

    With `mend`, its text goes through `valid_unicode`.
    """
    if isinstance(value, dict):
        return {k: v if type(v) is str and v.isascii() else plain(v, mend) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, mend) for item in value]
    if hasattr(value, "model_dump"):
        # The SDKs' parsing helpers add fields that the APIs refuse, and list them here.
        added = getattr(value, "__api_exclude__", None)
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=added, warnings=False)
    return valid_unicode(value) if mend and isinstance(value, str) else value


def copy_history(messages: Iterable[Any]) -> list[Message]:
    history = [plain(message, mend=True) for message in messages]
    for index, message in enumerate(history):
        if not isinstance(message, dict):
            raise TypeError(f"message {index} must be a dict or an SDK object, not {type(message).__name__}")
        for key in () if message.get("role") == "tool" else ("content", "tool_calls"):
            if (parts := message.get(key)) and not isinstance(parts, str):
                # A loop that collects a stream by index leaves a gap where a part never came.
                message[key] = [part for part in parts if part is not None]
                if not all(isinstance(part, dict) for part in message[key]):
                    raise TypeError(f"the {key} of message {index} must be a list of dicts")
    return history


def without_nulls(fields: Mapping[str, Any]) -> Message:
    return {key: value for key, value in fields.items() if value is not None}


def safe_characters(name: str) -> str:
    return _UNSAFE.sub("_", name)


def safe_name(name: str | None) -> str:
    return safe_characters(name or UNKNOWN_TOOL)[:MAX_NAME_LENGTH]


def make_call(id: str, alias: str | None, arguments: Any, offered: Mapping[str, Tool]) -> Call:
    alias = alias or UNKNOWN_TOOL
    tool = offered.get(alias)
    name = alias if tool is None else tool.name
    if isinstance(arguments, (_Unsent, _UnsentText)):
        return Call(id, name, arguments, error=_error_for_unsent(alias, tool))
    parsed = parse_arguments(arguments) if isinstance(arguments, str) else arguments
    if _is_cut_off(parsed):
        advice = " Do the work in smaller calls." if parsed[_CUT_OFF] == _OUTPUT_LIMIT else ""
        error = ErrorInfo("cut_off", f"This call was cut off by {parsed[_CUT_OFF]}.{advice}")
        return Call(id, name, parsed[_FRAGMENT], error=error)
    # Broken arguments go as they were written, so that the call fails with the real cause.
    return Call(id, name, parsed[_BROKEN_ARGUMENTS] if _is_wrapped(parsed) else arguments)


def _error_for_unsent(alias: str, tool: Tool | None) -> ErrorInfo | None:
    """Servers send nothing both for `{}` and when they lose the arguments, so no default may fill in."""
    if tool is None:  # the session may have it all the same, behind `CodeMode`
        return ErrorInfo("unknown_tool", f"There is no tool named {alias[:200]!r}.")
    return ErrorInfo("cut_off", _NO_ARGUMENTS) if any(map(tool.input_schema.get, _NAME_PARAMETERS)) else None


def parse_arguments(text: str) -> Any:
    """Parse a call's arguments, or wrap text that is not JSON so that a history can hold it."""
    try:
        parsed = pydantic_core.from_json(text.strip() or "null", allow_inf_nan=False)
    except ValueError:
        return {_BROKEN_ARGUMENTS: text}
    encoded_twice = isinstance(parsed, str) and isinstance(parse_arguments(parsed), _Unsent)
    return _Unsent() if parsed is None or encoded_twice else parsed


def arguments_object(arguments: Any) -> Message:
    if arguments is None:
        return _Unsent()
    parsed = parse_arguments(arguments) if isinstance(arguments, str) else arguments
    return (
        parsed if isinstance(parsed, dict) and _is_finite(parsed) else {_BROKEN_ARGUMENTS: json.dumps(parsed)}
    )


def _is_finite(value: Any) -> bool:
    """A number such as 1e999 parses, but no request could send it back."""
    if isinstance(value, dict | list):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def arguments_text(arguments: Any) -> str:
    is_text = isinstance(arguments, str)
    parsed = parse_arguments(arguments) if is_text else arguments_object(arguments)
    if isinstance(parsed, _Unsent):
        return _UnsentText("{}")
    return arguments if is_text and not _is_wrapped(parsed) else json.dumps(parsed)


def is_whole_object(arguments: str) -> bool:
    return arguments.rstrip().endswith("}") and not _is_wrapped(parse_arguments(arguments))


def ending(reason: str) -> Finish:
    """What a provider's reason for stopping means."""
    for finish, reasons in _ENDINGS.items():
        if reason.lower() in reasons:
            return finish
    return "broken"


def is_spoiled(reason: str, last: bool) -> bool:
    """Whether a call must not run. The token limit cuts only a reply's end; a worse ending spoils all."""
    finish = ending(reason)
    return last if finish == "truncated" else finish in ("refused", "broken")


def cut_off(arguments: Any, reason: str) -> Message:
    """What the history keeps of a call that must not run: the cause, and a start that never parses."""
    parsed = arguments_object(arguments)
    if _is_cut_off(parsed):
        return parsed
    text = parsed[_BROKEN_ARGUMENTS] if _is_wrapped(parsed) else json.dumps(parsed)
    cause = _OUTPUT_LIMIT if ending(reason) == "truncated" else f"the provider ({reason[:80]})"
    return {_CUT_OFF: cause, _FRAGMENT: str(text)[:_FRAGMENT_KEPT].rstrip("} \t\r\n") or "{"}


def _is_cut_off(arguments: Any) -> bool:
    return isinstance(arguments, dict) and _CUT_OFF in arguments and _FRAGMENT in arguments


def _is_wrapped(arguments: Any) -> bool:
    return isinstance(arguments, dict) and len(arguments) == 1 and _BROKEN_ARGUMENTS in arguments


def valid_unicode(text: str) -> str:
    """Join surrogate pairs and replace lone halves, which no request could encode."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def result_body(content: Any) -> str | list[Message]:
    """A result's content as text or parts, even if a host stored the tool's raw value."""
    if isinstance(content, str) or content is None:
        return content or ""
    if isinstance(content, list) and content and all(isinstance(p, dict) and "type" in p for p in content):
        return content
    return json.dumps(content, default=str)


def labelled(text: str, result: Result) -> str:
    """Stand in for an error flag."""
    return text if result.ok else f"[{result.status.value}] {text}"


def text_of(content: Any) -> str:
    """The text in a message's content, whether that is a string or a list of parts."""
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or part.get("refusal") or "" for part in content or ())


def reply_text(messages: Iterable[Message]) -> str:
    replies = [message for message in messages if message.get("role") == "assistant"]
    replies = [message for message in replies if message.get("phase") == "final_answer"] or replies
    return "\n\n".join(filter(None, (text_of(m.get("content") or m.get("refusal")) for m in replies)))
