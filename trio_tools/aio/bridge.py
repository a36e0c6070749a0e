"""A Trio run and an asyncio loop, each in its own thread, that call each other.

Work that crosses takes a copy of its caller's context variables. Cancelling the caller cancels the work,
and the caller goes on only once the work has ended.
"""

import asyncio
import contextvars
import logging
import math
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from typing import Any, TypeVar

import outcome
import trio

from ..scopes import leaves, open_plain_nursery, real_time, user_line
from .leftovers import current_call

T = TypeVar("T")

_log = logging.getLogger("trio_tools")

# asyncio's clean-up expects to run on after a cancellation. This is how long a toolset or a loop gets for it.
CLEAN_UP_SECONDS = 2.0
_POLL_SECONDS = 0.25


class TrioFuture(asyncio.Future[T]):
    """The outcome of work in Trio. A task that awaits it is cancelled only once that work has ended."""

    on_cancel: Callable[[], object] | None = None
    _message: object = None

    def cancel(self, msg: object = None) -> bool:
        self._message = msg  # anyio knows its own cancellations by this
        if self.on_cancel is not None and not self.done():
            self.on_cancel()
            self.on_cancel = None
        return False

    def set_cancelled(self) -> None:
        super().cancel(self._message)


class Bridge:
    """Made in the Trio run, for a loop that runs in `thread`."""

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
        self.loop = loop
        self.thread = thread
        self._token = trio.lowlevel.current_trio_token()
        self._waits: set[trio.Event] = set()

    # From Trio

    def post_to_asyncio(self, fn: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(fn, *args)

    @trio.lowlevel.enable_ki_protection
    async def to_asyncio(
        self,
        fn: Callable[[], Awaitable[T]],
        *,
        name: str,
        unstarted: Callable[[], AbstractContextManager[object]] = nullcontext,
        on_cancel: Callable[[], object] = lambda: None,
        grace: float = math.inf,
    ) -> T:
        """Await `fn()` in a task of the loop. If it returns in spite of a cancellation, so does this.

        A cancellation that comes before the loop has taken it up is raised at once, inside `unstarted()`.
        After a later one `on_cancel` is called, and a task that runs on for `grace` seconds is abandoned.
        """
        claim = threading.Lock()  # whoever takes it first decides whether `fn` runs at all
        done = trio.Event()
        task: asyncio.Task[outcome.Outcome[T]]

        async def run() -> outcome.Outcome[T]:
            try:
                return outcome.Value(await fn())
            except SystemExit as error:  # it would stop the loop
                return outcome.Error(error)

        def start() -> None:
            nonlocal task
            if claim.acquire(blocking=False):
                current_call.set(None)
                task = self.loop.create_task(run(), name=name)
                task.add_done_callback(lambda _: self.post_to_trio(done.set))

        self.post_to_asyncio(start)
        try:
            await self._wait(done)
        except BaseException as error:
            if claim.acquire(blocking=False):
                with unstarted():
                    raise
            on_cancel()
            self.post_to_asyncio(lambda: task.cancel())
            with trio.move_on_after(grace, shield=True):
                await self._wait(done)
            if not done.is_set():
                _log.warning("%s has not stopped: %s", name, self.where(task))
                raise
            if task.cancelled() or not isinstance(error, trio.Cancelled):
                raise
        try:
            ending = task.result()
        except (asyncio.CancelledError, KeyboardInterrupt) as error:  # meant for asyncio, not for this run
            raise RuntimeError(f"{name} was cancelled by other code on its asyncio loop") from error
        return ending.unwrap()

    async def _wait(self, done: trio.Event) -> None:
        """Wait for an event that the loop sets, and fail if the loop is closed."""
        if not self.loop.is_closed():
            self._waits.add(done)
            try:
                await done.wait()
            finally:
                self._waits.remove(done)
        if self.loop.is_closed():
            raise RuntimeError("the asyncio loop was closed while the runtime was open")

    async def wait_loop_closed(self) -> None:
        """Return once the loop is closed, and wake all that waits for it. asyncio has no event for this."""
        while not self.loop.is_closed():  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)
        for done in self._waits:
            done.set()

    def where(self, task: asyncio.Task[Any]) -> str:
        """The user's line at which a task runs or waits."""
        coroutine: Any = task.get_coro()
        if getattr(coroutine, "cr_running", False):
            running = sys._current_frames().get(self.thread.ident or 0)
            return user_line(traceback.walk_stack(running)) or task.get_name()
        stack = []
        while frame := getattr(coroutine, "cr_frame", None):
            stack.append((frame, frame.f_lineno))
            coroutine = coroutine.cr_await
        return user_line(reversed(stack)) or task.get_name()

    @asynccontextmanager
    async def enter_on_asyncio(self, manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        """Stay inside `manager`, in one task of the loop, for as long as the block lasts."""
        leave = asyncio.Event()
        left = trio.Event()
        scope = trio.CancelScope()

        async def hold(task_status: trio.TaskStatus[T]) -> None:
            def started(value: T) -> None:
                scope.shield = True
                task_status.started(value)

            async def stay() -> None:
                async with AsyncExitStack() as exits:
                    value = await manager.__aenter__()
                    exits.enter_context(suppress(asyncio.CancelledError))  # asyncio.run cancels every task
                    exits.push_async_exit(manager)
                    self.post_to_trio(started, value)
                    await leave.wait()

            try:
                with scope:
                    await self.to_asyncio(stay, name="an asyncio toolset", grace=CLEAN_UP_SECONDS)
            finally:
                left.set()

        async with open_plain_nursery() as nursery:
            with real_time():
                value: Any = await nursery.start(hold)
            try:
                yield value
            finally:
                self.post_to_asyncio(leave.set)
                with real_time():
                    try:
                        await left.wait()
                    finally:
                        scope.relative_deadline = CLEAN_UP_SECONDS
                        with trio.CancelScope(shield=True):
                            await left.wait()

    # From asyncio

    def post_to_trio(self, fn: Callable[..., object], *args: object) -> None:
        """`fn` must not raise."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(fn, *args)

    def call_in_trio(self, fn: Callable[[], T]) -> T:
        """Block this thread while Trio's runs `fn()`. Trio never blocks on asyncio, so the wait is short."""
        if not self._in_trio():
            with suppress(trio.RunFinishedError):
                return trio.from_thread.run_sync(fn, trio_token=self._token)
        return fn()

    def catch_up(self) -> None:
        """Block this thread until the work that was sent to Trio so far has begun."""
        if not self._in_trio():
            with suppress(trio.RunFinishedError, trio.Cancelled):
                trio.from_thread.run(trio.lowlevel.checkpoint, trio_token=self._token)

    def _in_trio(self) -> bool:
        return trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is self._token

    def to_trio(
        self, fn: Callable[[], Awaitable[T]], nursery: trio.Nursery | None = None
    ) -> asyncio.Future[T]:
        """Await `fn()` in a Trio task. If `nursery` cancels that, the future is cancelled too."""
        if asyncio.get_running_loop() is not self.loop:
            raise RuntimeError("this runtime belongs to another asyncio loop")
        scope = trio.CancelScope()
        context = contextvars.copy_context()
        future: TrioFuture[T] = TrioFuture(loop=self.loop)
        future.on_cancel = lambda: self.post_to_trio(scope.cancel)

        async def run() -> None:
            with scope:
                try:
                    self.post_to_asyncio(future.set_result, await fn())
                except BaseException as error:
                    if not all(isinstance(leaf, trio.Cancelled) for leaf in leaves(error)):
                        self.post_to_asyncio(future.set_exception, error)
                        return
                    self.post_to_asyncio(future.set_cancelled)
                    raise

        def start() -> None:
            try:
                if nursery is None:
                    trio.lowlevel.spawn_system_task(run, name="trio_tools for asyncio", context=context)
                else:
                    context.run(lambda: nursery.start_soon(run, name="trio_tools for asyncio"))
            except RuntimeError:  # the run is ending
                self.post_to_asyncio(future.set_exception, closed())

        def closed() -> Exception:
            return trio.ClosedResourceError("the runtime is closed")

        try:
            self._token.run_sync_soon(start)
        except trio.RunFinishedError:
            raise closed() from None
        return future

    @asynccontextmanager
    async def enter_on_trio(self, manager: Callable[[], AbstractAsyncContextManager[T]]) -> AsyncIterator[T]:
        """Stay inside `manager()`, in one Trio task, for as long as the block lasts."""
        settled = asyncio.Event()
        leave = trio.Event()
        values: list[T] = []

        async def hold() -> None:
            async with manager() as value:
                values.append(value)
                self.post_to_asyncio(settled.set)
                await leave.wait()

        held = self.to_trio(hold)
        held.add_done_callback(lambda _: settled.set())
        try:
            await settled.wait()
            if values:
                yield values[0]
        finally:
            if not settled.is_set():
                held.cancel()
            self.post_to_trio(leave.set)
            await held
