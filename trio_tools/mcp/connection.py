"""One life of a server: start, handshake, tool list, calls, end."""

from __future__ import annotations

import math
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from importlib.metadata import version
from itertools import count
from typing import Any, NoReturn

import httpx2
import trio
from mcp import Client, MCPError, types
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.message import SessionMessage
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import TypeAdapter

from ..runtime import Context
from ..scopes import leaves, real_time
from .calls import Calls
from .content import as_sent, mend
from .settings import Settings
from .transport import Inbox, Json, Outbox, Receive, Send, Transport

MAX_PAGES = 1_000
MAX_TOOLS = 10_000
GRACE = 2.0  # seconds for a server to exit by itself, or to hear that its HTTP session is over
_GRACE_AFTER_FAILURE = 0.25
_POLL_INTERVAL = 0.25  # for a server that wants a request repeated, with no input
_RESULT: TypeAdapter[Any] = TypeAdapter(Json)
_Request = types.Request[Json, str]
_Notification = types.Notification[Json, str]
_RELIST_INTERVAL = 0.1
_OF_ONE_HOP = ("notifications/cancelled", "notifications/subscriptions/acknowledged")
ABOUT = types.Implementation(name="trio_tools", version=version("trio_tools"))


def backoff(failures: int) -> float:
    """Seconds to wait after so many failures in a row. A single one is retried at once."""
    return 0.0 if failures < 2 else min(0.25 * 2.0 ** min(failures - 2, 16), 30.0)


def describe(error: BaseException) -> str:
    error = leaves(error)[0]
    if isinstance(error, httpx2.HTTPStatusError):  # its own text quotes the URL
        return f"HTTP {error.response.status_code} {error.response.reason_phrase}"
    if isinstance(error, MCPError):
        return describe(error.__cause__) if isinstance(error.__cause__, httpx2.HTTPError) else error.message
    return f"{type(error).__name__}: {error}".removesuffix(": ")


class Connection:
    """Used once: after `end`, the supervisor makes another."""

    def __init__(
        self,
        transport: Transport,
        settings: Settings,
        subscribed: set[str],
        on_tools: Callable[[list[Json]], Awaitable[None]],
        on_end: Callable[[Connection], None],
    ) -> None:
        self.transport = transport
        self.started = False
        self.instructions: str | None = None
        self.capabilities: Json = {}
        self.answered = False  # has answered at least one call
        self.reason: str | None = None  # why it ended, as a predicate: "exited with status 3"
        self.finished = trio.Event()
        self._settings = settings
        self._subscribed = subscribed  # the URIs of resources, which outlast the connection
        self._on_tools = on_tools
        self._on_end = on_end
        self._client: Client
        self._settled = trio.Event()  # unset while starting or in doubt
        self._stale = trio.Event()
        self._calls = Calls(settings.downstream)
        self._listening = trio.CancelScope()
        self._heard = trio.Event()  # the server has answered the latest request to listen
        self._talking = trio.CancelScope()
        self._whole = trio.CancelScope(shield=True)

    async def settle(self) -> None:
        """Wait until the server is known to be working or gone."""
        while not self._settled.is_set():
            await self._settled.wait()

    @property
    def ready(self) -> bool:
        return self._settled.is_set() and self.reason is None

    @property
    def _is_modern(self) -> bool:
        return self._client.protocol_version in MODERN_PROTOCOL_VERSIONS

    async def request(self, method: str, params: Json, ctx: Context[Any]) -> Json:
        """The server's final result, once it has had any input that it needs."""
        if method in ("resources/subscribe", "resources/unsubscribe"):
            return await self._change_subscription(method, params)
        with self._calls.track(ctx) as token:
            if self._calls.missed_roots:
                await self._calls.offer_roots(ctx, self.notify)
            params = {**params, "_meta": {**params.get("_meta", {}), "progressToken": token}}
            try:
                result = await self._send(method, params)
                while result.get("resultType") == "input_required":
                    result = await self._send(method, {**params, **await self._gather_input(result, ctx)})
            except BaseException:
                self._doubt()
                raise
        self.answered = True
        return result

    async def notify(self, method: str, params: Json) -> None:
        if self.started and self.reason is None and not self._is_modern:
            notification: Any = _Notification(method=method, params=params)
            await self._client.session.send_notification(notification)

    async def _send(self, method: str, params: Json) -> Json:
        request = _Request(method=method, params=params)
        return as_sent(await self._client.session.send_request(request, _RESULT))

    async def _gather_input(self, result: Json, ctx: Context[Any]) -> Json:
        """What to add to a request, to repeat it."""
        inputs = {}
        for key, each in (result.get("inputRequests") or {}).items():
            inputs[key] = await self._calls.answer(each["method"], each.get("params") or {}, ctx)
        if not inputs:
            await trio.sleep(_POLL_INTERVAL)
        added = {"inputResponses": inputs or None, "requestState": result.get("requestState")}
        return {key: value for key, value in added.items() if value is not None}

    async def _change_subscription(self, method: str, params: Json) -> Json:
        result = {} if self._is_modern else await self._send(method, params)
        if method == "resources/subscribe":
            self._subscribed.add(params["uri"])
        else:
            self._subscribed.discard(params["uri"])
        if self._is_modern:
            if self._heard.is_set():
                self._heard = trio.Event()
            self._listening.cancel()
            await self._heard.wait()
        return result

    def end(self, reason: str, *, grace: float = _GRACE_AFTER_FAILURE) -> None:
        """Fail the calls in flight and release the server. The first reason given is kept."""
        if self.reason is None:
            self.reason = reason
            self._settled.set()
            self._talking.cancel()
            self._whole.deadline = trio.current_time() + grace
            self._on_end(self)

    async def run(self) -> None:
        """Serve until `end` is called. Cancellation does not reach this."""
        try:
            with self._whole, ExitStack() as teardown:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._limit_startup)
                    # Behind the gateway, this process has what the client would have given the server.
                    inherited = os.environ if self._settings.downstream else {}
                    async with self.transport.open(self.end, inherited) as (receive, send):
                        try:
                            with self._talking:
                                await self._talk(receive, send)
                        except Exception as error:
                            self._fail(error)
                        finally:
                            teardown.enter_context(real_time())
        except Exception as error:
            self._fail(error)
        finally:
            self.finished.set()

    def _fail(self, error: Exception) -> None:
        self.end(f"{'failed' if self.started else 'did not start'}: {describe(error)}")

    async def _limit_startup(self) -> None:
        with real_time(), trio.move_on_after(self._settings.startup_timeout):
            await self._settled.wait()
            return
        self.end(f"did not start within {self._settings.startup_timeout:g} s")

    async def _talk(self, receive: Receive, send: Send) -> None:
        outbox = Outbox(on_close=self._on_session_closed)
        self._client = Client(
            nullcontext((Inbox(partial(self._next_for_sdk, receive)), outbox)),
            mode="legacy" if self.transport.handshake_first else "auto",
            client_info=ABOUT,
            cache=None,
            **self._calls.client_options(),
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(outbox.deliver, send)
            async with self._client, trio.open_nursery() as listening:
                self.capabilities = self._client.server_capabilities.model_dump(exclude_none=True)
                if self._is_modern:
                    listening.start_soon(self._keep_listening)
                    with trio.move_on_after(self._settings.probe_timeout):
                        await self._heard.wait()
                await self._read_tools()
                if not self._is_modern:
                    await self._repeat_standing_requests()
                self.instructions = self._client.instructions
                self.started = True
                self._settled.set()
                await self._review_when_stale()

    def _on_session_closed(self) -> None:
        # While starting, the handshake's own error says more.
        if self.started:
            self.end("closed the connection")

    async def _next_for_sdk(self, receive: Receive) -> SessionMessage | Exception:
        """Notifications are heard here. The SDK would hear each in a task of its own, and so in any order."""
        downstream = self._settings.downstream
        while True:
            item = await receive()
            match getattr(item, "message", None):
                case types.JSONRPCResponse(result=result):
                    mend(result)
                case types.JSONRPCNotification(method="notifications/progress", params=report):
                    self._calls.report_progress(report or {})
                    continue
                case types.JSONRPCNotification(method="notifications/tools/list_changed"):
                    self._stale.set()
                case types.JSONRPCNotification(method=method, params=params) if method not in _OF_ONE_HOP:
                    if downstream and downstream.gets_originals:
                        downstream.announce(method, params)
            return item

    async def _repeat_standing_requests(self) -> None:
        """What the client asked for before this connection was there to hear it."""
        requests = [("resources/subscribe", {"uri": uri}) for uri in self._subscribed]
        downstream = self._settings.downstream
        if downstream and downstream.log_level and "logging" in self.capabilities:
            requests.append(("logging/setLevel", {"level": downstream.log_level}))
        with trio.move_on_after(self._settings.probe_timeout):
            for method, params in requests:
                with suppress(MCPError):
                    await self._send(method, params)

    async def _keep_listening(self) -> NoReturn:
        """Since protocol 2026-07-28, only a client that asks is told of changes."""
        lists = ("tools", "prompts", "resources") if self._settings.downstream else ("tools",)
        changing = [name for name in lists if self.capabilities.get(name, {}).get("list_changed")]
        wanted: Json = {f"{name}_list_changed": True for name in changing}
        failures = 1
        while True:
            with trio.CancelScope() as self._listening:  # cancelled when the subscriptions change
                uris = list(self._subscribed)
                is_worth_it = bool(wanted or uris)
                if is_worth_it:
                    with suppress(MCPError, SubscriptionLost):
                        async with self._client.listen(**wanted, resource_subscriptions=uris) as changes:
                            is_worth_it = bool(changes.honored.model_dump(exclude_none=True))
                            if self.started:  # changes made while nobody listened are not replayed
                                self._stale.set()
                            self._heard.set()
                            failures = 1
                            async for _ in changes:
                                pass  # `_next_for_sdk` is told too
                self._heard.set()
                failures += 1
                await trio.sleep(backoff(failures) if is_worth_it else math.inf)

    async def _read_tools(self) -> None:
        await self._on_tools(await _list_tools(self._client))

    def _doubt(self) -> None:
        """A call went unanswered: send no other until the server shows that it still works."""
        if self.ready:
            self._settled = trio.Event()
            self._stale.set()

    async def _review_when_stale(self) -> NoReturn:
        while True:
            await self._stale.wait()
            self._stale = trio.Event()
            settled = self._settled
            with real_time():
                await self._review()
            settled.set()
            if self._stale.is_set():  # or a server that announces a change with each listing would spin us
                await trio.sleep(_RELIST_INTERVAL)

    async def _review(self) -> None:
        """Read the tool list again. That is also the one test of life that every server understands."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._end_if_silent)
            for failures in count(1):
                try:
                    await self._read_tools()
                    break
                except Exception as error:
                    if self._calls.idle.is_set():  # calls in flight may yet be answered
                        self._fail(error)
                with trio.move_on_after(backoff(failures)):
                    await self._calls.idle.wait()
            nursery.cancel_scope.cancel()

    async def _end_if_silent(self) -> NoReturn:
        # A server that does one thing at a time is rightly silent while it has a call to work on.
        while True:
            idle = self._calls.idle
            await idle.wait()
            await trio.sleep(self._settings.probe_timeout)
            if self._calls.idle is idle:
                self.end(f"gave no answer for {self._settings.probe_timeout:g} s")


async def _list_tools(client: Client) -> list[Json]:
    tools: list[Json] = []
    cursor = None
    for _ in range(MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and client.server_capabilities.tools is None:
                return []
            raise
        tools += [as_sent(each.meta or {}) for each in page.tools]
        if len(tools) > MAX_TOOLS:
            raise ValueError(f"it lists more than {MAX_TOOLS} tools")
        # Some servers end a list with an empty cursor, and answer that cursor with the same page.
        if page.next_cursor in (None, cursor):
            return tools
        cursor = page.next_cursor
    raise ValueError(f"its tool list has more than {MAX_PAGES} pages")
