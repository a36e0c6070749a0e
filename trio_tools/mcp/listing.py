"""Tools and their results, as the gateway's client gets them."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterable, Mapping

from ..results import Result
from ..tools import Tool, aliases
from .content import RemoteTool, safe_name
from .transport import Json

# Providers take 64 characters, and a client adds a prefix as long as `mcp__trio-tools__`.
_MAX_NAME_LENGTH = 47
NO_FIELDS = {"type": "object", "properties": {}}


def by_alias(tools: Iterable[Tool]) -> dict[str, Tool]:
    """By names that every client can hand to its model."""
    by_name = {each.name: each for each in tools}
    alias_of = aliases(by_name, clean=safe_name, max_length=_MAX_NAME_LENGTH)
    return {alias_of[name]: each for name, each in by_name.items()}


def output_schema(tool: Tool) -> Mapping[str, object] | None:
    """That of its structured content, which older clients take only as an object."""
    schema = tool.fn.output_schema if isinstance(tool.fn, RemoteTool) else tool.output_schema
    return schema if schema and schema.get("type") == "object" and schema.get("properties") else None


def describe(alias: str, tool: Tool, *, structured: bool) -> Json:
    if isinstance(tool.fn, RemoteTool):
        listed = dict(tool.fn.listed)
        listed.pop("outputSchema", None)
    else:
        listed = {key: tool.metadata[key] for key in ("title", "annotations") if tool.metadata.get(key)}
    listed["name"] = alias
    if tool.description:
        listed["description"] = tool.description
    # The TypeScript SDK refuses all servers' tools for one schema that is not in the protocol's form.
    if not _is_well_formed(listed.get("inputSchema")):
        properties = dict(tool.input_schema.get("properties", {}))
        for name, schema in properties.items():
            if isinstance(schema, bool):
                properties[name] = {} if schema else {"not": {}}
        listed["inputSchema"] = {**tool.input_schema, "type": "object", "properties": properties}
    if structured and (schema := output_schema(tool)):
        listed["outputSchema"] = _lenient(schema)
    return listed


def _is_well_formed(schema: object) -> bool:
    match schema:
        case {"type": "object", "properties": dict(properties), **rest}:
            has_schemas = all(isinstance(each, dict) for each in properties.values())
            required = rest.get("required", [])
            return (
                has_schemas and isinstance(required, list) and all(isinstance(each, str) for each in required)
            )
    return False


def _lenient(schema: Mapping[str, object]) -> Json:
    """It describes a result but refuses none, or a client would discard the result of a tool that ran."""

    def without_patterns(node: Json) -> Json:  # for one that it cannot compile, a client refuses all tools
        if isinstance(node.get("pattern"), str):
            del node["pattern"]
        node.pop("patternProperties", None)
        return node

    usual = json.loads(json.dumps(schema), object_hook=without_patterns)
    unusual = {"description": "Rarely: a result that does not fit, or has only text, under `_text`."}
    definitions = {"$defs": usual.pop("$defs")} if "$defs" in usual else {}
    return {"type": "object", "anyOf": [unusual, usual], **definitions}


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def answer(result: Result, *, structured: bool) -> Json:
    """For a result that is not a server's own."""
    content = [text_block(result.text)]
    for image in result.images:
        content.append(
            {"type": "image", "data": base64.b64encode(image.data).decode(), "mimeType": image.media_type}
        )
    reply: Json = {"content": content, "isError": not result.ok}
    # Some clients show a model the structured content instead of the text, and would lose the rest.
    if (
        structured
        and result.ok
        and not (result.output or result.warnings)
        and result.data.plain_json[:1] == b"{"
    ):
        reply["structuredContent"] = json.loads(result.data.plain_json, parse_constant=str)
    return reply
