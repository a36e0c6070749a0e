"""What `run_agent` needs of a model."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from ..tools import Tool
from .formats import Format, Message

Stop = Literal["end", "paused", "truncated", "refused"]


class ModelError(Exception):
    """A request gave no reply that can be used, and none of its calls has run.

    `summary` goes into `AgentResult.error`, which a parent agent reads. The provider's own words may hold
    a key or an address, so they belong in `detail`.
    """

    def __init__(self, summary: object = "", detail: object = "") -> None:
        super().__init__(f"{summary}: {detail}" if detail else summary)
        self.summary = str(summary)


class BrokenReplyError(ModelError):
    """A reply began but did not end well. `run_agent` asks again."""


class OverloadedError(BrokenReplyError):
    """The provider cannot serve the request just now. `run_agent` asks again for about a minute."""


class StaleThinkingError(ModelError):
    """The provider refused thinking in the history. `run_agent` drops all thinking and asks again."""


class ContextOverflowError(ModelError):
    """The history is too large for the model. `run_agent` shortens it and asks again."""


class ImageRefusedError(ModelError):
    """The provider refused an image or a file. `run_agent` leaves out the older half and asks again."""


@dataclass(frozen=True)
class Usage:
    """Tokens used. The last three counts are parts of the first two."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def fresh_tokens(self) -> int:
        """The input that was neither read from a cache nor written to one."""
        return self.input_tokens - self.cache_read_tokens - self.cache_write_tokens

    def __add__(self, other: Usage) -> Usage:
        return Usage(*map(operator.add, vars(self).values(), vars(other).values()))


NO_USAGE = Usage()


def _ignore(news: object) -> None:
    """The callback of a request that nobody watches."""


@dataclass(frozen=True)
class ModelRequest:
    """What a model is asked. It may change only `notes`. The callbacks never raise."""

    messages: Sequence[Message]
    """The repaired history, in the model's format."""
    tools: Sequence[Tool]
    system: str | None
    on_text: Callable[[str], None] = _ignore
    """To be called with each piece of the reply's text as it arrives."""
    on_thinking: Callable[[str], None] = _ignore
    on_usage: Callable[[Usage], None] = _ignore
    """To be called with this request's usage so far, which then counts even if the reply never ends."""
    state: Mapping[str, Any] = field(default_factory=dict)
    """The `state` of this conversation's last reply."""
    notes: dict[Any, Any] = field(default_factory=dict)
    """For the model to write in. All the requests of one run share it."""


@dataclass(frozen=True)
class ModelReply:
    """One whole reply."""

    body: Any
    """The provider's reply, in any shape that the format's `reply_messages` takes."""
    stop: Stop = "end"
    """Why it ended, calls aside. After "paused" the model is asked to go on."""
    usage: Usage = NO_USAGE
    state: Mapping[str, Any] = field(default_factory=dict)
    """JSON data that the next request needs and that no message holds, such as a container's id."""


class Model(Protocol):
    """A model that speaks one `format`. It may serve many sessions at once."""

    @property
    def format(self) -> Format:
        """How its provider spells messages."""

    async def respond(self, request: ModelRequest) -> ModelReply:
        """Return one whole reply. Cancellation must abandon the request and release its connection."""
        ...
