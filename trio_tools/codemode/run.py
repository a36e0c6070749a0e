"""Drives one program in lock step, and holds it to its limits."""

import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import trio

from ..results import Image, Reply
from ..runtime import Context
from ..scopes import is_virtual, wait_until_idle
from . import diagnostics
from .callees import Callees
from .engine import Ending, Program, Remark, Step, Worker, WorkerError
from .limits import MAX_OUTPUT, MAX_OUTPUT_LINES, Options
from .nested import NestedCalls
from .real_clock import Stopwatch, move_on_after_really, wait_until_used
from .tape import ReplayError, Tape
from .watch import Watch

T = TypeVar("T")

_LOCATE_SECONDS = 1.0  # all spent only by a worker that is deep in C code


class Run:
    def __init__(
        self, ctx: Context, worker: Worker, callees: Callees, options: Options, watch: Watch | None
    ) -> None:
        self._ctx = ctx
        self._worker = worker
        self._callees = callees
        self._options = options
        self._watch = watch
        self._calls = NestedCalls(ctx, callees, options.max_calls)
        self._passed_limit = ""
        self._scope = trio.CancelScope()
        self._computing = Stopwatch()
        self._virtual = is_virtual()
        self._printed = self._printed_lines = 0
        self._tape = Tape()
        self._replayed_output: list[str] | None = None
        """Not `None` during a replay, whose prints are held back until it has matched."""
        self._clock_offset = 0.0
        self._wake_at: float | None = None
        self._saved: dict[str, Any] | None = None
        """For the present step. The runtime asks once for each question."""
        self.ending: Ending | None = None
        """Set if the program ended by itself, which leaves its worker fit for another."""

    async def execute(self, source: str) -> Reply:
        program = Program(
            source,
            self._callees.paths,
            self._callees.functions.keys(),
            self._write,
            show=None if self._watch is None else self._show,
            keywords=self._callees.catalog.keywords_for(source),
            tape=None if self._options.keep_state else self._tape,
        )
        if self._watch is not None:
            await self._watch.begin(self._worker.pid)
            self._stop_when("workspace_limit", self._watch.wait_until_exceeded)
        seconds = self._options.compute_time
        if seconds < math.inf:
            self._stop_when("compute_limit", self._computing.wait_until, seconds)
            # Their threads use several cores, and go on while the program waits.
            if self._options.access.packages:
                self._stop_when("compute_limit", wait_until_used, self._worker.pid, seconds)
        try:
            with self._scope:
                self.ending = await self._drive(program)
        except ReplayError as error:
            return diagnostics.not_resumed(str(error))
        except WorkerError as error:
            if error.kind == "unusable_value":
                error.line = await self._locate()
            return diagnostics.worker_lost(error, self._options)
        except trio.Cancelled:
            # The runtime is ending the calls in flight. To cancel them here would withdraw their questions.
            line = await self._ask_line(min(_LOCATE_SECONDS, self._ctx.grace / 4))
            if line:
                self._ctx.note(f"The program was at line {line}.", line=line)
            raise
        finally:
            self._calls.attach_images()
        if self._replayed_output is not None:
            return diagnostics.not_resumed("its replay passed a limit on computing, prints or files")
        if self.ending is None:
            return diagnostics.passed_limit(self._passed_limit, self._options, await self._locate())
        if self._passed_limit == "output_limit":  # by its last prints
            return diagnostics.passed_limit(self._passed_limit, self._options)
        return diagnostics.reply_for(self.ending, self._callees, self._options)

    async def _drive(self, program: Program) -> Ending:
        calls = self._calls
        if self._ctx.parked_state is None:
            step = await self._compute(self._worker.start, program)
        else:
            step = await self._replay(program, self._ctx.parked_state)
        while True:
            for warning in step.warnings:
                self._ctx.warn(diagnostics.located(warning))
            calls.cancel(step.cancelled)
            if step.ending is not None:
                self._abandon_calls()
                return step.ending
            if step.calls:
                calls.start(step)
            self._wake_at = step.wake_at
            self._saved = None
            with self._ctx.parkable(self._save):
                await calls.wait(None if step.wake_at is None else step.wake_at - self._clock_offset)
            if self._virtual:
                # Everything due at this instant happens first, so that each run sees the same batches.
                await wait_until_idle()
            step = await self._compute(self._worker.resume, calls.take_responses())

    async def _compute(self, go: Callable[[T, float], Awaitable[Step]], given: T) -> Step:
        """Let the worker run until its next step."""
        with self._computing:
            if not self._virtual:
                return await go(given, self._now())
            with self._ctx.frozen_time():
                return await go(given, self._now())

    def _now(self) -> float:
        """The time on the program's clock, which stands still while it is parked."""
        now = trio.current_time()
        if self._wake_at is not None and now >= self._wake_at - self._clock_offset:
            return max(now + self._clock_offset, self._wake_at)  # rounding must not leave its timer pending
        return now + self._clock_offset

    def _save(self) -> dict[str, Any] | None:
        """What `_replay` needs; or `None`, if the program must wait in place."""
        timer_is_due = self._wake_at is not None and self._wake_at <= self._now()
        if self._calls.has_news or timer_is_due:
            return None
        if self._saved is None and self._can_be_replayed():
            self._saved = {"tape": self._tape.save(), "calls": self._calls.save(), "now": self._now()}
        return self._saved

    def _can_be_replayed(self) -> bool:
        if self._watch is not None and self._watch.has_changed():  # a replay would write again
            return False
        return self._tape.can_be_saved

    async def _replay(self, program: Program, saved: Mapping[str, Any]) -> Step:
        """Bring a new worker to where the program was parked, and only then go on with its calls."""
        self._tape.load(saved["tape"])
        self._replayed_output = []
        try:
            step = await self._compute(self._worker.start, program)
        except WorkerError as error:
            raise ReplayError(f"its replay failed. {error}") from error
        self._tape.check(saved["tape"])
        if self._replayed_output:
            self._ctx.write("".join(self._replayed_output))
        self._replayed_output = None
        self._clock_offset = saved["now"] - trio.current_time()
        self._calls.restore(saved["calls"], step)
        return Step(wake_at=step.wake_at)

    def _stop_when(self, limit: str, wait: Callable[..., Awaitable[None]], *args: object) -> None:
        """Hold the program to a limit that is no deadline, and so holds while a `MockClock` stands still."""

        async def stop() -> None:
            await wait(*args)
            self._stop(limit)

        self._ctx.nursery.start_soon(stop)

    def _stop(self, limit: str) -> None:
        self._passed_limit = self._passed_limit or limit
        self._scope.cancel()

    async def _locate(self) -> int | None:
        """Cancel the calls of a program that was stopped at a limit, and return its line."""
        self._calls.cancel(self._calls.in_flight)
        return await self._ask_line(_LOCATE_SECONDS)

    async def _ask_line(self, seconds: float) -> int | None:
        with self._ctx.frozen_time():
            async with move_on_after_really(seconds, shield=True):
                return await self._worker.locate()
        return None

    def _write(self, text: str) -> None:
        if self._replayed_output is None:
            self._ctx.write(text)
        else:
            self._replayed_output.append(text)
        self._tape.add_printed(text)
        self._printed += len(text)
        self._printed_lines += text.count("\n")
        if self._printed > MAX_OUTPUT or self._printed_lines > MAX_OUTPUT_LINES:
            self._stop("output_limit")

    def _show(self, png: bytes) -> None:
        if self._replayed_output is None:  # the pictures of the first run were saved
            self._calls.add_images([Image(png, "image/png")])

    def _abandon_calls(self) -> None:
        for flight in list(self._calls.in_flight.values())[:20]:
            text = f"{flight.request.name}() had not finished when the program ended, and was cancelled."
            self._ctx.warn(diagnostics.located(Remark(flight.request.line, text)))
        self._calls.cancel(self._calls.in_flight)
