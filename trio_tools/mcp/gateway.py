"""A runtime served as an MCP server, over this process's standard input and output."""

from __future__ import annotations

import base64
import copy
import json
import logging
import math
import os
import re
import sys
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from typing import Any

import trio
from mcp import MCPError, types
from mcp.server import NotificationOptions, Server, ServerRequestContext
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp.shared.message import SessionMessage

from ..results import Result
from ..runtime import Event, Session, open_runtime
from ..scopes import open_plain_nursery
from ..tools import Tool, ToolSource, aliases, nearest
from .content import ORIGINALS, Original, RemoteTool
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


@asynccontextmanager
async def _open_standard_streams() -> AsyncIterator[Wire]:
    if sys.platform == "win32":
        from mcp.server.stdio import stdio_server

        async with stdio_server() as (incoming, outgoing):
            yield Wire(incoming, outgoing.send)
    else:
        # The SDK's own streams hop through a thread for each line, and cannot be cancelled.
        async with trio.lowlevel.FdStream(os.dup(0)) as stdin, trio.lowlevel.FdStream(os.dup(1)) as stdout:
            with open(os.devnull) as nothing:  # noqa: ASYNC230
                os.dup2(nothing.fileno(), 0)
            os.dup2(2, 1)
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

            with redirect_stdout(sys.stderr):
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
            "trio_tools",
            version=version("trio_tools"),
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
            alias_of = aliases(names, clean=_safe_characters, max_length=_MAX_NAME_LENGTH)
            self._by_alias = {alias_of[each.name]: each for each in self._offered}
        return self._by_alias

    async def _list_tools(self, ctx: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[self._describe(*each) for each in self._tools().items()])

    def _describe(self, alias: str, tool: Tool) -> types.Tool:
        described = types.Tool(
            name=alias,
            title=tool.metadata.get("title"),
            description=tool.description,
            input_schema=_for_any_client(tool.input_schema),
            annotations=tool.metadata.get("annotations") or None,
        )
        if isinstance(remote := tool.fn, RemoteTool):
            if remote.dialect == _DIALECT:
                described.input_schema["$schema"] = _DIALECT
            # A client refuses any result that lacks the structured content of a declared schema.
            if self._relay_originals and (schema := remote.output_schema) and schema.get("type") == "object":
                described.output_schema = _for_any_client(schema)
        return described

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
        if original is not None and (result.ok or original.is_error):
            answer = _relay(original, result)
        else:
            answer = _answer(result, structured=self._relay_originals and tool.kind == "tool")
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
        details: dict[str, Any] = {"message": _encodable(message)} if message else {}
        # The protocol wants a number that grows, which the reports of several nested calls do not give.
        if nested or event.completed is None or not progress.last < event.completed < math.inf:
            progress.last = max(progress.last, 0) + 1
        else:
            progress.last = event.completed
            details |= {"total": event.total} if event.total is not None else {}
        self._notify(
            "notifications/progress", progressToken=progress.token, progress=progress.last, **details
        )


def _safe_characters(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _for_any_client(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The TypeScript SDK refuses a whole list of tools for one property whose schema is a boolean."""
    properties = {
        name: each if isinstance(each, Mapping) else {} if each else {"not": {}}
        for name, each in schema.get("properties", {}).items()
    }
    return {**schema, "type": "object", "properties": properties}


def _relay(original: Original, result: Result) -> types.CallToolResult:
    """A server's own result, whole, unless a client would refuse it."""
    if not original.breaks_schema and isinstance(original.data, dict | None):
        blocks: list[Any] = [
            *original.blocks,
            *({"type": "text", "text": f"Warning: {each}"} for each in result.warnings),
        ]
        with suppress(ValueError):
            return types.CallToolResult(
                content=blocks, structured_content=original.data, is_error=original.is_error
            )
    answer = _answer(result, structured=False)
    # Clients pass on a result that breaks its schema only as an error. Its text says that it ran.
    answer.is_error |= original.breaks_schema
    return answer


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
