"""One supervised run of somebody else's code, a hook or a tool: its clock, and how it ended."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import outcome
import trio
from exceptiongroup import BaseExceptionGroup

from ..results import Status
from ..scopes import ClockHold, Deadline, StallScope, is_keyboard_interrupt, leaves, parked_at, walk_tasks
from ..threads import ThreadCancelled, ToolThread

Role: TypeAlias = Literal["before", "journal", "tool", "after"]


class Cause(NamedTuple):
    """Why a scope was cancelled, and when. `reason` completes a sentence that begins with the call's name."""

    status: Status
    kind: str
    reason: str
    time: float


def interruption(kind: str, reason: str, time: float | None = None) -> Cause:
    return Cause(Status.INTERRUPTED, kind, reason, trio.current_time() if time is None else time)


def by_ctrl_c() -> Cause:
    return interruption("interrupted", "was interrupted by Ctrl-C.")


def caller_ended(time: float | None = None) -> Cause:
    return interruption("cancelled", "was cancelled because its caller had ended.", time)


@dataclass(slots=True, eq=False, repr=False)
class Stage:
    """What the supervised task and its supervisor share."""

    role: Role
    deadline: Deadline
    scope: trio.CancelScope
    task: trio.lowlevel.Task | None = None
    nursery: trio.Nursery = field(init=False)
    nursery_is_shared: bool = False
    tracker: StallScope | None = None
    thread: ToolThread[Any] | None = None
    """A sync tool's thread, while it runs."""
    locate: Callable[[], str] | None = None
    holds: tuple[ClockHold, ...] = ()

    over: bool = False
    """The code has returned or raised, or has been cancelled."""
    over_at: float = math.inf
    _supervisor: trio.lowlevel.Task | None = None
    unwound: trio.Event = field(default_factory=trio.Event)
    """Its nursery is empty."""
    cause: Cause | None = None
    returned: bool = False
    value: Any = None
    error: BaseException | None = None
    failed_wait: BaseException | None = None
    """What last left a `waiting_for` block."""

    @property
    def succeeded(self) -> bool:
        return self.returned and self.error is None and self.cause is None

    async def wait(self, on_cancel: Callable[[Cause | None], object]) -> None:
        """Wait until it is `over`. `on_cancel` is called in the very instant that this wait is cancelled.

        Trio cancels a whole tree of tasks at once, and so must we, or a tool that was woken a moment
        later would go on. An `except` block would pass the cancellation on only when this task next ran.
        """

        def abort(raise_cancel: trio.lowlevel.RaiseCancelT) -> trio.lowlevel.Abort:
            self._supervisor = None
            self.check_deadline()
            if not self.over:
                on_cancel(by_ctrl_c() if is_keyboard_interrupt(outcome.capture(raise_cancel).error) else None)
            return trio.lowlevel.Abort.SUCCEEDED

        if not self.over:
            self._supervisor = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(abort)

    def _end(self, time: float) -> None:
        self.over, self.over_at = True, time
        if self._supervisor is not None:
            trio.lowlevel.reschedule(self._supervisor)

    def cancel(self, cause: Cause) -> None:
        if not self.over:
            self.cause = cause
            self._end(cause.time)
            self.scope.cancel(f"the call {cause.reason}")

    def check_deadline(self) -> None:
        """Name the cause if the deadline has passed. Several tasks wake then, and any may be first to ask."""
        if trio.current_time() >= (deadline := self.deadline).at:
            if deadline.patience is None:
                kind, reason = "timeout", f"timed out after {deadline.seconds:g} s."
            else:
                kind = "unanswered"
                reason = f"waited {deadline.patience:g} s for a person and went unanswered."
            self.cancel(Cause(Status.TIMEOUT, kind, reason, deadline.at))

    def finish(self) -> None:
        """The code has returned or raised: cancel what it left in its nursery."""
        now = trio.current_time()
        # Code that blocked the loop past its deadline was never cancelled, and keeps its value.
        if now >= self.deadline.at and trio.current_effective_deadline() == -math.inf:
            self.check_deadline()
        if not self.over:
            self._end(now)
            if self.nursery_is_shared or self.nursery.child_tasks or self.nursery.cancel_scope.cancel_called:
                self.scope.cancel("the call has ended")  # even if it is empty: `start` may be under way
            else:
                self.unwound.set()  # leaving an empty nursery would cost the result a turn of the loop

    def fail(self, error: BaseException) -> None:
        if errors := [
            each for each in leaves(error) if not isinstance(each, trio.Cancelled | ThreadCancelled)
        ]:
            self.error = errors[0] if len(errors) == 1 else BaseExceptionGroup("errors in one call", errors)

    def cause_for_nested(self) -> Cause | None:
        self.check_deadline()
        if self.cause is None:
            return caller_ended(self.over_at) if self.over else None
        if self.cause.status is Status.INTERRUPTED:
            return self.cause
        what = "stalled" if self.cause.status is Status.STALLED else "timed out"
        return interruption("cancelled", f"was cancelled because its caller {what}.", self.cause.time)

    def where(self) -> str:
        """Where its code is now."""
        if locate := (self.thread.where if self.thread else self.locate):
            return locate()
        tasks = [] if self.task is None else [self.task, *walk_tasks(self.task.child_nurseries)]
        # A task with children still running is usually just waiting for them.
        innermost = [task for task in tasks if not any(each.child_tasks for each in task.child_nurseries)]
        return "; ".join(sorted({parked_at(task) for task in innermost}))
