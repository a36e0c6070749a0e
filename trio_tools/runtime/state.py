"""What the calls of one runtime, and of one session, share."""

import bisect
import itertools
import logging
import secrets
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import trio

from ..processes import check_importable
from ..results import ParkedCall, Recorder, Result, SessionLog, TextLimit
from ..scopes import SpinBreaker
from ..settings import Timeouts
from ..threads import FromThreadScopes, LoopQueue
from ..tools import Resources, ToolList, Toolsets, ToolSource
from .limits import Limit
from .policy import Policy
from .questions import MemoryQuestions, QuestionStore
from .stage import Stage

log = logging.getLogger("trio_tools")

_MOST_LATE_RESULTS = 1000  # a host with a loop of its own may never take them


class ParkedCalls:
    """The parked calls of one session, in the order in which they were made."""

    def __init__(self, stored: Sequence[ParkedCall] = ()) -> None:
        # A call of this runtime is ordered by its key, which is positive.
        self._calls = [replace(call, order=index - len(stored)) for index, call in enumerate(stored)]
        self.session_state: dict[Any, Any] = {}
        """Without a journal, what their session kept, such as the conversation that they are part of."""

    def add(self, call: ParkedCall) -> None:
        bisect.insort(self._calls, call, key=lambda each: each.order)

    def has(self, id: str) -> bool:
        return any(call.id == id for call in self._calls)

    def peek(self) -> Sequence[ParkedCall]:
        return self._calls

    def take(self, id: str | None) -> list[ParkedCall]:
        """Remove and return the calls with this id, or all."""
        taken = [call for call in self._calls if id in (None, call.id)]
        self._calls = [call for call in self._calls if id not in (None, call.id)]
        return taken


@dataclass(eq=False)
class RuntimeState:
    nursery: trio.Nursery
    """Holds the block of `open_runtime` and the toolsets; an error here closes the runtime."""
    tasks: trio.Nursery
    """Holds the task of each running tool and hook. It is shielded: only a task's caller cancels it."""
    context_type: Callable[..., Any]
    """`Context`, which is built on sessions and on dispatch, and so cannot be imported by them."""
    timeouts: Timeouts
    slots: Limit
    show_errors: bool
    text_limit: TextLimit
    max_argument_bytes: int
    journal: Recorder | None
    worker_env: Mapping[str, str]

    def __post_init__(self) -> None:
        self.token = trio.lowlevel.current_trio_token()
        self.loop_queue = LoopQueue()
        self.key_base = secrets.randbits(62)  # so that one listener can serve several runtimes
        self.next_key = itertools.count(self.key_base + 1).__next__
        self.resources = Resources(self.nursery)
        self.spin_breaker = SpinBreaker(min(self.timeouts.grace, 1.0))
        self.sessions: dict[Any, None] = {}
        self.tool_lists: list[ToolList] = []
        """Its own and its open sessions'."""
        self.lingering: dict[Stage, Any] = {}
        """The stages that have outlived their grace, with their calls."""
        self.questions = MemoryQuestions()
        self.parked: dict[str, ParkedCalls] = {}
        """By the id of a session that has closed. Like `questions`, it is used only without a journal."""
        self.journal_is_stuck = False
        self.closed = False
        self.closing = trio.Event()
        """Set once its sessions have closed."""
        self._from_thread: FromThreadScopes | None = None

    def check_open(self) -> None:
        if self.closed:
            raise trio.ClosedResourceError("the runtime is closed")

    async def open_toolsets(self, sources: Iterable[ToolSource], exits: AsyncExitStack) -> ToolList:
        toolsets = Toolsets(self.nursery)
        exits.push_async_callback(toolsets.aclose)
        tools = await toolsets.open(sources)
        for tool in tools:
            if tool.isolation is not None:
                check_importable(tool.fn)
        self.tool_lists.append(tools)
        exits.callback(self.tool_lists.remove, tools)
        return tools

    def keep_parked(self, session_id: str, parked: ParkedCalls) -> None:
        """Keep the parked calls of a session that closes, for the next with its id."""
        for call in parked.take(None):
            kept = self.parked.setdefault(session_id, ParkedCalls())
            kept.add(call)
            kept.session_state = parked.session_state

    def expect_threads(self) -> None:
        """An instrument slows every task's start a little, so it waits for the first sync tool."""
        if self._from_thread is None:
            self._from_thread = FromThreadScopes()
            trio.lowlevel.add_instrument(self._from_thread)

    def abandon_threads(self) -> None:
        """Closing waits for no thread."""
        for stage in list(self.lingering):
            if stage.thread is not None:
                stage.thread.abandon()
                stage.unshield()
                del self.lingering[stage]
        if self._from_thread is not None:
            trio.lowlevel.remove_instrument(self._from_thread)

    def raise_ctrl_c(self, error: BaseException) -> None:
        """Close the runtime in good order, and raise `error` out of `open_runtime`."""

        async def propagate() -> None:
            raise error

        if not self.nursery.cancel_scope.cancel_called:
            self.nursery.start_soon(propagate)
            self.nursery.cancel_scope.cancel()


@dataclass(eq=False)
class SessionState:
    runtime: RuntimeState
    id: str
    agent: str | None
    policy: Policy
    log: SessionLog | None
    wait: bool
    parked: ParkedCalls
    make_context: Callable[..., Any] = field(init=False)

    def __post_init__(self) -> None:
        self.slots = (Limit(self.policy.max_concurrency), self.runtime.slots)
        self.locks: dict[str, Limit] = defaultdict(partial(Limit, 1))
        self.late_results: deque[Result] = deque(maxlen=_MOST_LATE_RESULTS)
        self.resources = Resources(self.runtime.nursery)
        self.questions: QuestionStore = self.runtime.questions if self.log is None else self.log
        self.closed = False
        self.has_lingered = False
        """Whether hooks may yet run for a late result."""

    def check_open(self) -> None:
        if self.closed:
            raise trio.ClosedResourceError(f"session {self.id!r} is closed")
