"""One call in flight: its place in the queues and in the tree of calls."""

import contextvars
import functools
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import trio
from trio.lowlevel import Task, enable_ki_protection

from ..results import Image, OutputBuffer, Result
from ..scopes import wait_forwarding_cancel
from ..tools import Tool
from .endings import CANCELLED, Ending
from .events import Event, EventKind
from .gates import Gate
from .state import SessionState, log

if TYPE_CHECKING:
    from .step import Step

_SLOT_GATES = 2  # a job's last gates: the session's limit and the runtime's


@dataclass
class Remarks:
    """What a call has said through its `Context`. It reaches the result however the call ends."""

    output: OutputBuffer = field(default_factory=OutputBuffer)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    line: int | None = None
    body: str | None = None
    """Stands in for the value in the text."""
    show_output: bool = True
    text_is_a_hooks: bool = False


@dataclass(slots=True)
class NestedCalls:
    """The calls that one call has made."""

    in_flight: dict["Job", None] = field(default_factory=dict)
    results: list[Any] = field(default_factory=list)
    """A `Result` for each, once it has one."""
    arguments: list[object] = field(default_factory=list)
    order: Gate = field(default_factory=lambda: Gate(barrier=True))
    running: int = 0
    paused: int = 0


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """The runtime's record of a call."""

    session: SessionState
    number: int
    id: str
    name: str
    arguments: object
    timeout: float | None
    main: Callable[["Job"], Awaitable[None]]
    on_result: Callable[[Result], object] | None
    waiters: list[Task]

    tool: Tool | None = None
    validated: dict[str, Any] = field(init=False)
    bulky: dict[str, Any] | None = None
    """Its arguments, if they are to be validated only once it has left the queue."""
    sequential: bool = False
    parent: "Job | None" = None
    siblings: NestedCalls = field(init=False)
    """Its parent's calls, if it has a parent."""
    depth: int = 0
    index: int = 0
    """Its place among its parent's calls."""
    nested: NestedCalls | None = None

    gates: Sequence[Gate] = ()
    gates_passed: int = 0
    has_slot: bool = False
    waiting_at: Gate | None = None
    slot_regained: trio.Event | None = None
    context: contextvars.Context | None = None
    began: float | None = None
    """When it left the queue."""

    step: "Step | None" = None
    last_step: "Step | None" = None
    started: bool = False
    paused: bool = False
    stopped: Ending | None = None
    grace_ends: float = math.inf
    remarks: Remarks | None = None
    lingering: int = 0
    """Things still running that it, or a call below it, gave up waiting for."""

    refusal: Result | None = None
    """The result of a call that cannot run at all."""
    draft: Result | None = None
    """The result before `after` hooks."""
    final: Result | None = None
    """The result on its way to the journal."""
    result: Result | None = None

    @property
    def children(self) -> list["Job"]:
        """Its nested calls in flight."""
        return [] if self.nested is None else list(self.nested.in_flight)

    def nest(self) -> NestedCalls:
        if self.nested is None:
            self.nested = NestedCalls()
        return self.nested

    @property
    def key(self) -> int:
        return self.session.runtime.key_base + self.number

    @property
    def parent_id(self) -> str | None:
        return None if self.parent is None else self.parent.id

    def remark(self) -> Remarks:
        if self.remarks is None:
            self.remarks = Remarks()
        return self.remarks

    def elapsed(self) -> float:
        # Rounded so that virtual times stay exact whatever the clock read at the start.
        return 0.0 if self.began is None else round(self.session.runtime.now() - self.began, 9)

    def event(self, kind: EventKind, **details: Any) -> Event:
        session, parent = self.session, self.parent
        parent_id, parent_key = (None, None) if parent is None else (parent.id, parent.key)
        now = session.runtime.now()
        return Event(
            kind,
            session.id,
            self.id,
            parent_id,
            self.key,
            parent_key,
            self.name,
            now,
            session.agent,
            None if self.tool is None else self.tool.kind,
            **details,
        )

    def emit(self, kind: EventKind, **details: Any) -> None:
        if self.session.observed:
            event = self.event(kind, **details)
            # After a crash a model reads stored output, which no `after` hook could redact.
            if kind != "output" or not self.session.policy.after:
                self.session.record(event)
            self.session.announce(event)

    # Queues

    def advance(self) -> None:
        """Pass the remaining gates, or wait at one."""
        for gate in self.gates[self.gates_passed :]:
            if not gate.take(self):
                gate.queue(self)
                # Another task will let it in, but it must run with its own caller's context variables.
                self.context = self.context or contextvars.copy_context()
                return
            self.gates_passed += 1
        self.has_slot = self.gates_passed > 0
        if self.slot_regained is not None:
            self.slot_regained.set()
            return
        runtime = self.session.runtime
        self.began = runtime.now()
        if self.parent is not None:
            self.siblings.running += 1
            if self.siblings.paused:
                self.parent.settle()
        if self.context is None:
            runtime.calls.start_soon(self.main, self, name=self.name)
        else:
            self.context.run(runtime.calls.start_soon, self.main, self, name=self.name)  # type: ignore[arg-type]

    def admit(self) -> None:
        self.waiting_at = None
        self.gates_passed += 1
        self.advance()

    async def regain_slot(self) -> None:
        """Queue again for the slot that a hook gave up."""
        self.slot_regained = trio.Event()
        self.advance()
        await self.slot_regained.wait()

    def _leave_gates(self, keep: int = 0) -> None:
        held, self.gates_passed, self.has_slot = self.gates[keep : self.gates_passed], keep, False
        for gate in held[::-1]:
            gate.leave()

    # The tree

    def adopt(self, child: "Job") -> None:
        nested = child.siblings = self.nested or self.nest()
        child.parent, child.depth, child.index = self, self.depth + 1, len(nested.results)
        nested.results.append(None)
        nested.arguments.append(child.arguments)
        nested.in_flight[child] = None

    def settle(self) -> None:
        """Bring its clock, its slot and its parent in line with its pauses and its nested calls."""
        step, nested = self.step, self.nested or self.nest()
        if step is not None and step.pauses:
            paused = idle = True
        else:
            paused, idle = 0 < nested.paused == nested.running, bool(nested.in_flight)
        if step is not None:
            step.set_waiting(paused, idle)
        if idle:
            if self.has_slot:
                # A hook that waits gives up the tool's lock too, or other callers would wait for that person.
                gives_up = _SLOT_GATES + (self.sequential and step is not None and step.role == "before")
                self._leave_gates(len(self.gates) - gives_up)
        elif not self.has_slot and step is not None and step.role == "tool":
            # Running code cannot be made to queue. Usually it takes the slot that its last call is leaving.
            for gate in self.gates[self.gates_passed :]:
                gate.inside += 1
            self.gates_passed, self.has_slot = len(self.gates), True
        if paused != self.paused and self.result is None:
            self.paused = paused
            if self.parent is not None:
                self.siblings.paused += 1 if paused else -1
                self.parent.settle()

    def count_lingering(self, change: int) -> None:
        job: Job | None = self
        while job is not None:
            job.lingering += change
            job = job.parent

    # Ending

    def stop(self, ending: Ending, grace_ends: float | None = None) -> None:
        """Tear the call down. The first reason given is the one reported."""
        if self.result is not None or self.stopped is not None:
            return
        self.stopped = ending
        self.grace_ends = self.session.runtime.end_of_grace() if grace_ends is None else grace_ends
        if self.step is not None:
            self.step.stop(ending, self.grace_ends)
        elif self.waiting_at is not None:
            self.waiting_at.withdraw(self)
            self._leave_gates()
            self.gates = ()
            self.advance()

    @enable_ki_protection
    def cancel(self) -> None:
        # A caller's scope is cancelled a moment before its alarm rings; the true reason is its deadline.
        if self.parent is not None and self.parent.step is not None:
            self.parent.step.check_expiry()
        self.stop(CANCELLED)

    def deliver(self, result: Result) -> None:
        self.result, self.last_step = result, None
        if self.on_result is not None:  # first, so that a sandbox works while the books are done
            try:
                self.on_result(result)
            except Exception:
                log.exception("on_result raised for %s", self.name)
        self.session.jobs.pop(self, None)
        if (parent := self.parent) is not None:
            siblings = self.siblings
            del siblings.in_flight[self]
            siblings.results[self.index] = result
            siblings.running -= self.began is not None
            siblings.paused -= self.paused
            if parent.paused or siblings.paused or not siblings.in_flight:
                parent.settle()
        self._leave_gates()
        while self.waiters:
            trio.lowlevel.reschedule(self.waiters.pop())

    def forward_cancel(self) -> bool:
        self.cancel()
        return True

    @enable_ki_protection
    async def wait(self) -> Result:
        if self.result is None:
            await wait_forwarding_cancel(self.waiters, self.forward_cancel)
        else:
            await trio.lowlevel.checkpoint()
        assert self.result is not None
        return self.result


@enable_ki_protection
async def wait_for_all(jobs: Iterable[Job], on_cancel: Callable[[], bool] = lambda: True) -> None:
    """Wait for every result. A cancellation calls `on_cancel` and, if that says so, is raised at the end."""
    pending = (job for job in jobs if job.result is None)
    forward_once = functools.cache(on_cancel)
    try:
        for job in pending:
            await wait_forwarding_cancel(job.waiters, forward_once)
    except BaseException:
        with trio.CancelScope(shield=True):
            await wait_for_all(pending)
        raise
