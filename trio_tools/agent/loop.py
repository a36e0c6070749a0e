"""The agent loop: request, run the calls, repeat."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import trio

from ..results import Result
from ..runtime import Call, Session
from ..scopes import check_count, check_seconds
from .conversation import Conversation
from .formats import Message, common
from .model import BrokenReplyError, Model, ModelReply, ModelRequest, Stop, Usage

logger = logging.getLogger("trio_tools.agent")

AgentStatus = Literal["ok", "interrupted", "timeout", "failed", "step_limit", "truncated", "refused"]

_FINAL: dict[Stop, tuple[AgentStatus, str | None]] = {
    "end": ("ok", None),
    "truncated": ("truncated", "The reply was cut off at the model's token limit."),
    "refused": ("refused", "The model refused to answer."),
}


class AgentError(Exception):
    """Raised by `AgentResult.unwrap` for a run that did not end with a whole answer."""


@dataclass(frozen=True)
class AgentResult:
    """How a run ended. Whatever the status, `messages` is valid for the next request."""

    status: AgentStatus
    text: str
    """The text of the last reply, or as much of it as had arrived."""
    messages: list[Message] = field(repr=False)
    results: Sequence[Result] = field(repr=False)
    """The results of this run's calls, in order."""
    steps: int
    usage: Usage
    error: str | None = None
    exception: Exception | None = None

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def unwrap(self) -> str:
        """Return the answer, or raise `AgentError`."""
        if not self.ok:
            raise AgentError(self.error) from self.exception
        return self.text


async def run_agent(
    session: Session,
    model: Model,
    prompt: str | Sequence[Mapping[str, Any]] | None = None,
    *,
    system: str | None = None,
    messages: Iterable[Any] | None = None,
    max_steps: int = 100,
    request_timeout: float = 600,
    retries: int = 2,
    on_text: Callable[[str], object] | None = None,
    on_retry: Callable[[BrokenReplyError], object] | None = None,
    on_reply: Callable[[str, Sequence[Call]], object] | None = None,
) -> AgentResult:
    """Add `prompt` to the session's conversation, then run one turn until the model answers.

    `session.interrupt()` ends the request or the calls in flight, and the run returns as
    "interrupted". Cancellation from outside propagates. Either way every call is answered in the
    conversation first, so the next `run_agent` on the session goes on from there.

    Args:
        prompt: Text, or content parts in the model's format. `None` continues where the last run
            stopped; if that had its answer, the answer is returned with no request.
        messages: Replaces the conversation so far, after repair.
        max_steps: The most replies to ask for.
        request_timeout: Seconds for each reply, retries included.
        retries: How often to ask again when a reply breaks off.
        on_text: Takes each piece of text as it streams.
        on_retry: Told that the text streamed since the last whole reply is void.
        on_reply: Takes each whole reply's text and calls, before they run. Errors in any of the
            three callbacks are only logged.
    """
    check_settings(model, max_steps, request_timeout)
    check_count("retries", retries, 0)
    _check_prompt(prompt)
    _check_callbacks(on_text=on_text, on_retry=on_retry, on_reply=on_reply)
    conversation = Conversation(session, model.format)
    seconds = check_seconds("request_timeout", request_timeout)
    run = _Run(session, model, conversation, system, seconds, retries, on_text, on_retry, on_reply)
    turn = None
    try:
        async with session.turn() as turn:
            conversation.resume(messages, prompt)
            await run.until_answered(max_steps)
    finally:
        # Only now, with the turn over, does a call that was cancelled from outside have its result.
        if turn is not None:
            run.wrap_up(turn.results)
    return await run.finish()


def check_settings(model: Model, max_steps: int, request_timeout: float) -> None:
    if not (hasattr(model, "respond") and hasattr(model, "format")):
        raise TypeError(f"model must be a Model, such as AnthropicModel(client, name), not {model!r}")
    check_count("max_steps", max_steps, 1)
    if check_seconds("request_timeout", request_timeout) is None:
        raise TypeError("request_timeout must be a number; math.inf is no limit")


def _check_callbacks(**callbacks: object) -> None:
    for name, callback in callbacks.items():
        if callback is not None and (not callable(callback) or inspect.iscoroutinefunction(callback)):
            raise TypeError(f"{name} must be a sync function, not {callback!r}")


def _check_prompt(prompt: object) -> None:
    if isinstance(prompt, list | tuple):
        if not all(isinstance(part, Mapping) and "type" in part and "role" not in part for part in prompt):
            raise TypeError("a prompt that is a list must hold content parts; pass a history as messages=")
    elif not isinstance(prompt, str | None):
        raise TypeError(f"prompt must be text or a list of content parts, not {type(prompt).__name__}")
    if prompt is not None and not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError("prompt is empty; pass None to continue without one")


@dataclass
class _Run:
    session: Session
    model: Model
    conversation: Conversation
    system: str | None
    request_timeout: float
    retries: int
    on_text: Callable[[str], object] | None
    on_retry: Callable[[BrokenReplyError], object] | None
    on_reply: Callable[[str, Sequence[Call]], object] | None

    # It stays "interrupted" unless the loop reaches an ending of its own.
    status: AgentStatus = "interrupted"
    error: str | None = "The run was interrupted."
    exception: Exception | None = None
    text: str = ""
    streamed: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    steps: int = 0
    usage: Usage = field(default_factory=Usage)

    async def until_answered(self, max_steps: int) -> None:
        while not self._answered():
            if self.steps == max_steps:
                return self._end("step_limit", f"The run reached its limit of {max_steps} steps.")
            if (calls := await self._next_reply()) is None:
                return None
            if self.conversation.log_error and not await self._save():
                return None
            if calls:
                self.results += self.conversation.add_results(await self.session.run(calls))
                await trio.lowlevel.checkpoint_if_cancelled()
        return None

    def _answered(self) -> bool:
        reply = self.conversation.last_reply
        if reply is None or reply["stop"] not in _FINAL:
            return False
        self.text = common.reply_text(reply["messages"])
        self._end(*_FINAL[reply["stop"]])
        return True

    async def _next_reply(self) -> list[Call] | None:
        """Store the model's next reply and return the calls to run, or end the run and return None."""
        if not await self._save():
            return None
        format, tools = self.model.format, tuple(self.session.tools)
        request = ModelRequest(self.conversation.messages, tools, self.system, self._take_text)
        try:
            with trio.move_on_after(self.request_timeout) as deadline:
                reply = await self._ask(request)
            if deadline.cancelled_caught:
                self._end("timeout", f"The model did not reply within {self.request_timeout:g} s.")
                return None
            messages = format.reply_messages(reply.body)
            calls = format.calls_in(messages, tools)
        except Exception as error:
            self._fail("The model request failed", error)
            return None
        self.conversation.add_reply(messages, calls, reply.stop)
        self.steps += 1
        self.usage += reply.usage
        self.text = common.reply_text(messages)
        self.streamed.clear()
        _notify(self.on_reply, self.text, calls)
        return [] if reply.stop == "refused" else calls

    async def _ask(self, request: ModelRequest) -> ModelReply:
        for attempt in range(self.retries):
            try:
                return await self.model.respond(request)
            except BrokenReplyError as error:
                self.streamed.clear()
                _notify(self.on_retry, error)
            await trio.sleep(min(0.5 * 2**attempt, 8))
        return await self.model.respond(request)

    def _take_text(self, text: str) -> None:
        self.streamed.append(text)
        _notify(self.on_text, text)

    def wrap_up(self, turn_results: list[Result]) -> None:
        known = set(map(id, self.results))
        self.results += self.conversation.add_results(r for r in turn_results if id(r) not in known)
        if (partial := "".join(self.streamed)).strip():
            self.text = partial
            self.conversation.add_interrupted_text(partial)

    async def _save(self) -> bool:
        try:
            await self.conversation.flush()
        except Exception as error:
            self._fail("The conversation could not be stored", error)
            return False
        return True

    def _end(self, status: AgentStatus, error: str | None) -> None:
        self.status, self.error = status, error

    def _fail(self, what: str, error: Exception) -> None:
        logger.error("%s in session %s", what, self.session.id, exc_info=error)
        # Only the type: a parent agent reads this, and the message may hold a key or an address.
        self._end("failed", f"{what} ({type(error).__name__}).")
        self.exception = error

    async def finish(self) -> AgentResult:
        if self.status in ("interrupted", "failed"):
            # The first cause stands. Closing a session interrupts its run and also closes its log.
            with suppress(Exception):
                await self.conversation.flush()
        else:
            await self._save()
        messages = self.conversation.messages
        return AgentResult(
            self.status, self.text, messages, self.results, self.steps, self.usage, self.error, self.exception
        )


def _notify(callback: Callable[..., object] | None, *arguments: object) -> None:
    try:
        if callback is not None:
            callback(*arguments)
    except Exception:
        logger.exception("The callback %r failed", callback)
