"""A runtime served as an MCP server, over this process's standard input and output."""

from __future__ import annotations

import base64
import copy
import json
import logging
import math
import os
import sys
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import count
from typing import Any

import trio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.shared.message import SessionMessage

from ..results import Event, Result
from ..runtime import Session, open_runtime
from ..scopes import open_plain_nursery
from ..tools import Tool, ToolSource, aliases, nearest
from .connection import ABOUT
from .content import ORIGINALS, Original, RemoteTool, safe_name
from .server import McpServer
from .stdio import encode, parse, read_lines
from .transport import Outbox, Wire

logger = logging.getLogger("trio_tools.mcp")

_WAIT_FOR_SERVERS = 8.0  # a client that hears nothing for 10 s may give up on all of them
_LAST_WORDS = 0.1  # seconds to write what is left, for a client that has closed only its own end
_MAX_NAME_LENGTH = 64
_MAX_BACKLOG = 1_000  # unsent messages, past which progress is dropped
_DIALECT = "https://json-schema.org/draft/2020-12/schema"


async def serve(tools: Iterable[ToolSource], **options: Any) -> None:
    """Be an MCP server of `tools` until the client leaves. `options` are those of `open_runtime`.

    It takes standard input and output for good: from then on this process and its children read nothing
    from the first, and what they print goes to standard error. Cancelling it, like the client's leaving,
    tears down the calls and closes the toolsets.
    """
    sources = [_without_a_long_wait(each) if isinstance(each, McpServer) else each for each in tools]
    async with _open_standard_streams() as wire, open_runtime(sources, **options) as runtime:
        # What a server sent has not been through the hooks, which may be there to redact it.
        gateway = _Gateway(relay_originals=not options.get("after"))
        async with runtime.open_session(on_event=gateway.report_progress) as session:
            await gateway.run(session, wire, _instructions(sources))


def _without_a_long_wait(server: McpServer) -> McpServer:
    hasty = copy.copy(server)  # it shares the state of the original
    hasty._wait_on_entry = _WAIT_FOR_SERVERS
    return hasty


def _instructions(sources: Iterable[ToolSource]) -> str:
    servers = [each for each in sources if isinstance(each, McpServer) and each.instructions]
    return "\n\n".join(f"# The tools of {server.name}\n\n{server.instructions}" for server in servers)


@cache
def take_standard_streams() -> tuple[int, int]:
    """Move the client's two streams to descriptors that no other code, and no child, will use."""
    taken = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return taken


@asynccontextmanager
async def _open_standard_streams() -> AsyncIterator[Wire]:
    reading, writing = take_standard_streams()
    take_standard_streams.cache_clear()  # they are closed below
    if sys.platform == "win32":
        from anyio import open_file
        from mcp.server.stdio import stdio_server

        async with (
            await open_file(reading, encoding="utf-8", errors="replace") as stdin,
            await open_file(writing, "w", encoding="utf-8", newline="\n") as stdout,
            stdio_server(stdin, stdout) as (incoming, outgoing),
        ):
            yield Wire(incoming, outgoing.send)
    else:
        # The SDK's own streams hop through a thread for each line, and cannot be cancelled.
        async with trio.lowlevel.FdStream(reading) as stdin, trio.lowlevel.FdStream(writing) as stdout:
            inbox, incoming = trio.open_memory_channel[SessionMessage](_MAX_BACKLOG)

            async def send(item: SessionMessage) -> None:
                await stdout.send_all(encode(item))

            async def receive(line: bytearray) -> None:
                if (message := parse(line)) is not None:
                    await inbox.send(SessionMessage(message))

            async def read() -> None:
                with inbox, suppress(trio.BrokenResourceError):
                    if not await read_lines(stdin, receive):
                        logger.error("The client sent a message that is too large.")

            async with open_plain_nursery() as nursery:
                nursery.start_soon(read)
                yield Wire(incoming, send)
                nursery.cancel_scope.cancel()


@dataclass
class _Progress:
    token: str | int
    last: float = -math.inf


class _Gateway:
    def __init__(self, *, relay_originals: bool) -> None:
        self._session: Session
        self._relay_originals = relay_originals
        self._outbox = Outbox(on_close=lambda: None)
        self._ids = count(1)
        self._progress: dict[str, _Progress] = {}
        self._originals: dict[str, Original | None] = {}
        self._offered: Sequence[Tool] = ()
        self._by_alias: dict[str, Tool] = {}
        self._shook_hands = False

    async def run(self, session: Session, wire: Wire, instructions: str) -> None:
        self._session = session
        if self._relay_originals:
            session.state[ORIGINALS] = self._originals
        subscriptions = InMemorySubscriptionBus()
        server = Server(
            ABOUT.name,
            version=ABOUT.version,
            instructions=instructions or None,
            on_list_tools=self._list_tools,
            on_call_tool=self._call_tool,
            on_subscriptions_listen=ListenHandler(subscriptions),
        )
        server.add_notification_handler("notifications/initialized", types.NotificationParams, self._greeted)
        greeting = server.create_initialization_options(NotificationOptions(tools_changed=True))

        async def deliver() -> None:
            with suppress(trio.BrokenResourceError):
                await self._outbox.deliver(wire.send)
            nursery.cancel_scope.cancel()

        async with open_plain_nursery() as nursery:
            nursery.start_soon(deliver)
            nursery.start_soon(self._announce_changes, subscriptions)
            await server.run(wire.incoming, self._outbox, greeting)
            nursery.cancel_scope.deadline = trio.current_time() + _LAST_WORDS

    async def _greeted(self, ctx: object, params: object) -> None:
        self._shook_hands = True

    def _notify(self, method: str, **params: Any) -> None:
        self._outbox.put(
            SessionMessage(types.JSONRPCNotification(jsonrpc="2.0", method=method, params=params))
        )

    async def _announce_changes(self, subscriptions: InMemorySubscriptionBus) -> None:
        announced = self._session.tools
        while True:
            if self._session.tools is announced:
                await self._session.wait_tools_changed()
            announced = self._session.tools
            if self._shook_hands:  # since protocol 2026-07-28 a client subscribes instead
                self._notify("notifications/tools/list_changed")
            await subscriptions.publish(ToolsListChanged())

    def _tools(self) -> Mapping[str, Tool]:
        """What the session offers, by names that every client can hand to its model."""
        if self._session.tools is not self._offered:
            self._offered = self._session.tools
            names = [each.name for each in self._offered]
            alias_of = aliases(names, clean=safe_name, max_length=_MAX_NAME_LENGTH)
            self._by_alias = {alias_of[each.name]: each for each in self._offered}
        return self._by_alias

    def _output_schema(self, tool: Tool) -> Mapping[str, Any] | None:
        """That of its structured content, which older clients take only as an object."""
        schema = tool.fn.output_schema if isinstance(tool.fn, RemoteTool) else tool.output_schema
        has_fields = schema and schema.get("type") == "object" and schema.get("properties")
        return schema if has_fields and self._relay_originals else None

    async def _list_tools(self, ctx: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[_describe(alias, tool, self._output_schema(tool)) for alias, tool in self._tools().items()]
        )

    async def _call_tool(
        self, ctx: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if (tool := self._tools().get(params.name)) is None:
            hint = f" Did you mean {meant}?" if (meant := nearest(params.name, self._by_alias)) else ""
            raise MCPError(types.INVALID_PARAMS, f"There is no tool named {params.name[:200]!r}.{hint}")
        id = f"call_{next(self._ids)}"
        self._originals[id] = None
        if (token := (ctx.meta or {}).get("progress_token")) is not None:
            self._progress[id] = _Progress(token)
        try:
            result = await self._session.call(tool.name, params.arguments, id=id)
        finally:
            original = self._originals.pop(id)
            self._progress.pop(id, None)
        is_own_tool = self._relay_originals and tool.kind == "tool" and original is None
        relayed = _relay(original, result) if original and (result.ok or original.is_error) else None
        answer = relayed or _answer(result, structured=is_own_tool)
        if answer.structured_content is None and not answer.is_error and self._output_schema(tool):
            answer.structured_content = {"_text": result.text}  # or the client would discard the result
        for late in self._session.take_late_results():
            news = f"An earlier call of {late.name} has now ended ({late.status}):\n{late.text}"
            answer.content.append(types.TextContent(text=news))
        return answer

    def report_progress(self, event: Event) -> None:
        if event.kind != "progress" or self._outbox.backlog > _MAX_BACKLOG:
            return
        if (progress := self._progress.get(event.call_id.partition(".")[0])) is None:
            return
        nested = event.parent_id is not None
        message = f"{event.name}: {event.text or 'working'}" if nested else event.text
        details: dict[str, Any] = {"message": message} if message else {}
        # The protocol wants a number that grows, which the reports of several nested calls do not give.
        if nested or event.completed is None or not progress.last < event.completed < math.inf:
            progress.last = max(progress.last, 0) + 1
        else:
            progress.last = event.completed
            if event.total is not None and math.isfinite(event.total):
                details["total"] = event.total
        self._notify(
            "notifications/progress", progressToken=progress.token, progress=progress.last, **details
        )


def _describe(alias: str, tool: Tool, output_schema: Mapping[str, Any] | None) -> types.Tool:
    # The TypeScript SDK refuses a whole list of tools for one property whose schema is a boolean.
    properties = {
        name: each if isinstance(each, Mapping) else {} if each else {"not": {}}
        for name, each in tool.input_schema.get("properties", {}).items()
    }
    schema = {**tool.input_schema, "type": "object", "properties": properties}
    if isinstance(tool.fn, RemoteTool) and tool.fn.dialect == _DIALECT:
        schema["$schema"] = _DIALECT
    return types.Tool(
        name=alias,
        title=tool.metadata.get("title"),
        description=tool.description,
        input_schema=schema,
        output_schema=_lenient(output_schema) if output_schema else None,
        annotations=tool.metadata.get("annotations") or None,
    )


def _lenient(schema: Mapping[str, Any]) -> dict[str, Any]:
    """It describes a result but refuses none, or a client would discard the result of a tool that ran."""

    def without_patterns(node: dict[str, Any]) -> dict[str, Any]:  # which the client may fail to compile
        if isinstance(node.get("pattern"), str):
            del node["pattern"]
        node.pop("patternProperties", None)
        return node

    usual = json.loads(json.dumps(schema), object_hook=without_patterns)
    unusual = {"description": "Rarely: a result that does not fit, or has only text, under `_text`."}
    definitions = {"$defs": usual.pop("$defs")} if "$defs" in usual else {}
    return {"type": "object", "anyOf": [unusual, usual], **definitions}


def _relay(original: Original, result: Result) -> types.CallToolResult | None:
    """A server's own result, whole, unless a client would refuse it."""
    if not isinstance(original.data, dict | None):
        return None
    warnings = [{"type": "text", "text": f"Warning: {each}"} for each in result.warnings]
    blocks: list[Any] = [*original.blocks, *warnings]
    try:
        return types.CallToolResult(
            content=blocks, structured_content=original.data, is_error=original.is_error
        )
    except ValueError:
        return None


def _answer(result: Result, *, structured: bool) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(text=result.text)]
    for image in result.images:
        content.append(
            types.ImageContent(data=base64.b64encode(image.data).decode(), mime_type=image.media_type)
        )
    answer = types.CallToolResult(content=content, is_error=not result.ok)
    # Some clients show a model the structured content instead of the text, and would lose the rest.
    if structured and result.ok and not (result.output or result.warnings) and result.data.json[:1] == b"{":
        answer.structured_content = json.loads(result.data.json, parse_constant=str)
    return answer
