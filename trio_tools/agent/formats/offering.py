"""Tools as a provider is told of them: under names, and with schemas, that it accepts."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ...results import Result
from ...tools import Tool, aliases, nearest
from .common import MAX_NAME_LENGTH, Message, safe_characters

_REFUSED_AT_TOP_LEVEL = ("oneOf", "anyOf", "allOf", "enum", "not")
_HOLD_SCHEMAS = {"items", "prefixItems", "additionalProperties", "oneOf", "anyOf", "allOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs"}
_MUST_MATCH = "\n\nThe arguments must also match this JSON Schema: "


def by_alias(tools: Iterable[Tool]) -> dict[str, Tool]:
    """The tools under the names that the provider knows them by."""
    by_name = {tool.name: tool for tool in tools}
    alias_of = aliases(by_name, clean=safe_characters, max_length=MAX_NAME_LENGTH)
    return {alias_of[name]: tool for name, tool in by_name.items()}


def with_offered_hints(results: Iterable[Result], tools: Iterable[Tool]) -> Iterable[Result]:
    """The runtime answers an unknown name with the nearest real one, but the model knows only aliases."""
    offered = None
    for result in results:
        if tools and result.error is not None and result.error.kind == "unknown_tool":
            offered = offered or by_alias(tools)
            meant = nearest(result.name, offered)
            hint = f"Did you mean {meant!r}?" if meant else "Use one of the tools that you were offered."
            message = f"There is no tool named {result.name[:200]!r}. {hint}"
            result = replace(result, text=result.text.replace(result.error.message, message))
        yield result


def describe(tools: Iterable[Tool], schema_key: str) -> list[Message]:
    return [_describe(alias, tool, schema_key) for alias, tool in by_alias(tools).items()]


def _describe(alias: str, tool: Tool, schema_key: str) -> Message:
    schema = {"properties": {}, **tool.input_schema, "type": "object"}
    description = tool.description
    # One such keyword gets the whole request refused. The runtime still validates against it.
    if moved := {key: schema.pop(key) for key in _REFUSED_AT_TOP_LEVEL if key in schema}:
        description += _MUST_MATCH + json.dumps(moved)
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
        copy[key] = {name: _with_items(each) for name, each in schema[key].items()}
    if "array" in str(schema.get("type")):
        copy.setdefault("items", {})
    return copy


def parameter_aliases(schema: Mapping[str, Any]) -> dict[str, str]:
    """The alias of each parameter whose name Anthropic refuses. It checks only the top level."""
    chosen = aliases(schema.get("properties", ()), clean=_safe_parameter, max_length=MAX_NAME_LENGTH)
    return {name: alias for name, alias in chosen.items() if alias != name}


def _safe_parameter(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_.-]", "_", name) or "_"


def alias_parameters(schema: Message) -> Message:
    """The real name stays as the title, since descriptions and errors speak of it."""
    if not (alias_of := parameter_aliases(schema)):
        return schema
    properties = {}
    for name, each in schema["properties"].items():
        if name in alias_of and isinstance(each, dict):
            each = {**each, "title": name}
        properties[alias_of.get(name, name)] = each
    required = [alias_of.get(name, name) for name in schema.get("required", ())]
    return {**schema, "properties": properties, "required": required}


def unalias_arguments(arguments: Message, schema: Mapping[str, Any]) -> Message:
    if arguments.keys() <= schema.get("properties", {}).keys():
        return arguments
    real = {alias: name for name, alias in parameter_aliases(schema).items()}
    return {real.get(key, key): value for key, value in arguments.items()}


def move_schema_to_description(definition: Message) -> None:
    """For a schema that the provider has refused. Only the parameters' names stay."""
    key = "input_schema" if "input_schema" in definition else "parameters"
    schema = definition[key]
    definition["description"] += _MUST_MATCH + json.dumps(schema)
    names = schema["properties"].keys() - parameter_aliases(schema).keys()
    definition[key] = {"type": "object", "properties": {name: {} for name in sorted(names)}}
