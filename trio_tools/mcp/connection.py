"""One life of a server: start, handshake, tool list, calls, end."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count
from typing import Any, NoReturn

import httpx2
import trio
from mcp import Client, MCPError, types
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.dispatcher import ProgressFnT

from ..scopes import leaves, real_time
from .transport import Inbox, Outbox, Transport, Wire

MAX_PAGES = 1_000
MAX_TOOLS = 10_000
FAREWELL = 2.0  # seconds for a server to exit by itself, or to hear that its HTTP session is over
_CURT_FAREWELL = 0.25  # the same after a failure
_RELIST_INTERVAL = 0.1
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


@dataclass(frozen=True)
class Patience:
    startup: float
    probe: float


class Connection:
    """Used once: after `end`, the supervisor makes another."""

    def __init__(
        self,
        transport: Transport,
        patience: Patience,
        on_tools: Callable[[list[types.Tool]], Awaitable[None]],
        on_end: Callable[[Connection], None],
    ) -> None:
        self.transport = transport
        self.started = False
        self.fallback: Connection | None = None  # the attempt in an older way that took its place
        self.instructions: str | None = None
        self.answered = False  # has answered at least one call
        self.reason: str | None = None  # why it ended, as a predicate: "exited with status 3"
        self.finished = trio.Event()
        self._patience = patience
        self._on_tools = on_tools
        self._on_end = on_end
        self._client: Client
        self._settled = trio.Event()  # unset while starting or in doubt
        self._stale = trio.Event()
        self._calls = 0
        self._idle = trio.Event()
        self._idle.set()
        self._talking = trio.CancelScope()
        self._whole = trio.CancelScope(shield=True)

    async def usable(self) -> bool:
        """Wait until the server is known to be working or gone, and say which."""
        while not self._settled.is_set():
            await self._settled.wait()
        return self.reason is None

    @property
    def ready(self) -> bool:
        return self._settled.is_set() and self.reason is None

    async def call(self, name: str, arguments: dict[str, Any], progress: ProgressFnT) -> types.CallToolResult:
        if not self._calls:
            self._idle = trio.Event()
        self._calls += 1
        try:
            result = await self._client.call_tool(name, arguments, progress_callback=progress)
        except BaseException:
            self._doubt()
            raise
        finally:
            self._calls -= 1
            if not self._calls:
                self._idle.set()
        self.answered = True
        return result

    def end(self, reason: str, *, farewell: float = _CURT_FAREWELL) -> None:
        """Fail the calls in flight and release the server. The first reason given is kept."""
        if self.reason is None:
            self.reason = reason
            self._settled.set()
            self._talking.cancel()
            self._whole.deadline = trio.current_time() + farewell
            self._on_end(self)

    async def run(self) -> None:
        """Serve until `end` is called. Cancellation does not reach this."""
        try:
            with self._whole, ExitStack() as teardown:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._limit_startup)
                    async with self.transport.open(self.end) as wire:
                        try:
                            with self._talking:
                                await self._talk(wire)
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
        try:
            with real_time(), trio.fail_after(self._patience.startup):
                await self._settled.wait()
        except trio.TooSlowError:
            self.end(f"did not start within {self._patience.startup:g} s")

    async def _talk(self, wire: Wire) -> NoReturn:
        outbox = Outbox(on_close=self._on_session_closed)

        @asynccontextmanager
        async def streams() -> AsyncIterator[tuple[Any, Outbox]]:
            yield Inbox(wire.incoming), outbox

        self._client = Client(
            streams(),
            mode="legacy" if self.transport.handshake_first else "auto",
            message_handler=self._hear,
            client_info=ABOUT,
            cache=None,
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(outbox.deliver, wire.send)
            async with self._client, trio.open_nursery() as listening:
                await self._subscribe(listening)
                await self._read_tools()
                self.instructions = self._client.instructions
                self.started = True
                self._settled.set()
                await self._review_when_stale()
        raise AssertionError("unreachable")

    def _on_session_closed(self) -> None:
        # While starting, the handshake's own error says more.
        if self.started:
            self.end("closed the connection")

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._stale.set()

    async def _subscribe(self, nursery: trio.Nursery) -> None:
        tools = self._client.server_capabilities.tools
        if tools and tools.list_changed:
            tried = trio.Event()
            nursery.start_soon(self._keep_listening, tried)
            with trio.move_on_after(self._patience.probe):
                await tried.wait()

    async def _keep_listening(self, tried: trio.Event) -> None:
        """Since protocol 2026-07-28, only a client that asks is told of changes."""
        failures = 1
        try:
            while True:
                with suppress(MCPError, SubscriptionLost):
                    async with self._client.listen(tools_list_changed=True) as changes:
                        if not changes.honored.tools_list_changed:
                            return
                        if self.started:  # changes made while nobody listened are not replayed
                            self._stale.set()
                        tried.set()
                        failures = 1
                        async for _ in changes:
                            pass  # `_hear` is told too
                tried.set()
                failures += 1
                await trio.sleep(backoff(failures))
        except ListenNotSupportedError:
            pass
        finally:
            tried.set()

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
                    if not self._calls:  # calls in flight may yet be answered
                        self._fail(error)
                with trio.move_on_after(backoff(failures)):
                    await self._idle.wait()
            nursery.cancel_scope.cancel()

    async def _end_if_silent(self) -> NoReturn:
        # A server that does one thing at a time is rightly silent while it has a call to work on.
        while True:
            idle = self._idle
            await idle.wait()
            await trio.sleep(self._patience.probe)
            if self._idle is idle:
                self.end(f"gave no answer for {self._patience.probe:g} s")


async def _list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(MAX_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and client.server_capabilities.tools is None:
                return []
            raise
        tools += page.tools
        if len(tools) > MAX_TOOLS:
            raise ValueError(f"it lists more than {MAX_TOOLS} tools")
        # Some servers end a list with an empty cursor, and answer that cursor with the same page.
        if page.next_cursor in (None, cursor):
            return tools
        cursor = page.next_cursor
    raise ValueError(f"its tool list has more than {MAX_PAGES} pages")
