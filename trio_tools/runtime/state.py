"""What the calls of one runtime, and of one session, share."""

import itertools
import logging
import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import trio

from ..results import TextLimit
from ..scopes import Alarms, SpinBreaker
from ..tools import Tool, ToolList
from .call import After, Before
from .events import Event, Listener
from .gates import Gate
from .recording import Recorder, SessionLog
from .resources import Resources
from .timeouts import Timeouts

if TYPE_CHECKING:
    from .job import Job
    from .session import Session
    from .step import Step

log = logging.getLogger("trio_tools")


@dataclass(eq=False)
class RuntimeState:
    nursery: trio.Nursery
    """Holds the block of `open_runtime` and the hosts of toolsets; an error here closes the runtime."""
    calls: trio.Nursery
    """Holds a task for each call. Shielded: cancellation reaches a call only through `Job.stop`."""
    alarms: Alarms
    timeouts: Timeouts
    slots: Gate
    show_errors: bool
    text_limit: TextLimit
    journal: Recorder | None
    worker_env: Mapping[str, str]

    def __post_init__(self) -> None:
        self.now = trio.lowlevel.current_clock().current_time
        self.token = trio.lowlevel.current_trio_token()
        self.call_numbers = itertools.count(1)
        self.key_base = secrets.randbits(62)  # so that one listener can serve several runtimes
        self.resources = Resources(self.nursery)
        self.spin_breaker = SpinBreaker(patience=min(self.timeouts.grace, 1.0))
        # An abandoned thread keeps its token, so any finite limiter would be used up by hung ones.
        self.threads = trio.CapacityLimiter(math.inf)
        self.sessions: dict[SessionState, Session] = {}
        self.lingering: dict[Step, None] = {}
        self.closed = False

    def end_of_grace(self) -> float:
        return self.now() + self.timeouts.grace

    def raise_ctrl_c(self, error: BaseException) -> None:
        """Close the runtime in good order, and raise `error` out of `open_runtime`."""

        async def propagate() -> None:
            raise error

        if not self.nursery.cancel_scope.cancel_called:
            self.nursery.start_soon(propagate)
            self.nursery.cancel_scope.cancel()


@dataclass(frozen=True)
class Policy:
    """What a session inherits from its runtime or its parent session, and adds to."""

    tools: ToolList
    """What may be called."""
    sources: Sequence[ToolList]
    """Every tool that exists, allowed or not."""
    allow: Sequence[Callable[[Tool], bool]] = ()
    before: Sequence[Before] = ()
    after: Sequence[After] = ()
    listeners: Sequence[Listener] = ()
    deps: Any = None
    max_concurrency: float = 64


@dataclass(eq=False)
class SessionState:
    runtime: RuntimeState
    id: str
    agent: str | None
    policy: Policy
    log: SessionLog | None
    caller: "Step | None"
    """For a child session, the code that opened it."""
    public: "Session" = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.slots = (Gate(self.policy.max_concurrency), self.runtime.slots)
        self.locks: dict[str, Gate] = defaultdict(partial(Gate, 1))
        self.resources = Resources(self.runtime.nursery)
        # One thread at a time: each busy one slows the event loop by taking turns with it.
        self.validating = trio.CapacityLimiter(1)
        self.jobs: dict[Job, None] = {}
        self.observed = bool(self.policy.listeners) or self.log is not None
        self.has_preludes = bool(self.policy.before) or self.log is not None
        self.tool_timeout = self.runtime.timeouts.inherited(self.agent)
        self.task_timeout = self.runtime.timeouts.inherited(self.agent, task=True)
        self.closed = False

    def record(self, event: Event) -> None:
        if self.log is not None:
            self.log.record(event)

    def announce(self, event: Event) -> None:
        for listener in self.policy.listeners:
            try:
                listener(event)
            except Exception:
                log.exception("on_event raised on the %s event of %s", event.kind, event.name)
