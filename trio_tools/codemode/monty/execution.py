"""One program, driven from Monty's snapshots to the seam's steps. Everything here blocks."""

from __future__ import annotations

import contextlib
import heapq
import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import pydantic
from pydantic_monty import (
    ExternalResult,
    ExternalSettledResult,
    FunctionSnapshot,
    FutureSnapshot,
    MontyComplete,
    MontyRuntimeError,
    MontySyntaxError,
    SyncSnapshot,
)

from ..engine import Ending, Raised, Remark, Request, Response, Returned, Stalled, Step, read_json
from ..limits import weigh
from .endings import Explainer
from .rewriting import FINISH_HELD, Rewritten
from .system import System

_CALL = pydantic.TypeAdapter(tuple[str, list[Any], dict[str, Any], int | None])
_FINISHED = pydantic.TypeAdapter(tuple[str, str | None, list[tuple[str, int | None]]])

_MAX_CALLS_IN_STEP = 1000
_MAX_STEP_SIZE = 2**20
_MAX_WARNINGS = 20


def call_the_host(call: str) -> None:
    """Never runs: Monty reports the program's calls of it by name."""


class Execution:
    _snapshot: SyncSnapshot
    _feed: Callable[[str], SyncSnapshot]

    def __init__(self, program: Rewritten, explainer: Explainer, system: System) -> None:
        self._program = program
        self._explainer = explainer
        self._system = system
        self._calls: list[Request] = []
        self._size = 0
        self._in_flight: dict[int, int | None] = {}  # each call's line
        self._timers: list[tuple[float, int]] = []
        self._settled: dict[int, ExternalSettledResult] = {}
        self._asleep_until: float | None = None

    @property
    def line_of_oldest_call(self) -> int | None:
        return next(iter(self._in_flight.values()), None)

    def start(self, feed: Callable[[str], SyncSnapshot]) -> Step:
        self._feed = feed
        return self._advance(lambda: feed(self._program.source))

    def resume(self, responses: Sequence[Response], now: float) -> Step:
        self._system.set_time(now)
        for response in responses:
            del self._in_flight[response.id]
            self._settled[response.id] = self._result(response)
        while self._timers and self._timers[0][0] <= now:
            self._settled[heapq.heappop(self._timers)[1]] = {"return_value": None}
        return self._advance(lambda: self._snapshot)

    def _result(self, response: Response) -> ExternalSettledResult:
        if response.failure is None:
            return {"return_value": response.json.decode()}
        message = json.loads(response.json)
        return {"exc_type": self._explainer.exception_for(response.failure, message), "message": message}

    def _advance(self, first: Callable[[], SyncSnapshot]) -> Step:
        try:
            outcome: SyncSnapshot | Step = first()
            while not isinstance(outcome, Step):
                self._snapshot = outcome
                outcome = self._serve(outcome)
        except (MontySyntaxError, MontyRuntimeError) as error:
            raised = self._explainer.explain(error)
            exited = raised.type == "SystemExit" and not raised.message
            return self._step(ending=Returned() if exited else raised)
        return outcome

    def _serve(self, snapshot: SyncSnapshot) -> SyncSnapshot | Step:
        if isinstance(snapshot, MontyComplete):
            return self._feed(FINISH_HELD) if snapshot.output is None else self._finish(snapshot.output)
        if len(self._calls) >= _MAX_CALLS_IN_STEP or self._size >= _MAX_STEP_SIZE:
            return self._step(wake_at=-math.inf)
        if isinstance(snapshot, FutureSnapshot):
            return self._wait(snapshot)
        if isinstance(snapshot, FunctionSnapshot) and snapshot.is_os_function:
            return self._serve_system(snapshot)
        if isinstance(snapshot, FunctionSnapshot) and snapshot.function_name == call_the_host.__name__:
            return snapshot.resume(self._begin_call(snapshot))
        return snapshot.resume_auto()

    def _begin_call(self, snapshot: FunctionSnapshot) -> ExternalResult:
        text = str(snapshot.args[0]).encode()
        self._size += weigh(text)
        try:
            self._calls.append(Request(snapshot.call_id, *_CALL.validate_python(read_json(text))))
        except ValueError as error:
            return {"exc_type": "TypeError", "message": _unusable("An argument", error)}
        self._in_flight[snapshot.call_id] = self._calls[-1].line
        return {"future": ...}

    def _serve_system(self, snapshot: FunctionSnapshot) -> SyncSnapshot | Step:
        if snapshot.function_name == "time.sleep":
            return self._block(snapshot)
        if snapshot.function_name == "asyncio.sleep":
            heapq.heappush(self._timers, (self._system.now() + snapshot.args[0], snapshot.call_id))
            return snapshot.resume({"future": ...})
        result = self._system.answer(snapshot.function_name, snapshot.args)
        return snapshot.resume(result) if result else snapshot.resume_not_handled()

    def _block(self, snapshot: FunctionSnapshot) -> SyncSnapshot | Step:
        if self._asleep_until is None:
            self._asleep_until = self._system.now() + snapshot.args[0]
        if self._system.now() < self._asleep_until:
            return self._step(wake_at=self._asleep_until)
        self._asleep_until = None
        return snapshot.resume({"return_value": None})

    def _wait(self, snapshot: FutureSnapshot) -> SyncSnapshot | Step:
        settled, self._settled = self._settled, {}
        pending = set(snapshot.pending_call_ids) if settled else ()
        if results := {id: result for id, result in settled.items() if id in pending}:
            return snapshot.resume(results)
        if self._in_flight or self._timers:
            return self._step(wake_at=self._timers[0][0] if self._timers else None)
        return self._stall(snapshot)

    def _stall(self, snapshot: FutureSnapshot) -> Step:
        position, waits = snapshot.position, []
        if position.filename == self._explainer.filename:
            lines = self._program.source.encode()[: position.start].decode().split("\n")
            waits.append(self._explainer.remark(len(lines), len(lines[-1]) + 1))
        # Resuming with nothing makes Monty give the program up, and keep its variables.
        with contextlib.suppress(MontyRuntimeError):
            snapshot.resume({})
        return self._step(ending=Stalled(waits))

    def _finish(self, output: object) -> Step:
        ending: Ending
        unawaited: list[tuple[str, int | None]] = []
        try:
            text, problem, unawaited = _FINISHED.validate_python(output)
            weigh(text.encode())
            ending = Returned(read_json(text.encode()), self._program.assigned)
        except ValueError as error:
            problem = _unusable("The program's value", error)
        if problem is not None:
            ending = Raised("unusable_value", "TypeError", problem[:1000])
        warnings = [
            Remark(line, f"{name[:200]}() was never awaited, so it did not run.{f' ({n} times)' * (n > 1)}")
            for (name, line), n in Counter(unawaited).most_common(_MAX_WARNINGS)
        ]
        return self._step(ending=ending, warnings=warnings + self._program.warnings)

    def _step(
        self, *, wake_at: float | None = None, ending: Ending | None = None, warnings: Sequence[Remark] = ()
    ) -> Step:
        calls, size, self._calls, self._size = self._calls, self._size, [], 0
        return Step(calls, wake_at=wake_at, ending=ending, warnings=warnings, size=size)


def _unusable(what: str, error: ValueError) -> str:
    return f"{what} cannot leave the sandbox: {str(error)[:200]}"
