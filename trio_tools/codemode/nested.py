"""The calls that a program has in flight."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter

import trio

from ..results import Image, Result, ToolError, restore_bytes
from ..runtime import Context, RunningCall
from .answers import answer_for, refusal
from .callees import FUNCTION_CALLS, SEARCHES, TOOL_CALLS, Callee, Callees
from .engine import Answer, Request, Step, WorkerError
from .limits import (
    LEAST_WEIGHT_OF_TOO_MANY_ITEMS,
    MAX_ARGUMENTS,
    MAX_EXTENSION_CALLS,
    MAX_IMAGES,
    MAX_ITEMS,
    MAX_RESULTS,
    MAX_SEARCHES,
    count_items,
    too_much,
)

_LONGEST_STRETCH = 0.01  # starting a call validates its arguments, on the event loop
_MOST_AT_ONCE = 8 * 2**20  # bytes of answers in one message, which is put together on the event loop
_MAX_SUGGESTIONS = 5  # each scans every tool's name, on the event loop


class CallLimitError(Exception):
    def __init__(self, limit: str, line: int | None) -> None:
        self.limit, self.line = limit, line


@dataclass(slots=True)
class _Flight:
    request: Request
    call: RunningCall | None = None


def _with_bytes(request: Request) -> Request:
    id, name, args, kwargs, line = request
    return Request(id, name, args and restore_bytes(args), kwargs and restore_bytes(kwargs), line)


class NestedCalls:
    def __init__(self, ctx: Context, callees: Callees, max_calls: int) -> None:
        self._ctx = ctx
        self._callees = callees
        self._limits = {TOOL_CALLS: max_calls, SEARCHES: MAX_SEARCHES, FUNCTION_CALLS: MAX_EXTENSION_CALLS}
        self._left = self._limits.copy()
        self._arguments_size = self._results_size = self._unknown = 0
        self._passed_limit: CallLimitError | None = None
        self._waiter: trio.lowlevel.Task | None = None
        self._outcomes: dict[int, Result | Answer] = {}
        self.in_flight: dict[int, _Flight] = {}
        self.images: deque[Image] = deque(maxlen=MAX_IMAGES)
        self.image_count = 0

    def cancel(self, ids: Sequence[int]) -> None:
        for id in ids:
            flight = self.in_flight.pop(id, None)
            if flight is not None and flight.call is not None:
                flight.call.cancel()

    async def start(self, step: Step) -> None:
        """Start the step's calls; or none of them, if they would pass a limit."""
        give_way_at = perf_counter() + _LONGEST_STRETCH
        for request, callee in self._admit(step):
            if perf_counter() > give_way_at:
                await trio.lowlevel.checkpoint()
                give_way_at = perf_counter() + _LONGEST_STRETCH
            id = request.id
            if id in self.in_flight:
                raise WorkerError("The sandbox broke its protocol: it reused the id of a call.")
            flight = self.in_flight[id] = _Flight(request)
            try:
                if callee is None:
                    raise self._unknown_tool(request.name)
                arguments = callee.bind(_with_bytes(request))
            except ToolError as error:
                self._land(flight, refusal(id, error.kind, str(error)))
            else:
                flight.call = self._ctx.start(
                    callee.target, arguments, on_result=partial(self._on_result, flight)
                )

    async def wait(self, until: float | None) -> None:
        """Wait for any result, or until that time."""
        if self._outcomes or self._passed_limit:
            await trio.lowlevel.checkpoint()
            return
        if until is None and not self.in_flight:
            raise WorkerError("The sandbox broke its protocol: it waited for nothing.")
        self._waiter = trio.lowlevel.current_task()
        if until is None:
            await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)
        else:
            with trio.move_on_at(until):
                await trio.lowlevel.wait_task_rescheduled(self._stop_waiting)

    def _stop_waiting(self, raise_cancel: object) -> trio.lowlevel.Abort:
        self._waiter = None
        return trio.lowlevel.Abort.SUCCEEDED

    def take_answers(self) -> list[Answer]:
        """The answers for the program's next step; or raise `CallLimitError`."""
        if self._passed_limit is not None:
            raise self._passed_limit
        answers, size = [], 0
        for id in sorted(self._outcomes):  # Trio's scheduling order is random
            outcome = self._outcomes.pop(id)
            answers.append(answer := answer_for(id, outcome) if isinstance(outcome, Result) else outcome)
            if (size := size + len(answer.json) + len(answer.value)) > _MOST_AT_ONCE:
                break
        return answers

    def _admit(self, step: Step) -> list[tuple[Request, Callee | None]]:
        self._arguments_size += step.size
        if self._arguments_size > MAX_ARGUMENTS:
            raise CallLimitError(f"{MAX_ARGUMENTS // 2**20} MiB of arguments", step.calls[0].line)
        if step.size > LEAST_WEIGHT_OF_TOO_MANY_ITEMS:
            for request in step.calls:
                if count_items(request.args, request.kwargs) > MAX_ITEMS:
                    raise too_much(
                        f"the arguments of {request.name[:200]} hold more than {MAX_ITEMS:,} items"
                    )
        admitted, left = [], self._left
        for request in step.calls:
            callee = self._callees.find(request.name)
            sort = TOOL_CALLS if callee is None else callee.counts_as
            if not left[sort]:
                raise CallLimitError(f"{self._limits[sort]:,} {sort}", request.line)
            left[sort] -= 1
            admitted.append((request, callee))
        return admitted

    def _unknown_tool(self, name: str) -> ToolError:
        self._unknown += 1
        if self._unknown > _MAX_SUGGESTIONS:
            return ToolError(f"There is no {name}.", kind="unknown_tool")
        return ToolError(self._callees.no_such_tool(name.removeprefix("tools.")), kind="unknown_tool")

    def _on_result(self, flight: _Flight, result: Result) -> None:
        if result.images:
            self.images += result.images
            self.image_count += len(result.images)
        data = result.data
        self._results_size += data.size + (0 if isinstance(data.value, str) else len(data.json))
        self._land(flight, result)
        if self._results_size > MAX_RESULTS and self._passed_limit is None:
            self._passed_limit = CallLimitError(f"{MAX_RESULTS // 2**20} MiB of results", flight.request.line)
            self.cancel(list(self.in_flight))

    def _land(self, flight: _Flight, outcome: Result | Answer) -> None:
        flight.call = None
        if self.in_flight.get(id := flight.request.id) is flight:
            del self.in_flight[id]
            self._outcomes[id] = outcome
        if self._waiter is not None:
            waiter, self._waiter = self._waiter, None
            trio.lowlevel.reschedule(waiter)
