"""What `run_agent` needs of a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from ..tools import Tool
from .formats import Format, Message

Stop = Literal["end", "paused", "truncated", "refused"]


class BrokenReplyError(Exception):
    """A reply began but did not finish. None of its calls has run, so asking again is safe."""


@dataclass(frozen=True)
class Usage:
    """Tokens used. `input_tokens` includes those read from or written to a cache."""

    input_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens)


@dataclass(frozen=True)
class ModelRequest:
    messages: Sequence[Message]
    """The repaired history, in the model's format."""
    tools: Sequence[Tool]
    system: str | None
    on_text: Callable[[str], None]
    """To be called with each piece of the reply's text as it arrives. It never raises."""


@dataclass(frozen=True)
class ModelReply:
    body: Any
    """The provider's whole reply, in any shape that the format's `reply_messages` takes."""
    stop: Stop = "end"
    """Why it ended, calls aside. After "paused" the model is asked to go on."""
    usage: Usage = Usage()


class Model(Protocol):
    @property
    def format(self) -> Format: ...

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Return one whole reply. Cancellation must abandon the request and release its connection."""
        ...
