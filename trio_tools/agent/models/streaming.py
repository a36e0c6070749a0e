"""Sending a request through an SDK, and putting the pieces of its stream together."""

from __future__ import annotations

import inspect
import logging
import re
from abc import ABC, abstractmethod
from typing import Any, Protocol

from ...scopes import real_time
from ..formats import Format, Message, common, offering
from ..model import (
    BrokenReplyError,
    ContextOverflowError,
    ImageRefusedError,
    ModelError,
    ModelReply,
    ModelRequest,
    Stop,
)

logger = logging.getLogger("trio_tools.agent")

# Providers and the servers that imitate them share no error codes, so the cause is read from their words.
_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) (is )?too long|maximum (prompt|model) length"
    r"|(input|prompt) token count|input tokens exceed|model token limit|length of the messages"
    r"|request_too_large|range of input length|prompt exceeds max|tokens \+ `max_new_tokens`",
    re.IGNORECASE,
)
_IMAGE = re.compile(r"image|too much media|\bpdf\b|content must be a string", re.IGNORECASE)
_SCHEMA = re.compile(r"schema|\.parameters|function_declarations|grammar", re.IGNORECASE)
_TOO_MANY_TOOLS = re.compile(r"tools\b.{0,100}(too long|maximum (length|number))", re.IGNORECASE)
_TOOL_AT_FAULT = re.compile(r"\btools[.\[](\d+)|for function \W{1,2}([\w-]+)")

_SENT_WHOLE = ("id", "type", "role", "format")
_STREAMED = re.compile(
    r"content|refusal|arguments|partial_json|text|thinking|reasoning(_content|_text)?|summary"
)


class Collector(Protocol):
    def add(self, event: Message) -> None:
        """Take one event, and pass its text, thinking or usage to the request's callbacks."""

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
        self._refused_schemas: set[str] = set()
        self._endpoint()  # the SDK imports it on first use, which would hold up the calls then in flight

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model!r})"

    @abstractmethod
    def _parameters(self, request: ModelRequest) -> Message: ...

    @abstractmethod
    def _endpoint(self) -> Any: ...

    @abstractmethod
    def _collector(self, request: ModelRequest) -> Collector: ...

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Stream one reply. Cancellation closes the connection.

        The SDK retries a refused request by its own rules. Its error is then raised as it is, unless a
        `ModelError` says more.
        """
        collector = self._collector(request)
        with real_time():
            async with await self._open(request) as stream:
                while (event := await _next_event(stream)) is not None:
                    collector.add(common.plain(event))
        if (reply := collector.reply()) is None:
            raise BrokenReplyError("the stream ended before the reply did")
        return reply

    async def _open(self, request: ModelRequest) -> Any:
        """Send the request, and again without any tool's schema that gets it refused."""
        parameters, refused = self._parameters(request), self._refused_schemas.copy()
        while True:
            definitions = self.format.definitions(request.tools)
            by_name = {each["name"]: each for each in (d.get("function", d) for d in definitions)}
            for name in refused & by_name.keys():
                offering.move_schema_to_description(by_name[name])
            if tools := [*definitions, *self.options.get("tools", ())]:
                parameters["tools"] = tools
            try:
                stream = await self._endpoint().create(model=self.model, stream=True, **parameters)
            except Exception as error:
                if not (at_fault := _schemas_at_fault(error, by_name) - refused):
                    if cause := _explain_refusal(error, len(tools)):
                        raise cause from error
                    raise
                logger.warning("%r takes the schema of %s only as text: %s", self, sorted(at_fault), error)
                refused |= at_fault
            else:
                self._refused_schemas |= refused
                return stream


def _is_refusal(error: Exception) -> bool:
    return getattr(error, "status_code", None) in (400, 413, 422, 500)  # llama.cpp says 500 for some


def _blames_a_schema(words: str) -> bool:
    """A complaint of overflow may mention schemas too."""
    return bool(_SCHEMA.search(words) and (_TOOL_AT_FAULT.search(words) or not _OVERFLOW.search(words)))


def _schemas_at_fault(error: Exception, tools: dict[str, Message]) -> set[str]:
    words = str(error)
    if not (_is_refusal(error) and _blames_a_schema(words)):
        return set()
    if found := _TOOL_AT_FAULT.search(words):
        return {name for index, name in enumerate(tools) if str(index) == found[1] or name == found[2]}
    # llama.cpp names no tool, but it does say when a pattern is the cause.
    return {
        name for name, tool in tools.items() if "pattern" not in words.lower() or "'pattern'" in str(tool)
    }


def _explain_refusal(error: Exception, tools: int) -> ModelError | None:
    if not _is_refusal(error) or _blames_a_schema(str(error)):
        return None
    if _TOO_MANY_TOOLS.search(str(error)):
        advice = "put them behind CodeMode, or offer fewer with an MCP server's include or a session's allow"
        return ModelError(f"{tools} tools are more than the provider takes; {advice}", error)
    if getattr(error, "status_code", None) == 413:
        return ContextOverflowError("the request is too large", error)
    return fault_in_history(str(error))


def fault_in_history(words: str) -> ModelError | None:
    """The error for a provider's complaint, if a shorter history may cure it."""
    if _OVERFLOW.search(words):
        return ContextOverflowError("the history is too large for the model", words)
    return (
        ImageRefusedError("the provider refused an image or a file", words) if _IMAGE.search(words) else None
    )


async def _next_event(stream: Any) -> Any:
    try:
        return await anext(stream, None)
    except Exception as error:
        raise fault_in_history(str(error)) or BrokenReplyError("the stream broke off", error) from error


def check_ending(reason: str, ending: common.Finish, has_calls: bool = True) -> Stop:
    if not has_calls and reason.lower() in ("tool_use", "tool_calls", "function_call"):
        raise BrokenReplyError(f"the provider ended the reply with {reason!r}, but sent no call")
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
