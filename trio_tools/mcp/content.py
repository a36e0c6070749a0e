"""Turning a server's schemas and results into ours."""

from __future__ import annotations

import base64
import re
from typing import Any

from mcp import types

from ..results import ErrorInfo, Image, Reply, Status


def fill_omissions(result: dict[str, Any]) -> None:
    """Supply what servers often leave out. For one tool's omission the SDK would refuse a whole list."""
    if "structuredContent" in result:
        result.setdefault("content", [])
    listing = result.get("tools")
    for listed in listing if isinstance(listing, list) else ():
        if isinstance(listed, dict) and isinstance(schema := listed.get("inputSchema") or {}, dict):
            listed["inputSchema"] = {"type": "object", **schema}
            # Before protocol 2026-07-28, which added `resultType`, only an object could be described.
            output = listed.get("outputSchema")
            if "resultType" not in result and isinstance(output, dict) and output.get("type") != "object":
                del listed["outputSchema"]


def drop_foreign_patterns(schema: object) -> None:
    r"""Remove patterns in JavaScript's dialect, such as `\p{L}`, leaving those checks to the server.

    In place, because the SDK validates results against the same objects.
    """
    unseen = [schema]
    while unseen:
        match unseen.pop():
            case list() as items:
                unseen += items
            case dict() as node:
                if isinstance(pattern := node.get("pattern"), str):
                    try:
                        re.compile(pattern)
                    except (re.error, OverflowError):
                        del node["pattern"]
                unseen += node.values()


def wraps_result(listed: types.Tool) -> bool:
    """Whether the tool returns `{"result": value}`, as the Python SDK does for all but objects."""
    schema = listed.output_schema or {}
    properties = schema.get("properties")
    return (
        isinstance(properties, dict)
        and list(properties) == schema.get("required") == ["result"]
        and isinstance(properties["result"], dict)
        and not schema.get("additionalProperties")
    )


def value_schema(listed: types.Tool) -> dict[str, Any] | None:
    schema = listed.output_schema
    if schema is None or not wraps_result(listed):
        return schema
    return {**schema["properties"]["result"], **({"$defs": schema["$defs"]} if "$defs" in schema else {})}


def to_reply(result: types.CallToolResult, *, unwrap: bool) -> Reply:
    parts = [_read_block(block) for block in result.content]
    text = "\n".join(part for part in parts if isinstance(part, str))
    images = tuple(part for part in parts if isinstance(part, Image))
    value = result.structured_content
    if result.is_error:
        error = ErrorInfo("tool_error", text or "The tool reported an error.")
        return Reply(value, images=images, status=Status.FAILED, error=error)
    if value is None:
        return Reply(text or None, images=images)
    if unwrap and isinstance(value, dict) and len(value) == 1:
        value = value.get("result", value)
    return Reply(value, text=text or None, images=images)


def _read_block(block: types.ContentBlock) -> str | Image:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent() | types.AudioContent():
            return _read_binary(block.data, block.mime_type, block.type)
        case types.ResourceLink():
            return f"[resource {block.name}: {block.uri}] {block.description or ''}".rstrip()
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[resource {resource.uri}]\n{resource.text}"
    return _read_binary(resource.blob, resource.mime_type or "unknown type", f"resource {resource.uri}")


def _read_binary(encoded: str, media_type: str, label: str) -> str | Image:
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        return f"[{label} left out: not valid base64]"
    if media_type.startswith("image/"):
        return Image(data, media_type)
    return f"[{label} left out: {media_type}, {len(data)} bytes]"
