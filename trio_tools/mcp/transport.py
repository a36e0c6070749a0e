"""What a connection asks of a transport, and the outbox that stands between the two."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import trio
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCNotification, JSONRPCRequest
from typing_extensions import Self

MAX_MESSAGE_BYTES = 64 * 2**20

Send = Callable[[SessionMessage], Awaitable[None]]


@dataclass(frozen=True)
class Wire:
    incoming: Any  # a stream of SessionMessage, in the SDK's `ReadStream` shape
    send: Send  # may block for ever


class Transport(Protocol):
    """One attempt to reach a server."""

    def open(self, lost: Callable[[str], None]) -> AbstractAsyncContextManager[Wire]:
        """Reach the server, and call `lost` with the reason if it goes away."""

    def clues(self) -> str:
        """What the server gave away outside the protocol that may explain a failure."""


class Outbox:
    """The SDK's write stream, made so that a sender never waits for the server.

    A cancelled SDK request sends its cancellation under a five-second shield, so a
    server that has stopped reading would otherwise hold every call past its deadline.
    """

    def __init__(self, on_close: Callable[[], None]) -> None:
        self._on_close = on_close
        self._waiting: OrderedDict[object, SessionMessage] = OrderedDict()
        self._filled = trio.Event()

    async def send(self, item: SessionMessage, /) -> None:
        match item.message:
            case JSONRPCRequest(id=request_id):
                self._waiting[request_id] = item
            case JSONRPCNotification(method="notifications/cancelled", params={"requestId": request_id}) if (
                request_id in self._waiting
            ):
                # Withdrawn, so that a server that wakes up does not run a call that has timed out.
                del self._waiting[request_id]
            case _:
                self._waiting[object()] = item
        self._filled.set()

    async def deliver(self, send: Send) -> NoReturn:
        while True:
            while self._waiting:
                await send(self._waiting.popitem(last=False)[1])
            self._filled = trio.Event()
            await self._filled.wait()

    async def aclose(self) -> None:
        self._on_close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()
