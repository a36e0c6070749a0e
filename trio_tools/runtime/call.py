"""A call in flight: its place in the tree of calls, and how a cancellation reaches it."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from ..results import CallState, Draft, Event, EventKind, Reply, Result
from ..scopes import never_stalls
from ..tools import Tool
from .limits import Limit, Place
from .stage import Cause, Stage, by_ctrl_c, interruption
from .state import SessionState, log


@dataclass(slots=True, eq=False)
class Siblings:
    """The calls of one batch, or the nested calls of one call."""

    order: Limit = field(default_factory=lambda: Limit(barrier=True))
    in_flight: dict["LiveCall", None] = field(default_factory=dict)
    queued: deque["LiveCall"] = field(default_factory=deque)
    running: int = 0
    paused: int = 0
    cause: Cause | None = None
    """Why the scope of a batch was cancelled."""


@dataclass(slots=True, eq=False, repr=False)
class LiveCall:
    """What `dispatch` shares with a call's `Context`, its parent and its session. It is a `RunningCall`.

    Its session fills in what comes before `place`, and its `Context` what it has `said`, its `pauses` and
    `waiting_for`. The rest is written by `dispatch` and the methods below.
    """

    session: SessionState
    number: int
    id: str
    name: str
    tool: Tool | None
    arguments: object = None
    timeout: float | None = None
    parent: "LiveCall | None" = None
    caller: Stage | None = None
    """The stage of `parent` that made this call."""
    siblings: Siblings | None = None
    on_result: Callable[[Result], object] | None = None

    index: int = field(init=False)
    """Its place among its parent's results."""
    validated: dict[str, Any] = field(init=False)
    refusal: Reply | BaseException | None = None
    """Why it cannot run at all."""
    place: Place = field(default_factory=Place)
    start_task: Callable[[], object] | None = None
    """Set while it is queued and has no task."""
    began: float | None = None
    """When it left the queue."""
    stage: Stage | None = None
    """The one stage that may make nested calls, until its grace is over."""
    expires: float | None = None
    """The deadline of its tool, or of the hook that kept that from running."""
    started: bool = False
    waiting_for: str | None = None
    pauses: dict[object, float] = field(default_factory=dict)
    """When each open `paused()` block began."""
    paused: bool = False
    lingering: int = 0
    """How many things still run that it, or a call below it, gave up waiting for."""
    children: Siblings | None = None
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
            shows_calls = self.tool is not None and self.tool.kind != "tool"
            self.said = Draft(self.id, self.name, self.session.runtime.text_limit, shows_calls)
        return self.said

    @property
    def nested(self) -> Siblings:
        self.children = self.children or Siblings()
        return self.children

    @property
    def queued(self) -> bool:
        return self.place.waiting_at is not None

    def lineage(self) -> Iterator["LiveCall"]:
        """This call, its parent, and so on up."""
        call: LiveCall | None = self
        while call is not None:
            yield call
            call = call.parent

    def time_limit(self) -> float:
        """The seconds that the tool has, and that each hook has for itself."""
        tool, session = self.tool, self.session
        own, is_task = self.timeout or (tool and tool.timeout), tool is not None and tool.kind == "task"
        return own or session.runtime.timeouts.inherited(session.agent, task=is_task)

    def elapsed(self) -> float:
        # Rounded so that virtual times stay exact whatever the clock read at the start.
        return 0.0 if self.began is None else round(trio.current_time() - self.began, 9)

    def snapshot(self, where: str | None = None) -> CallState:
        parent_id = None if self.parent is None else self.parent.id
        return CallState(self.session.id, self.id, parent_id, self.name, self.elapsed(), self.paused, where)

    def event(self, kind: EventKind, **details: Any) -> Event:
        session, parent, base = self.session, self.parent, self.session.runtime.key_base
        parent_id, parent_key = (None, None) if parent is None else (parent.id, base + parent.number)
        place = (session.id, self.id, parent_id, base + self.number, parent_key)
        tool_kind = None if self.tool is None else self.tool.kind
        return Event(kind, *place, self.name, trio.current_time(), session.agent, tool_kind, **details)

    def emit(self, kind: EventKind, *, store: bool = True, announce: bool = True, **details: Any) -> None:
        journal, listeners = self.session.log if store else None, self.session.policy.listeners
        if journal is not None or (announce and listeners):
            event = self.event(kind, **details)
            if journal is not None:
                journal.record(event)
            for listener in listeners if announce else ():
                try:
                    listener(event)
                except BaseException:
                    log.exception("on_event raised on the %s event of %s", kind, self.name)

    # The tree of calls

    def adopt(self, child: "LiveCall") -> None:
        child.index = len(self.draft.calls)
        self.draft.calls.append(None)
        self.draft.arguments.append(child.arguments)
        self.nested.in_flight[child] = None

    def leave_queue(self) -> None:
        self.began = trio.current_time()
        if self.parent is not None:
            self.parent.nested.running += 1
            if self.parent.nested.paused:
                self.parent.update_clock_and_slot()

    def deliver(self, result: Result) -> None:
        self.result, self.waiting_in = result, None
        if (parent := self.parent) is not None:
            siblings = parent.nested
            del siblings.in_flight[self]
            parent.draft.calls[self.index] = result
            siblings.running -= 1
            siblings.paused -= self.paused
            if parent.paused or siblings.paused or not siblings.in_flight:
                parent.update_clock_and_slot()  # first, so that it takes the slot that this call leaves
        if self.siblings is not None:
            self.siblings.in_flight.pop(self, None)
        self.place.release()
        self.done.set()
        if self.on_result is not None:
            try:
                self.on_result(result)
            except Exception:
                log.exception("on_result raised for %s", self.name)
        self.emit("finished", store=False, result=result)

    def count_lingering(self, change: int) -> None:
        for call in self.lineage():
            call.lingering += change

    def left_running(self, things: Iterable[str]) -> None:
        for what in things:
            self.count_lingering(+1)
            self.draft.warnings.append(f"Still running: {what}")

    def update_clock_and_slot(self) -> None:
        """After a pause or a nested call has begun or ended. A call that only waits holds no slot."""
        paused = bool(self.pauses) or 0 < self.nested.paused == self.nested.running
        if self.stage is not None:
            idle = paused or bool(self.nested.in_flight)
            if not self.stage.over:
                self._update_clock(self.stage, paused, idle)
            self._update_slot(self.stage, idle)
        if paused != self.paused and self.result is None:
            self.paused = paused
            if self.parent is not None:
                self.parent.nested.paused += 1 if paused else -1
                self.parent.update_clock_and_slot()

    def _update_clock(self, stage: Stage, paused: bool, idle: bool) -> None:
        tool = self.tool if stage.role == "tool" else None
        if self.pauses:
            stage.deadline.pause(min(self.pauses.values()), self.session.runtime.timeouts.approval)
        elif paused or (idle and tool and tool.kind == "program" and not (self.timeout or tool.timeout)):
            stage.deadline.pause()
        else:
            stage.deadline.resume()
        if stage.tracker is not None:
            stage.tracker.set_pending(self, idle)

    def _update_slot(self, stage: Stage, idle: bool) -> None:
        if idle:  # a hook that waits gives up the tool's lock too, or other calls would wait for that person
            self.place.release(
                keep=self.place.before_lock if stage.role == "before" else self.place.before_slots
            )
        elif stage.role == "tool":
            self.place.push_in()  # running code cannot be made to queue

    # Cancellation

    @enable_ki_protection
    def cancel(self, cause: Cause | None = None) -> None:
        """End the wait that `dispatch` is in. The earliest cause above the call is the one reported."""
        if self.cause is None and self.result is None:
            causes = [call.caller.cause_for_nested() for call in self.lineage() if call.caller is not None]
            causes += [None if self.siblings is None else self.siblings.cause, cause]
            unknown = interruption("cancelled", "was cancelled by its caller.")
            self.cause = min(filter(None, causes), key=lambda each: each.time, default=unknown)
            if self.stage is not None and self.stage.role != "after":  # which has the grace to finish in
                self.stage.check_deadline()
                self.stage.cancel(self.cause)
            if self.waiting_in is not None:
                self.waiting_in.cancel()
            self.ensure_task()

    def ensure_task(self) -> None:
        start, self.start_task = self.start_task, None
        if start is not None:
            start()

    def relay(self, cause: Cause | None) -> None:
        """`cancel`, called while Trio ends the wait. Ending it again would wake its task twice."""
        self.waiting_in = None
        self.cancel(cause)

    async def wait_in(self, scope: trio.CancelScope, wait: Callable[[], Awaitable[object]]) -> None:
        """Await `wait()` in `scope`. If the call is cancelled, set `cause` and return.

        The call still needs its result, so `Cancelled` stops here. It is not lost: a cancelled scope
        raises it again at the next checkpoint.
        """
        try:
            if self.cause is None:
                with scope as self.waiting_in:
                    await wait()
        except trio.Cancelled:
            self.cancel()
        except KeyboardInterrupt as error:
            self.ctrl_c = error
            self.cancel(by_ctrl_c())

    @never_stalls
    @enable_ki_protection
    async def wait(self) -> Result:
        try:
            await self.done.wait()
        except (trio.Cancelled, KeyboardInterrupt):
            self.cancel()
            with trio.CancelScope(shield=True):
                await self.done.wait()
            raise
        assert self.result is not None
        return self.result
