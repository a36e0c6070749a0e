"""The calls that a program has in flight."""

from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pydantic_core
import trio

from ..results import Image, Result, Status, ToolError
from ..runtime import Context
from ..tools import RunningCall
from .callees import FUNCTION_CALLS, SEARCHES, TOOL_CALLS, Callee, Callees
from .engine import Request, Response, Step, WorkerError
from .limits import MAX_ARGUMENTS, MAX_EXTENSION_CALLS, MAX_IMAGES, MAX_RESULTS, MAX_SEARCHES

_MOST_AT_ONCE = 8 * 2**20  # bytes of responses in one step, so that a worker need not hold them all
_MAX_SUGGESTIONS = 5  # each scans every tool's name
_MAX_WARNINGS = 5
_BY_STATUS = {Status.TIMEOUT: "timeout", Status.DENIED: "denied"}
_KEPT_KINDS = ("unknown_tool", "invalid_input", "invalid_output")


@dataclass(slots=True)
class _Flight:
    request: Request
    call: RunningCall | None = None


class NestedCalls:
    def __init__(self, ctx: Context, callees: Callees, max_calls: int) -> None:
        self._ctx = ctx
        self._callees = callees
        self._limits = {TOOL_CALLS: max_calls, SEARCHES: MAX_SEARCHES, FUNCTION_CALLS: MAX_EXTENSION_CALLS}
        self._left = self._limits.copy()
        self._arguments_size = self._results_size = self._unknown = 0
        self._passed_limit: WorkerError | None = None
        self._waiter = trio.lowlevel.ParkingLot()
        self._responses: dict[int, Response] = {}
        self._warnings: list[str] = []
        self.in_flight: dict[int, _Flight] = {}
        self._images: deque[Image] = deque(maxlen=MAX_IMAGES)
        self._image_count = 0

    def cancel(self, ids: Iterable[int]) -> None:
        for id in list(ids):
            flight = self.in_flight.pop(id, None)
            if flight is not None and flight.call is not None:
                flight.call.cancel()

    def start(self, step: Step) -> None:
        """Start the step's calls; or none of them, if they would pass a limit."""
        for request, callee in self._admit(step):
            self._start(request, callee)

    def _start(self, request: Request, callee: Callee | None, resume: str | None = None) -> None:
        if request.id in self.in_flight:
            raise WorkerError("The sandbox broke its protocol: it reused the id of a call.")
        flight = self.in_flight[request.id] = _Flight(request)
        try:
            if callee is None:
                raise self._unknown_tool(request.name)
            arguments = callee.bind(request)
        except ToolError as error:
            self._respond(flight, _refusal(request.id, error.kind, str(error)))
            return
        # Even a lone call gets a task, so that the program is stopped while the call has its grace.
        on_result = partial(self._on_result, flight)
        flight.call = self._ctx.start(callee.target, arguments, on_result=on_result, resume=resume)

    def add_images(self, images: Sequence[Image]) -> None:
        self._images += images
        self._image_count += len(images)

    def attach_images(self) -> None:
        for image in self._images:
            self._ctx.attach(image)
        if self._image_count > MAX_IMAGES:
            self._ctx.warn(
                f"It and its calls gave {self._image_count:,} images; "
                f"only the last {MAX_IMAGES} are attached."
            )

    @property
    def has_news(self) -> bool:
        return bool(self._responses or self._passed_limit)

    def save(self) -> dict[str, Any]:
        """What a replay cannot tell, as JSON data."""
        return {
            "in_flight": {str(id): flight.call.id for id, flight in self.in_flight.items() if flight.call},
            "results_size": self._results_size,
            "warnings": self._warnings.copy(),
            "images": [[b64encode(image.data).decode(), image.media_type] for image in self._images],
            "image_count": self._image_count,
        }

    def restore(self, saved: Mapping[str, Any], replayed: Step) -> None:
        """Count all the calls that a replayed program made, and go on with those that were in flight."""
        self._results_size = saved["results_size"]
        for warning in saved["warnings"]:
            self._warn(warning)
        self._images += [Image(b64decode(data), media_type) for data, media_type in saved["images"]]
        self._image_count = saved["image_count"]
        for request, callee in self._admit(replayed):
            call_id = saved["in_flight"].get(str(request.id))
            if call_id is not None:
                self._start(request, callee, resume=call_id)

    async def wait(self, until: float | None) -> None:
        """Wait for any result, or until that time."""
        if self.has_news:
            await trio.lowlevel.checkpoint()
        elif until is not None:
            with trio.move_on_at(until):
                await self._waiter.park()
        elif self.in_flight:
            await self._waiter.park()
        else:
            raise WorkerError("The sandbox broke its protocol: it waited for nothing.")

    def take_responses(self) -> list[Response]:
        """The responses for the program's next step; or raise, if it has passed a limit."""
        if self._passed_limit is not None:
            raise self._passed_limit
        responses = []
        size = 0
        for id in sorted(self._responses):  # Trio's scheduling order is random
            response = self._responses.pop(id)
            responses.append(response)
            size += len(response.json) + len(response.value)
            if size > _MOST_AT_ONCE:
                break
        return responses

    def _admit(self, step: Step) -> list[tuple[Request, Callee | None]]:
        self._arguments_size += step.size
        if self._arguments_size > MAX_ARGUMENTS:
            raise _call_limit(f"{MAX_ARGUMENTS // 2**20} MiB of arguments", step.calls[0].line)
        admitted = []
        for request in step.calls:
            callee = self._callees.find(request.name)
            sort = TOOL_CALLS if callee is None else callee.counts_as
            if not self._left[sort]:
                raise _call_limit(f"{self._limits[sort]:,} {sort}", request.line)
            self._left[sort] -= 1
            admitted.append((request, callee))
        return admitted

    def _unknown_tool(self, name: str) -> ToolError:
        self._unknown += 1
        if self._unknown > _MAX_SUGGESTIONS:
            return ToolError(f"There is no {name}.", kind="unknown_tool")
        return ToolError(self._callees.no_such_tool(name.removeprefix("tools.")), kind="unknown_tool")

    def _warn(self, warning: str) -> None:
        if len(self._warnings) < _MAX_WARNINGS and warning not in self._warnings:
            self._warnings.append(warning)
            self._ctx.warn(warning)

    def _on_result(self, flight: _Flight, result: Result) -> None:
        if result.status is Status.WAITING:  # the program is being parked with it
            return
        # A program gets only the value, so the model would miss these; but a hook may have redacted one.
        for warning in result.warnings:
            if warning in result.text:
                self._warn(f"{result.name}: {warning}")
        if result.images:
            self.add_images(result.images)
        data = result.data
        self._results_size += data.size + (0 if isinstance(data.value, str) else len(data.json))
        self._respond(flight, _response_for(flight.request.id, result))
        if self._results_size > MAX_RESULTS and self._passed_limit is None:
            self._passed_limit = _call_limit(f"{MAX_RESULTS // 2**20} MiB of results", flight.request.line)
            self.cancel(self.in_flight)
            self._waiter.unpark()

    def _respond(self, flight: _Flight, response: Response) -> None:
        flight.call = None
        if self.in_flight.get(response.id) is flight:
            del self.in_flight[response.id]
            self._responses[response.id] = response
            self._waiter.unpark()  # only with news: a program that wakes is no longer fit to be parked


def _call_limit(limit: str, line: int | None) -> WorkerError:
    return WorkerError(f"The program was stopped at its limit of {limit}.", kind="call_limit", line=line)


def _response_for(id: int, result: Result) -> Response:
    data = result.data
    if not result.ok:
        failure = _refusal(id, _failure_kind(result), _failure_message(result))
        return failure if data.stand_ins else failure._replace(value=data.json)
    if data.stand_ins:  # a model can make sense of a repr, but a program would take it for the real thing
        reason = f"it holds an object of type {data.stand_ins[0]} that is not data"
        message = f"{result.name} ran, but its result cannot be given to a program: {reason}."
        return _refusal(id, "invalid_output", message)
    return Response(id, data.json)


def _refusal(id: int, kind: str, message: str) -> Response:
    return Response(id, pydantic_core.to_json(message.encode(errors="replace")), kind)


def _failure_kind(result: Result) -> str:
    kind = result.error.kind if result.error else ""
    return _BY_STATUS.get(result.status) or (kind if kind in _KEPT_KINDS else "tool_failure")


def _failure_message(result: Result) -> str:
    has_more_to_say = result.output or result.value is not None or result.still_running
    return result.text if has_more_to_say or result.error is None else result.error.message
