"""Keeping one server reachable: replacing its connection, and offering its tools."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterable
from functools import partial
from typing import Any

import mcp
import trio
from mcp import MCPError, types

from ..results import Denied, ToolError
from ..runtime import Context
from ..tools import Tool, ToolList, name_matches
from .connection import GRACE, Connection, backoff, describe
from .content import RemoteTool, is_for_a_model
from .downstream import Downstream, exchange_of
from .http import UNAUTHORIZED, is_expiry
from .settings import Settings
from .transport import Json

logger = logging.getLogger("trio_tools.mcp")

_OUTCOME_UNKNOWN = "The call was not sent again, and may or may not have taken effect."
_SDK_HTTP_ERROR = "Server returned an error response"
_SHORTEST_SECRET = 8
_PART_OF_SETTING = re.compile(r"""[^\s=:@/&,"']+""")
_FIRST_RETRY = 1.0
_NEEDS_A_PERSON = "anthropic/requiresUserInteraction"
# SDK 2.3 cannot tell a lost connection from a server's own use of the same error code.
_ConnectionClosed: type[MCPError] = getattr(mcp, "ConnectionClosedError", MCPError)


class Supervisor:
    """Replaces a server that has once started only for a call, so one that nobody uses costs nothing."""

    def __init__(self, settings: Settings, nursery: trio.Nursery) -> None:
        self.tools = ToolList()
        self.capabilities: Json = {}
        self.settings = settings
        self.name = settings.name
        self._label = f"MCP server {settings.name!r}"
        self._nursery = nursery
        self._known: dict[str, tuple[Json, Tool | None]] = {}
        self._subscribed: set[str] = set()
        self._closed = False
        self.has_started = False
        self._failures = 0
        self._retry_at = trio.current_time()
        self._last_failed: Connection | None = None
        self._last_called: Connection | None = None
        self._first_report = ""  # of the transport that failed before the present one was tried
        self._failure = ""
        self._transport = 0  # its index in the settings
        self._launch(None)
        nursery.start_soon(self._retry_until_started)

    @property
    def failure(self) -> str | None:
        """Why the server is down, until a replacement is ready."""
        failed = self._last_failed
        if failed is None or (self.current.started and self.current is not failed):
            return None
        return self._failure

    async def _retry_until_started(self) -> None:
        """A server that never started has no tools, so no call would ever bring it back."""
        await self.settle()
        # No ceiling: most such servers are misconfigured, and some open a browser with each start.
        delay = _FIRST_RETRY
        while not self.has_started:
            await trio.sleep(delay)
            delay *= 2
            if not self.has_started:
                await self.connect()

    async def settle(self) -> Connection:
        """Wait until the connection, or an older transport's that takes its place, is working or gone."""
        while True:
            connection = self.current
            await connection.settle()
            if connection is self.current:
                return connection

    async def connect(self) -> Connection:
        """Wait for a working connection, replacing the present one at most once."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self.current.started:
            await self.current.settle()
        if self.current.reason is not None and not self._closed:
            self._launch(self.current)
        return await self.settle()

    def close(self) -> None:
        self._closed = True
        self.current.end("was closed", grace=GRACE if self.current.started else 0)

    def explain(self, *, show_errors: bool) -> str | None:
        """`failure`, for a model."""
        if self._last_failed is None or self.failure is None:
            return None
        return self._report(self._last_failed, show_errors)

    def _report(self, connection: Connection, show_errors: bool | None, what: str | None = None) -> str:
        """What went wrong, for a model or, given `None`, the host: a dying server often prints secrets."""
        summary = f"{what or connection.reason}".rstrip(".")
        details = f"{summary}. {connection.transport.diagnostics(private=show_errors is not False)}".rstrip()
        secrets = () if show_errors is None else connection.transport.secrets
        return f"{self._label} {_mask(details, secrets)}"

    def _launch(self, previous: Connection | None) -> None:
        transport = self.settings.transports[self._transport]()
        self.current = Connection(transport, self.settings, self._subscribed, self._offer, self._ended)
        self._nursery.start_soon(self._run, self.current, previous)

    async def _run(self, connection: Connection, previous: Connection | None) -> None:
        if previous is not None:
            await previous.finished.wait()  # it may hold a port or a lock
            await trio.sleep_until(self._retry_at)
        if connection.reason is None:
            await connection.run()

    def _ended(self, connection: Connection) -> None:
        report = self._report(connection, None)
        is_new = not (self._closed or self.has_started)
        has_older = self._transport + 1 < len(self.settings.transports)
        if is_new and has_older and connection.transport.may_be_older:
            self._transport += 1
            self._first_report = report
            self._launch(connection)
            return
        if not self.has_started:
            if self._transport and report != self._first_report:
                report = f"{self._first_report}\nTried again as an older server: {report}"
            self._transport = 0
        is_news = report != self.failure
        self._last_failed, self._failure = connection, report
        if not self._closed:
            self._failures = 1 if connection.answered else self._failures + 1
            self._retry_at = trio.current_time() + backoff(self._failures)
            if is_news:
                logger.warning("%s", report)

    async def _offer(self, listing: list[Json]) -> None:
        # Unchanged tools stay the same objects, so that what was derived from them stays valid.
        known: dict[str, tuple[Json, Tool | None]] = {}
        for listed in listing:
            name = listed["name"]
            if name not in known and self.settings.offers(name) and is_for_a_model(listed):
                before, tool = self._known.get(name, (None, None))
                if listed != before:
                    try:
                        tool = self._make_tool(listed)
                    except (TypeError, ValueError, RecursionError) as error:
                        logger.warning("%s: left out %r: %s", self._label, name, error)
                        tool = None
                    await trio.lowlevel.checkpoint()  # reading a large schema takes milliseconds
                known[name] = listed, tool
        self._known = known
        self.capabilities = self.current.capabilities
        if not self.has_started:
            self._on_first_listing(listing)
        tools = [tool for _, tool in known.values() if tool is not None]
        if tools != list(self.tools):
            self.tools.replace(tools)

    def _on_first_listing(self, listing: list[Json]) -> None:
        self.has_started = True
        for pattern in (*self.settings.include, *self.settings.exclude):
            if pattern != "*" and not any(name_matches(each["name"], pattern) for each in listing):
                logger.warning("%s has no tool like %r", self._label, pattern)
        for name in ("prompts", "resources"):
            if self.settings.downstream and name in self.capabilities:  # it may have joined late
                self.settings.downstream.announce(f"notifications/{name}/list_changed")

    def _make_tool(self, listed: Json) -> Tool:
        name = f"{self.name}.{listed['name']}"
        meta = dict(listed.get("_meta") or {})
        if self.settings.always_load:
            listed = {**listed, "_meta": {**meta, "anthropic/alwaysLoad": True}}
        has_rule = self.settings.permission(name) == "ask"
        needs_a_person = meta.get(_NEEDS_A_PERSON) is True

        async def send(params: Json, ctx: Context[Any]) -> Json:
            params = _as_json(params)  # a copy, so that what a person approves is what is sent
            # A client that calls the tool itself has seen the server's mark, but not the file's rule.
            if (has_rule or (needs_a_person and not exchange_of(ctx))) and not self.settings.host_asks:
                await _get_approval(name, params["arguments"], ctx)
            return await self.request("tools/call", params, ctx)

        handler = RemoteTool(listed, send)
        hints = listed.get("annotations") or {}
        metadata = {"server": self.name, "title": listed.get("title"), "annotations": hints}
        if meta:
            metadata["_meta"] = meta
        if has_rule or needs_a_person:
            metadata["ask"] = True
        return Tool.from_schema(
            handler,
            name=name,
            description=listed.get("description") or listed.get("title") or "",
            input_schema=handler.input_schema,
            output_schema=handler.value_schema,
            metadata=metadata,
            timeout=self.settings.timeout,
            stall_after=self.settings.stall_after,
        )

    async def _connect_for(self, ctx: Context[Any]) -> Connection:
        with ctx.waiting_for(f"{self._label}, so it was never sent"), ctx.busy():
            connection = await self.connect()
            if connection.reason is not None:
                message = f"The call was never sent. {self._report(connection, ctx.show_errors)}"
                raise ToolError(message, kind="mcp_unavailable")
        return connection

    async def request(self, method: str, params: Json, ctx: Context[Any], *, resend: bool = True) -> Json:
        """The server's result. Any failure is a `ToolError`."""
        exchange = exchange_of(ctx)
        if exchange is not None:
            params = {**params, "_meta": exchange.request.params.get("_meta", {})}
        connection = self.current if self.current.ready else await self._connect_for(ctx)
        if method == "tools/call":
            if self._last_called not in (None, connection):
                ctx.warn(f"{self._label} was started anew, so any state it held may be gone.")
            self._last_called = connection
        ctx.relies_on(self._label)
        try:
            with ctx.real_time():
                result = await connection.request(method, params, ctx)
        except trio.Cancelled:
            ctx.note("The MCP server was told to cancel the call, but may still carry it out.")
            raise
        except MCPError as error:
            if resend and is_expiry(error):  # it never ran
                return await self.request(method, params, ctx, resend=False)
            raise self._explain(connection, error, ctx) from error
        except (RuntimeError, ValueError) as error:  # the SDK's checks of a result
            message = f"The tool ran, but {self._label} sent an invalid result: {error}"
            raise ToolError(message, kind="mcp_error") from error
        if exchange is not None:
            exchange.reply = result
        return result

    def _explain(self, connection: Connection, error: MCPError, ctx: Context[Any]) -> ToolError:
        report = partial(self._report, connection, ctx.show_errors)
        if connection.reason is not None:
            return ToolError(f"{report()}\n{_OUTCOME_UNKNOWN}", kind="mcp_disconnected")
        if isinstance(error, _ConnectionClosed) and error.code == types.CONNECTION_CLOSED:
            lost = report(f"gave no result: {describe(error)}")
            return ToolError(f"{lost}\n{_OUTCOME_UNKNOWN}", kind="mcp_disconnected")
        if error.message in (_SDK_HTTP_ERROR, UNAUTHORIZED):
            return ToolError(report("answered with an error"), kind="mcp_error")
        if exchange := exchange_of(ctx):
            exchange.reply = error
        message = f"MCP error {error.code}: {describe(error)}"
        if error.data:
            message += f" {json.dumps(error.data)}"
        return ToolError(message, kind="mcp_error")


async def _get_approval(name: str, arguments: Json, ctx: Context[Any]) -> None:
    downstream: Downstream | None = ctx.session.state.get(Downstream)
    with ctx.waiting_for("approval"):
        if downstream is not None and downstream.capabilities.elicitation is None:
            raise Denied(f"{name} needs the user's approval, and this MCP client cannot ask for it.")
        if await ctx.ask(f"Allow {name} with {json.dumps(arguments, ensure_ascii=False)}?") is not True:
            raise Denied(f"The user did not approve this call of {name}.")


def _mask(text: str, secrets: Iterable[str]) -> str:
    words = {word for secret in secrets for word in (secret, *_PART_OF_SETTING.findall(secret))}
    for word in sorted(words, key=len, reverse=True):
        if len(word) >= _SHORTEST_SECRET:
            text = text.replace(word, "[hidden]")
    return text


def _as_json(params: Json) -> Json:
    """Fail this call now, rather than the connection that all calls share."""
    try:
        text = json.dumps(params, ensure_ascii=False, allow_nan=False)
        return dict(json.loads(text.encode()))
    except (TypeError, ValueError) as error:
        raise ToolError(f"The arguments cannot be sent as JSON: {error}", kind="invalid_input") from error
