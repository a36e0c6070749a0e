"""A session's messages, kept in memory and, if there is a journal, in its log."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import trio

from ..results import ErrorInfo, Result, Status
from ..runtime import Session
from ..scopes import frozen_time
from ..tools import Call, Tool
from .formats import FORMATS, Format, Message, Seen, check_format, common, repair
from .model import ModelReply, Usage
from .shortening import drop_stale_thinking, last_prompt, share_budget

Kind = Literal["history", "prompt", "addition", "note", "reply", "results", "interruption"]
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

T = TypeVar("T")

_NEVER_STARTED = "The run ended before this call."
_MANY_MESSAGES = 100


def read_conversation(session: Session) -> list[Message]:
    """A copy of the session's conversation, in the format in which it was last used.

    With a journal, this includes what was stored before the session was reopened. It changes nothing.
    """
    messages: list[Message] = []
    name = ""
    for record in _records_of(session):
        _replay(record, messages)
        name = record.get("format", name)
    return FORMATS[name].repair(messages) if name in FORMATS else repair(messages)


class Conversation:
    """Messages are added a step at a time, as one record, so that a crash never stores half a step."""

    def __init__(self, session: Session, format: Format) -> None:
        self._log = session.log
        self.log_error: Exception | None = None
        self.prompts: list[str | list[Message]] = []
        """The content of the user's latest prompt, and of the hook's latest addition to it."""
        self.model_state: Mapping[str, Any] = {}
        self.last_usage = Usage()
        self._format = format
        self._records = _records_of(session)
        self._stored_format = format.NAME
        self._messages: list[Message] = []
        self._start_repair()
        for record in self._records:
            self._apply(record)

    def _start_repair(self) -> None:
        self._repaired: list[Message] = []
        self._repaired_up_to = 0
        self._seen = Seen()

    async def history(self) -> list[Message]:
        """The messages, as the provider accepts them. Each step is repaired once, so a run stays linear."""
        new = self._messages[self._repaired_up_to :]
        self._repaired += await off_loop(lambda: self._format.repair(new, self._seen), len(new))
        self._repaired_up_to += len(new)
        return self._repaired.copy()

    @property
    def last_reply(self) -> Mapping[str, Any] | None:
        """The last record, if it is a reply that nothing has followed."""
        return self._records[-1] if self._records and self._records[-1].get("kind") == "reply" else None

    async def resume(self, messages: Iterable[Any] | None, has_prompt: bool) -> None:
        """Answer the calls that a crash left open, then take the caller's history."""
        if messages is None and self._stored_format != self._format.NAME:
            raise ValueError(
                f"this conversation is in the {self._stored_format} format but the model uses "
                f"{self._format.NAME}; pass messages= to replace it"
            )
        self.add_results(() if self._log is None else self._log.recovered)
        history = None if messages is None else await self._checked(messages)
        if not (has_prompt or (self._messages if history is None else history)):
            raise ValueError("there is no conversation to continue; pass a prompt")
        if history is not None:
            # A caller's own history may be another conversation, which must not get this one's container.
            await self.replace(history, state={})
        if not has_prompt and (history is not None or not self.prompts):
            self.prompts = [last_prompt(await self.history())]

    async def edit(self, messages: Iterable[Any]) -> None:
        await self.replace(await self._checked(messages), self.model_state)

    async def _checked(self, messages: Iterable[Any]) -> list[Message]:
        given = list(messages)

        def check() -> list[Message]:
            history = common.copy_history(given)
            check_format(history, self._format)
            return self._format.repair(history)

        return await off_loop(check, len(given))

    async def replace(self, history: list[Message], state: Mapping[str, Any]) -> None:
        """Store a history that is already repaired."""
        old = await self.history() if self._stored_format == self._format.NAME else None
        if history != old:
            changes = await off_loop(
                lambda: _as_changes(self._messages, drop_stale_thinking(old or (), history)),
                len(self._messages) + len(history),
            )
            self._add("history", changes, state=state)

    def add_prompt(self, prompt: Prompt, kind: Kind = "prompt") -> None:
        check_prompt(prompt, self._format)
        self._add(kind, [{"role": "user", "content": common.plain(prompt, mend=True)}])

    def add_reply(self, reply: ModelReply, messages: list[Message], calls: Sequence[Call]) -> None:
        names = [[call.id, call.name] for call in calls]
        self._add("reply", messages, calls=names, stop=reply.stop, usage=vars(reply.usage), state=reply.state)

    def add_results(self, results: Iterable[Result], tools: Sequence[Tool] = ()) -> list[Result]:
        """Answer the last reply's calls. Every start is reported, so a call with no result never ran."""
        reply = self.last_reply
        if reply is None or not reply["calls"] or self._stored_format != self._format.NAME:
            return []
        by_id: defaultdict[str, deque[Result]] = defaultdict(deque)
        for result in results:
            by_id[result.id].append(result)
        answers = [
            by_id[id].popleft() if by_id[id] else _never_started(id, name) for id, name in reply["calls"]
        ]
        self._add("results", self._format.result_messages(share_budget(answers), tools))
        return answers

    def add_interrupted_text(self, text: str) -> None:
        # The second message keeps the first from being taken as a prefill, which many models refuse.
        note = {"role": "user", "content": "[Your reply was interrupted here.]"}
        self._add("interruption", [{"role": "assistant", "content": common.valid_unicode(text)}, note])

    async def flush(self) -> None:
        if self.log_error is not None:
            raise self.log_error
        if self._log is not None:
            await self._log.flush()

    def _add(self, kind: Kind, messages: Sequence[Any], **details: Any) -> None:
        record = {"format": self._format.NAME, "kind": kind, "messages": messages, **details}
        if self._log is not None and self.log_error is None:
            try:
                self._log.add_message(record)
            except Exception as error:  # kept for `flush`: the history in memory must still be whole
                self.log_error = error
        self._records.append(record)
        self._apply(record)

    def _apply(self, record: Mapping[str, Any]) -> None:
        _replay(record, self._messages)
        self._stored_format = record.get("format", self._stored_format)
        self.model_state = record.get("state", self.model_state)
        if (kind := record.get("kind")) in ("reply", "history"):
            self.last_usage = Usage(**record.get("usage", {}))
        if kind in ("prompt", "addition"):
            earlier = self.prompts[:1] if kind == "addition" else []
            self.prompts = [*earlier, record["messages"][0]["content"]]
        if kind not in ("reply", "results"):
            self._start_repair()  # the user's words can close what the provider's own tools left open


async def off_loop(work: Callable[[], T], messages: int) -> T:
    """Work on a long history in a thread. Cancelling waits for it, so that no reply or prompt is lost."""
    if messages < _MANY_MESSAGES:
        return work()
    with trio.CancelScope(shield=True), frozen_time():
        return await trio.to_thread.run_sync(work, limiter=trio.CapacityLimiter(1))
    raise AssertionError("nothing cancels that scope")


def _as_changes(stored: list[Message], history: list[Message]) -> list[Any]:
    """`history`, with `[start, stop]` for each run of messages that is stored already."""
    places = {repr(message): index for index, message in reversed(list(enumerate(stored)))}
    changes: list[Any] = []
    for message in history:
        run = changes[-1] if changes and isinstance(changes[-1], list) else None
        if run and stored[run[1] : run[1] + 1] == [message]:
            run[1] += 1
        else:
            index = places.get(repr(message))
            changes.append(message if index is None else [index, index + 1])
    return changes


def _replay(record: Mapping[str, Any], messages: list[Message]) -> None:
    if record.get("kind") == "history":
        runs = (messages[slice(*each)] if isinstance(each, list) else [each] for each in record["messages"])
        messages[:] = [message for run in runs for message in run]
    else:
        messages += record.get("messages", [record])  # a host's own loop may have stored bare messages


def check_prompt(prompt: object, format: Format) -> None:
    if isinstance(prompt, list | tuple):
        if not all(isinstance(part, Mapping) and "type" in part and "role" not in part for part in prompt):
            raise TypeError("a prompt that is a list must hold content parts; pass a history as messages=")
        check_format([{"role": "user", "content": list(prompt)}], format)
    elif not isinstance(prompt, str):
        raise TypeError(f"prompt must be text or a list of content parts, not {type(prompt).__name__}")
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError("prompt is empty; pass None to continue without one")


def _records_of(session: Session) -> list[Mapping[str, Any]]:
    if session.log is not None:
        return list(session.log.messages)
    records: list[Mapping[str, Any]] = session.state.setdefault(Conversation, [])
    return records


def _never_started(id: str, name: str) -> Result:
    error = ErrorInfo("interrupted", _NEVER_STARTED)
    return Result(id=id, name=name, status=Status.INTERRUPTED, error=error, started=False)
