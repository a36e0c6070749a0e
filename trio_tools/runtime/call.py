"""A call in flight: its place in the tree of calls, and how a cancellation reaches it."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from ..results import CallState, Draft, Event, EventKind, ParkedCall, Reply, Result
from ..scopes import never_stalls
from ..tools import Tool
from .cause import Cause, by_caller, by_ctrl_c, by_parking
from .clock import CallClock
from .limits import Limit, Place
from .questions import CallQuestions
from .stage import Role, Stage
from .state import SessionState, log


class Siblings:
    """The calls of one batch, or the nested calls of one call."""

    def __init__(self) -> None:
        self.order = Limit(barrier=True)
        self.cause: Cause | None = None
        """Why the scope of a batch was cancelled."""
        self.in_flight: dict[LiveCall, None] = {}
        self.taskless: OrderedDict[LiveCall, Callable[[], object]] = OrderedDict()
        """The queued calls that have no task yet, and what gives each one."""
        self.has_starter = False
        """Whether a task is giving them their tasks."""
        self.parked: list[str] = []
        """The ids of those that have been parked."""
        self.parked_barrier: str | None = None
        """The last of them that is sequential."""
        self.unresumed: dict[int, ParkedCall] = {}
        """Under a call that was resumed: the parked calls that it has yet to go on with, by index."""

    def give_task(self, call: "LiveCall") -> None:
        start = self.taskless.pop(call, None)
        if start is not None:
            start()


class LiveCall:
    """What `dispatch` shares with a call's `Context`, its parent and its session. It is a `RunningCall`."""

    # Set as it is submitted.
    parent: "LiveCall | None" = None
    caller: Stage | None = None
    """The stage of `parent` that made this call."""
    siblings: Siblings | None = None
    timeout: float | None = None
    arguments: object = None
    """As they were given. `validated` follows what hooks make of them."""
    validated: dict[str, Any]
    refusal: Reply | BaseException | None = None
    """Why it cannot run at all."""
    on_result: Callable[[Result], object] | None = None
    on_parked: Callable[[], object] | None = None

    # Set by `dispatch`.
    stage: Stage | None = None
    """The one stage that may make nested calls, until its grace is over."""
    started = False

    # Set by `parking`.
    resumed: ParkedCall | None = None
    """What it goes on from."""
    snapshot: ParkedCall | None = None
    """What it could go on from, if it stopped now."""

    # Set by the methods below.
    cause: Cause | None = None
    """Why it was cancelled from outside."""
    ctrl_c: KeyboardInterrupt | None = None
    lingering = 0
    """How many things still run that it, or a call below it, gave up waiting for."""
    index = 0
    """Its place among its parent's results."""
    result: Result | None = None
    _deadline: float | None = None
    _done: trio.Event | None = None
    _waiting_in: trio.CancelScope | None = None

    # Made at first use, since most calls need none of them.
    _draft: Draft | None = None
    _nested: Siblings | None = None
    _questions: CallQuestions | None = None

    def __init__(self, session: SessionState, key: int, id: str, name: str, tool: Tool | None) -> None:
        self.session = session
        self.key = key
        self.id = id
        self.name = name
        self.tool = tool
        self.place = Place()
        self.clock = CallClock(self.place)
        self.validated = {}

    @property
    def has_draft(self) -> bool:
        return self._draft is not None

    @property
    def draft(self) -> Draft:
        if self._draft is not None:
            return self._draft
        shows_calls = self.tool is not None and self.tool.kind != "tool"
        return self.use_draft(Draft(self.id, self.name, self.session.runtime.text_limit, shows_calls))

    def use_draft(self, draft: Draft) -> Draft:
        """The first one stands: a tool's thread and the event loop may each make one at once."""
        first: Draft = vars(self).setdefault("_draft", draft)
        return first

    @property
    def nested(self) -> Siblings:
        if self._nested is None:
            self._nested = Siblings()
        return self._nested

    @property
    def has_nested_in_flight(self) -> bool:
        return self._nested is not None and bool(self._nested.in_flight)

    @property
    def has_questions(self) -> bool:
        return self._questions is not None

    @property
    def questions(self) -> CallQuestions:
        if self._questions is None:
            self._questions = CallQuestions(self.session.questions)
        return self._questions

    @property
    def queued(self) -> bool:
        return self.place.waiting_at is not None

    def lineage(self) -> Iterator["LiveCall"]:
        """This call, its parent, and so on up."""
        call: LiveCall | None = self
        while call is not None:
            yield call
            call = call.parent

    def own_time_limit(self) -> float | None:
        if self.timeout is None and self.tool is not None:
            return self.tool.timeout
        return self.timeout

    def time_limit(self) -> float:
        """The seconds that the tool has, and that each hook has for itself."""
        own = self.own_time_limit()
        if own is not None:
            return own
        is_task = self.tool is not None and self.tool.kind == "task"
        return self.session.runtime.timeouts.inherited(self.session.agent, task=is_task)

    def deadline(self) -> float:
        """That of its tool, or of the hook that kept the tool from running."""
        if self._deadline is None:
            return trio.current_time() + self.time_limit()
        return self._deadline

    # Stages

    def begin_stage(self, role: Role) -> Stage:
        self.stage = Stage(role, self.time_limit(), self.session.runtime.timeouts.approval)
        # A program's nested calls have deadlines of their own, so it spends no inherited time on them.
        is_program = role == "tool" and self.tool is not None and self.tool.kind == "program"
        self.clock.attach(self.stage, stops_while_idle=is_program and self.own_time_limit() is None)
        return self.stage

    def end_stage(self, stage: Stage) -> None:
        """Go on without `stage`. If anything of that still runs, it lingers."""
        self.stage = None
        self.clock.detach()
        stage.release_holds()
        if self._questions is not None:
            self._questions.end_waits()
        if stage.role != "after":
            self._deadline = stage.deadline.at
        if not stage.done:
            stage.scope.cancel()
            self.session.runtime.lingering[stage] = self
            self.session.has_lingered = True
            self.count_lingering(+1)

    def begin_pause(self, pause: object, seconds: float) -> None:
        self.clock.begin_pause(pause, trio.current_time() + seconds)
        if self.clock.pauses == 1:
            self.emit("paused")

    def end_pause(self, pause: object) -> None:
        self.clock.end_pause(pause)
        if self.clock.pauses == 0:
            self.emit("resumed")

    # Telling the host

    def state(self, where: str | None = None) -> CallState:
        parent_id = None if self.parent is None else self.parent.id
        clock = self.clock
        return CallState(self.session.id, self.id, parent_id, self.name, clock.elapsed(), clock.paused, where)

    def emit(self, kind: EventKind, **details: Any) -> None:
        """Tell the journal and the listeners."""
        self.record(kind, **details)
        self.announce(kind, **details)

    def record(self, kind: EventKind, **details: Any) -> None:
        """Tell the journal."""
        if self.session.log is not None:
            self.session.log.record(self._event(kind, details))

    def announce(self, kind: EventKind, **details: Any) -> None:
        """Tell the listeners."""
        listeners = self.session.policy.listeners
        if not listeners:
            return
        event = self._event(kind, details)
        for listener in listeners:
            try:
                listener(event)
            except BaseException:
                log.exception("on_event raised on the %s event of %s", kind, self.name)

    def _event(self, kind: EventKind, details: dict[str, Any]) -> Event:
        parent = self.parent
        return Event(
            kind=kind,
            session_id=self.session.id,
            call_id=self.id,
            parent_id=None if parent is None else parent.id,
            key=self.key,
            parent_key=None if parent is None else parent.key,
            name=self.name,
            time=trio.current_time(),
            agent=self.session.agent,
            tool_kind=None if self.tool is None else self.tool.kind,
            **details,
        )

    # The tree of calls

    def adopt(self, child: "LiveCall", index: int | None = None) -> None:
        """Make `child` a nested call: a new one, or the one that was parked at `index`."""
        draft = self.draft
        if index is None:
            index = len(draft.calls)
            draft.calls.append(None)
            draft.arguments.append(child.arguments)
        child.index = index
        self.nested.in_flight[child] = None

    def deliver(self, result: Result) -> None:
        """Give up its place, and give `result` to all who wait for it."""
        self.clock.stop()  # first, so that its parent takes the slot that this call leaves
        if self.parent is not None:
            del self.parent.nested.in_flight[self]
            self.parent.draft.calls[self.index] = result
        if self.siblings is not None:
            self.siblings.in_flight.pop(self, None)
        self.place.release()
        self.set_result(result)
        if self.on_result is not None:
            try:
                self.on_result(result)
            except Exception:
                log.exception("on_result raised for %s", self.name)

    def set_result(self, result: Result) -> None:
        self.result = result
        self._waiting_in = None
        if self._done is not None:
            self._done.set()

    async def wait_for_result(self) -> None:
        """Not a checkpoint, if it has its result."""
        if self.result is None:
            if self._done is None:
                self._done = trio.Event()
            await self._done.wait()

    def count_lingering(self, change: int) -> None:
        for call in self.lineage():
            call.lingering += change

    # Cancellation

    @enable_ki_protection
    def cancel(self, cause: Cause | None = None) -> None:
        """End the wait that `dispatch` is in."""
        if self.cause is not None or self.result is not None:
            return
        self.cause = self._cause_from_above(cause) or by_caller()
        # An `after` hook is not cancelled yet: it has the grace to finish in.
        if self.stage is not None and self.stage.role != "after":
            self.stage.check_deadline()
            self.stage.cancel(self.cause)
        if self._waiting_in is not None:
            self._waiting_in.cancel()
        if self.siblings is not None:
            self.siblings.give_task(self)

    @enable_ki_protection
    def lose_caller(self, cause: Cause | None = None) -> None:
        """The task that waited for it was cancelled.

        That is how a host shuts down. So a call that the journal could resume is parked, unless the
        session was interrupted.
        """
        can_be_resumed = self.parent is None and self.snapshot is not None and self.session.log is not None
        if can_be_resumed and self._cause_from_above(None) is None:
            cause = by_parking()
        self.cancel(cause)

    def _cause_from_above(self, own: Cause | None) -> Cause | None:
        """The earliest among its callers' causes, its batch's and `own`."""
        causes = [call.caller.cause_for_nested() for call in self.lineage() if call.caller is not None]
        if self.siblings is not None:
            causes.append(self.siblings.cause)
        causes.append(own)
        return min(filter(None, causes), key=lambda cause: cause.time, default=None)

    def on_wait_aborted(self, cause: Cause | None) -> None:
        """`Stage.wait` calls this while Trio cancels it. Cancelling it again would wake its task twice."""
        self._waiting_in = None
        self.lose_caller(cause)

    async def wait_in(
        self, scope: trio.CancelScope, wait: Callable[..., Awaitable[object]], *args: Any
    ) -> bool:
        """Await `wait(*args)` in `scope`, and say whether it finished. A cancellation sets `cause`.

        The call still needs its result, so `Cancelled` stops here. It is not lost: a cancelled scope
        raises it again at the next checkpoint.
        """
        try:
            if self.cause is None:
                with scope as self._waiting_in:
                    await wait(*args)
                    return True
        except trio.Cancelled:
            self.lose_caller()
        except KeyboardInterrupt as error:
            self.ctrl_c = error
            self.lose_caller(by_ctrl_c())
        return False

    @never_stalls
    @enable_ki_protection
    async def wait(self) -> Result:
        try:
            await trio.lowlevel.checkpoint()
            await self.wait_for_result()
        except (trio.Cancelled, KeyboardInterrupt):
            self.lose_caller()
            with trio.CancelScope(shield=True):
                await self.wait_for_result()
            raise
        assert self.result is not None
        return self.result
