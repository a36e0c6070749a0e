"""Reading an SDK's stream and putting its pieces together."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from io import StringIO
from typing import Any, Protocol

from ...scopes import real_time
from ..formats import Format, Message, common
from ..model import BrokenReplyError, ModelReply, ModelRequest

_SENT_WHOLE = ("id", "type", "role", "name", "format")


class Collector(Protocol):
    def add(self, event: Message) -> str | None:
        """Take one event, and return the reply text in it."""

    def reply(self) -> ModelReply | None:
        """The reply, if the stream reached its end."""


class StreamingModel(ABC):
    format: Format
    _history_key = "messages"

    def __init__(self, client: Any, model: str, **options: Any) -> None:
        if not inspect.iscoroutinefunction(getattr(client, "close", None)):
            raise TypeError(f"{type(self).__name__} needs an async SDK client, not {type(client).__name__}")
        if reserved := options.keys() & {self._history_key, "stream"}:
            raise TypeError(f"{type(self).__name__} sets {min(reserved)!r} itself")
        self.client = client
        self.model = model
        self.options = options
        self._endpoint()  # the SDK imports it on first use, which would hold up the calls then in flight

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    @abstractmethod
    def _parameters(self, request: ModelRequest) -> Message: ...

    @abstractmethod
    def _endpoint(self) -> Any: ...

    @abstractmethod
    def _collector(self) -> Collector: ...

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Stream one reply. Cancellation closes the connection.

        The SDK retries a refused request by its own rules, then raises its own error.
        A stream that breaks off raises `BrokenReplyError`.
        """
        parameters = self._parameters(request)
        if tools := [*self.format.definitions(request.tools), *self.options.get("tools", ())]:
            parameters["tools"] = tools
        collector = self._collector()
        with real_time():
            async with await self._endpoint().create(model=self.model, stream=True, **parameters) as stream:
                await _read(stream, collector, request.on_text)
        if (reply := collector.reply()) is None:
            raise BrokenReplyError("the stream ended before the reply did")
        return reply


async def _read(stream: Any, collector: Collector, on_text: Callable[[str], None]) -> None:
    while True:
        try:
            event = await anext(stream, None)
        except Exception as error:
            raise BrokenReplyError(f"the stream broke off: {error}") from error
        if event is None:
            return
        if text := collector.add(common.plain(event)):
            on_text(text)


def merge(whole: Message, delta: Message) -> None:
    """Add a delta to what has arrived: text and lists grow, and anything else is replaced."""
    for key, piece in delta.items():
        if isinstance(piece, str) and key in _SENT_WHOLE:
            whole[key] = piece or whole.get(key)
        elif isinstance(piece, str):
            if key not in whole:
                whole[key] = StringIO()
            whole[key].write(piece)
        elif isinstance(piece, dict):
            merge(whole.setdefault(key, {}), piece)
        elif isinstance(piece, list):
            whole.setdefault(key, []).extend(piece)
        elif piece is not None:
            whole[key] = piece


def finish(whole: Message) -> Message:
    """What `merge` has built, as plain data."""
    return {key: _finish_value(value) for key, value in whole.items()}


def _finish_value(value: Any) -> Any:
    if isinstance(value, StringIO):
        return common.valid_unicode(value.getvalue())
    return finish(value) if isinstance(value, dict) else value
