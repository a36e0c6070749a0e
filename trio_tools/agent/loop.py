"""The agent loop: request, run the calls, repeat."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NoReturn

import trio

from ..results import Question, Result, Status
from ..runtime import Session
from ..settings import check_count, check_seconds
from ..tools import Call, adopt
from .asking import Asker, Callback, guarded
from .conversation import Conversation, Prompt, check_prompt
from .formats import Message, common
from .model import NO_USAGE, BrokenReplyError, Model, ModelError, Usage
from .steps import BetweenSteps, Repeats, Step, call_hook, late_note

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

_WARN_EVERY = 3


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
    subagent_usage: Usage = NO_USAGE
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
    conversation = Conversation(session, model.format)
    run = _Run(
        session,
        conversation,
        adopt(between_steps, "hook"),
        max_steps,
        max_repeats,
        check_seconds("request_timeout", request_timeout),
        guarded("on_reply", on_reply),
        guarded("on_usage", on_usage),
    )
    asker = Asker(
        adopt(model, "model"),
        conversation,
        system,
        retries,
        guarded("on_text", on_text),
        guarded("on_thinking", on_thinking),
        guarded("on_retry", on_retry),
        run.add_usage,
    )
    turn = None
    try:
        async with session.turn() as turn:
            session.state[_Run] = run
            with suppress(_Ended):
                await run.begin(prompt, messages)
                while True:
                    await run.step(asker)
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


class _Ended(Exception):
    """Leaves the loop, once the run has its status."""


@dataclass
class _Run:
    session: Session
    conversation: Conversation
    between_steps: BetweenSteps | None
    max_steps: int
    max_repeats: int | None
    request_timeout: float
    on_reply: Callback
    on_usage: Callback

    status: AgentStatus = "interrupted"
    """An interrupt cancels the run, and so leaves this as it is."""
    error: str | None = "The run was interrupted."
    exception: Exception | None = None
    text: str = ""
    results: list[Result] = field(default_factory=list)
    steps: int = 0
    usage: Usage = NO_USAGE
    subagent_usage: Usage = NO_USAGE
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
                await self._save()
        if conversation.open_step is not None:
            await self._take_results(await self.session.resume())
        conversation.start(history, has_prompt=prompt is not None)
        if prompt is not None:
            self._tell_of_late_results()
            conversation.add_prompt(prompt)

    def _check_parked_calls(self, history: list[Message] | None) -> None:
        """Were they left out of the conversation, the model would make them again, and both could run."""
        step = self.conversation.open_step
        if step is None or not {call.id for call in self.session.parked} <= step.calls.keys():
            raise ValueError(
                "this session has parked calls that are not in its conversation; "
                "finish them with session.resume(), or end them with session.interrupt()"
            )
        if history is not None and history != self.conversation.history():
            raise ValueError(
                "messages= cannot replace a conversation whose calls wait for answers; "
                "leave it out, or end them with session.interrupt()"
            )

    async def step(self, asker: Asker) -> None:
        conversation = self.conversation
        self._end_if_answered()
        if self.steps == self.max_steps:
            unit = "step" if self.steps == 1 else "steps"
            self._end("step_limit", f"The run reached its limit of {self.steps} {unit}.")
        self._tell_of_late_results()
        if self.between_steps is not None:
            await self._call_hook(self.between_steps)
        if conversation.needs_flush:
            await self._save()
        calls = await self._next_reply(asker)
        if conversation.log_error:
            await self._save()
        if calls:
            assert conversation.open_step is not None
            named = zip(calls, conversation.open_step.calls, strict=True)
            results = await self.session.run(
                call if call.id == id else replace(call, id=id) for call, id in named
            )
            await self._take_results(results)
            await trio.lowlevel.checkpoint_if_cancelled()
            self._check_repeats(calls, results)

    def _end_if_answered(self) -> None:
        reply = self.conversation.last_reply
        if reply is None or reply["stop"] == "paused":
            return
        self.text = common.reply_text(reply["messages"])
        if reply["stop"] == "truncated":
            self._end("truncated", "The reply was cut off at the model's token limit.")
        if reply["stop"] == "refused":
            self._end("refused", "The model refused to answer.")
        self._end("ok", None)

    def _tell_of_late_results(self) -> None:
        if late := self.session.take_late_results():
            self.conversation.add_prompt("\n".join(map(late_note, late)), "note")

    async def _call_hook(self, hook: BetweenSteps) -> None:
        last = self.conversation.last_usage
        history = self.conversation.history()
        step = Step(self.session, self.steps, self.usage, self.subagent_usage, last, history)
        try:
            reason = await call_hook(hook, step, self.conversation)
        except Exception as error:
            self._fail("The between_steps hook failed", error)
        if reason is not None:
            self._end("stopped", reason)

    async def _next_reply(self, asker: Asker) -> list[Call]:
        """Return the calls to run."""
        try:
            with trio.move_on_after(self.request_timeout) as scope:
                reply, self.text, calls = await asker.ask(self.session.tools)
        except Exception as error:
            self._fail("The model request failed", error)
        if scope.cancelled_caught:
            cause = f" ({asker.last_failure.summary})" if asker.last_failure else ""
            self._end("timeout", f"The model did not reply within {self.request_timeout:g} s{cause}.")
        self.steps += 1
        self.on_reply(self.text, calls)
        return [] if reply.stop == "refused" else calls

    async def _take_results(self, results: list[Result]) -> None:
        if any(result.status is Status.WAITING for result in results) and not self.session.parked:
            # An interrupt has withdrawn them since they were parked.
            with trio.CancelScope(shield=True), suppress(trio.ClosedResourceError):
                withdrawn = {result.id: result for result in await self.session.resume()}
                results = [withdrawn.get(result.id, result) for result in results]
        self.results += results
        if self.conversation.add_results(results) is None:
            self._wait(results)
            raise _Ended

    def _check_repeats(self, calls: list[Call], results: list[Result]) -> None:
        if self.max_repeats is None:
            return
        name, count = self.repeats.count(calls, results)
        if count >= self.max_repeats:
            self._end(
                "repeating", f"The model made the same call to {name} {count} times, to the same result."
            )
        if count % _WARN_EVERY == 0:
            warning = (
                f"[You have made the same call to {name} {count} times, with the same result each time. "
                "Try a different way, or say what is in your way. "
                "If you keep repeating it, the run will end.]"
            )
            self.conversation.add_prompt(warning, "note")

    def add_usage(self, usage: Usage) -> None:
        """The runs above learn of it at once, since a sub-agent that times out returns nothing."""
        self.usage += usage
        above = self.session.parent
        while above is not None:
            if run := above.state.get(_Run):
                run.subagent_usage += usage
            above = above.parent
        self.on_usage(usage)

    def wrap_up(self, turn_results: list[Result], partial_text: str) -> None:
        step = self.conversation.open_step
        if step is not None and self.status != "waiting":
            known = set(map(id, self.results))
            unanswered = [result for result in turn_results if id(result) not in known]
            answers = self.conversation.add_results(unanswered, more_may_come=True)
            self.results += unanswered if answers is None or step.has_waited else answers
            if any(result.questions for result in unanswered):  # the session has closed, and parked them
                self._wait(unanswered)
        if partial_text.strip():
            self.text = partial_text
            self.conversation.add_interrupted_text(partial_text)

    async def finish(self) -> AgentResult:
        with suppress(Exception):
            if self.status in ("interrupted", "failed", "waiting"):
                # The first cause stands. Closing a session interrupts its run and also closes its log.
                await self.conversation.flush()
            else:
                await self._save()
        return AgentResult(
            self.status,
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

    async def _save(self) -> None:
        try:
            await self.conversation.flush()
        except Exception as error:
            self._fail("The conversation could not be stored", error)

    def _wait(self, results: list[Result]) -> None:
        self.status = "waiting"
        self.error = "The run waits for answers to its questions."
        self.questions = tuple(question for result in results for question in result.questions)

    def _fail(self, what: str, error: Exception) -> NoReturn:
        logger.error("%s in session %s", what, self.session.id, exc_info=error)
        self.exception = error
        # A parent agent reads this, and another exception's message may hold a key or an address.
        cause = error.summary if isinstance(error, ModelError) else ""
        self._end("failed", f"{what} ({cause or type(error).__name__}).")

    def _end(self, status: AgentStatus, error: str | None) -> NoReturn:
        self.status = status
        self.error = error
        raise _Ended
