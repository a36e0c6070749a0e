"""One stretch of somebody else's code, under a deadline: a hook, or the tool itself."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import trio
from exceptiongroup import BaseExceptionGroup

from ..scopes import ClockHold, Deadline, StallScope, is_keyboard_interrupt, leaves, move_on_after_stall
from . import endings
from .endings import Ending
from .job import Job, wait_for_all
from .state import RuntimeState, log

Role: TypeAlias = Literal["validation", "before", "journal", "tool", "after"]
Body: TypeAlias = Callable[["Step"], Awaitable[Any]]

# Unwinding a few nested scopes takes a few turns of the event loop, however short the grace or late the loop.
_LEAST_TURNS_TO_UNWIND = 8


class Abandoned(Exception):
    """The step outlived its grace, and another task has concluded its call."""


@dataclass(slots=True, eq=False, repr=False)
class Step:
    """Runs a body in a deadline scope and a nursery, and tears that down for whatever reason.

    If the body has not unwound when the grace ends, the step is abandoned: it lingers, and `on_abandon`
    carries the call on without it.
    """

    job: Job
    role: Role
    seconds: float
    on_abandon: Callable[["Step"], None]
    stops_for_calls: bool = False
    """Whether its clock stops while it has nested calls in flight."""
    runtime: RuntimeState = field(init=False)
    task: trio.lowlevel.Task = field(init=False)
    deadline: Deadline = field(init=False)

    nursery: trio.Nursery | None = None
    tracker: StallScope | None = None
    pauses: dict[object, float] = field(default_factory=dict)
    """Each open `paused()` block, oldest first, with the time at which it goes unanswered."""
    holds: dict[ClockHold, None] = field(default_factory=dict)

    stopped: Ending | None = None
    over: bool = False
    """The body has ended or been told to: it can start nothing more."""
    returned: bool = False
    value: Any = None
    error: BaseException | None = None
    overrun: float = 0.0
    abandoned: bool = False
    in_thread: bool = False

    _excused: bool = False
    _grace_alarm: Any = None
    _turns_waited: int = 0

    def __post_init__(self) -> None:
        self.runtime = runtime = self.job.session.runtime
        self.task = trio.lowlevel.current_task()
        self.deadline = Deadline(runtime.alarms, self.seconds, self._expire, self.stops_for_calls)

    @property
    def succeeded(self) -> bool:
        return self.returned and self.error is None and self.stopped is None and not self.abandoned

    @property
    def lingers_in_a_task(self) -> bool:
        """For a step that lingers: whether it does so in a task, and not in a thread."""
        return self.abandoned and not self.in_thread

    async def run(self, body: Body, nursery: bool = True, stall_after: float | None = None) -> None:
        """Leaves the outcome in this step's fields. A body with no `Context` cannot reach a nursery."""
        job = self.job
        if job.result is not None:
            self.deadline.disarm()
            raise Abandoned
        job.step = job.last_step = self
        try:
            with self.deadline.scope:
                if stall_after is not None and stall_after < math.inf:
                    async with move_on_after_stall(stall_after, on_stall=self._stall) as self.tracker:
                        self.nursery = self.tracker.nursery
                        await self._run_body(body)
                elif nursery:
                    async with trio.open_nursery() as self.nursery:
                        await self._run_body(body)
                else:
                    await self._run_body(body)
        except BaseException as error:
            self._note(error)
        if self._grace_alarm is not None:
            self.runtime.alarms.clear(self._grace_alarm)
            self.runtime.spin_breaker.forget(self.task)
        if self.abandoned:
            if self.error is not None:
                log.error("%s (%s) raised after its result", job.name, job.id, exc_info=self.error)
            self.stop_lingering()
            raise Abandoned
        self._detach()
        if job.nested is not None and job.nested.in_flight:  # results go out children first
            await wait_for_all(job.children)

    async def _run_body(self, body: Body) -> None:
        try:
            self.value = await body(self)
            self.returned = True
        except BaseException as error:
            # Noted here too, in case a task that will not stop keeps the error inside the nursery.
            self._note(error)
            raise
        finally:
            self._wind_down()

    def _wind_down(self) -> None:
        if self.over:
            return
        if (late := self.runtime.now() - self.deadline.at) >= 0:
            # An `after` hook that needs no checkpoint passes its result even when the grace is spent.
            if trio.current_effective_deadline() == -math.inf and not (
                self.role == "after" and self.returned
            ):
                self._expire()
                return
            self.overrun = late  # the event loop never got a turn in which to cancel it
        self.over = True
        self.deadline.disarm()
        if (self.job.nested is not None and self.job.nested.in_flight) or (
            self.nursery is not None and self.nursery.child_tasks
        ):
            self._tear_down(endings.CALLER_ENDED, self.runtime.end_of_grace())

    def _note(self, error: BaseException) -> None:
        if is_keyboard_interrupt(error):
            if self.stopped is not endings.INTERRUPT_BY_SIGNAL:
                self.stop(endings.INTERRUPT_BY_SIGNAL, self.runtime.end_of_grace())
                self.stopped = endings.INTERRUPT_BY_SIGNAL
                self.runtime.raise_ctrl_c(next(x for x in leaves(error) if isinstance(x, KeyboardInterrupt)))
            return
        errors = [leaf for leaf in leaves(error) if not isinstance(leaf, trio.Cancelled)]
        if errors:
            self.error = errors[0] if len(errors) == 1 else BaseExceptionGroup("errors in one call", errors)

    # Clocks

    def set_hold(self, hold: ClockHold, held: bool) -> None:
        if held and self.job.step is self:
            self.holds[hold] = None
            hold.acquire()
        else:
            self.holds.pop(hold, None)
            hold.release()

    def set_pause(self, pause: object, paused: bool) -> None:
        if paused:
            self.pauses[pause] = self.runtime.now() + self.runtime.timeouts.approval
        else:
            self.pauses.pop(pause, None)
        self.job.settle()

    def set_waiting(self, paused: bool, idle: bool) -> None:
        if self.over:
            return
        if paused or (idle and self.stops_for_calls):
            self.deadline.pause(next(iter(self.pauses.values())) if self.pauses else math.inf)
        else:
            self.deadline.resume()
        if self.tracker is not None and idle != self._excused:
            self._excused = idle
            self.tracker.excuse(1 if idle else -1)

    def check_expiry(self) -> None:
        if not self.over and self.runtime.now() >= self.deadline.at:
            self._expire()

    def _expire(self) -> None:
        if self.role == "after" and self.job.stopped is not None:
            ending = self.job.stopped
        elif self.deadline.remaining is None:
            ending = endings.timed_out(self.seconds)
        else:
            ending = endings.unanswered(self.runtime.timeouts.approval)
        self._stop(ending, self.deadline.at + self.runtime.timeouts.grace)

    def _stall(self, tracker: StallScope) -> None:
        self.stop(endings.stalled(tracker.diagnostic), self.runtime.end_of_grace())

    # Teardown

    def stop(self, ending: Ending, grace_ends: float) -> None:
        self.check_expiry()
        if self.over:
            return
        if self.role == "after":
            # The tool has finished, and its result is kept if the hook can finish within the grace.
            self.deadline.cap(grace_ends)
        else:
            self._stop(ending, grace_ends)

    def _stop(self, ending: Ending, grace_ends: float) -> None:
        self.stopped, self.over = ending, True
        self.deadline.disarm()
        self._tear_down(ending.for_nested_calls(), grace_ends)

    def _tear_down(self, for_nested_calls: Ending, grace_ends: float) -> None:
        for child in self.job.children:
            child.stop(for_nested_calls, grace_ends)
        self._grace_alarm = self.runtime.alarms.set(grace_ends, self._grace_over)
        self.runtime.spin_breaker.watch(self.task)
        self.deadline.scope.cancel(f"{self.job.name} {self.stopped.reason if self.stopped else 'ended'}")

    def _grace_over(self) -> None:
        self._turns_waited += 1
        if self._turns_waited < _LEAST_TURNS_TO_UNWIND:
            self._grace_alarm = self.runtime.alarms.set(self.runtime.now(), self._grace_over)
        elif not self.abandoned:
            self.abandon()
            self.on_abandon(self)

    def abandon(self) -> None:
        if not self.over:
            self._stop(endings.CALLER_ENDED, self.runtime.end_of_grace())
        self.abandoned = True
        self.linger()
        self._detach()

    def _detach(self) -> None:
        self.job.step = None
        for hold in self.holds:
            hold.release()
        if self.pauses:
            self.job.settle()

    def linger(self) -> None:
        if self not in self.runtime.lingering:
            self.runtime.lingering[self] = None
            self.job.count_lingering(+1)

    def stop_lingering(self) -> None:
        if self in self.runtime.lingering and not self.in_thread:
            del self.runtime.lingering[self]
            self.job.count_lingering(-1)
