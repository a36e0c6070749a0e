"""What listeners and the journal are told."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ..results import Result

EventKind: TypeAlias = Literal["queued", "started", "output", "progress", "note", "finished"]


@dataclass(frozen=True)
class Event:
    """One step in the life of a call, which is `queued` once and `finished` once.

    `queued` is emitted in the caller's task; `started` in the tool's own, just before it runs.
    Only a journal is told of a `note`.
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


Listener: TypeAlias = Callable[[Event], object]
