"""Where questions are kept: those of one call, and those of a runtime that has no journal."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import trio

from ..results import AnswerError, Question
from ..scopes import wall_time


class QuestionStore(Protocol):
    """A session's log, or `MemoryQuestions`."""

    def ask(self, key: int, question: Question) -> None: ...

    def withdraw(self, id: str) -> None: ...

    async def flush(self) -> None: ...

    async def read_answer(self, id: str) -> str | None: ...

    async def wait_for_answer(self, id: str) -> str: ...


class Receipt(NamedTuple):
    """What a parked call remembers of a question."""

    id: str
    digest: str
    """Of the call's name and arguments, and the question's content."""
    expires: float


@dataclass(eq=False)
class CallQuestions:
    """The questions of one call."""

    store: QuestionStore
    asked: list[Receipt] = field(default_factory=list)
    unrepeated: list[Receipt] = field(default_factory=list)
    """Asked before the call was parked, and not yet since."""
    open: dict[str, Question] = field(default_factory=dict)
    """Those whose `ask` has not returned."""
    storing: int = 0
    """How many of `open` are still being stored or looked up, and so keep the call from being parked."""
    waits: set[trio.CancelScope] = field(default_factory=set)

    def end_waits(self) -> None:
        """The call goes on without its asker, who may be under a shield and must not wait for ever."""
        for scope in self.waits:
            scope.cancel()

    def repeat(self, digest: str) -> Receipt | None:
        """The earlier question that this one repeats."""
        for receipt in self.unrepeated:
            if receipt.digest == digest:
                self.unrepeated.remove(receipt)
                self.asked.append(receipt)
                return receipt
        return None

    def add(self, key: int, question: Question, digest: str) -> None:
        """Store a new question. It replaces those that the call has not repeated."""
        while self.unrepeated:
            self.store.withdraw(self.unrepeated.pop().id)
        self.store.ask(key, question)
        self.asked.append(Receipt(question.id, digest, question.expires))

    def withdraw(self, id: str) -> None:
        self.asked = [receipt for receipt in self.asked if receipt.id != id]
        self.store.withdraw(id)


@dataclass
class _Entry:
    question: Question
    answer: str | None = None
    answered: trio.Event = field(default_factory=trio.Event)


class MemoryQuestions:
    """Does for questions what a journal does, for as long as the runtime is open."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def ask(self, key: int, question: Question) -> None:
        self._entries[question.id] = _Entry(question)

    def withdraw(self, id: str) -> None:
        self._entries.pop(id, None)

    async def flush(self) -> None:
        await trio.lowlevel.checkpoint()

    async def read_answer(self, id: str) -> str | None:
        await trio.lowlevel.checkpoint()
        return self._entries[id].answer

    async def wait_for_answer(self, id: str) -> str:
        entry = self._entries[id]
        await entry.answered.wait()
        assert entry.answer is not None
        return entry.answer

    async def questions(self) -> list[Question]:
        await trio.lowlevel.checkpoint()
        now = wall_time()
        unanswered = (entry.question for entry in self._entries.values() if entry.answer is None)
        return [question for question in unanswered if now < question.expires]

    async def answer(self, id: str, value: str) -> None:
        await trio.lowlevel.checkpoint()
        entry = self._entries.get(id)
        if entry is None:
            raise AnswerError(f"there is no question {id!r}: it is unknown, or its call has ended")
        if entry.answer is not None:
            raise AnswerError(f"question {id!r} is answered already")
        if wall_time() >= entry.question.expires:
            raise AnswerError(f"question {id!r} has expired")
        entry.answer = value
        entry.answered.set()
