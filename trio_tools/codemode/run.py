"""Drives one program in lock step, and holds it to its limits."""

import math
import time
from collections.abc import Awaitable

import trio

from ..results import Reply
from ..runtime import Context
from ..scopes import is_virtual, wait_until_idle
from . import diagnostics
from .engine import Ending, Program, Remark, Stalled, Step, Worker, WorkerError
from .limits import MAX_OUTPUT, MAX_OUTPUT_LINES, Limits
from .nested import CallLimitError, NestedCalls
from .reach import Reach
from .real_clock import move_on_after_really, sleep_really

_LEAST_CHECK_INTERVAL = 0.01
_LOCATE_SECONDS = 1.0  # all spent only by a worker that is deep in C code


class Run:
    def __init__(self, ctx: Context, worker: Worker, reach: Reach, limits: Limits) -> None:
        self._ctx = ctx
        self._worker = worker
        self._reach = reach
        self._limits = limits
        self._calls = NestedCalls(ctx, reach, limits.max_calls, self._resume_early)
        self._virtual = is_virtual()
        self._scope = trio.CancelScope()
        self._resumed: Awaitable[Step] | None = None
        self._computed = 0.0
        self._computing_since: float | None = None
        self._printed = self._printed_lines = 0
        self.ending: Ending | None = None
        """Set if the program ended by itself, which leaves its worker fit for another."""

    async def execute(self, source: str) -> Reply:
        if self._limits.compute_time < math.inf:
            self._ctx.nursery.start_soon(self._watch_compute_time)
        try:
            with self._scope:
                self.ending = await self._drive(source)
        except CallLimitError as error:
            return diagnostics.call_limit(error.limit, error.line)
        except WorkerError as error:
            line = await self._locate() if error.kind == "unusable_value" else None
            return diagnostics.worker_lost(error, self._limits, line)
        except trio.Cancelled:
            if line := await self._locate(min(_LOCATE_SECONDS, self._ctx.grace / 4)):
                self._ctx.note(f"The program was at line {line}.", line=line)
            raise
        finally:
            self._attach_images()
        if self._printed_too_much:
            return diagnostics.output_limit(None if self.ending else await self._locate())
        if self.ending is None:
            return diagnostics.compute_limit(self._limits, await self._locate())
        if isinstance(self.ending, Stalled) and self._limits.stall_after:
            await trio.sleep(self._limits.stall_after)
        return diagnostics.reply_for(self.ending, self._reach, self._limits)

    async def _drive(self, source: str) -> Ending:
        calls, worker = self._calls, self._worker
        program = Program(source, self._reach.paths, self._reach.functions.keys(), self._write)
        step = await self._compute(worker.start(program, trio.current_time()))
        while True:
            for warning in step.warnings:
                self._ctx.warn(diagnostics.located(warning))
            calls.cancel(step.cancelled)
            if step.ending is not None:
                self._abandon_calls()
                return step.ending
            if step.calls:
                calls.start(step)
            if step.wake_at is None and not (calls.in_flight or calls.has_answers):
                raise WorkerError("The sandbox broke its protocol: it waited for nothing.")
            await self._wait(step.wake_at)
            resumed, self._resumed = self._resumed or self._resume(), None
            step = await self._compute(resumed)

    def _resume(self) -> Awaitable[Step]:
        return self._worker.resume(self._calls.take_answers(), trio.current_time())

    def _resume_early(self) -> None:
        """Let the worker go on now, so that it works while Trio gets round to waking this task."""
        if not self._virtual:
            self._resumed = self._resume()

    async def _compute(self, exchange: Awaitable[Step]) -> Step:
        self._computing_since = started = time.perf_counter()
        try:
            if not self._virtual:
                return await exchange
            with self._ctx.frozen_time():
                return await exchange
        finally:
            self._computed += time.perf_counter() - started
            self._computing_since = None

    async def _wait(self, wake_at: float | None) -> None:
        calls = self._calls
        if calls.has_answers:
            await trio.lowlevel.checkpoint()
        elif wake_at is None:
            await calls.wait_for_result()
        else:
            with trio.move_on_at(wake_at):
                await calls.wait_for_result()
        if self._virtual:
            # Everything due at this instant happens first, so that each run sees the same batches.
            await wait_until_idle()

    async def _watch_compute_time(self) -> None:
        while True:
            running = 0.0 if self._computing_since is None else time.perf_counter() - self._computing_since
            left = self._limits.compute_time - self._computed - running
            if left <= 0:
                self._scope.cancel()
                return
            await sleep_really(max(left, _LEAST_CHECK_INTERVAL))

    async def _locate(self, patience: float = _LOCATE_SECONDS) -> int | None:
        self._calls.cancel(list(self._calls.in_flight))
        with self._ctx.frozen_time():
            async with move_on_after_really(patience, shield=True):
                return await self._worker.locate()
        return None

    @property
    def _printed_too_much(self) -> bool:
        return self._printed > MAX_OUTPUT or self._printed_lines > MAX_OUTPUT_LINES

    def _write(self, text: str) -> None:
        self._ctx.write(text)
        self._printed += len(text)
        self._printed_lines += text.count("\n")
        if self._printed_too_much:
            self._scope.cancel()

    def _abandon_calls(self) -> None:
        for flight in list(self._calls.in_flight.values())[:20]:
            text = f"{flight.name}() had not finished when the program ended, and was cancelled."
            self._ctx.warn(diagnostics.located(Remark(flight.line, text)))
        self._calls.cancel(list(self._calls.in_flight))

    def _attach_images(self) -> None:
        images, count = self._calls.images, self._calls.image_count
        for image in images:
            self._ctx.attach(image)
        if count > len(images):
            self._ctx.warn(f"Its calls returned {count:,} images; only the last {len(images)} are attached.")
