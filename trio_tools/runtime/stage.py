"""One supervised run of somebody else's code, a hook or a tool, and how it ended."""

import enum
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import outcome
import trio
from exceptiongroup import BaseExceptionGroup

from ..results import Status
from ..scopes import ClockHold, Deadline, StallScope, is_keyboard_interrupt, leaves, parked_at, walk_tasks
from ..threads import ToolThread
from .cause import Cause, because_caller, by_ctrl_c, stalled, timed_out, unanswered

Role: TypeAlias = Literal["before", "journal", "tool", "after"]


class State(enum.Enum):
    """A stage moves only down this list."""

    RUNNING = enum.auto()
    UNWINDING = enum.auto()
    """Its code has returned, raised or been cancelled, and its tasks have yet to end."""
    DONE = enum.auto()


class Stage:
    """What the supervised task and its supervisor share."""

    nursery: trio.Nursery

    # How it ended. A cancelled stage may still return or raise.
    ended_at = math.inf
    cause: Cause | None = None
    value: Any = None
    """What its code returned, which is never `None`."""
    error: BaseException | None = None

    # What its code has told the runtime, through a `Context`.
    locate: Callable[[], str] | None = None
    worker: str | None = None
    """Who does the work, if a stall is that one's silence."""
    waiting_for: str | None = None
    failed_wait: BaseException | None = None
    """What last left a `waiting_for` block."""
    uses_on_cancel = False
    save: Callable[[], object] | None = None
    """Set in a `parkable` block."""

    thread: ToolThread[Any] | None = None
    """A sync tool's thread, while it runs."""
    shielded = False
    task: trio.lowlevel.Task | None = None
    _supervisor: trio.lowlevel.Task | None = None
    _tracker: StallScope | None = None
    _holds: tuple[ClockHold, ...] = ()
    _nursery_is_shared = False

    def __init__(self, role: Role, seconds: float, approval: float) -> None:
        self.role = role
        self.state = State.RUNNING
        self.deadline = Deadline(seconds)
        self.scope = self.deadline.move_on()
        self.cancel_callbacks: set[Callable[[], None]] = set()
        self._approval = approval
        self._clock = trio.lowlevel.current_clock()

    @property
    def running(self) -> bool:
        return self.state is State.RUNNING

    @property
    def done(self) -> bool:
        return self.state is State.DONE

    @property
    def succeeded(self) -> bool:
        return self.value is not None and self.error is None and self.cause is None

    @property
    def failed_while_waiting(self) -> bool:
        return self.error is not None and self.error is self.failed_wait

    @property
    def is_cancelled(self) -> bool:
        """Whether any of its code that still runs is cancelled, or about to be. Any thread may ask."""
        if self.shielded:
            return False
        return not self.running or self._clock.current_time() >= self.deadline.at

    # The supervisor's side

    async def wait(self, on_cancel: Callable[[Cause | None], object]) -> None:
        """Wait while it is `RUNNING`. `on_cancel` is called in the very instant that this wait is cancelled.

        Trio cancels a whole tree of tasks at once, and so must we, or a tool that was woken a moment
        later would go on. An `except` block would pass the cancellation on only when this task next ran.
        """

        def abort(raise_cancel: trio.lowlevel.RaiseCancelT) -> trio.lowlevel.Abort:
            self._supervisor = None
            self.check_deadline()
            if self.running:
                is_ctrl_c = is_keyboard_interrupt(outcome.capture(raise_cancel).error)
                on_cancel(by_ctrl_c() if is_ctrl_c else None)
            return trio.lowlevel.Abort.SUCCEEDED

        if self.state is State.RUNNING:
            self._supervisor = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(abort)

    async def wait_until_done(self) -> None:
        def abort(raise_cancel: trio.lowlevel.RaiseCancelT) -> trio.lowlevel.Abort:
            self._supervisor = None
            return trio.lowlevel.Abort.SUCCEEDED

        while not self.done:
            self._supervisor = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(abort)

    def cancel(self, cause: Cause) -> None:
        """Only the first cause counts, and none once the code has ended."""
        if self.running:
            self.cause = cause
            self.ended_at = cause.time
            self._move_to(State.UNWINDING)
            self._cancel_scope(f"the call {cause.reason}")

    def check_deadline(self) -> None:
        """Cancel it if the deadline has passed. Several tasks wake then, and any may be first to ask."""
        deadline = self.deadline
        if trio.current_time() < deadline.at:
            return
        if deadline.paused:
            self.cancel(unanswered(self._approval, deadline.at))
        else:
            self.cancel(timed_out(deadline.seconds, deadline.at))

    def cause_for_nested(self) -> Cause | None:
        """Why the calls that it made are cancelled, if they are."""
        self.check_deadline()
        if self.running:
            return None
        if self.cause is None:
            return because_caller("had ended", self.ended_at)
        if self.cause.status is Status.STALLED:
            return because_caller("stalled", self.cause.time)
        if self.cause.status is Status.TIMEOUT:
            return because_caller("timed out", self.cause.time)
        return self.cause

    def where(self) -> str:
        """Where its code is now."""
        if self.thread is not None:
            return self.thread.where()
        if self.locate is not None:
            return self.locate()
        if self.task is None:
            return "its start"
        tasks = [self.task, *walk_tasks(self.task.child_nurseries)]
        # A task with children still running is usually just waiting for them.
        innermost = [task for task in tasks if not any(each.child_tasks for each in task.child_nurseries)]
        return "; ".join(sorted({parked_at(task) for task in innermost}))

    # The supervised task's side

    def begin(self, nursery: trio.Nursery) -> None:
        self.nursery = nursery
        self.task = nursery.parent_task

    def share_nursery(self) -> trio.Nursery:
        self._nursery_is_shared = True
        return self.nursery

    def shield(self) -> None:
        """Keep any cancellation from the code and its tasks, until the code ends."""
        self.shielded = True
        self.nursery.cancel_scope.shield = True

    def unshield(self) -> None:
        if self.shielded:
            self.shielded = False
            self.nursery.cancel_scope.shield = False

    def track_stalls(self, window: float, outside: trio.Nursery) -> None:
        def on_stall(tracker: StallScope) -> None:
            self.check_deadline()
            if self.worker is None:
                self.cancel(stalled(tracker.diagnostic))
            else:
                self.cancel(stalled(f"{self.worker} was silent for {window:g} s."))

        self._tracker = StallScope(self.nursery, window)
        self._tracker.track(outside, on_stall)

    def should_stop_reading(self) -> bool:
        """Asked while a slow value is read, from whichever thread the tool ran in."""
        if trio.lowlevel.in_trio_task():  # reading it there keeps the deadline from firing
            self.check_deadline()
        return self.cause is not None and not self.shielded

    def finish(self) -> None:
        """The code has returned or raised: cancel what it left in its nursery."""
        nursery = self.nursery
        if self._tracker is not None:
            self._tracker.close()
            self._tracker = None
        self.unshield()
        now = trio.current_time()
        # The deadline counts only if it has cancelled the code. Code that blocked the loop keeps its value.
        if now >= self.deadline.at and trio.current_effective_deadline() == -math.inf:
            self.check_deadline()
        if self.state is State.RUNNING:
            self.ended_at = now
            # A shared nursery may be empty while a `start` into it is under way.
            if not (self._nursery_is_shared or nursery.child_tasks or nursery.cancel_scope.cancel_called):
                self._move_to(State.DONE)  # leaving an empty nursery would cost the result a turn of the loop
                return
            self._move_to(State.UNWINDING)
        self._cancel_scope("the call has ended")

    def fail(self, error: BaseException) -> None:
        errors = [each for each in leaves(error) if not isinstance(each, trio.Cancelled)]
        if len(errors) == 1:
            self.error = errors[0]
        elif errors:
            self.error = BaseExceptionGroup("errors in one call", errors)

    def exit(self) -> None:
        """Its task has left the nursery."""
        self._move_to(State.DONE)

    # Clocks

    def set_pending(self, work: object, pending: bool) -> None:
        """Tell the stall tracker, if there is one, of work that it cannot see."""
        if self._tracker is not None:
            self._tracker.set_pending(work, pending)

    def note_progress(self) -> None:
        if self._tracker is not None:
            self._tracker.touch()

    def acquire_hold(self, hold: ClockHold) -> None:
        self._holds += (hold,)
        hold.acquire()

    def release_hold(self, hold: ClockHold) -> None:
        self._holds = tuple(each for each in self._holds if each is not hold)
        hold.release()

    def release_holds(self) -> None:
        """Code that lingers must not keep a `MockClock` from jumping."""
        for hold in self._holds:
            hold.release()

    def _move_to(self, state: State) -> None:
        self.state = state
        if self._supervisor is not None:
            trio.lowlevel.reschedule(self._supervisor)
            self._supervisor = None

    def _cancel_scope(self, reason: str) -> None:
        self.scope.cancel(reason)
        if not self.shielded:
            for callback in list(self.cancel_callbacks):
                callback()
