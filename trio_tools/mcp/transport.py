"""What a connection asks of a transport, and the inbox and outbox that stand between the two."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import trio
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCNotification, JSONRPCRequest, JSONRPCResponse
from typing_extensions import Self

from .content import mend

MAX_MESSAGE_BYTES = 64 * 2**20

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

    def open(self, lost: Callable[[str], None]) -> AbstractAsyncContextManager[Wire]:
        """Reach the server, and call `lost` with the reason if it goes away."""

    def clues(self, *, private: bool) -> str:
        """What the server gave away that may explain a failure. What is `private` may hold any secret."""

    @property
    def secrets(self) -> Iterable[str]:
        """The settings that may hold a key."""


class Inbox(trio.abc.ReceiveChannel["SessionMessage | Exception"]):
    """The SDK's read stream, with each result mended before the SDK checks it."""

    def __init__(self, incoming: Any) -> None:
        self._incoming = incoming

    async def receive(self) -> SessionMessage | Exception:
        item: SessionMessage | Exception | None = await anext(self._incoming, None)
        if item is None:
            raise trio.EndOfChannel
        if isinstance(item, SessionMessage) and isinstance(item.message, JSONRPCResponse):
            mend(item.message.result)
        return item

    async def aclose(self) -> None:
        await self._incoming.aclose()


class Outbox:
    """The SDK's write stream, made so that a sender never waits for the other end.

    A cancelled SDK request sends its cancellation under a five-second shield, so a
    server that has stopped reading would otherwise hold every call past its deadline.
    """

    def __init__(self, on_close: Callable[[], None]) -> None:
        self._on_close = on_close
        self._waiting: OrderedDict[object, SessionMessage] = OrderedDict()
        self._filled = trio.Event()

    @property
    def backlog(self) -> int:
        return len(self._waiting)

    async def send(self, item: SessionMessage, /) -> None:
        self.put(item)

    def put(self, item: SessionMessage) -> None:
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
