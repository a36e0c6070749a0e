"""Notices work that a program left undone, and failures that it never looked at."""

import asyncio
import inspect
import types
import weakref
from collections.abc import Iterable
from typing import Any

from .calls import Calls
from .endings import line_of, summary
from .loop import is_being_cancelled
from .places import program_line

_MAX_WARNINGS = 20


class LooseEnds:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._counts: dict[tuple[int | None, str], int] = {}
        self._reported: weakref.WeakSet[Any] = weakref.WeakSet()  # kept variables outlive their program
        self.filename = ""

    def warn(self, line: int | None, text: str) -> None:
        key = line, text[:1000]
        if key in self._counts or len(self._counts) < _MAX_WARNINGS:
            self._counts[key] = self._counts.get(key, 0) + 1

    def take(self) -> list[tuple[int | None, str]]:
        counts, self._counts = self._counts, {}
        return [(line, text if n == 1 else f"{text} ({n} times)") for (line, text), n in counts.items()]

    def on_dropped_coroutine(self, coroutine: Any) -> None:
        if not self._calls.is_call(coroutine):
            self._never_awaited(coroutine, program_line(coroutine.cr_origin))

    def on_loop_error(self, loop: object, context: dict[str, Any]) -> None:
        if error := context.get("exception"):
            self._unobserved(error, None)

    def check_leftovers(self, variables: Iterable[Any]) -> None:
        """Call this once no task is left that could still await them."""
        for coroutine, line in self._calls.unstarted.values():
            if coroutine.cr_frame is not None:
                self._never_awaited(coroutine, line)
        for value in variables:
            if (
                type(value) is types.CoroutineType
                and inspect.getcoroutinestate(value) == inspect.CORO_CREATED
                and value not in self._reported
            ):
                self._reported.add(value)
                self.on_dropped_coroutine(value)
            elif issubclass(type(value), asyncio.Future):
                self._check_failure(value, None)

    def check_pending(self, tasks: "Iterable[asyncio.Task[Any]]", lines: dict[Any, int | None]) -> None:
        for task in tasks:
            if not is_being_cancelled(task):
                coroutine = task.get_coro()
                name = getattr(coroutine, "__qualname__", "a task")
                self.warn(
                    lines.get(task), f"{name}() had not finished when the program ended, and was cancelled."
                )

    def check_failures(self, lines: "dict[asyncio.Task[Any], int | None]") -> None:
        for task, line in lines.items():
            self._check_failure(task, line)

    def _check_failure(self, future: "asyncio.Future[Any]", line: int | None) -> None:
        if future._log_traceback and (error := future.exception()):
            self._unobserved(error, line)

    def _never_awaited(self, coroutine: Any, line: int | None) -> None:
        self.warn(line, f"{coroutine.__qualname__}() was never awaited, so it did not run.")

    def _unobserved(self, error: BaseException, line: int | None) -> None:
        self.warn(line_of(error, self.filename) or line, f"A failure was never observed: {summary(error)}")
