"""What a tool or a hook can ask of the runtime."""

import contextvars
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeAlias, cast

import outcome
import trio
from trio.lowlevel import enable_ki_protection
from typing_extensions import TypedDict, TypeVar, Unpack

from .. import processes
from ..results import Image, Result
from ..scopes import ClockHold, frozen_time, real_time
from ..tools import Injected, Tool, ToolSource
from .call import Arguments, Call, LiveCall, RunningCall, Stage
from .dispatch import dispatch
from .events import Listener
from .session import Session, refuse_late, start_session, submit

Deps = TypeVar("Deps", default=Any, covariant=True)
T = TypeVar("T")
P = ParamSpec("P")

Before: TypeAlias = Callable[[Call, "Context[Any]"], Awaitable[Call | Mapping[str, Any] | None]]
After: TypeAlias = Callable[[Result, "Context[Any]"], Awaitable[Result | None]]


class SessionOptions(TypedDict, total=False):
    """The keyword arguments of `open_session` and `start_session`."""

    agent: str | None
    """Selects the override in `Timeouts.agents`."""
    tools: Iterable[ToolSource]
    """Its own tools and toolsets, beside the runtime's."""
    allow: Iterable[str] | Callable[[Tool], bool] | None
    """What it may call, in programs and sub-agents too: names, patterns like `"git.*"`, or a predicate."""
    deps: Any
    before: Before | Iterable[Before] | None
    """Run after the runtime's `before` hooks."""
    after: After | Iterable[After] | None
    """Run before the runtime's `after` hooks."""
    on_event: Listener | Iterable[Listener] | None
    max_concurrency: float
    """How many of its calls run at once; 64 by default."""


def check_options(options: SessionOptions) -> SessionOptions:
    if unknown := options.keys() - SessionOptions.__annotations__.keys():
        raise TypeError(f"unknown session option {min(unknown)!r}")
    return options


def _from_any_thread(
    method: Callable[Concatenate["Context[Any]", P], None],
) -> Callable[Concatenate["Context[Any]", P], None]:
    """Runs `method` on the event loop, and not at all once the call has its result."""

    @wraps(method)
    @enable_ki_protection
    def on_loop(self: "Context[Any]", /, *args: P.args, **kwargs: P.kwargs) -> None:
        runtime = self._call.session.runtime
        if threading.get_ident() == runtime.thread:
            if self._call.result is None:
                method(self, *args, **kwargs)
            return
        # Not `trio.from_thread`, which refuses a thread that has a `trio.run` of its own.
        done: Future[outcome.Outcome[None]] = Future()
        run = partial(contextvars.copy_context().run, on_loop, self, *args, **kwargs)
        with suppress(trio.RunFinishedError):
            runtime.token.run_sync_soon(lambda: done.set_result(outcome.capture(run)))
            done.result().unwrap()

    return on_loop


class Context(Injected, Generic[Deps]):
    """Given to a hook, and to any tool parameter annotated with it.

    A sync tool may use, from its thread, every method that is not async, except `start`.
    """

    __slots__ = ("_call", "_session", "_stage")

    def __init__(self, session: Session, stage: Stage) -> None:
        self._session, self._stage, self._call = session, stage, stage.call

    @property
    def nursery(self) -> trio.Nursery:
        """The call's own nursery. What is left in it is cancelled when the tool returns."""
        return self._stage.nursery

    @property
    def deps(self) -> Deps:
        """The session's `deps`."""
        return cast(Deps, self._call.session.policy.deps)

    @property
    def call_id(self) -> str:
        """This call's id."""
        return self._call.id

    @property
    def parent_id(self) -> str | None:
        """The id of the call that made this one."""
        return None if self._call.caller is None else self._call.caller.call.id

    @property
    def session_id(self) -> str:
        """Its session's id."""
        return self._call.session.id

    @property
    def session(self) -> Session:
        """The session that the call was made in."""
        return self._session

    @property
    def tool(self) -> Tool | None:
        """The tool being called. `None` only in an `after` hook, for a name that has no tool."""
        return self._call.tool

    @property
    def tools(self) -> Mapping[str, Tool]:
        """All that the session may call; the same object until that changes."""
        return self._call.session.policy.tools.by_name

    @property
    def grace(self) -> float:
        """The seconds that clean-up has, after a cancellation, before the result goes out without it."""
        return self._call.session.runtime.timeouts.grace

    @property
    def show_errors(self) -> bool:
        """Whether the model may read what an unexpected error says."""
        return self._call.session.runtime.show_errors

    @property
    def metadata(self) -> dict[str, Any]:
        """Becomes `Result.metadata`."""
        return self._call.draft.metadata

    # Nested calls

    @enable_ki_protection
    async def call(
        self, name: str | Tool, arguments: Arguments = None, *, timeout: float | None = None
    ) -> Result:
        """Make a nested call. If this task is cancelled, the call is torn down first.

        A `Tool` given in place of a name need not be one of the session's. Clean-up may make calls under
        a shield; they have what is left of the grace.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        call = self._new_call(name, arguments, timeout)
        submit(call, self._call.nested.order)
        result = await dispatch(call)
        if call.cause is not None or not call.started:
            await trio.lowlevel.checkpoint()
        return result

    @enable_ki_protection
    def start(
        self,
        name: str | Tool,
        arguments: Arguments = None,
        *,
        timeout: float | None = None,
        on_result: Callable[[Result], object] | None = None,
    ) -> RunningCall:
        """Begin a nested call, which is cancelled if it is still in flight when this one ends."""
        call = self._new_call(name, arguments, timeout)
        if self._stage.over.is_set():  # its nursery is cancelled, or closed
            refuse_late(call)
            if on_result is not None and call.result is not None:
                on_result(call.result)
        else:
            call.on_result = on_result
            submit(call, self._call.nested.order)
            self.nursery.start_soon(dispatch, call)
        return call

    def _new_call(self, name: str | Tool, arguments: Arguments, timeout: float | None) -> LiveCall:
        id = f"{self._call.id}.{len(self._call.nested.results) + 1}"
        return self._session._new_call(id, name, arguments, timeout, self._stage)

    @asynccontextmanager
    async def open_session(
        self, id: str | None = None, **options: Unpack[SessionOptions]
    ) -> AsyncIterator[Session]:
        """A child session, whose calls are nested calls of this one.

        It inherits the session's tools, hooks, listeners and `deps`, and can only narrow its `allow`.
        Its own `tools` shadow inherited ones of the same name.
        """
        self._session._check_open()
        shared = self._call.session
        with self._pending():
            child = await start_session(
                shared.runtime, shared.policy, id, check_options(options), self._session, self._stage
            )
        try:
            yield child
        finally:
            with self._pending():
                await child.aclose()

    run_process = processes.run_process

    # Saying things that outlive a timeout

    @_from_any_thread
    def write(self, text: str) -> None:
        """Add to `Result.output`."""
        if not isinstance(text, str):
            raise TypeError(f"ctx.write() takes text, not {type(text).__name__}")
        self._call.draft.output.write(text)
        self._count_pending(0)
        if (session := self._call.session).observed:
            event = self._call.event("output", text=text)
            if not session.policy.after:  # which may be there to keep secrets off the disk
                session.record(event)
            session.announce(event)

    @_from_any_thread
    def progress(
        self, completed: float | str | None = None, total: float | None = None, message: str | None = None
    ) -> None:
        """Tell listeners and the stall tracker that work goes on. It never extends the deadline."""
        if isinstance(completed, str):  # ctx.progress("indexing")
            completed, message = None, completed
        self._count_pending(0)
        self._call.emit("progress", completed=completed, total=total, text=message)

    @_from_any_thread
    def note(self, text: str, *, line: int | None = None) -> None:
        """Add a line to `Result.text`. `line` is where a program was, for `Result.error.line`."""
        if line is not None:
            self._call.draft.line = line
        self._call.draft.notes.append(str(text))
        self._call.session.record(self._call.event("note", text=str(text)))

    @_from_any_thread
    def warn(self, text: str) -> None:
        """Add to `Result.warnings`, which the model reads too."""
        self._call.draft.warnings.append(str(text))

    @_from_any_thread
    def attach(self, image: Image) -> None:
        """Add to `Result.images`."""
        if not isinstance(image, Image):
            raise TypeError(f"ctx.attach() takes an Image, not {type(image).__name__}")
        self._call.draft.images.append(image)

    @_from_any_thread
    def left_running(self, what: str) -> None:
        """Own up to something that could not be stopped. It sets `Result.still_running`."""
        self._call.count_lingering(+1)
        self.warn(f"Still running: {what}")

    # Clocks

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for a person: the call's clock stops, its slot is freed, and `Timeouts.approval` applies."""
        pause = object()
        self._set_pause(pause, True)
        try:
            yield
        finally:
            self._set_pause(pause, False)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Do real outside work: the call cannot stall, and a `MockClock` runs at the real rate."""
        with self._pending(), self.real_time():
            yield

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Wait for `what` before any real work. A call that ends in this block has not `started`."""
        self._call.waiting_for = what
        with self._pending():
            yield
        self._call.waiting_for = None

    def real_time(self) -> AbstractContextManager[None]:
        """Like `busy`, but the call can still stall."""
        return self._holding(real_time())

    def frozen_time(self) -> AbstractContextManager[None]:
        """A `MockClock` stands still, for work that should take no virtual time."""
        return self._holding(frozen_time())

    @contextmanager
    def _pending(self) -> Iterator[None]:
        """Around a wait for another task, whose progress the stall tracker cannot see."""
        self._count_pending(+1)
        try:
            yield
        finally:
            self._count_pending(-1)

    @contextmanager
    def _holding(self, hold: ClockHold) -> Iterator[None]:
        self._set_hold(hold, True)
        try:
            yield
        finally:
            self._set_hold(hold, False)

    @_from_any_thread
    def _set_hold(self, hold: ClockHold, held: bool) -> None:
        if held and self._call.stage is self._stage:
            self._stage.holds.append(hold)
            hold.acquire()
        elif hold in self._stage.holds:
            self._stage.holds.remove(hold)
            hold.release()

    @_from_any_thread
    def _set_pause(self, pause: object, paused: bool) -> None:
        pauses = self._stage.pauses
        if paused:
            pauses[pause] = trio.current_time() + self._session.timeouts.approval
        else:
            del pauses[pause]
        self._call.update_clock_and_slot()
        if len(pauses) == paused and self._call.stage is self._stage:  # first in, or last out
            self._call.emit("paused" if paused else "resumed")

    @_from_any_thread
    def _count_pending(self, change: int) -> None:
        if self._stage.tracker is not None:
            self._stage.tracker.count_pending(change)

    # State that outlives the call

    async def session_resource(
        self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]
    ) -> T:
        """What `factory()` yields. It is entered once per session, in its own task, and exited with it."""
        with self._pending():
            return await self._call.session.resources.get(key, factory)

    async def runtime_resource(
        self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]
    ) -> T:
        """Like `session_resource`, once per runtime."""
        with self._pending():
            return await self._call.session.runtime.resources.get(key, factory)
