"""A runtime served as an MCP server."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import trio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.context import CallNext, HandlerResult
from mcp.server.runner import serve_loop
from mcp.server.subscriptions import ListenHandler
from mcp.types.methods import SPEC_CLIENT_METHODS, validate_client_request

from ..results import AnswerError, Event, Question, render_value
from ..runtime import Runtime, Session, open_runtime
from ..scopes import open_plain_nursery
from ..tools import Tool, ToolSource, nearest
from . import listing
from .connection import ABOUT
from .downstream import Downstream, Request
from .relay import WAIT_FOR_SERVERS, Relay, request_tool
from .server import McpServer
from .status import TOOL_NAME, Status
from .stdio import open_client_wire
from .transport import Inbox, Json, Outbox

_LAST_WRITES = 0.1  # seconds to write what is left, for a client that has closed only its own end
_SDK_METHODS = ("initialize", "server/discover", "ping", "notifications/cancelled", "notifications/progress")


async def serve(tools: Iterable[ToolSource], *, stdin: int = 0, stdout: int = 1, **options: Any) -> None:
    """Be an MCP server of `tools` until the client leaves. `options` are those of `open_runtime`.

    It talks over the descriptors `stdin` and `stdout`, which nothing else may use meanwhile. Cancelling it,
    like the client's leaving, tears down the calls and closes the toolsets.
    """
    outbox = Outbox()

    async def deliver() -> None:
        with suppress(trio.BrokenResourceError):
            await outbox.deliver(send)
        nursery.cancel_scope.cancel()

    async with (
        open_client_wire(stdin, stdout, outbox) as (opening, inbox, send),
        open_plain_nursery() as nursery,
    ):
        nursery.start_soon(deliver)
        # Servers start only now, so as to be offered what the client offers.
        downstream = Downstream(opening, outbox, nursery)
        # What a server sent has not been through the hooks, which may be there to redact it.
        downstream.gets_originals = not options.get("after")
        sources = behind_gateway(tools, downstream, WAIT_FOR_SERVERS)
        servers = [each for each in sources if isinstance(each, McpServer)]
        async with open_runtime(sources, **options) as runtime:
            status = Status(servers, show_errors=options.get("show_errors", False))
            await _Gateway(runtime, servers, downstream, status).run(inbox)
        nursery.cancel_scope.relative_deadline = _LAST_WRITES


def behind_gateway(tools: Iterable[ToolSource], downstream: Downstream, wait: float) -> list[ToolSource]:
    return [each._behind_gateway(downstream, wait) if isinstance(each, McpServer) else each for each in tools]


class _Server(Server[Any]):
    """The SDK would work out the capabilities from handlers, and the gateway has one for all methods."""

    capabilities: types.ServerCapabilities

    def get_capabilities(self, *args: Any, **kwargs: Any) -> types.ServerCapabilities:
        return self.capabilities


class _Gateway:
    def __init__(
        self, runtime: Runtime, servers: list[McpServer], downstream: Downstream, status: Status
    ) -> None:
        self._runtime = runtime
        # Those that get more than tool calls.
        self._servers = [each._latest for each in servers if each._latest and downstream.gets_originals]
        self._downstream = downstream
        self._status = status
        self._offered: Sequence[Tool] = ()
        self._by_alias: dict[str, Tool] = {}
        self._questions: dict[int, list[trio.CancelScope]] = {}  # by the key of their call
        self._session: Session
        self._relay: Relay
        self._nursery: trio.Nursery

    async def run(self, inbox: Inbox) -> None:
        server = _Server(
            ABOUT.name,
            version=ABOUT.version,
            instructions=self._status.instructions or None,
            on_subscriptions_listen=ListenHandler(self._downstream.subscriptions),
        )
        server.capabilities = self._capabilities()
        server.middleware.append(self._handle)
        request_tools = [request_tool(each) for each in self._servers]
        async with (
            open_plain_nursery() as self._nursery,
            self._runtime.open_session(on_event=self._on_event) as self._session,
            self._runtime.open_session(on_event=self._on_event, tools=request_tools) as relaying,
        ):
            self._session.state[Downstream] = relaying.state[Downstream] = self._downstream
            self._relay = Relay(self._servers, relaying, self._downstream)
            self._nursery.start_soon(self._announce_changes)
            if self._downstream.is_modern:
                await server.run(inbox, self._downstream.outbox, server.create_initialization_options())
            else:  # `run` would find that out again, and pass every message through one more task
                await serve_loop(server, inbox, self._downstream.outbox, lifespan_state={})
            self._nursery.cancel_scope.cancel()

    def _capabilities(self) -> types.ServerCapabilities:
        """What any server has, or may have once it has started."""
        changes = {"listChanged": True}
        possible = {
            "prompts": changes,
            "resources": {**changes, "subscribe": True},
            "completions": {},
            "logging": {},
        }
        capabilities = {"tools": changes}
        for name, settings in possible.items():
            if any(not each.has_started or name in each.capabilities for each in self._servers):
                capabilities[name] = settings
        return types.ServerCapabilities.model_validate(capabilities)

    async def _handle(self, ctx: ServerRequestContext[Any], call_next: CallNext) -> HandlerResult:
        """Middleware, since the SDK would drop from a handler's result whatever it does not know."""
        if ctx.method in _SDK_METHODS:
            return await call_next(ctx)
        if ctx.method == "notifications/initialized":
            self._downstream.greet(ctx.session)
            return await call_next(ctx)
        if ctx.request_id is None:
            if ctx.method not in SPEC_CLIENT_METHODS:  # a lax server would run it, past all rules and hooks
                await self._relay.notify(ctx.method, dict(ctx.params or {}))
            return None
        if ctx.method in SPEC_CLIENT_METHODS:
            try:
                validate_client_request(ctx.method, ctx.protocol_version, ctx.params)
            except KeyError:  # not in this version of the protocol
                return await call_next(ctx)
        if ctx.method == "subscriptions/listen":
            # Servers stay subscribed afterwards: the SDK passes on only what a client listens for.
            uris = (ctx.params or {})["notifications"].get("resourceSubscriptions") or []
            await self._relay.subscribe(uris)
            return await call_next(ctx)
        works = {"tools/list": self._list_tools, "tools/call": self._call_tool}
        return await self._downstream.handle(ctx, works.get(ctx.method, self._relay.handle))

    async def _announce_changes(self) -> None:
        while True:
            await self._session.wait_tools_changed()
            self._downstream.announce("notifications/tools/list_changed")

    def _tools(self) -> dict[str, Tool]:
        if self._session.tools is not self._offered:
            self._offered = self._session.tools
            self._by_alias = listing.by_alias(self._offered)
        return self._by_alias

    async def _list_tools(self, request: Request) -> Json:
        structured = self._downstream.gets_originals
        tools = [
            listing.describe(alias, tool, structured=structured) for alias, tool in self._tools().items()
        ]
        return {"tools": tools if TOOL_NAME in self._by_alias else tools + self._status.tools()}

    async def _call_tool(self, request: Request) -> Json:
        name = request.params["name"]
        tool = self._tools().get(name)
        if tool is None and name == TOOL_NAME:
            return {"content": [listing.text_block(await self._status.retry())]}
        if tool is None:
            meant = nearest(name, self._by_alias)
            hint = f" Did you mean {meant}?" if meant else ""
            raise MCPError(types.INVALID_PARAMS, f"There is no tool named {name[:200]!r}.{hint}")

        arguments = request.params.get("arguments")
        result, reply = await self._downstream.call(self._session, tool.name, arguments, request)
        if not self._downstream.gets_originals:
            reply = listing.answer(result, structured=False)
        elif isinstance(reply, MCPError):
            raise reply
        elif reply is not None and (result.ok or reply.get("isError")):
            warnings = [listing.text_block(f"Warning: {each}") for each in result.warnings]
            reply = {**reply, "content": [*(reply.get("content") or []), *warnings]}
            self._relay.note_links(tool.metadata.get("server", ""), reply["content"])
        else:
            reply = listing.answer(result, structured=tool.kind == "tool")
        lacks_data = reply.get("structuredContent") is None and not reply.get("isError")
        if lacks_data and self._downstream.gets_originals and listing.output_schema(tool):
            reply["structuredContent"] = {"_text": result.text}  # or the client would discard the result
        for late in self._session.take_late_results():
            news = f"An earlier call of {late.name} has now ended ({late.status}):\n{late.text}"
            reply["content"].append(listing.text_block(news))
        return reply

    def _on_event(self, event: Event) -> None:
        if event.kind == "progress":
            self._downstream.report_progress(event)
        elif event.question is not None:
            scope = trio.CancelScope()
            self._questions.setdefault(event.key, []).append(scope)
            self._nursery.start_soon(self._put_to_client, event.question, scope)
        elif event.kind in ("resumed", "finished"):
            for scope in self._questions.pop(event.key, ()):
                scope.cancel()

    async def _put_to_client(self, question: Question, scope: trio.CancelScope) -> None:
        """A server's elicitation passes as it is. Any other question is put as a yes or no."""
        content = question.content
        # Not by its shape: a hook may ask about a model's arguments, and would take any dict for a yes.
        is_elicitation = (question.call_id, content) in self._downstream.elicitations
        if not is_elicitation:
            message = content if isinstance(content, str) else f"{question.name}: {render_value(content)}"
            params = {"message": message, "requestedSchema": listing.NO_FIELDS}
        elif content.get("mode") == "url":
            params = {"elicitationId": question.id, **content}  # older clients need one
        else:
            params = content
        reply = {"action": "cancel"}
        with scope, suppress(AnswerError):
            if self._downstream.capabilities.elicitation:
                with suppress(MCPError, ValueError):
                    reply = await self._downstream.ask("elicitation/create", params, question.call_id)
            is_yes = reply.get("action") == "accept"
            await self._runtime.answer(question.id, reply if is_elicitation else is_yes)
