"""A Trio run and an asyncio loop, each in its own thread, that call each other.

Work that crosses takes a copy of its caller's context variables. Cancelling the caller cancels the work,
and the caller goes on only once the work has ended.
"""

import asyncio
import contextvars
import logging
import math
import queue
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from typing import Any, TypeVar

import sniffio
import trio

from ..scopes import leaves, open_plain_nursery, real_time, user_line
from .leftovers import current_call, watch

T = TypeVar("T")

_log = logging.getLogger("trio_tools")

# asyncio's clean-up expects to run on after a cancellation. This is how long a toolset or a loop gets for it.
_CLEAN_UP_SECONDS = 2.0

_current: trio.lowlevel.RunVar["Bridge | None"] = trio.lowlevel.RunVar("trio_tools bridge", default=None)


class _PatientFuture(asyncio.Future[T]):
    """Refuses to be cancelled, so the task that awaits it gets its `CancelledError` once it is done."""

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
    """Made in the Trio run. A run has at most one at a time."""

    def __init__(self, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
        self.loop, self._thread = loop, thread
        self.users = 0
        self._token = trio.lowlevel.current_trio_token()
        _current.set(self)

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
        patience: float = math.inf,
        on_overdue: Callable[[Callable[[], str]], object] | None = None,
    ) -> T:
        """Await `fn()` in a task of the loop. If it returns in spite of a cancellation, so does this.

        A cancellation that comes before the loop has taken it up is raised at once, inside `unstarted()`.
        If it runs on for `patience` seconds after one, it is abandoned, unless there is an `on_overdue`. That
        is given a function that says where it is.
        """
        claim = threading.Lock()  # whoever takes it first decides whether `fn` runs at all
        done = trio.Event()
        task: asyncio.Task[T | _Exit]

        async def run() -> T | _Exit:
            try:
                return await fn()
            except SystemExit as error:  # it would stop the loop
                return _Exit(error)

        def start() -> None:
            nonlocal task
            if claim.acquire(blocking=False):
                current_call.set(None)
                task = self.loop.create_task(coroutine, name=name)
                task.add_done_callback(lambda _: self.post_to_trio(done.set))

        coroutine = run()
        self.loop.call_soon_threadsafe(start)
        try:
            await done.wait()
        except BaseException as error:
            if claim.acquire(blocking=False):
                coroutine.close()
                with unstarted():
                    raise
            self.post_to_asyncio(lambda: task.cancel())
            with trio.move_on_after(patience, shield=True):
                await done.wait()
            if not done.is_set():
                _log.warning("%s has not stopped: %s", name, self.where(coroutine))
                if on_overdue is None:
                    raise
                on_overdue(lambda: self.where(coroutine))
                with trio.CancelScope(shield=True):
                    await done.wait()
            if task.cancelled() or not isinstance(error, trio.Cancelled):
                raise
        try:
            value = task.result()
        except (asyncio.CancelledError, KeyboardInterrupt) as error:  # meant for asyncio, not for this run
            raise RuntimeError(f"{name} was cancelled by other code on its asyncio loop") from error
        if isinstance(value, _Exit):
            raise value.error
        return value

    def where(self, coroutine: Any) -> str:
        """The user's line at which a task's coroutine runs or waits."""
        if getattr(coroutine, "cr_running", False):
            return user_line(traceback.walk_stack(sys._current_frames()[self._thread.ident or 0])) or "?"
        stack = []
        while frame := getattr(coroutine, "cr_frame", None):
            stack.append((frame, frame.f_lineno))
            coroutine = coroutine.cr_await
        return user_line(reversed(stack)) or "?"

    @asynccontextmanager
    async def enter_on_asyncio(self, manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        """Stay inside `manager`, in one task of the loop, for as long as the block lasts."""
        leave, left = asyncio.Event(), trio.Event()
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
                    await self.to_asyncio(stay, name="an asyncio toolset", patience=_CLEAN_UP_SECONDS)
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
                        scope.relative_deadline = _CLEAN_UP_SECONDS
                        with trio.CancelScope(shield=True):
                            await left.wait()

    # From asyncio

    def post_to_trio(self, fn: Callable[..., object], *args: object) -> None:
        """`fn` must not raise."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(fn, *args)

    def call_in_trio(self, fn: Callable[[], T]) -> T:
        """Block this thread while Trio's runs `fn()`. Trio never blocks on asyncio, so the wait is short."""
        if not self.in_trio():
            with suppress(trio.RunFinishedError):
                return trio.from_thread.run_sync(fn, trio_token=self._token)
        return fn()

    def catch_up(self) -> None:
        """Block this thread until the work that was sent to Trio so far has begun."""
        if not self.in_trio():
            with suppress(trio.RunFinishedError, trio.Cancelled):
                trio.from_thread.run(trio.lowlevel.checkpoint, trio_token=self._token)

    def in_trio(self) -> bool:
        return trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is self._token

    def to_trio(
        self, fn: Callable[[], Awaitable[T]], nursery: trio.Nursery | None = None
    ) -> asyncio.Future[T]:
        """Await `fn()` in a Trio task. If `nursery` cancels that, the future is cancelled too."""
        if asyncio.get_running_loop() is not self.loop:
            raise RuntimeError("this runtime belongs to another asyncio loop")
        scope, context = trio.CancelScope(), contextvars.copy_context()
        future: _PatientFuture[T] = _PatientFuture(loop=self.loop)
        future.on_cancel = lambda: self.post_to_trio(scope.cancel)

        async def run() -> None:
            with scope:
                try:
                    self.post_to_asyncio(future.set_result, await fn())
                except BaseException as error:
                    if not _is_cancellation(error):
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
        settled, leave = asyncio.Event(), trio.Event()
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

    async def release(self) -> None:
        """Undo one `acquire_bridge`."""
        self.users -= 1


class _Exit:
    def __init__(self, error: SystemExit) -> None:
        self.error = error


def _is_cancellation(error: BaseException) -> bool:
    return all(isinstance(leaf, trio.Cancelled) for leaf in leaves(error))


class _OwnLoop(Bridge):
    """For a Trio host: a loop in a thread, which lasts until its last user has released it."""

    def __init__(self) -> None:
        # Made in another thread: in the main one, Windows' loop would take over Trio's signal wake-ups.
        with ThreadPoolExecutor(1) as elsewhere:
            loop = elsewhere.submit(asyncio.new_event_loop).result()
        super().__init__(loop, threading.Thread(target=self._serve, name="trio_tools asyncio", daemon=True))
        self._is_released, self._stopped = False, trio.Event()
        self._thread.start()

    async def release(self) -> None:
        await super().release()
        if not self.users:
            _current.set(None)
            self.post_to_asyncio(self._stop)
            with trio.CancelScope(shield=True), real_time(), trio.move_on_after(2 * _CLEAN_UP_SECONDS):
                await self._stopped.wait()
                self._thread.join()

    def _stop(self) -> None:
        self._is_released = True
        self.loop.stop()

    def _serve(self) -> None:
        sniffio.thread_local.name = "asyncio"  # a context that was copied from under anyio.run says "trio"
        try:
            with watch(self.loop):
                while not self._is_released:  # one task may exit, or stop the loop; the others go on
                    with suppress(SystemExit, KeyboardInterrupt):
                        self.loop.run_forever()
            tasks = asyncio.all_tasks(self.loop)
            for task in tasks:
                task.cancel()
            if tasks:
                self.loop.run_until_complete(asyncio.wait(tasks, timeout=_CLEAN_UP_SECONDS))
            self.loop.run_until_complete(self.loop.shutdown_asyncgens())
        finally:
            self.loop.close()
            self.post_to_trio(self._stopped.set)


def acquire_bridge() -> Bridge:
    """In Trio: this run's bridge, which the caller must release. If it has none, a loop is started."""
    bridge = _current.get() or _OwnLoop()
    bridge.users += 1
    return bridge


@asynccontextmanager
async def open_bridge_to_asyncio() -> AsyncIterator[Bridge]:
    bridge = acquire_bridge()
    try:
        yield bridge
    finally:
        await bridge.release()


@asynccontextmanager
async def open_bridge_to_trio() -> AsyncIterator[Bridge]:
    """For an asyncio host: a Trio run in a thread, which lasts as long as the block."""
    loop, host_thread = asyncio.get_running_loop(), threading.current_thread()
    handover = queue.SimpleQueue[Bridge | BaseException]()
    stop, stopped = trio.Event(), _PatientFuture[None](loop=loop)

    async def main() -> None:
        handover.put(Bridge(loop, host_thread))
        await stop.wait()

    def serve() -> None:
        try:
            trio.run(main)
        except BaseException as error:
            handover.put(error)
            raise
        finally:
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(stopped.set_result, None)

    thread = threading.Thread(target=serve, name="trio_tools runtime", daemon=True)
    thread.start()
    if isinstance(bridge := handover.get(), BaseException):
        raise bridge
    try:
        with watch(loop):
            yield bridge
    finally:
        bridge.post_to_trio(stop.set)
        try:
            await stopped
        finally:
            if stopped.done():
                thread.join()
