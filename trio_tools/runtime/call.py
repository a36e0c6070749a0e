"""A call: the request, why it may be cut short, and its state while it is in flight."""

import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import trio
from exceptiongroup import BaseExceptionGroup
from trio.lowlevel import Task, enable_ki_protection

from ..results import ErrorInfo, Image, OutputBuffer, Reply, Result, Status
from ..scopes import (
    ClockHold,
    Deadline,
    StallScope,
    check_seconds,
    leaves,
    never_stalls,
    parked_at,
    walk_tasks,
)
from ..threads import ThreadCancelled, ToolThread
from ..tools import Tool
from .events import CallState, Event, EventKind
from .limits import Limit, Place
from .state import SessionState, log

Arguments: TypeAlias = Mapping[str, Any] | str | None
Role: TypeAlias = Literal["before", "journal", "tool", "after"]


@dataclass(frozen=True)
class Call:
    """One call. `arguments` is a mapping or the model's JSON text; in a hook, the validated dict."""

    id: str
    name: str
    arguments: Any = None
    timeout: float | None = None
    error: ErrorInfo | None = None
    """Fails the call without running it, as a provider format does for one that the token limit cut off."""

    def __post_init__(self) -> None:
        if not (isinstance(self.id, str) and isinstance(self.name, str)):
            raise TypeError(f"a call's id and name must be strings, not {self.id!r} and {self.name!r}")
        if self.timeout is not None:
            check_call_timeout(self.timeout)


def check_call_timeout(timeout: float) -> float:
    if not (seconds := check_seconds("a call's timeout", timeout, zero=0.0)):
        raise ValueError("a call's timeout cannot be 0, which may be a spent budget; math.inf is no limit")
    return seconds


class RunningCall(Protocol):
    """A call that was started and not waited for."""

    @property
    def id(self) -> str: ...

    @property
    def result(self) -> Result | None:
        """`None` until it is delivered."""

    def cancel(self) -> None:
        """Tear the call down. Its result comes within the grace."""

    async def wait(self) -> Result:
        """Its result. If this task is cancelled, the call is torn down before `Cancelled` propagates."""


class Cause(NamedTuple):
    """Why a scope was cancelled. `reason` completes a sentence that begins with the call's name."""

    status: Status
    kind: str
    reason: str
    time: float
    """When the grace began."""


def interruption(kind: str, reason: str, time: float | None = None) -> Cause:
    return Cause(Status.INTERRUPTED, kind, reason, trio.current_time() if time is None else time)


def caller_ended(time: float | None = None) -> Cause:
    return interruption("cancelled", "was cancelled because its caller had ended.", time)


class Batch:
    """Sibling calls, each dispatched by a task of one nursery."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.nursery = nursery
        self.calls: list[LiveCall] = []
        self.order = Limit(barrier=True)
        self.cause: Cause | None = None

    def stop(self, cause: Cause) -> None:
        self.cause = self.cause or cause
        self.nursery.cancel_scope.cancel(cause.kind)


@dataclass(slots=True)
class Draft:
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
class Children:
    """The nested calls of one call."""

    in_flight: dict["LiveCall", None] = field(default_factory=dict)
    results: list[Any] = field(default_factory=list)
    """A `Result` for each, once it has one."""
    arguments: list[object] = field(default_factory=list)
    order: Limit = field(default_factory=lambda: Limit(barrier=True))
    running: int = 0
    paused: int = 0


@dataclass(slots=True, eq=False, repr=False)
class LiveCall:
    """What `dispatch` shares with a call's `Context`, its parent and its session. It is a `RunningCall`."""

    session: SessionState
    number: int
    id: str
    name: str
    tool: Tool | None
    arguments: object = None
    timeout: float | None = None
    caller: "Stage | None" = None
    """For a nested call, the code that made it."""
    batch: Batch | None = None
    on_result: Callable[[Result], object] | None = None

    index: int = field(init=False)
    """Its place among its parent's results."""
    validated: dict[str, Any] = field(init=False)
    refusal: Reply | Exception | None = None
    """Why it cannot run at all."""
    place: Place | None = None
    began: float | None = None
    """When it left the queue."""
    due: float = math.inf
    """When its result is due: the end of its last stage's deadline and grace."""
    stage: "Stage | None" = None
    started: bool = False
    waiting_for: str | None = None
    paused: bool = False
    lingering: int = 0
    """How many things that it, or a call below it, gave up waiting for are still running."""
    children: Children | None = None
    said: Draft | None = None

    cause: Cause | None = None
    """Why it was cancelled from outside."""
    ctrl_c: KeyboardInterrupt | None = None
    waiting_in: trio.CancelScope | None = None
    result: Result | None = None
    done: trio.Event = field(default_factory=trio.Event)

    @property
    def draft(self) -> Draft:
        if self.said is None:
            self.said = Draft()
        return self.said

    @property
    def nested(self) -> Children:
        if self.children is None:
            self.children = Children()
        return self.children

    @property
    def in_flight(self) -> list["LiveCall"]:
        """Its nested calls that have no result yet."""
        return [] if self.children is None else list(self.children.in_flight)

    def callers(self) -> Iterator["Stage"]:
        """The code that made this call, the code that made that one, and so on."""
        caller = self.caller
        while caller is not None:
            yield caller
            caller = caller.call.caller

    def time_limit(self) -> float:
        """The seconds that the tool has, and that each hook has for itself."""
        tool, session = self.tool, self.session
        is_task = tool is not None and tool.kind == "task"
        own = self.timeout or (tool and tool.timeout)
        return own or session.runtime.timeouts.inherited(session.agent, task=is_task)

    def elapsed(self) -> float:
        # Rounded so that virtual times stay exact whatever the clock read at the start.
        return 0.0 if self.began is None else round(trio.current_time() - self.began, 9)

    def snapshot(self, where: str | None = None) -> CallState:
        parent_id = None if self.caller is None else self.caller.call.id
        return CallState(self.session.id, self.id, parent_id, self.name, self.elapsed(), self.paused, where)

    def event(self, kind: EventKind, **details: Any) -> Event:
        session, base = self.session, self.session.runtime.key_base
        parent = None if self.caller is None else self.caller.call
        return Event(
            kind,
            session.id,
            self.id,
            None if parent is None else parent.id,
            base + self.number,
            None if parent is None else base + parent.number,
            self.name,
            trio.current_time(),
            session.agent,
            None if self.tool is None else self.tool.kind,
            **details,
        )

    def emit(self, kind: EventKind, **details: Any) -> None:
        if self.session.observed:
            event = self.event(kind, **details)
            self.session.record(event)
            self.session.announce(event)

    def sequel(self) -> "LiveCall":
        """The same call with nothing said yet, to report on once more."""
        call = LiveCall(
            self.session, self.number, self.id, self.name, self.tool, None, self.timeout, self.caller
        )
        call.began, call.started = self.began, self.started
        return call

    # The tree of calls

    def adopt(self, child: "LiveCall") -> None:
        nested = self.nested
        child.index = len(nested.results)
        nested.results.append(None)
        nested.arguments.append(child.arguments)
        nested.in_flight[child] = None

    def leave_queue(self) -> None:
        self.began = trio.current_time()
        if self.caller is not None:
            siblings = self.caller.call.nested
            siblings.running += 1
            if siblings.paused:
                self.caller.call.update_clock_and_slot()

    def deliver(self, result: Result) -> None:
        self.result, self.waiting_in = result, None
        if self.caller is not None:
            parent = self.caller.call
            siblings = parent.nested
            del siblings.in_flight[self]
            siblings.results[self.index] = result
            siblings.running -= 1
            siblings.paused -= self.paused
            if parent.paused or siblings.paused or not siblings.in_flight:
                parent.update_clock_and_slot()  # first, so that it takes the slot that this call leaves
        if self.place is not None:
            self.place.release()
        self.done.set()
        if self.on_result is not None:
            try:
                self.on_result(result)
            except Exception:
                log.exception("on_result raised for %s", self.name)
        if self.session.policy.listeners:
            self.session.announce(self.event("finished", result=result))

    def count_lingering(self, change: int) -> None:
        for call in (self, *(caller.call for caller in self.callers())):
            call.lingering += change

    def update_clock_and_slot(self) -> None:
        """After a pause or a nested call has begun or ended. A call that only waits holds no slot."""
        stage, nested, place = self.stage, self.nested, self.place
        if stage is not None and stage.pauses:
            paused = idle = True
        else:
            paused, idle = 0 < nested.paused == nested.running, bool(nested.in_flight)
        if stage is not None:
            stage.update_clock(paused, idle)
        if stage is not None and place is not None:
            if idle:
                # A hook that waits gives up the tool's lock too, or other calls would wait for that person.
                lock = place.sequential and stage.role == "before"
                place.release(keep=len(place.limits) - len(self.session.slots) - lock)
            elif stage.role == "tool":
                place.push_in()  # running code cannot be made to queue
        if paused != self.paused and self.result is None:
            self.paused = paused
            if self.caller is not None:
                self.caller.call.nested.paused += 1 if paused else -1
                self.caller.call.update_clock_and_slot()

    # Cancellation

    def stop(self, cause: Cause | None = None) -> None:
        """End the wait that `dispatch` is in. The earliest cause above the call is the one reported."""
        if self.cause is None and self.result is None:
            causes = [caller.cause_for_nested() for caller in self.callers()]
            causes += [None if self.batch is None else self.batch.cause, cause]
            unknown = interruption("cancelled", "was cancelled by its caller.")
            self.cause = min(filter(None, causes), key=lambda each: each.time, default=unknown)
            if self.waiting_in is not None:
                self.waiting_in.cancel()

    def stop_nested(self, cause: Cause) -> None:
        for nested in self.in_flight:
            nested.stop(cause)

    @enable_ki_protection
    def cancel(self) -> None:
        self.stop()

    def is_cancelled(self) -> bool:
        """For its own task to ask, before it starts anything."""
        if trio.current_effective_deadline() == -math.inf:
            self.stop()
        return self.cause is not None

    async def wait_in(self, scope: trio.CancelScope, wait: Callable[[], Awaitable[object]]) -> None:
        """Await `wait()` in `scope`. If the call is cancelled, set `cause` and return.

        The call still needs its result, so `Cancelled` stops here. It is not lost: a cancelled scope
        raises it again at the next checkpoint.
        """
        if self.cause is not None:
            return
        try:
            with scope as self.waiting_in:
                await wait()
        except trio.Cancelled:
            self.stop()
        except KeyboardInterrupt as error:
            self.ctrl_c = error
            self.stop(interruption("interrupted", "was interrupted by Ctrl-C."))

    @never_stalls
    @enable_ki_protection
    async def wait(self) -> Result:
        try:
            await self.done.wait()
        except (trio.Cancelled, KeyboardInterrupt):
            self.stop()
            with trio.CancelScope(shield=True):
                await self.done.wait()
            raise
        assert self.result is not None
        return self.result


@dataclass(slots=True, eq=False, repr=False)
class Stage:
    """One run of somebody else's code for a call: a hook, or the tool itself."""

    call: LiveCall
    role: Role
    seconds: float
    deadline: Deadline
    task: Task | None = None
    nursery: trio.Nursery = field(init=False)
    tracker: StallScope | None = None
    thread: ToolThread[Any] | None = None
    pauses: dict[object, float] = field(default_factory=dict)
    """Each open `paused()` block, oldest first, with the time at which it goes unanswered."""
    holds: list[ClockHold] = field(default_factory=list)
    idle: bool = False

    over: trio.Event = field(default_factory=trio.Event)
    """The code has returned or raised, or has been cancelled."""
    over_at: float = math.inf
    cause: Cause | None = None
    """Why it was cancelled."""
    unwound: trio.Event = field(default_factory=trio.Event)
    """Its nursery is empty."""
    closed: bool = False
    """Its grace is over."""
    lingers: bool = False
    returned: bool = False
    value: Any = None
    error: BaseException | None = None
    overrun: float = 0.0

    @property
    def succeeded(self) -> bool:
        return self.returned and self.error is None and self.cause is None

    def cancel(self, cause: Cause) -> None:
        if not self.over.is_set():
            self.cause, self.over_at = cause, cause.time
            self.over.set()
            self._cancel_scope(cause.reason)

    def _cancel_scope(self, reason: str) -> None:
        self.deadline.inner.cancel(f"{self.call.name} {reason}")
        if self.task is not None:
            self.call.session.runtime.spin_breaker.watch(self.task)

    def finish(self) -> None:
        """Its code has returned or raised."""
        if not self.over.is_set() and (now := trio.current_time()) >= self.deadline.at:
            if trio.current_effective_deadline() == -math.inf:
                self.check_deadline()
            else:  # the event loop never got a turn in which to cancel it
                self.overrun = now - self.deadline.at
        if self.over.is_set():
            return
        self.over_at = now
        self.over.set()
        if self.nursery.child_tasks or self.nursery.cancel_scope.cancel_called:
            self._cancel_scope("has ended.")
        else:
            self.unwound.set()  # leaving an empty nursery would cost the result a turn of the loop

    def fail(self, error: BaseException) -> None:
        errors = [each for each in leaves(error) if not isinstance(each, trio.Cancelled | ThreadCancelled)]
        if ctrl_c := next((each for each in errors if isinstance(each, KeyboardInterrupt)), None):
            cause = interruption("interrupted", "was interrupted by Ctrl-C.")
            self.cancel(cause)
            self.cause = cause
            self.call.stop(cause)
            self.call.session.runtime.raise_ctrl_c(ctrl_c)
        elif errors:
            self.error = errors[0] if len(errors) == 1 else BaseExceptionGroup("errors in one call", errors)

    def may_call(self) -> bool:
        """Within the grace it may still make calls under a shield, which a thread does not have."""
        return not self.over.is_set() or (self.call.stage is self and not self.closed and self.thread is None)

    def detach(self) -> None:
        """The call goes on without this stage. If anything of it still runs, it lingers."""
        call, session = self.call, self.call.session
        if not self.over.is_set():
            self.cancel(call.cause or caller_ended())
        call.stage, call.due = None, self.deadline.at + session.runtime.timeouts.grace
        for hold in self.holds:
            hold.release()
        if self.pauses:
            call.update_clock_and_slot()
        if not self.unwound.is_set() or self.thread is not None:
            self.lingers = True
            session.runtime.lingering[self] = None
            call.count_lingering(+1)
            if self._holds_its_tool():
                session.lingering_calls[call.name].append(call.id)

    def stop_lingering(self) -> None:
        call, session = self.call, self.call.session
        del session.runtime.lingering[self]
        call.count_lingering(-1)
        if self._holds_its_tool():
            session.lingering_calls[call.name].remove(call.id)

    def _holds_its_tool(self) -> bool:
        return self.role == "tool" and self.call.tool is not None and self.call.tool.sequential

    def check_deadline(self) -> None:
        """Name the cause if the deadline has passed. Several tasks wake then, and any may be first to ask."""
        if trio.current_time() >= (at := self.deadline.at):
            if self.deadline.remaining is not None:
                approval = self.call.session.runtime.timeouts.approval
                reason = f"waited {approval:g} s for a person and went unanswered."
                self.cancel(Cause(Status.TIMEOUT, "unanswered", reason, at))
            else:
                self.cancel(Cause(Status.TIMEOUT, "timeout", f"timed out after {self.seconds:g} s.", at))

    def cause_for_nested(self) -> Cause | None:
        self.check_deadline()
        if self.cause is None:
            return caller_ended(self.over_at) if self.over.is_set() else None
        if self.cause.status is Status.INTERRUPTED:
            return self.cause
        what = "stalled" if self.cause.status is Status.STALLED else "timed out"
        return interruption("cancelled", f"was cancelled because its caller {what}.", self.cause.time)

    def update_clock(self, paused: bool, idle: bool) -> None:
        if self.over.is_set():
            return
        call = self.call
        is_program = self.role == "tool" and call.tool is not None and call.tool.kind == "program"
        inherits = call.timeout is None and call.tool is not None and call.tool.timeout is None
        if paused or (idle and is_program and inherits):
            self.deadline.pause(next(iter(self.pauses.values()), math.inf))
        else:
            self.deadline.resume()
        if self.tracker is not None and idle != self.idle:
            self.idle = idle
            self.tracker.count_pending(1 if idle else -1)

    def where(self) -> str:
        """Where its code is now."""
        if self.thread is not None and self.thread.running:
            return self.thread.where()
        assert self.task is not None
        tasks = [self.task, *walk_tasks(self.task.child_nurseries)]
        # A task with children still running is usually just waiting for them.
        innermost = [task for task in tasks if not any(each.child_tasks for each in task.child_nurseries)]
        return "; ".join(sorted({parked_at(task) for task in innermost}))
