"""Turning a server's tools and results into ours."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.message import Message
from typing import Any

import pydantic_core

from ..results import ErrorInfo, Image, Reply, Status, clip, render_value
from ..runtime import Context
from ..tools import SchemaChecker, read_schema
from .transport import Json

_ORIGINAL = "trio_tools/original"
_WHOLE = "_whole"  # an argument that is ours: it asks for a dict, with room for what came beside the value
_HOW_TO_READ_IT = f'With {_WHOLE}=True it returns {{"result": value, "_text": ...}}, and any "_blobs".'
_TEXT_TYPES = ("json", "xml", "yaml", "javascript")
_LONGEST_ASIDE = 1_000, 20  # bytes, lines


def mend(result: dict[str, Any]) -> None:
    """Keep schemas and content from the SDK's checks, and supply what servers leave out.

    For one odd schema the SDK refuses a whole list; for one odd block, the result of a tool that has run.
    """
    original = dict(result)
    has_content = "content" in result or "structuredContent" in result
    if has_content and isinstance(result.get("content") or [], list):
        result["content"] = []
        result.pop("structuredContent", None)
    if isinstance(result.get("tools"), list):
        result["tools"] = [_mend_tool(_mapping(each)) for each in result["tools"]]
    if result != original:
        result[_ORIGINAL] = original


def _mend_tool(listed: Json) -> Json:
    # The SDK still needs the parameters, to copy those marked `x-mcp-header` into headers.
    parameters = _mapping(_mapping(listed.get("inputSchema")).get("properties"))
    properties = {name: _mapping(schema) for name, schema in parameters.items()}
    schema = {"type": "object", "properties": properties}
    mended = {**listed, "inputSchema": schema, "_meta": {_ORIGINAL: listed}}
    mended.pop("outputSchema", None)
    return mended


def as_sent(mended: Json) -> Json:
    """A result, or given its `_meta` a listed tool, as it was before `mend`."""
    return _mapping(mended.get(_ORIGINAL, mended))


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def safe_name(name: str) -> str:
    """As clients spell a tool's name for their models."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def is_for_a_model(listed: Json) -> bool:
    """False for a tool that runs only as an MCP task, or that only the server's own app may call."""
    audience = _mapping(_mapping(listed.get("_meta")).get("ui")).get("visibility")
    needs_task = _mapping(listed.get("execution")).get("taskSupport") == "required"
    return not needs_task and (not isinstance(audience, list) or "model" in audience)


class RemoteTool:
    """The handler of one of a server's tools."""

    def __init__(self, listed: Json, send: Callable[[Json, Context[Any]], Awaitable[Json]]) -> None:
        given_input = _mapping(listed.get("inputSchema"))
        given_output = listed.get("outputSchema")
        self.listed = listed
        self.input_schema = {**read_schema(given_input), "type": "object"}
        output_schema = self.output_schema = (
            read_schema(given_output) if isinstance(given_output, dict) else None
        )
        self._checker = SchemaChecker(output_schema) if output_schema else None
        self._send = send
        self.value_schema = output_schema
        self._wraps_result = False
        match output_schema:
            # The Python SDK returns `{"result": value}` for all but objects.
            case {"properties": {"result": dict(inner), **others}, "required": ["result"], **rest} if not (
                others or rest.get("additionalProperties")
            ):
                self._wraps_result = True
                self.value_schema = {**inner, **({"$defs": rest["$defs"]} if "$defs" in rest else {})}
        properties = self.input_schema.get("properties", {})
        self._takes_whole = _WHOLE not in properties
        # It is listed only where it would be refused, and not for FastMCP's wrapper, whose text is its value.
        if (
            self._takes_whole
            and self.input_schema.get("additionalProperties") is False
            and self.value_schema
            and self.value_schema.get("type") != "object"
            and "x-fastmcp-wrap-result" not in _mapping(given_output)
        ):
            self.input_schema["properties"] = {**properties, _WHOLE: {"type": "boolean"}}

    async def __call__(self, arguments: dict[str, Any], ctx: Context[Any]) -> Reply:
        arguments = dict(arguments)
        whole = self._takes_whole and arguments.pop(_WHOLE, False)
        result = await self._send({"name": self.listed["name"], "arguments": arguments}, ctx)
        data = result.get("structuredContent")
        is_error = result.get("isError")
        problem = self._checker.explain(data) if self._checker and not is_error else None
        if problem and not problem.startswith("too much to check"):
            problem = "it sent no structured content" if data is None else problem
            ctx.warn(f"The tool succeeded, but its result does not fit its output schema: {problem}")

        texts, images, blobs = _read_blocks(result.get("content") or [])
        text = "\n".join(texts)
        if data is None:
            parts = [text, *blobs] if len(texts) > len(blobs) else blobs
            value: Any = parts[0] if len(parts) == 1 else parts or None
        else:
            is_wrapped = self._wraps_result and isinstance(data, dict) and list(data) == ["result"]
            value = data["result"] if is_wrapped else data
            # A model reads only the text and a program only the value, so each gets the other half.
            beside: dict[str, Any] = {"_blobs": blobs} if blobs else {}
            if text and not _restates(texts, data):
                if whole or ctx.parent_id is not None:
                    beside["_text"] = text
                text += f"\n{render_value(data)}"
            has_room = isinstance(value, dict) and value.keys().isdisjoint(beside)
            if whole or (beside and not (has_room or self.value_schema)):
                value = {"result": value, **beside}
            elif beside and has_room:
                value = {**value, **beside}
            elif beside:  # programs are written for the shape that its schema promises
                if blobs:
                    ctx.metadata["blobs"] = blobs
                if "_text" in beside and not is_error:
                    said = clip(beside["_text"], *_LONGEST_ASIDE)
                    ctx.warn(f"Beside its value, the tool said: {said}\n{_HOW_TO_READ_IT}")

        if is_error:
            error = ErrorInfo("tool_error", text or "The tool reported an error.")
            value = None if data is None else value
            return Reply(value, text="" if text else None, images=images, status=Status.FAILED, error=error)
        return Reply(value, text=text or None, images=images)


def _restates(texts: list[str], data: object) -> bool:
    """Whether the text is the structured content again: whole, or its only member, or an item a block."""
    readings: list[list[object]] = [[*texts]]
    with suppress(ValueError):
        readings.append(pydantic_core.from_json(f"[{','.join(texts)}]"))
    forms = [data, *data.values()] if isinstance(data, dict) and len(data) == 1 else [data]
    return any(reading in ([form], form) for reading in readings for form in forms)


def _read_blocks(blocks: list[Any]) -> tuple[list[str], list[Image], list[bytes]]:
    """A text for each block but an image; the images; and the bytes of any other binary block."""
    texts: list[str] = []
    images: list[Image] = []
    blobs: list[bytes] = []

    def add_binary(label: str, encoded: str, media_type: str) -> None:
        try:
            data = base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            texts.append(f"[{label} left out: not valid base64]")
            return
        if media_type.startswith("image/"):
            images.append(Image(data, media_type))
        elif (text := _as_text(data, media_type)) is not None:
            texts.append(f"[{label}]\n{text}")
        else:
            texts.append(f"[{label}: {media_type}, {len(data)} bytes, not shown]")
            blobs.append(data)

    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "image" | "audio" as label, "data": str(encoded), "mimeType": str(media_type)}:
                add_binary(label, encoded, media_type)
            case {"type": "resource_link", "name": name, "uri": uri}:
                texts.append(f"[resource {name}: {uri}] {block.get('description') or ''}".rstrip())
            case {"type": "resource", "resource": {"uri": uri, "text": str(text)}}:
                texts.append(f"[resource {uri}]\n{text}")
            case {"type": "resource", "resource": {"uri": uri, "blob": str(encoded), **rest}}:
                add_binary(
                    f"resource {uri}", encoded, str(rest.get("mimeType") or "application/octet-stream")
                )
            case _:
                texts.append(json.dumps(block))
    return texts, images, blobs


def _as_text(data: bytes, media_type: str) -> str | None:
    header = Message()
    header["Content-Type"] = media_type
    if media_type.startswith("text/") or header.get_content_subtype().endswith(_TEXT_TYPES):
        with suppress(LookupError, ValueError):
            return data.decode(header.get_content_charset("utf-8"))
    return None
