"""The seam between code mode and whatever runs the Python.

An engine supplies workers. A worker runs a program in lock step with the host: it computes until it can go
no further, reports a `Step`, and does nothing more until it is resumed with `Response`s.

Everything else is the same for every engine and stays on the host's side of this seam: cleaning the source,
binding arguments, dispatch, encoding tool results, the limits on calls, output and compute time, the worker
cap, kept state, holding a virtual clock still, and the wording of diagnostics.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import pydantic_core

from ..results import BYTES_MARK, restore_bytes
from .tape import Tape
from .workspace import Access, Folder


def read_json(text: bytes | bytearray) -> Any:
    """What a worker sent, with its bytes restored. Raises `ValueError`."""
    parsed = pydantic_core.from_json(text)
    return restore_bytes(parsed) if BYTES_MARK.encode() in text else parsed


@dataclass(frozen=True)
class EngineOptions:
    """The one argument of an engine's constructor."""

    memory: int
    max_calls: int
    max_workers: int
    keep_state: bool
    compute_time: float
    """The host enforces it; an engine may use it as a backstop."""
    access: Access


class Program(NamedTuple):
    source: str
    """Free of fences, indentation and carriage returns, with the model's line numbers."""
    tools: Collection[str]
    """The dotted paths after `tools.`; the same object until the tools change."""
    functions: Collection[str]
    """Host functions that the program sees as globals: `search_tools` and the extensions."""
    write: Callable[[str], None]
    """Takes prints, on Trio's thread. It never raises: past the limit, the host cancels the step."""
    show: Callable[[bytes], None] | None = None
    """Takes pictures, as PNG, if the program may make any."""
    keywords: Mapping[str, Sequence[str]] = {}
    """By path, for the tools that the source mentions and that refuse any other keyword."""
    tape: Tape | None = None
    """An engine that can replay records each step here. If it has turns already, `Worker.start` replays
    them, and returns one step that holds every call which the program made."""


class Request(NamedTuple):
    """A call that the program has begun. The arguments are as `read_json` gives them."""

    id: int
    """Unique among the calls in flight."""
    name: str
    """As the program spells it: `tools.github.search`, or `search_tools`. It need not exist."""
    args: list[Any]
    kwargs: dict[str, Any]
    line: int | None = None


class Response(NamedTuple):
    """The outcome of a `Request`: a value, or a failure for the program to raise."""

    id: int
    json: bytes
    """The value as JSON (`NaN` and `Infinity` included), or the failure's message as a JSON string."""
    failure: str | None = None
    """`timeout`, `denied`, `unknown_tool`, `invalid_input`, `invalid_output` or `tool_failure`."""
    value: bytes = b"null"
    """With a failure, the JSON of what the tool returned all the same, such as a command's output."""


class Remark(NamedTuple):
    """Something at a line of the program."""

    line: int | None
    text: str


@dataclass(frozen=True)
class Returned:
    value: Any = None
    """As `read_json` gives it; `None` if the program had no value."""
    assigned: str | None = None
    """What the last statement assigned to, if it was an assignment."""


@dataclass(frozen=True)
class Raised:
    kind: Literal["parse_error", "unknown_tool", "unusable_value", "memory_limit", "uncaught_exception"]
    type: str
    """The exception's class name."""
    message: str
    line: int | None = None
    traceback: str = ""
    """The program's own frames, without the closing `Type: message` line."""
    name: str | None = None
    """The missing variable, module, or tool (its path after `tools.`)."""
    failure: str | None = None
    """`Response.failure`, if the exception was raised for a response."""
    has_run: bool = True
    """False for a mistyped tool or keyword that was found beforehand."""


@dataclass(frozen=True)
class Stalled:
    """Nothing is ready, and there is no timer and no call in flight."""

    waits: Sequence[Remark] = ()
    """Where each task is parked, and that line's source; the main task first."""


Ending = Returned | Raised | Stalled


@dataclass(slots=True)
class Step:
    """What a worker did since it was last resumed."""

    calls: Sequence[Request] = ()
    cancelled: Sequence[int] = ()
    """Calls that the program gave up. They get no response."""
    wake_at: float | None = None
    """The next timer, on Trio's clock. A time that has passed asks to be resumed at once."""
    ending: Ending | None = None
    """Set on the last step. The host then starts no more calls, and cancels and reports those in flight."""
    warnings: Sequence[Remark] = ()
    size: int = 0
    """About how much of the host's memory `calls` take, so that the total can be bounded."""


class WorkerError(Exception):
    """The worker is lost or given up, or could not be had. The message is for the model."""

    def __init__(self, message: str, *, kind: str = "worker_crash", line: int | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.line = line


def unavailable(reason: str) -> WorkerError:
    return WorkerError(f"The sandbox cannot start: {reason}.", kind="sandbox_unavailable")


class Worker(Protocol):
    """Runs one program; with `keep_state`, one session's programs in turn, keeping their variables.

    `start` and `resume` may raise `WorkerError`, and must give way to cancellation at once. After either,
    it is asked only to `locate` and `aclose`. `now` is Trio's current time.
    """

    pid: int

    @property
    def is_alive(self) -> bool:
        """Asked of a kept worker before its next program."""

    async def start(self, program: Program, now: float) -> Step: ...

    async def resume(self, responses: Sequence[Response], now: float) -> Step: ...

    async def locate(self) -> int | None:
        """Return the line that a program cut short was at, if that can be told. It may never return."""

    async def aclose(self) -> None:
        """Stop the worker, even if cancelled, and pass its last prints to `Program.write`."""


class Engine(Protocol):
    """Entered once, in a task that lives as long as the toolset. Workers are closed before it exits."""

    @property
    def language_notes(self) -> Sequence[str]:
        """Sentences for the model on what this engine's Python can and cannot do."""

    async def __aenter__(self) -> object: ...

    async def __aexit__(self, *exc_info: Any) -> bool | None: ...

    async def new_worker(self, folder: Folder | None = None) -> Worker:
        """Return a worker that has run no one's program, or raise `WorkerError`.

        It gets a folder to work in if, and only if, `Access.has_files`.
        """
