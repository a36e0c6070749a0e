"""The agent loop: request, run the calls, repeat."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import trio

from ..results import Question, Result, Status
from ..runtime import Session
from ..settings import check_count, check_seconds
from ..tools import Call, Tool, adopt
from .asking import Asker, notify
from .conversation import Conversation, Prompt, check_prompt
from .formats import Message, common
from .model import BrokenReplyError, Model, ModelError, Stop, Usage
from .steps import BetweenSteps, Repeats, Step, call_hook, late_note, repeat_note

logger = logging.getLogger("trio_tools.agent")

AgentStatus = Literal[
    "ok",
    "waiting",
    "interrupted",
    "timeout",
    "failed",
    "step_limit",
    "repeating",
    "stopped",
    "truncated",
    "refused",
]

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
    """All that the provider reported for this run's own requests, even those that never ended."""
    error: str | None = None
    exception: Exception | None = None
    subagent_usage: Usage = field(default_factory=Usage)
    """The same for its sub-agents, at any depth."""
    questions: tuple[Question, ...] = ()
    """What a "waiting" run waits for. Answer them, and run it again."""

    @property
    def ok(self) -> bool:
        """Whether the model gave a whole answer."""
        return self.status == "ok"

    def unwrap(self) -> str:
        """Return the answer, or raise `AgentError`."""
        if not self.ok:
            raise AgentError(self.error) from self.exception
        return self.text


async def run_agent(
    session: Session,
    model: Model,
    prompt: Prompt | None = None,
    *,
    system: str | None = None,
    messages: Iterable[Any] | None = None,
    between_steps: BetweenSteps | None = None,
    max_steps: int = 100,
    max_repeats: int | None = 10,
    request_timeout: float = 600,
    retries: int = 2,
    on_text: Callable[[str], object] | None = None,
    on_thinking: Callable[[str], object] | None = None,
    on_retry: Callable[[BrokenReplyError], object] | None = None,
    on_reply: Callable[[str, Sequence[Call]], object] | None = None,
    on_usage: Callable[[Usage], object] | None = None,
) -> AgentResult:
    """Add `prompt` to the session's conversation, then run one turn until the model answers.

    `session.interrupt()` ends the request or the calls in flight, and the run returns as
    "interrupted". Cancellation from outside propagates. Either way every call is answered in the
    conversation first, so the next `run_agent` on the session goes on from there.

    If calls are parked, the run returns as "waiting". The next run resumes them, and its `prompt` reaches
    the model after their results.

    Args:
        prompt: Text, or content parts in the model's format. `None` continues where the last run
            stopped; if that had its answer, the answer is returned with no request.
        system: The system prompt. It is not stored, so pass it to every run.
        messages: Replaces the conversation so far, after repair.
        between_steps: Awaited before each request. If it raises, the run ends as "failed".
        max_steps: The most replies to ask for.
        max_repeats: How often one call may give the same result, with nothing new in between, before the
            run ends as "repeating". The model is warned at every third. `None` turns both off.
        request_timeout: Seconds for each reply, retries included.
        retries: How often to ask again when a reply breaks off or is empty. Unless it is 0, a provider
            that is overloaded is also asked again, for about a minute.
        on_text: Takes each piece of text as it streams. Errors in any callback are only logged.
        on_thinking: Takes each piece of the model's thinking.
        on_retry: Told that what has streamed since the last whole reply is void.
        on_reply: Takes each whole reply's text and calls, before they run.
        on_usage: Takes the usage of each of this run's own requests, however it ended.
    """
    if not trio.lowlevel.in_trio_run():
        raise RuntimeError("run_agent needs Trio; under asyncio, use trio_tools.aio.run_agent")
    check_settings(model, between_steps, max_steps, max_repeats, request_timeout)
    check_count("retries", retries, 0)
    if prompt is not None:
        check_prompt(prompt, model.format)
    _check_callbacks(
        on_text=on_text, on_thinking=on_thinking, on_retry=on_retry, on_reply=on_reply, on_usage=on_usage
    )
    model = adopt(model, "model")
    between_steps = adopt(between_steps, "hook")
    conversation = Conversation(session, model.format)
    seconds = check_seconds("request_timeout", request_timeout)
    run = _Run(session, conversation, between_steps, max_steps, max_repeats, seconds, on_reply, on_usage)
    asker = Asker(model, conversation, system, retries, on_text, on_thinking, on_retry, run.add_usage)
    turn = None
    try:
        async with session.turn() as turn:
            session.state[_Run] = run
            await run.begin(prompt, messages)
            await run.until_answered(asker)
    finally:
        # Only now, with the turn over, does a call that was cancelled from outside have its result.
        if turn is not None:
            session.state.pop(_Run, None)
            run.wrap_up(turn.results, "".join(asker.streamed))
    return await run.finish()


def check_settings(
    model: Model,
    between_steps: BetweenSteps | None,
    max_steps: int,
    max_repeats: int | None,
    request_timeout: float,
) -> None:
    if not (hasattr(model, "respond") and hasattr(model, "format")):
        raise TypeError(f"model must be a Model, such as AnthropicModel(client, name), not {model!r}")
    if not (between_steps is None or callable(between_steps)):
        raise TypeError(f"between_steps must be an async function, not {between_steps!r}")
    check_count("max_steps", max_steps, 1)
    if max_repeats is not None:
        check_count("max_repeats", max_repeats, 2)
    if check_seconds("request_timeout", request_timeout) is None:
        raise TypeError("request_timeout must be a number; math.inf is no limit")


def _check_callbacks(**callbacks: object) -> None:
    for name, callback in callbacks.items():
        if callback is not None and (not callable(callback) or inspect.iscoroutinefunction(callback)):
            raise TypeError(f"{name} must be a sync function, not {callback!r}")


@dataclass
class _Run:
    session: Session
    conversation: Conversation
    between_steps: BetweenSteps | None
    max_steps: int
    max_repeats: int | None
    request_timeout: float
    on_reply: Callable[[str, Sequence[Call]], object] | None
    on_usage: Callable[[Usage], object] | None

    status: AgentStatus | None = None
    """It stays `None` if an interrupt cancels the run."""
    error: str | None = "The run was interrupted."
    exception: Exception | None = None
    text: str = ""
    results: list[Result] = field(default_factory=list)
    steps: int = 0
    usage: Usage = field(default_factory=Usage)
    subagent_usage: Usage = field(default_factory=Usage)
    repeats: Repeats = field(default_factory=Repeats)
    questions: tuple[Question, ...] = ()

    async def begin(self, prompt: Prompt | None, messages: Iterable[Any] | None) -> None:
        """Finish the step that the last run left open, then take the caller's history and prompt."""
        conversation = self.conversation
        conversation.recover()
        history = None if messages is None else conversation.checked(messages)
        if history is None or self.session.parked:
            conversation.check_format()
        if self.session.parked:
            self._check_parked_calls(history)
            history = None
            if prompt is not None:
                conversation.add_prompt(prompt)
                prompt = None
                if not await self._save():
                    return
        if conversation.open_step is not None:
            await self._take_results(await self.session.resume())
            if self.status:
                return
        conversation.start(history, has_prompt=prompt is not None)
        if prompt is not None:
            self.tell_of_late_results()
            conversation.add_prompt(prompt)

    def _check_parked_calls(self, history: list[Message] | None) -> None:
        """Were they left out of the conversation, the model would make them again, and both could run."""
        step = self.conversation.open_step
        if step is None or not {call.id for call in self.session.parked} <= set(step.ids):
            raise ValueError(
                "this session has parked calls that are not in its conversation; "
                "finish them with session.resume(), or end them with session.interrupt()"
            )
        if history is not None and history != self.conversation.history():
            raise ValueError(
                "messages= cannot replace a conversation whose calls wait for answers; "
                "leave it out, or end them with session.interrupt()"
            )

    async def until_answered(self, asker: Asker) -> None:
        while not self.status and not self._answered():
            if self.steps == self.max_steps:
                return self._end("step_limit", f"The run reached its limit of {self.max_steps} steps.")
            self.tell_of_late_results()
            await self._call_hook()
            if self.status or (self.conversation.needs_flush and not await self._save()):
                return None
            tools = self.conversation.offered = tuple(self.session.tools)
            calls = await self._next_reply(asker, tools)
            if self.conversation.log_error and not await self._save():
                return None
            if calls:
                await self._run_calls(calls)
        return None

    async def _run_calls(self, calls: list[Call]) -> None:
        assert self.conversation.open_step is not None
        named = zip(calls, self.conversation.open_step.ids, strict=True)
        results = await self.session.run(
            call if call.id == id else replace(call, id=id) for call, id in named
        )
        await self._take_results(results)
        if not self.status:
            await trio.lowlevel.checkpoint_if_cancelled()
            self._check_repeats(calls, results)

    async def _take_results(self, results: list[Result]) -> None:
        if any(result.status is Status.WAITING for result in results) and not self.session.parked:
            # An interrupt has withdrawn them since they were parked.
            with trio.CancelScope(shield=True), suppress(trio.ClosedResourceError):
                withdrawn = {result.id: result for result in await self.session.resume()}
                results = [withdrawn.get(result.id, result) for result in results]
        self.results += results
        if self.conversation.add_results(results) is None:
            self._wait(results)

    def _wait(self, results: Sequence[Result]) -> None:
        self.questions = tuple(question for result in results for question in result.questions)
        self._end("waiting", "The run waits for answers to its questions.")

    def _answered(self) -> bool:
        reply = self.conversation.last_reply
        if reply is None or reply["stop"] not in _FINAL:
            return False
        self.text = common.reply_text(reply["messages"])
        self._end(*_FINAL[reply["stop"]])
        return True

    def tell_of_late_results(self) -> None:
        if late := self.session.take_late_results():
            self.conversation.add_prompt("\n".join(map(late_note, late)), "note")

    async def _call_hook(self) -> None:
        if self.between_steps is None:
            return
        last = self.conversation.last_usage
        history = self.conversation.history()
        step = Step(self.session, self.steps, self.usage, self.subagent_usage, last, history)
        try:
            reason = await call_hook(self.between_steps, step, self.conversation)
            if reason is not None:
                self._end("stopped", reason)
        except Exception as error:
            self._fail("The between_steps hook failed", error)

    async def _next_reply(self, asker: Asker, tools: tuple[Tool, ...]) -> list[Call]:
        """The calls to run. If no reply comes, the run ends."""
        try:
            with trio.move_on_after(self.request_timeout):
                reply, self.text, calls = await asker.ask(tools)
                self.steps += 1
                notify(self.on_reply, self.text, calls)
                return [] if reply.stop == "refused" else calls
            cause = f" ({asker.last_failure.summary})" if asker.last_failure else ""
            self._end("timeout", f"The model did not reply within {self.request_timeout:g} s{cause}.")
        except Exception as error:
            self._fail("The model request failed", error)
        return []

    def _check_repeats(self, calls: list[Call], results: list[Result]) -> None:
        if self.max_repeats is None:
            return
        name, count = self.repeats.count(calls, results)
        if count >= self.max_repeats:
            self._end(
                "repeating", f"The model made the same call to {name} {count} times, to the same result."
            )
        elif note := repeat_note(name, count):
            self.conversation.add_prompt(note, "note")

    def add_usage(self, usage: Usage) -> None:
        """The runs above learn of it at once, since a sub-agent that times out returns nothing."""
        self.usage += usage
        above = self.session.parent
        while above is not None:
            if run := above.state.get(_Run):
                run.subagent_usage += usage
            above = above.parent
        notify(self.on_usage, usage)

    def wrap_up(self, turn_results: list[Result], partial_text: str) -> None:
        known = set(map(id, self.results))
        unanswered = [result for result in turn_results if id(result) not in known]
        step = self.conversation.open_step
        if step is not None and self.status != "waiting":
            answers = self.conversation.add_results(unanswered, more_may_come=True)
            self.results += unanswered if answers is None or step.has_waited else answers
            if any(result.questions for result in unanswered):  # the session has closed, and parked them
                self._wait(unanswered)
        if partial_text.strip():
            self.text = partial_text
            self.conversation.add_interrupted_text(partial_text)

    async def _save(self) -> bool:
        try:
            await self.conversation.flush()
        except Exception as error:
            self._fail("The conversation could not be stored", error)
            return False
        return True

    def _end(self, status: AgentStatus, error: str | None) -> None:
        self.status = status
        self.error = error

    def _fail(self, what: str, error: Exception) -> None:
        logger.error("%s in session %s", what, self.session.id, exc_info=error)
        # A parent agent reads this, and another exception's message may hold a key or an address.
        cause = error.summary if isinstance(error, ModelError) else ""
        self._end("failed", f"{what} ({cause or type(error).__name__}).")
        self.exception = error

    async def finish(self) -> AgentResult:
        if self.status in (None, "failed", "waiting"):
            # The first cause stands. Closing a session interrupts its run and also closes its log.
            with suppress(Exception):
                await self.conversation.flush()
        else:
            await self._save()
        return AgentResult(
            self.status or "interrupted",
            self.text,
            self.conversation.history(),
            self.results,
            self.steps,
            self.usage,
            self.error,
            self.exception,
            self.subagent_usage,
            self.questions,
        )
