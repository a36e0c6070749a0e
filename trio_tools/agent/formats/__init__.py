"""Provider formats. Each is a module of plain functions, which `Format` describes."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol

from ...results import Result
from ...tools import Call, Tool
from . import anthropic_messages, common, openai_chat, openai_responses
from .common import Message
from .pairing import Seen

__all__ = ["Format", "Message", "Seen", "anthropic_messages", "openai_chat", "openai_responses", "repair"]

_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "server_tool_use", "image", "document")
_RESPONSES_PARTS = ("input_text", "input_image", "input_file", "output_text")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class Format(Protocol):
    """How one provider spells tools, calls and results."""

    NAME: str

    def definitions(self, tools: Iterable[Tool]) -> list[Message]:
        """The request's `tools`."""

    def reply_messages(self, reply: Any) -> list[Message]:
        """The reply as it goes into the history."""

    def calls(self, reply: Any, tools: Iterable[Tool]) -> list[Call]:
        """The reply's calls. `tools` are those that the request offered."""

    def calls_in(self, messages: Iterable[Message], tools: Iterable[Tool]) -> list[Call]:
        """Like `calls`, from what `reply_messages` has made."""

    def result_messages(self, results: Iterable[Result], tools: Iterable[Tool] = ()) -> list[Message]:
        """The messages that answer a reply's calls."""

    def repair(self, messages: Iterable[Any], seen: Seen | None = None) -> list[Message]:
        """A copy of the history that the provider accepts."""


FORMATS: dict[str, Format] = {
    anthropic_messages.NAME: anthropic_messages,
    openai_chat.NAME: openai_chat,
    openai_responses.NAME: openai_responses,
}


def repair(messages: Iterable[Any]) -> list[Message]:
    """Return a copy of a history, in any of the three formats, that its provider accepts.

    Every call ends up with a unique id and exactly one result, right after it. A call with no result
    gets one that says so; a result with no call gets a call; half-streamed calls are closed; empty
    messages and reasoning that leads nowhere are dropped. No real result is lost, and repairing
    twice changes nothing.

    The format is told from the messages. If you know it, call that format's own `repair`.
    """
    history = common.copy_history(messages)
    formats = {format for message in history if (format := _format_of(message))}
    if len(formats) > 1:
        names = " and ".join(sorted(format.NAME for format in formats))
        raise ValueError(f"the history mixes the formats {names}")
    return (formats.pop() if formats else _plainest_format(history)).repair(history)


def check_format(history: Iterable[Message], format: Format) -> None:
    """Refuse another provider's messages, which would fail this request and every later one."""
    if format not in FORMATS.values():
        return
    for index, message in enumerate(history):
        if problem := _why_unknown(message, format):
            raise ValueError(f"message {index} is not in the {format.NAME} format: {problem}")
        found = _format_of(message)
        if found is None and format is openai_responses and "text" in _part_types(message):
            raise ValueError(
                f"message {index} has a part of type 'text', where {format.NAME} has 'input_text'"
            )
        if found not in (None, format):
            raise ValueError(
                f"message {index} is in the {found.NAME} format, but the model uses {format.NAME}"
            )


def _part_types(message: Message) -> list[str | None]:
    content = None if message.get("role") == "tool" else message.get("content")  # That may be a raw value.
    return [part.get("type") for part in content] if isinstance(content, list) else []


def _why_unknown(message: Message, format: Format) -> str | None:
    """For the formats that we do not speak, such as Gemini's. `repair` would drop their messages as empty."""
    role = message.get("role")
    if role is None and "type" in message and not isinstance(message.get("content"), str):
        return None  # one of Responses' items
    if role not in _ROLES or (role == "developer" and format is anthropic_messages):
        return f"its role is {role!r}"
    if "parts" in message and "content" not in message:
        return "it has 'parts' in place of 'content'"
    return "a part of it has no type" if None in _part_types(message) else None


def _format_of(message: Message) -> Format | None:
    kinds = _part_types(message)
    if message.get("type", "message") != "message" or any(kind in _RESPONSES_PARTS for kind in kinds):
        return openai_responses
    if message.get("role") == "tool" or "tool_calls" in message or "image_url" in kinds or "file" in kinds:
        return openai_chat
    # Some Chat servers have thinking parts too, but only Anthropic signs them.
    signed = "thinking" in kinds and any("signature" in part for part in message["content"])
    return anthropic_messages if signed or any(kind in _ANTHROPIC_BLOCKS for kind in kinds) else None


def _plainest_format(history: list[Message]) -> Format:
    """For a history of text alone: the strictest rules, unless it has what only OpenAI takes."""
    plain = all(m.keys() <= {"role", "content"} and m.get("role") in ("user", "assistant") for m in history)
    return anthropic_messages if plain else openai_chat
