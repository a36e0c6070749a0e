"""A session's messages, kept in memory and, if there is a journal, in its log."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from ..results import ErrorInfo, Result, Status
from ..runtime import Call, Session
from .formats import Format, Message, Seen, common
from .model import Stop

Kind = Literal["history", "prompt", "reply", "results", "interruption"]

_NEVER_STARTED = "The run ended before this call."


class Conversation:
    """Messages are added a step at a time, as one record, so that a crash never stores half a step."""

    def __init__(self, session: Session, format: Format) -> None:
        self._log = session.log
        self.log_error: Exception | None = None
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

    @property
    def messages(self) -> list[Message]:
        """The history, as the provider accepts it. Each step is repaired once, so a long run stays linear."""
        self._repaired += self._format.repair(self._messages[self._repaired_up_to :], self._seen)
        self._repaired_up_to = len(self._messages)
        return self._repaired.copy()

    @property
    def last_reply(self) -> Mapping[str, Any] | None:
        """The last record, if it is a reply that nothing has followed."""
        return self._records[-1] if self._records and self._records[-1].get("kind") == "reply" else None

    def resume(
        self, messages: Iterable[Any] | None, prompt: str | Sequence[Mapping[str, Any]] | None
    ) -> None:
        """Answer the calls that a crash left open, then take the caller's history and prompt."""
        if messages is None and self._stored_format != self._format.NAME:
            raise ValueError(
                f"this conversation is in the {self._stored_format} format but the model uses "
                f"{self._format.NAME}; pass messages= to replace it"
            )
        self.add_results(() if self._log is None else self._log.recovered)
        history = None if messages is None else self._format.repair(messages)
        if prompt is None and not (self._messages if history is None else history):
            raise ValueError("there is no conversation to continue; pass a prompt")
        if history is not None:
            self._replace(history)
        if prompt is not None:
            self._add("prompt", [{"role": "user", "content": common.plain(prompt, mend=True)}])

    def _replace(self, history: list[Message]) -> None:
        if self._stored_format != self._format.NAME or history != self.messages:
            self._add("history", history)

    def add_reply(self, messages: list[Message], calls: Sequence[Call], stop: Stop) -> None:
        self._add("reply", messages, calls=[[call.id, call.name] for call in calls], stop=stop)

    def add_results(self, results: Iterable[Result]) -> list[Result]:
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
        self._add("results", self._format.result_messages(answers))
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

    def _add(self, kind: Kind, messages: list[Message], **details: Any) -> None:
        record = {"format": self._format.NAME, "kind": kind, "messages": messages, **details}
        if self._log is not None and self.log_error is None:
            try:
                self._log.add_message(record)
            except Exception as error:  # kept for `flush`: the history in memory must still be whole
                self.log_error = error
        self._records.append(record)
        self._apply(record)

    def _apply(self, record: Mapping[str, Any]) -> None:
        if record.get("kind") == "history":
            self._messages.clear()
        # A host's own loop may have stored bare messages.
        self._messages += record.get("messages", [record])
        self._stored_format = record.get("format", self._stored_format)
        if record.get("kind") not in ("reply", "results"):
            self._start_repair()  # the user's words can close what the provider's own tools left open


def has_messages(session: Session) -> bool:
    return bool(_records_of(session))


def _records_of(session: Session) -> list[Mapping[str, Any]]:
    if session.log is not None:
        return list(session.log.messages)
    records: list[Mapping[str, Any]] = session.state.setdefault(Conversation, [])
    return records


def _never_started(id: str, name: str) -> Result:
    error = ErrorInfo("interrupted", _NEVER_STARTED)
    return Result(id=id, name=name, status=Status.INTERRUPTED, error=error, started=False)
