"""Sending a request through an SDK, and putting the pieces of its stream together."""

from __future__ import annotations

import inspect
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from ...scopes import real_time
from ..formats import Format, Message, common, offering
from ..model import BrokenReplyError, ModelReply, ModelRequest, Stop
from . import failures

logger = logging.getLogger("trio_tools.agent")

_SENT_WHOLE = ("id", "type", "role", "format")
_STREAMED = re.compile(
    r"content|refusal|arguments|partial_json|text|thinking|reasoning(_content|_text)?|summary"
)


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
    async def _read(self, events: AsyncIterator[Message], request: ModelRequest) -> ModelReply | None:
        """Pass text, thinking and usage to the request's callbacks. `None` if the stream ends too soon.

        The SDKs' own accumulators pass half a call's arguments off as whole, and parse them again at every
        piece, in quadratic time.
        """

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Stream one reply. Cancellation closes the connection.

        The SDK retries a refused request by its own rules. Its error is then raised as it is, unless a
        `ModelError` says more.
        """
        with real_time():
            async with await self._open(request) as stream, aclosing(_events(stream)) as events:
                reply = await self._read(events, request)
        if reply is None:
            raise BrokenReplyError("the stream ended before the reply did")
        return reply

    async def _open(self, request: ModelRequest) -> Any:
        """Send the request, and again without any tool's schema that gets it refused."""
        parameters = self._parameters(request)
        refused: set[str] = request.notes.get(self, set())
        while True:
            definitions = self.format.definitions(request.tools)
            by_name = {each["name"]: each for each in (d.get("function", d) for d in definitions)}
            for name in refused & by_name.keys():
                offering.move_schema_to_description(by_name[name])
            tools = [*definitions, *self.options.get("tools", ())]
            if tools:
                parameters["tools"] = tools
            try:
                stream = await self._endpoint().create(model=self.model, stream=True, **parameters)
            except Exception as error:
                at_fault = failures.schemas_at_fault(error, by_name) - refused
                if not at_fault:
                    if cause := failures.request_error(error, len(tools)):
                        raise cause from error
                    raise
                logger.warning("%r takes the schema of %s only as text: %s", self, sorted(at_fault), error)
                refused = refused | at_fault
            else:
                request.notes[self] = refused
                return stream


async def _events(stream: Any) -> AsyncGenerator[Message]:
    try:
        while (event := await anext(stream, None)) is not None:
            yield common.plain(event)
    except Exception as error:
        raise failures.stream_error(error) from error


def check_ending(reason: str, has_calls: bool = True) -> Stop:
    if not has_calls and reason.lower() in common.ANNOUNCE_CALLS:
        raise BrokenReplyError(f"the provider ended the reply with {reason!r}, but sent no call")
    ending = common.ending(reason)
    if ending == "broken":
        raise BrokenReplyError(f"the provider ended the reply with {reason[:80]!r}")
    return ending


class Pieces(list[str]):
    """The text of one field, as it has arrived."""


def merge(whole: Message, delta: Message) -> None:
    """Add a delta to what has arrived: text and lists grow, and anything else is replaced."""
    for key, piece in delta.items():
        if isinstance(piece, str) and key in _SENT_WHOLE:
            whole[key] = piece or whole.get(key)
        elif isinstance(piece, str):
            whole.setdefault(key, Pieces()).append(piece)
        elif isinstance(piece, dict):
            merge(whole.setdefault(key, {}), piece)
        elif isinstance(piece, list):
            _extend(whole.setdefault(key, []), piece)
        elif piece is not None:
            whole[key] = piece


def _extend(entries: list[Any], pieces: list[Any]) -> None:
    """A piece with an index continues the entry before it, if it is of the same one."""
    for piece in pieces:
        if not (isinstance(piece, dict) and "index" in piece):
            entries.append(piece)
            continue
        identity = common.without_nulls({key: piece.get(key) for key in ("index", "type", "id")})
        if not (entries and identity.items() <= entries[-1].items()):
            entries.append({})
        merge(entries[-1], piece)


def finish(value: Any, key: str = "") -> Any:
    """What `merge` has built, as plain data."""
    if isinstance(value, Pieces):
        # Some servers repeat a field, such as a name or a channel, whole in every delta.
        repeated = not _STREAMED.fullmatch(key) and len(set(value) - {""}) == 1
        return common.valid_unicode(max(value) if repeated else "".join(value))
    if isinstance(value, dict):
        return {name: finish(each, name) for name, each in value.items()}
    return [finish(each) for each in value] if isinstance(value, list) else value
