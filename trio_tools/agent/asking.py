"""Getting one usable reply from a model: the retries, and the shortening of a history that is refused."""

from __future__ import annotations

import inspect
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import trio

from ..tools import Call, Tool
from .conversation import Conversation
from .formats import Message, common
from .model import (
    NO_USAGE,
    BrokenReplyError,
    ContextOverflowError,
    ImageRefusedError,
    Model,
    ModelReply,
    ModelRequest,
    OverloadedError,
    StaleThinkingError,
    Usage,
)
from .shortening import drop_stale_thinking, shorten, without_older_images, without_thinking

logger = logging.getLogger("trio_tools.agent")

Callback = Callable[..., None]

_OVERLOAD_SECONDS = 60
_FIRST_DELAY = 0.5
_LONGEST_DELAY = 16
_AFTER_EMPTY = {
    "role": "user",
    "content": "[Your reply was empty. Go on with the work, or give your answer.]",
}


class _EmptyReplyError(BrokenReplyError):
    pass


def guarded(name: str, callback: Callable[..., object] | None) -> Callback:
    """The host's callback, if it gave one, as a function that never raises."""
    if callback is not None and (not callable(callback) or inspect.iscoroutinefunction(callback)):
        raise TypeError(f"{name} must be a sync function, not {callback!r}")

    def notify(*arguments: object) -> None:
        try:
            if callback is not None:
                callback(*arguments)
        except Exception:
            logger.exception("The callback %r failed", callback)

    return notify


@dataclass
class Asker:
    model: Model
    conversation: Conversation
    system: str | None
    retries: int
    on_text: Callback
    on_thinking: Callback
    on_retry: Callback
    on_usage: Callback

    streamed: list[str] = field(default_factory=list)
    """The text of a reply that has not ended."""
    last_failure: BrokenReplyError | None = None
    """Why the reply in hand is being asked for again."""
    _notes: dict[Any, Any] = field(default_factory=dict)

    async def ask(self, tools: Sequence[Tool]) -> tuple[ModelReply, str, list[Call]]:
        """Store the model's next reply, and return it with its text and its calls.

        An overload is waited out for a time, and any other broken reply uses up a retry. A changed history
        is stored only once it has earned a reply, so a failure loses none of it.
        """
        history = original = self.conversation.history()
        retries_left = self.retries
        overload_deadline = math.inf
        delay = _FIRST_DELAY
        while True:
            try:
                reply = await self._request(history, tools)
                messages = self.model.format.reply_messages(reply.body)
                text = common.reply_text(messages)
                calls = self.model.format.calls_in(messages, tools)
                if reply.stop == "end" and not (calls or text.strip()):
                    raise _EmptyReplyError("the reply was empty")
                break
            except BrokenReplyError as error:
                if isinstance(error, OverloadedError) and self.retries:
                    overload_deadline = min(overload_deadline, trio.current_time() + _OVERLOAD_SECONDS)
                    if trio.current_time() >= overload_deadline:
                        raise
                elif retries_left:
                    retries_left -= 1
                else:
                    raise
                self.last_failure = error
                self._void_text(error)
                if isinstance(error, _EmptyReplyError) and history[-1] != _AFTER_EMPTY:
                    history = [*history, _AFTER_EMPTY]  # the same request would get the same silence
                await trio.sleep(delay)
                delay = min(2 * delay, _LONGEST_DELAY)
            except (ContextOverflowError, ImageRefusedError, StaleThinkingError) as error:
                history = self._shortened(history, error)
                await trio.lowlevel.checkpoint()
        if history is not original:
            self.conversation.replace(history, self.conversation.model_state)
        self.conversation.add_reply(reply, messages, calls)
        self.streamed.clear()
        self.last_failure = None
        return reply, text, calls

    async def _request(self, history: list[Message], tools: Sequence[Tool]) -> ModelReply:
        reported: list[Usage] = []
        state = self.conversation.model_state
        request = ModelRequest(
            history, tools, self.system, self._text, self.on_thinking, reported.append, state, self._notes
        )
        try:
            reply = await self.model.respond(request)
            reported.append(reply.usage)
        finally:
            counted = [usage for usage in reported if usage != NO_USAGE]
            if counted:
                self.on_usage(counted[-1])
        if reply.stop not in ("end", "paused", "truncated", "refused"):
            raise ValueError(f"a ModelReply cannot have stop={reply.stop!r}")
        return reply

    def _shortened(self, history: list[Message], error: Exception) -> list[Message]:
        if isinstance(error, ImageRefusedError):
            shorter = without_older_images(history)
        elif isinstance(error, StaleThinkingError):
            shorter = without_thinking(history)
        else:
            shorter = shorten(history, self.conversation.prompts)
        if not shorter or shorter == history:
            raise error
        logger.warning("Asking again with a shorter history, because %s", error)
        if self.streamed:
            self._void_text(BrokenReplyError(error))
        return self.model.format.repair(drop_stale_thinking(history, shorter))

    def _void_text(self, error: BrokenReplyError) -> None:
        self.streamed.clear()
        self.on_retry(error)

    def _text(self, text: str) -> None:
        if text:
            self.streamed.append(text)
            self.on_text(text)
