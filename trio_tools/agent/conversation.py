"""A session's messages, kept in memory and, if there is a journal, in its log."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ..results import Result, Status
from ..runtime import Session
from ..tools import Call
from .formats import FORMATS, Format, Message, Seen, check_format, common, repair
from .model import ModelReply, Usage
from .open_step import OpenStep
from .shortening import drop_stale_thinking, last_prompt, share_budget

Kind = Literal["history", "prompt", "addition", "note", "reply", "waiting", "results", "interruption"]
Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]


def read_conversation(session: Session) -> list[Message]:
    """A copy of the session's conversation, in the format in which it was last used.

    With a journal, this includes what was stored before the session was reopened. It changes nothing.
    While calls wait for answers, it ends before the reply that made them.
    """
    records = list(_records_of(session))
    if records and (session.parked or records[-1].get("kind") == "waiting"):
        while records and (records[-1].get("kind") == "waiting" or records[-1].get("calls")):
            records.pop()
    messages: list[Message] = []
    name = ""
    for record in records:
        _replay(record, messages)
        name = record.get("format", name)
    return FORMATS[name].repair(messages) if name in FORMATS else repair(messages)


@dataclass
class _Repaired:
    """The first `length` of a conversation's messages, as the provider accepts them."""

    length: int = 0
    messages: list[Message] = field(default_factory=list)
    seen: Seen = field(default_factory=Seen)

    def copy(self) -> _Repaired:
        seen = Seen(self.seen.call_ids.copy(), self.seen.item_ids.copy(), self.seen.opened)
        return _Repaired(self.length, self.messages.copy(), seen)


class Conversation:
    """Messages are added a step at a time, as one record, so that a crash never stores half a step."""

    def __init__(self, session: Session, format: Format) -> None:
        self._session = session
        self._log = session.log
        self.open_step: OpenStep | None = None
        self.log_error: Exception | None = None
        self.prompts: list[str | list[Message]] = []
        """The content of the user's latest prompt, and of the hook's latest addition to it."""
        self.model_state: Mapping[str, Any] = {}
        self.last_usage = Usage()
        self._format = format
        self._records = _records_of(session)
        self._stored_format = format.NAME
        self._messages: list[Message] = []
        self._repaired = _Repaired()
        self._settled = _Repaired()
        """As far as the last words of the user's that got a reply. Only a new history can change it."""
        self._user_spoke = False
        for record in self._records:
            self._apply(record)

    def history(self) -> list[Message]:
        """The messages, as the provider accepts them. Only new ones are repaired, so a run stays linear."""
        end = len(self._messages) if self.open_step is None else self.open_step.start
        repaired = self._repaired
        new = self._messages[repaired.length : end]
        repaired.messages += self._format.repair(new, repaired.seen)
        repaired.length += len(new)
        return repaired.messages.copy()

    @property
    def last_reply(self) -> Mapping[str, Any] | None:
        """The last record, if it is a reply that nothing has followed."""
        return self._records[-1] if self._records and self._records[-1].get("kind") == "reply" else None

    @property
    def needs_flush(self) -> bool:
        """A step's results are stored with its calls, so after a crash their record can be made again."""
        return self.log_error is not None or self._records[-1].get("kind") != "results"

    def check_format(self) -> None:
        if self._stored_format != self._format.NAME:
            raise ValueError(
                f"this conversation is in the {self._stored_format} format but the model uses "
                f"{self._format.NAME}; pass messages= to replace it"
            )

    def recover(self) -> None:
        """Take the results that were stored just before the session was reopened. They are valid once."""
        if self._log is not None and Conversation.recover not in self._session.state:
            self._session.state[Conversation.recover] = True
            if self.open_step is not None:
                self.open_step.take(self._log.recovered)

    def start(self, history: list[Message] | None, has_prompt: bool) -> None:
        """Take the caller's history, if it gave one."""
        if not (has_prompt or (self._messages if history is None else history)):
            raise ValueError("there is no conversation to continue; pass a prompt")
        if history is not None:
            # A caller's own history may be another conversation, which must not get this one's container.
            self.replace(history, state={})
        if not has_prompt and (history is not None or not self.prompts):
            self.prompts = [last_prompt(self.history())]

    def checked(self, messages: Iterable[Any]) -> list[Message]:
        history = common.copy_history(messages)
        check_format(history, self._format)
        return self._format.repair(history)

    def replace(self, history: list[Message], state: Mapping[str, Any]) -> None:
        """Store a history that is already repaired."""
        old = self.history() if self._stored_format == self._format.NAME else None
        if history != old:
            changes = _as_changes(self._messages, drop_stale_thinking(old or (), history))
            self._add("history", changes, state=state)

    def add_prompt(self, prompt: Prompt, kind: Kind = "prompt") -> None:
        check_prompt(prompt, self._format)
        content = common.plain(prompt, mend=True)
        if self.open_step is None:
            self._add(kind, [{"role": "user", "content": content}])
        else:
            self._add("waiting", [], results=self.open_step.news(), prompts=[content])

    def add_reply(self, reply: ModelReply, messages: list[Message], calls: Sequence[Call]) -> None:
        names = [[call.id, call.name] for call in calls]
        self._add("reply", messages, calls=names, stop=reply.stop, usage=vars(reply.usage), state=reply.state)

    def add_results(self, results: Sequence[Result], *, more_may_come: bool = False) -> list[Result] | None:
        """Answer the open step and return its results. If calls wait, keep those so far and return `None`."""
        step = self.open_step
        if step is None or self._stored_format != self._format.NAME:
            return []
        step.take(results)
        waits = any(result.status is Status.WAITING for result in results) or bool(self._session.parked)
        if not step.is_whole and (waits or (more_may_come and step.has_waited)):
            if step.news() or not step.has_waited:
                self._add("waiting", [], results=step.news(), prompts=[])
            return None
        answers = step.results()
        messages = self._format.result_messages(share_budget(answers), self._session.tools)
        messages += ({"role": "user", "content": content} for content in step.prompts)
        self._add("results", messages)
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
        kind = record.get("kind")
        step = self.open_step
        if step is not None and kind == "waiting":
            step.apply(record)
            return
        self.open_step = None
        if record.get("calls"):
            self.open_step = OpenStep(record["calls"], len(self._messages), self._session.text_limit)
        _replay(record, self._messages)
        self._stored_format = record.get("format", self._stored_format)
        self.model_state = record.get("state", self.model_state)
        if kind in ("reply", "history"):
            self.last_usage = Usage(**record.get("usage", {}))
        if kind == "prompt":
            self.prompts = [record["messages"][0]["content"]]
        elif kind == "addition":
            self.prompts = [*self.prompts[:1], record["messages"][0]["content"]]
        elif step is not None and step.prompts:
            self.prompts = step.prompts
        elif kind in ("reply", "results"):
            if self._user_spoke:
                self._settled = self._repaired.copy()
            self._user_spoke = False
            return
        # The user's words can join the last results, and close what the provider's own tools left open.
        self._user_spoke = kind not in ("history", None)
        if not self._user_spoke:
            self._settled = _Repaired()
        self._repaired = self._settled.copy()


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
