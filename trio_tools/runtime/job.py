"""One call in flight: its place in the queues and in the tree of calls."""

import contextvars
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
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


class Job:
    """The runtime's record of a call. Most calls never change the defaults below, so they cost nothing."""

    tool: Tool | None = None
    validated: dict[str, Any]
    sequential = False
    parent: "Job | None" = None
    index = 0
    """Its place among its parent's calls."""
    on_result: Callable[[Result], object] | None = None

    gates: Sequence[Gate] = ()
    gates_passed = 0
    has_slot = False
    waiting_at: Gate | None = None
    slot_regained: trio.Event | None = None
    context: contextvars.Context | None = None
    began: float | None = None
    """When it left the queue."""

    step: "Step | None" = None
    last_step: "Step | None" = None
    started = False
    stopped: Ending | None = None
    remarks: Remarks | None = None
    lingering = 0
    """Things still running that it, or a call below it, gave up waiting for."""

    children_in_flight = 0
    children_running = 0
    children_paused = 0
    paused = False

    refusal: Result | None = None
    """The result of a call that cannot run at all."""
    draft: Result | None = None
    """The result before `after` hooks."""
    final: Result | None = None
    """The result on its way to the journal."""
    result: Result | None = None

    def __init__(
        self,
        session: SessionState,
        id: str | None,
        name: str,
        arguments: object,
        timeout: float | None,
        main: Callable[["Job"], Awaitable[None]],
    ) -> None:
        self.session = session
        self.key = next(session.runtime.keys)
        self.id = f"call_{self.key}" if id is None else id
        self.name = name
        self.arguments = arguments
        self.timeout = timeout
        self.waiters: list[Task] = []
        self._main = main

    @cached_property
    def children(self) -> dict["Job", None]:
        return {}

    @cached_property
    def child_results(self) -> list[Any]:
        """A `Result` for each nested call, once it has one."""
        return []

    @cached_property
    def child_arguments(self) -> list[object]:
        return []

    @cached_property
    def child_order(self) -> Gate:
        return Gate(barrier=True)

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
            **details,
        )

    def emit(self, kind: EventKind, **details: Any) -> None:
        if self.session.observed:
            event = self.event(kind, **details)
            self.session.record(event)
            self.session.announce(event)

    # Queues

    def advance(self) -> None:
        """Pass the remaining gates, or wait at one."""
        for gate in self.gates[self.gates_passed :]:
            if not gate.enter(self):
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
            self.parent.children_running += 1
            self.parent.settle()
        if self.context is None:
            runtime.calls.start_soon(self._main, self, name=self.name)
        else:
            self.context.run(lambda: runtime.calls.start_soon(self._main, self, name=self.name))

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
        self.has_slot = False
        while self.gates_passed > keep:
            self.gates_passed -= 1
            self.gates[self.gates_passed].leave()

    # The tree

    def adopt(self, child: "Job") -> None:
        child.parent, child.index = self, len(self.child_results)
        self.child_results.append(None)
        self.child_arguments.append(child.arguments)
        self.children[child] = None
        self.children_in_flight += 1

    def settle(self) -> None:
        """Bring its clock, its slot and its parent in line with its pauses and its nested calls."""
        step = self.step
        own_pause = step is not None and bool(step.pauses)
        paused = own_pause or 0 < self.children_running == self.children_paused
        idle = own_pause or self.children_in_flight > 0
        if step is not None:
            step.set_waiting(paused=paused, idle=idle)
        if idle and self.has_slot:
            self._leave_gates(keep=len(self.gates) - _SLOT_GATES)
        elif not (idle or self.has_slot) and step is not None and step.role == "tool":
            # Running code cannot be made to queue. Usually it takes the slot that its last call is leaving.
            for gate in self.gates[self.gates_passed :]:
                gate.inside += 1
            self.gates_passed, self.has_slot = len(self.gates), True
        if paused != self.paused and self.result is None:
            self.paused = paused
            if self.parent is not None:
                self.parent.children_paused += 1 if paused else -1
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
        if self.step is not None:
            self.step.stop(ending, grace_ends)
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
        self.session.jobs.pop(self, None)
        if (parent := self.parent) is not None:
            del parent.children[self]
            parent.child_results[self.index] = result
            parent.children_in_flight -= 1
            parent.children_running -= self.began is not None
            parent.children_paused -= self.paused
            parent.settle()
        self._leave_gates()
        while self.waiters:
            trio.lowlevel.reschedule(self.waiters.pop())
        if self.on_result is not None:
            try:
                self.on_result(result)
            except Exception:
                log.exception("on_result raised for %s", self.name)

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
    try:
        for job in pending:
            await wait_forwarding_cancel(job.waiters, on_cancel)
    except BaseException:
        with trio.CancelScope(shield=True):
            await wait_for_all(pending)
        raise
