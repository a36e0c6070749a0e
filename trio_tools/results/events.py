"""What the host can see of calls: events, snapshots, and what a journal is told."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

from .draft import Draft
from .questions import Question
from .result import Result
from .text import TextLimit

EventKind: TypeAlias = Literal[
    "queued",
    "started",
    "output",
    "progress",
    "note",
    "paused",
    "resumed",
    "asked",
    "parked",
    "finished",
    "ended",
]


@dataclass(frozen=True)
class Event:
    """One moment in the life of a call, which is `queued` once and `finished` once.

    `queued` is emitted in the caller's task; `started` in the tool's own, just before it runs.
    A call that is `parked` instead is `queued` again when it is resumed, with a new `key`.
    A tool that lingered has `ended` later, with a result that says how. Only a journal is told of a `note`.
    """

    kind: EventKind
    session_id: str
    call_id: str
    parent_id: str | None
    key: int
    """Unique to the call, as `call_id` need not be: providers reuse ids."""
    parent_key: int | None
    name: str
    time: float
    """On Trio's clock."""
    agent: str | None = None
    tool_kind: str | None = None
    """`Tool.kind`; `None` for a name that has no tool."""
    arguments: Any = None
    """When `queued`, as given; when `started`, as the tool gets them."""
    text: str | None = None
    """The output, the note, or the progress message."""
    completed: float | None = None
    total: float | None = None
    result: Result | None = None
    question: Question | None = None


Listener: TypeAlias = Callable[[Event], object]


@dataclass(frozen=True)
class CallState:
    """One call in a `Statistics`."""

    session_id: str
    call_id: str
    parent_id: str | None
    name: str
    elapsed: float
    """Seconds since it left the queue."""
    paused: bool
    where: str | None = None
    """For a lingering call, where its code is."""


@dataclass(frozen=True)
class Statistics:
    """What `Runtime.statistics` returns."""

    sessions: int
    running: tuple[CallState, ...]
    queued: tuple[CallState, ...]
    lingering: tuple[CallState, ...]
    """Calls that have their result, and code that is still running."""


@dataclass(frozen=True)
class ParkedCall:
    """A call that has no result and no task, and can go on."""

    id: str
    name: str
    state: Mapping[str, Any]
    """What `SessionLog.park` was last given for it."""
    calls: Sequence["Result | ParkedCall"] = ()
    """Its nested calls, in order, those of its child sessions too."""
    arguments: Sequence[object] = ()
    """What each nested call was given."""
    place: Any = None
    """Where the journal keeps it."""
    order: int = 0
    """The runtime sorts a session's parked calls by this."""


class SessionLog(Protocol):
    """The stored record of one open session."""

    def record(self, event: Event) -> None:
        """Queue an event for storing, in order, without blocking."""

    def add_message(self, message: Mapping[str, Any]) -> None:
        """Queue a JSON object for storing, in order with the events."""

    async def flush(self) -> None:
        """Return once all that was queued is durable, or raise."""

    @property
    def messages(self) -> Sequence[Mapping[str, Any]]:
        """Every message so far, stored earlier or added since."""

    @property
    def recovered(self) -> Sequence[Result]:
        """As of opening: the results of the top-level calls made since the last stored message."""

    @property
    def earlier_calls(self) -> int:
        """As of opening: how many calls the session had stored, nested ones included."""

    async def review_recovered(self, review: Callable[[Result, Draft], Awaitable[Result]]) -> None:
        """Give `review` each result that a crash cut short, and its draft. `recovered` holds the answers."""

    def ask(self, key: int, question: Question) -> None:
        """Queue a question of the call with this key. It and its answer go when that has a result."""

    def withdraw(self, id: str) -> None:
        """Queue the removal of a question."""

    async def read_answer(self, id: str) -> str | None:
        """The answer as JSON, if there is one. After `expires`, a `None` is final."""

    async def wait_for_answer(self, id: str) -> str:
        """The answer as JSON, once any process has given it."""

    def park(self, key: int, state: Mapping[str, Any] | None) -> Any:
        """Queue what a call in flight needs to go on, as JSON data; `None` drops it. Return its `place`.

        A call that has such a state, as do all the unfinished calls below it, outlives its `parked` event,
        a closing and a crash. Its result drops the state, and interrupts what is unfinished below it.
        """

    def resume(self, key: int, call: ParkedCall) -> None:
        """The coming `queued` event with this key is `call` going on: its record and questions stay."""

    @property
    def parked(self) -> Sequence[ParkedCall]:
        """As of opening: the session's own calls that can go on, in order. They are not in `recovered`."""

    @property
    def refused(self) -> Sequence[Result]:
        """Those of `recovered` that this opening found unfinished, with a question in or below them."""


class Recorder(AbstractAsyncContextManager[object], Protocol):
    """A journal. The runtime enters it first and exits it last."""

    def open_session(
        self,
        id: str,
        *,
        agent: str | None,
        parent_id: str | None,
        parent_key: int | None,
        text_limit: TextLimit,
    ) -> AbstractAsyncContextManager[SessionLog]:
        """For a child session, `parent_id` is its parent session's id and `parent_key` the opening call's."""

    @property
    def path(self) -> Path | None:
        """Its file, if it is one."""

    async def questions(self) -> list[Question]:
        """Those with no answer that have not expired by `wall_time()`, oldest first."""

    async def answer(self, id: str, value: str) -> None:
        """Store the JSON `value` durably, or raise `AnswerError`."""
