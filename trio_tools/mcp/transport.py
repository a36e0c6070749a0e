"""What a connection asks of a transport, and the inbox and outbox that stand between the two."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, NoReturn, Protocol

import trio
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCNotification, JSONRPCRequest

MAX_MESSAGE_BYTES = 64 * 2**20
_FULL, _FLOODED = 32, 1_000  # unsent messages

Json = dict[str, Any]
Receive = Callable[[], Awaitable[SessionMessage | Exception]]  # raises `trio.EndOfChannel` at the end
Send = Callable[[SessionMessage], Awaitable[None]]  # may block for ever
Wire = tuple[Receive, Send]


class Transport(Protocol):
    """One attempt to reach a server, in one version of the protocol."""

    handshake_first: bool
    """Open with `initialize`, without first asking whether the server knows a newer protocol."""
    secrets: list[str]
    """The settings that may hold a key."""

    @property
    def may_be_older(self) -> bool:
        """Whether a failure to start looks like that of a server which wants an older transport."""

    def open(
        self, lost: Callable[[str], None], inherited: Mapping[str, str]
    ) -> AbstractAsyncContextManager[Wire]:
        """Reach the server, and call `lost` with the reason if it goes away. A process gets `inherited`."""

    def diagnostics(self, *, private: bool) -> str:
        """What the server gave away that may explain a failure. What is `private` may hold any secret."""


class Inbox(trio.abc.ReceiveChannel[Any]):
    """The SDK's read stream, made of a function."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive

    async def receive(self) -> SessionMessage | Exception:
        return await self._receive()

    async def aclose(self) -> None:
        pass


class Outbox(trio.abc.SendChannel[SessionMessage]):
    """The SDK's write stream, made so that a sender never waits for the other end.

    A cancelled SDK request sends its cancellation under a five-second shield, so a
    server that has stopped reading would otherwise hold every call past its deadline.
    """

    def __init__(self, on_close: Callable[[], None] = lambda: None) -> None:
        self._on_close = on_close
        self._waiting: OrderedDict[object, SessionMessage] = OrderedDict()
        self._filled = trio.lowlevel.ParkingLot()
        self._emptied = trio.lowlevel.ParkingLot()

    @property
    def is_flooded(self) -> bool:
        return len(self._waiting) > _FLOODED

    async def wait_for_room(self) -> None:
        while len(self._waiting) > _FULL:
            await self._emptied.park()

    async def send(self, value: SessionMessage) -> None:
        self.put(value)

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
        self._filled.unpark()

    async def deliver(self, send: Send) -> NoReturn:
        while True:
            while self._waiting:
                await send(self._waiting.popitem(last=False)[1])
            self._emptied.unpark_all()
            await self._filled.park()

    async def aclose(self) -> None:
        self._on_close()
