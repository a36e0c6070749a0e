"""What a connection asks of a transport, and the inbox and outbox that stand between the two."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import trio
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCMessage, JSONRPCNotification, JSONRPCRequest
from typing_extensions import Self

MAX_MESSAGE_BYTES = 64 * 2**20
_FULL, _FLOODED = 32, 1_000  # unsent messages

Json = dict[str, Any]
Send = Callable[[SessionMessage], Awaitable[None]]


@dataclass(frozen=True)
class Wire:
    incoming: Any  # a stream of SessionMessage, in the SDK's `ReadStream` shape
    send: Send  # may block for ever


class Transport(Protocol):
    """One attempt to reach a server, in one way."""

    handshake_first: bool
    """Open with `initialize`, without first asking whether the server knows a newer protocol."""

    @property
    def may_be_older(self) -> bool:
        """Whether a failure to start looks like that of a server which wants an older way."""

    def open(
        self, lost: Callable[[str], None], inherited: Mapping[str, str]
    ) -> AbstractAsyncContextManager[Wire]:
        """Reach the server, and call `lost` with the reason if it goes away. A process gets `inherited`."""

    def clues(self, *, private: bool) -> str:
        """What the server gave away that may explain a failure. What is `private` may hold any secret."""

    @property
    def secrets(self) -> Iterable[str]:
        """The settings that may hold a key."""


class Inbox(trio.abc.ReceiveChannel["SessionMessage | Exception"]):
    """The SDK's read stream. `inspect` sees each message first, and says whether the SDK gets it."""

    def __init__(self, incoming: Any, inspect: Callable[[JSONRPCMessage], bool]) -> None:
        self._incoming: trio.abc.ReceiveChannel[SessionMessage | Exception] = incoming
        self._inspect = inspect

    async def receive(self) -> SessionMessage | Exception:
        async for item in self._incoming:
            if isinstance(item, Exception) or self._inspect(item.message):
                return item
        raise trio.EndOfChannel

    async def aclose(self) -> None:
        await self._incoming.aclose()


class Outbox:
    """The SDK's write stream, made so that a sender never waits for the other end.

    A cancelled SDK request sends its cancellation under a five-second shield, so a
    server that has stopped reading would otherwise hold every call past its deadline.
    """

    def __init__(self, on_close: Callable[[], None] = lambda: None) -> None:
        self._on_close = on_close
        self._waiting: OrderedDict[object, SessionMessage] = OrderedDict()
        self._filled = trio.Event()
        self._emptied = trio.Event()

    @property
    def is_flooded(self) -> bool:
        return len(self._waiting) > _FLOODED

    async def wait_for_room(self) -> None:
        while len(self._waiting) > _FULL:
            await self._emptied.wait()

    async def send(self, item: SessionMessage, /) -> None:
        self.put(item)

    def put(self, item: SessionMessage, key: str | None = None) -> None:
        """It replaces an unsent message with the same `key`."""
        match item.message:
            case JSONRPCRequest(id=request_id):
                self._waiting[request_id] = item
            case JSONRPCNotification(method="notifications/cancelled", params={"requestId": request_id}) if (
                request_id in self._waiting
            ):
                # Withdrawn, so that a server that wakes up does not run a call that has timed out.
                del self._waiting[request_id]
            case _:
                self._waiting[key or object()] = item
        self._filled.set()

    async def deliver(self, send: Send) -> NoReturn:
        while True:
            while self._waiting:
                await send(self._waiting.popitem(last=False)[1])
            self._emptied.set()
            self._emptied = trio.Event()
            self._filled = trio.Event()
            await self._filled.wait()

    async def aclose(self) -> None:
        self._on_close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
