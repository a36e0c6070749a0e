"""The calls that a program has in flight."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

import trio

from ..results import Image, Result, ToolError
from ..runtime import Context, RunningCall
from .answers import answer_for, refusal
from .engine import Answer, Step, WorkerError
from .limits import (
    MAX_ARGUMENTS,
    MAX_EXTENSION_CALLS,
    MAX_IMAGES,
    MAX_ITEMS,
    MAX_SEARCHES,
    count_items,
    may_hold_too_many_items,
    too_much,
)
from .reach import SEARCH, Reach

_MAX_SUGGESTIONS = 5  # each scans every tool's name, on the event loop


class CallLimitError(Exception):
    def __init__(self, limit: str, line: int | None) -> None:
        self.limit, self.line = limit, line


@dataclass(slots=True)
class _Flight:
    name: str
    line: int | None
    call: RunningCall | None = None


class NestedCalls:
    def __init__(
        self, ctx: Context, reach: Reach, max_calls: int, on_all_answered: Callable[[], None]
    ) -> None:
        self._ctx = ctx
        self._reach = reach
        self._on_all_answered = on_all_answered
        self._limits = {
            "tool calls": max_calls,
            "searches": MAX_SEARCHES,
            "calls of host functions": MAX_EXTENSION_CALLS,
        }
        self._counts = dict.fromkeys(self._limits, 0)
        self._held = self._unknown = 0
        self._waiter: trio.lowlevel.Task | None = None
        self._answers: list[Answer] = []
        self.in_flight: dict[int, _Flight] = {}
        self.images: deque[Image] = deque(maxlen=MAX_IMAGES)
        self.image_count = 0

    def cancel(self, ids: Sequence[int]) -> None:
        for id in ids:
            flight = self.in_flight.pop(id, None)
            if flight is not None and flight.call is not None:
                flight.call.cancel()

    def start(self, step: Step) -> None:
        """Start the step's calls; or none of them, if they would pass a limit."""
        self._count(step)
        for request in step.calls:
            if request.id in self.in_flight:
                raise WorkerError("The sandbox broke its protocol: it reused the id of a call.")
            flight = self.in_flight[request.id] = _Flight(request.name, request.line)
            try:
                target, arguments = self._reach.bind(request, suggest=self._unknown < _MAX_SUGGESTIONS)
            except ToolError as error:
                self._unknown += error.kind == "unknown_tool"
                self._land(request.id, flight, refusal(request.id, error.kind, str(error)))
            else:
                flight.call = self._ctx.start(
                    target, arguments, on_result=partial(self._on_result, request.id, flight)
                )

    async def wait(self, until: float | None) -> None:
        """Wait for any result, or until that time."""
        if self._answers:
            await trio.lowlevel.checkpoint()
        elif until is not None:
            with trio.move_on_at(until):
                await self._park()
        elif self.in_flight:
            await self._park()
        else:
            raise WorkerError("The sandbox broke its protocol: it waited for nothing.")

    def _park(self) -> Awaitable[None]:
        self._waiter = trio.lowlevel.current_task()
        return trio.lowlevel.wait_task_rescheduled(self._stop_waiting)

    def _stop_waiting(self, raise_cancel: object) -> trio.lowlevel.Abort:
        self._waiter = None
        return trio.lowlevel.Abort.SUCCEEDED

    def take_answers(self) -> list[Answer]:
        answers, self._answers = self._answers, []
        answers.sort()  # by id: Trio's scheduling order is random
        return answers

    def _count(self, step: Step) -> None:
        self._held += step.size
        if self._held > MAX_ARGUMENTS:
            raise CallLimitError(f"{MAX_ARGUMENTS // 2**20} MiB of arguments", step.calls[0].line)
        is_large = may_hold_too_many_items(step.size)
        for request in step.calls:
            if is_large and count_items(request.args, request.kwargs) > MAX_ITEMS:
                raise too_much(f"the arguments of {request.name[:200]} hold more than {MAX_ITEMS:,} items")
            sort = "tool calls"
            if request.name in self._reach.functions:
                sort = "searches" if request.name == SEARCH else "calls of host functions"
            self._counts[sort] += 1
            if self._counts[sort] > self._limits[sort]:
                raise CallLimitError(f"{self._limits[sort]:,} {sort}", request.line)

    def _on_result(self, id: int, flight: _Flight, result: Result) -> None:
        if result.images:
            self.images += result.images
            self.image_count += len(result.images)
        self._land(id, flight, answer_for(id, result) if self.in_flight.get(id) is flight else None)

    def _land(self, id: int, flight: _Flight, answer: Answer | None) -> None:
        flight.call = None
        if answer is not None:
            del self.in_flight[id]
            self._answers.append(answer)
        if self._waiter is not None:
            waiter, self._waiter = self._waiter, None
            if not self.in_flight:
                self._on_all_answered()
            trio.lowlevel.reschedule(waiter)
