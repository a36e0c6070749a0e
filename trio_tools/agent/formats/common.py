"""What the three provider formats share: names, schemas, arguments and text."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic_core

from ...results import Result
from ...runtime import Call
from ...tools import Tool, aliases

Message = dict[str, Any]

UNKNOWN_TOOL = "unknown_tool"
MAX_NAME_LENGTH = 64
_REFUSED_AT_TOP_LEVEL = ("oneOf", "anyOf", "allOf", "enum", "not")
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalProperties", "oneOf", "anyOf", "allOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_UNSAFE = re.compile(r"[^a-zA-Z0-9_-]")
_BROKEN_ARGUMENTS = "INVALID_JSON"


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


def by_alias(tools: Iterable[Tool]) -> dict[str, Tool]:
    """The tools under the names that the provider knows them by."""
    by_name = {tool.name: tool for tool in tools}
    alias_of = aliases(by_name, clean=safe_characters, max_length=MAX_NAME_LENGTH)
    return {alias_of[name]: tool for name, tool in by_name.items()}


def real_names(tools: Iterable[Tool]) -> dict[str, str]:
    return {alias: tool.name for alias, tool in by_alias(tools).items()}


def make_call(id: str, alias: str | None, arguments: Any, names: Mapping[str, str]) -> Call:
    alias = alias or UNKNOWN_TOOL
    return Call(id=id, name=names.get(alias, alias), arguments=as_written(arguments))


def describe(tools: Iterable[Tool], schema_key: str) -> list[Message]:
    return [_describe(alias, tool, schema_key) for alias, tool in by_alias(tools).items()]


def _describe(alias: str, tool: Tool, schema_key: str) -> Message:
    schema = {"type": "object", "properties": {}, **tool.input_schema}
    description = tool.description
    # One such keyword gets the whole request refused. The runtime still validates against it.
    if moved := {key: schema.pop(key) for key in _REFUSED_AT_TOP_LEVEL if key in schema}:
        description += f"\n\nThe arguments must also match this JSON Schema: {json.dumps(moved)}"
    return {"name": alias, "description": description, schema_key: _with_items(schema)}


def _with_items(schema: Any) -> Any:
    """OpenAI refuses the whole request for one array with no `items`, such as a tuple parameter's."""
    if isinstance(schema, list):
        return [_with_items(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key in schema.keys() & _HOLD_SCHEMAS:
        copy[key] = _with_items(schema[key])
    for key in schema.keys() & _NAME_SCHEMAS:
        if isinstance(schema[key], dict):
            copy[key] = {name: _with_items(each) for name, each in schema[key].items()}
    if "array" in str(schema.get("type")):
        copy.setdefault("items", {})
    return copy


def parse_arguments(text: str) -> Any:
    """Parse a call's arguments, or wrap text that is not JSON so that a history can hold it."""
    try:
        return pydantic_core.from_json(text.strip() or "{}", allow_inf_nan=False)
    except ValueError:
        return {_BROKEN_ARGUMENTS: text}


def arguments_object(arguments: Any) -> Message:
    if arguments is None:
        return {}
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
    if not isinstance(arguments, str):
        return json.dumps(arguments_object(arguments))
    parsed = parse_arguments(arguments)
    return arguments if parsed and not _is_wrapped(parsed) else json.dumps(parsed)


def as_written(arguments: Any) -> Any:
    """Undo the wrapping of broken arguments, so that the call fails with the real cause."""
    parsed = arguments
    if isinstance(arguments, str) and _BROKEN_ARGUMENTS in arguments:
        parsed = parse_arguments(arguments)
    return parsed[_BROKEN_ARGUMENTS] if _is_wrapped(parsed) else arguments


def cut_short(arguments: Any) -> Message:
    """Arguments that the token limit ended early. What came may parse, but it must never run."""
    written = as_written(arguments or "")
    text = written if isinstance(written, str) else json.dumps(written)
    return {_BROKEN_ARGUMENTS: text.rstrip("} \t\r\n") or "{"}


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
    replies = (message for message in messages if message.get("role") == "assistant")
    return "\n\n".join(filter(None, (text_of(m.get("content") or m.get("refusal")) for m in replies)))
