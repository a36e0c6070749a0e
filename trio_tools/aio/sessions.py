"""Sessions, turns and running calls, as asyncio code sees them."""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import trio

from .. import runtime
from ..results import Result, SessionLog, TextLimit
from ..settings import Timeouts
from ..tools import Call, RunningCall, Tool
from .bridge import Bridge

T = TypeVar("T")

open_turns: ContextVar[tuple["Turn", ...]] = ContextVar("trio_tools asyncio turns", default=())


class Remote:
    """Stands in for a plain object of Trio's thread, whose attributes and methods are used over there."""

    def __init__(self, target: object, bridge: Bridge) -> None:
        self._target = target
        self._bridge = bridge

    def __getattr__(self, name: str) -> Any:
        bridge = self._bridge
        member = bridge.call_in_trio(lambda: getattr(self._target, name))
        if inspect.iscoroutinefunction(member):

            async def wait(*args: object) -> object:
                return await bridge.to_trio(lambda: member(*args))

            return wait
        return (lambda *args: bridge.call_in_trio(lambda: member(*args))) if callable(member) else member


def running_call(target: RunningCall, bridge: Bridge) -> RunningCall:
    return cast(RunningCall, Remote(target, bridge))


class Session:
    """A `trio_tools.Session` for asyncio. Its members mean the same."""

    def __init__(self, target: runtime.Session, bridge: Bridge, owner: runtime.Runtime | None = None) -> None:
        self._target = target
        self._bridge = bridge
        self._owner = owner
        self.id: str = target.id
        self.agent: str | None = target.agent
        self.depth: int = target.depth
        self.timeouts: Timeouts = target.timeouts
        self.text_limit: TextLimit = target.text_limit
        self.state: dict[Any, Any] = target.state

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and other._target is self._target

    def __hash__(self) -> int:
        return hash(self._target)

    @property
    def root(self) -> "Session":
        """The topmost session above it, or itself if it has no parent."""
        return Session(self._target.root, self._bridge)

    @property
    def tools(self) -> Sequence[Tool]:
        """What its model is offered."""
        return self._bridge.call_in_trio(lambda: self._target.tools)

    @property
    def log(self) -> SessionLog | None:
        """Its record in the runtime's journal."""
        return None if self._target.log is None else cast(SessionLog, Remote(self._target.log, self._bridge))

    @property
    def parent(self) -> "Session | None":
        """The session of the call that opened this one."""
        return None if self._target.parent is None else Session(self._target.parent, self._bridge)

    async def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        timeout: float | None = None,
        id: str | None = None,
    ) -> Result:
        """Run one tool. If this task is cancelled, the call is torn down before `CancelledError` comes."""
        return await self._wait(lambda: self._target.call(name, arguments, timeout=timeout, id=id))

    async def run(self, calls: Iterable[Call]) -> list[Result]:
        """Run a batch concurrently, with results in the order of `calls`. Cancellation is as for `call`."""
        batch = list(calls)
        return await self._wait(lambda: self._target.run(batch))

    @property
    def parked(self) -> Sequence[Call]:
        """Its calls that wait to be resumed."""
        return self._bridge.call_in_trio(lambda: self._target.parked)

    async def resume(self, id: str | None = None) -> list[Result]:
        """Go on with its parked calls, or with one of them. Cancellation is as for `call`."""
        return await self._wait(lambda: self._target.resume(id))

    def withdraw(self, id: str | None = None) -> None:
        """Interrupt the parked calls, or the one with this `id`. `resume` gives their results."""
        self._bridge.call_in_trio(lambda: self._target.withdraw(id))

    def turn(self) -> "Turn":
        """The block that `interrupt` cancels, for `async with`. One at a time."""
        return Turn(self)

    def interrupt(self) -> None:
        """Cancel the turn, and every call in flight or parked. Call it from any task or any thread."""
        self._bridge.catch_up()
        self._bridge.call_in_trio(self._target.interrupt)

    def take_late_results(self) -> list[Result]:
        """How lingering calls have ended since this was last asked."""
        return self._bridge.call_in_trio(self._target.take_late_results)

    def note(self, text: str) -> None:
        """Add a line to the result of the call that opened this session, if a call did."""
        self._bridge.call_in_trio(lambda: self._target.note(text))

    async def wait_tools_changed(self) -> None:
        """Return when `tools` next changes."""
        await self._bridge.to_trio(self._target.wait_tools_changed)

    async def aclose(self) -> None:
        """Park the calls that only wait for answers, and interrupt the rest. Then close what it owns."""
        try:
            closing = self._bridge.to_trio(self._target.aclose)
        except trio.ClosedResourceError:
            return  # the runtime has closed it
        await closing

    async def __aenter__(self) -> "Session":
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _wait(self, fn: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        for turn in open_turns.get():
            if turn._nursery is not None and turn._session == self:
                return turn._wait(fn)
        return self._bridge.to_trio(fn)


class Turn:
    """The value of `Session.turn()`. The calls of its block, and of tasks made there, belong to it.

    After an interrupt the calls in flight return their results. Then the block gets `CancelledError` at
    its next `await`, and the turn catches that.
    """

    _target: runtime.Turn

    def __init__(self, session: Session) -> None:
        self._session = session
        self._bridge = session._bridge
        self._nursery: trio.Nursery | None = None
        self._waiting = 0
        self._must_cancel = False
        self._has_cancelled = False

    @property
    def interrupted(self) -> bool:
        """Whether `Session.interrupt` was called during it."""
        return self._target.interrupted

    @property
    def results(self) -> list[Result]:
        """The results so far, in the order in which the calls were made. Complete after any exit."""
        return self._bridge.call_in_trio(lambda: self._target.results)

    def start(self, call: Call) -> RunningCall:
        """Begin a call without waiting for it."""
        return running_call(self._bridge.call_in_trio(lambda: self._target.start(call)), self._bridge)

    async def wait(self) -> list[Result]:
        """`results`, once they are complete. An interrupt during the wait makes it return."""
        return await self._wait(self._target.wait)

    def __enter__(self) -> None:
        raise TypeError("under asyncio, use `async with session.turn()`")

    def __exit__(self, *exc_info: object) -> None: ...

    async def __aenter__(self) -> "Turn":
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._cancellations = _cancellations(task)
        self._held: AbstractAsyncContextManager[trio.Nursery] = self._bridge.enter_on_trio(self._open)
        self._nursery = await self._held.__aenter__()
        open_turns.set((*open_turns.get(), self))
        self._cancel_soon()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> bool:
        self._nursery = None
        open_turns.set(tuple(turn for turn in open_turns.get() if turn is not self))
        if self._has_cancelled and sys.version_info >= (3, 11):
            self._task.uncancel()
        await self._held.__aexit__(None, None, None)
        ours = self.interrupted and _cancellations(self._task) <= self._cancellations
        return kind is asyncio.CancelledError and ours

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[trio.Nursery]:
        """In Trio: the real turn, kept open through an interrupt until the asyncio block has ended."""

        async def relay_interrupt() -> None:
            try:
                await trio.sleep_forever()
            finally:
                self._bridge.post_to_asyncio(self._on_interrupt)

        async with self._session._target.turn() as self._target, trio.open_nursery() as nursery:
            nursery.start_soon(relay_interrupt)
            with trio.CancelScope(shield=True):
                yield nursery
            nursery.cancel_scope.cancel()

    async def _wait(self, fn: Callable[[], Awaitable[T]]) -> T:
        self._waiting += 1
        try:
            return await self._bridge.to_trio(fn, self._nursery)
        finally:
            self._waiting -= 1
            self._cancel_soon()

    def _on_interrupt(self) -> None:
        self._must_cancel = self.interrupted
        self._cancel()

    def _cancel_soon(self) -> None:
        if self._must_cancel:
            self._bridge.loop.call_soon(self._cancel)

    def _cancel(self) -> None:
        if self._must_cancel and self._nursery is not None and not (self._waiting or self._has_cancelled):
            self._has_cancelled = True
            self._task.cancel("the session was interrupted")


def _cancellations(task: asyncio.Task[Any]) -> int:
    if sys.version_info >= (3, 11):
        return task.cancelling()
    return 0
