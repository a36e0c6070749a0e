"""One piece of blocking work, from its start in a thread to its end. Nothing interrupts it from outside."""

import contextvars
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar, cast

import outcome
import trio

from ..scopes import user_line

T = TypeVar("T")

_CURRENT = contextvars.ContextVar["ToolThread[Any]"]("trio_tools thread")


class ToolThread(Generic[T]):
    """Runs `work` in a thread that hears of a cancellation through `trio.from_thread`.

    It is its own `limiter`, which is how Trio tells of the end of a thread that was abandoned. A real one
    would be used up by threads that hang.
    """

    def __init__(self, work: Callable[[], T], name: str) -> None:
        self._work = work
        self._name = name
        self._claim = threading.Lock()  # whoever takes it first decides whether `work` runs at all
        self._ident: int | None = None
        self._outcome: outcome.Outcome[T] | None = None
        self._ended = trio.Event()
        self._waiting = trio.CancelScope(shield=True)
        self._cancelled = False
        self._scopes: set[trio.CancelScope] = set()
        self.started = True
        """False if a cancellation came first, so that `work` never runs."""

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> T:
        """Return or raise what `work` does. Even if cancelled, this waits for that, or for `abandon`."""
        limiter = cast(trio.CapacityLimiter, self)
        try:
            await trio.to_thread.run_sync(
                self._main, abandon_on_cancel=True, limiter=limiter, thread_name=self._name
            )
        except BaseException:
            if self._claim.acquire(blocking=False):
                self.started = False
                raise
            self.cancel()
            with self._waiting:
                await self._ended.wait()
        if self._outcome is None:
            raise trio.ClosedResourceError(f"{self._name} was abandoned")
        return self._outcome.unwrap()

    def cancel(self) -> None:
        """Cancel what the thread runs with `trio.from_thread.run`, now or later."""
        self._cancelled = True
        for scope in list(self._scopes):
            scope.cancel()

    def abandon(self) -> None:
        """End the wait in a `run` that is cancelled. The thread goes on."""
        self._waiting.cancel()

    def where(self) -> str:
        """The innermost line of the user's own code, as `file:line in function`."""
        frame = sys._current_frames().get(self._ident or 0)
        if frame is None:
            return "a thread"
        return user_line(traceback.walk_stack(frame)) or "a thread"

    def _main(self) -> None:
        if self._claim.acquire(blocking=False):
            _CURRENT.set(self)
            self._ident = threading.get_ident()
            self._outcome = outcome.capture(self._work)
            self._ident = None

    async def _run_in_scope(self, coroutine: Awaitable[object]) -> None:
        with trio.CancelScope() as scope:
            self._scopes.add(scope)
            if self._cancelled:
                scope.cancel()
            try:
                await coroutine
            finally:
                self._scopes.remove(scope)

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        pass

    def release_on_behalf_of(self, borrower: object) -> None:
        self._ended.set()


class FromThreadScopes(trio.abc.Instrument):
    """Puts what a `ToolThread` runs with `trio.from_thread.run` in a scope that is cancelled with it.

    Trio does so itself only for a thread that can never be abandoned, and one that hung would then keep
    `trio.run` from ending. For any other thread it starts a system task, which carries the thread's context.
    """

    def task_spawned(self, task: trio.lowlevel.Task) -> None:
        thread = task.context.get(_CURRENT)
        if thread is None or task.parent_nursery is None:
            return
        if task.parent_nursery.parent_task is trio.lowlevel.current_root_task():
            task.coro = cast(Any, thread._run_in_scope(task.coro))
