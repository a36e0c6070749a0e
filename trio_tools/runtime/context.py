"""What a tool or a hook can ask of the runtime."""

import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeAlias, cast

import trio
from trio.lowlevel import enable_ki_protection
from typing_extensions import TypedDict, TypeVar, Unpack

from .. import processes
from ..results import Image, Listener, Result
from ..scopes import ClockHold, frozen_time, real_time
from ..threads import call_on_loop
from ..tools import Arguments, Call, Injected, RunningCall, Tool, ToolSource
from .call import LiveCall
from .dispatch import dispatch, dispatch_soon
from .session import Session, start_session
from .stage import Stage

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
        if threading.get_ident() != runtime.thread:
            call_on_loop(runtime.token, partial(on_loop, self, *args, **kwargs))
        elif self._call.result is None:
            method(self, *args, **kwargs)

    return on_loop


class Context(Injected, Generic[Deps]):
    """Given to a hook, and to any tool parameter annotated with it.

    A sync tool may use, from its thread, every method that is not async, except `start`.
    """

    def __init__(self, session: Session, call: LiveCall, stage: Stage) -> None:
        self._call, self._stage = call, stage
        self.session, self.session_id, self.call_id = session, session.id, call.id
        self.parent_id = None if call.parent is None else call.parent.id
        """The id of the call that made this one."""
        self.tool = call.tool
        """The tool being called. `None` only in an `after` hook, for a name that has no tool."""
        self.grace = session.timeouts.grace
        """The seconds that clean-up has, after a cancellation, before the result goes out without it."""
        self.show_errors = call.session.runtime.show_errors
        """Whether the model may read what an unexpected error says."""

    @property
    def nursery(self) -> trio.Nursery:
        """The call's own nursery. What is left in it is cancelled when the tool returns."""
        self._stage.nursery_is_shared = True
        return self._stage.nursery

    @property
    def deps(self) -> Deps:
        """The session's `deps`."""
        return cast(Deps, self._call.session.policy.deps)

    @property
    def tools(self) -> Mapping[str, Tool]:
        """All that the session may call; the same object until that changes."""
        return self._call.session.policy.tools.by_name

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
        call = self._submit(name, arguments, timeout, self._stage)
        result = call.result or await dispatch(call)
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
        caller = None if self._stage.over else self._stage  # whose nursery takes no more tasks
        call = self._submit(name, arguments, timeout, caller)
        if call.result is None:
            call.on_result = on_result
            dispatch_soon(self._stage.nursery, call)
        elif on_result is not None:
            on_result(call.result)
        return call

    def _submit(
        self, name: str | Tool, arguments: Arguments, timeout: float | None, caller: Stage | None
    ) -> LiveCall:
        id = f"{self._call.id}.{len(self._call.draft.calls) + 1}"
        return self.session._submit(id, name, arguments, timeout, self._call, caller, self._call.nested)

    @asynccontextmanager
    async def open_session(
        self, id: str | None = None, **options: Unpack[SessionOptions]
    ) -> AsyncIterator[Session]:
        """A child session, whose calls are nested calls of this one.

        It inherits the session's tools, hooks, listeners and `deps`, and can only narrow its `allow`.
        Its own `tools` shadow inherited ones of the same name.
        """
        self.session._check_open()
        shared, opener = self._call.session, (self.session, self._call, self._stage)
        with self._pending():
            child = await start_session(shared.runtime, shared.policy, id, check_options(options), *opener)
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
        self._set_pending(None, False)
        # `after` hooks may be there to keep secrets off the disk.
        self._call.emit("output", store=not self._call.session.policy.after, text=text)

    @_from_any_thread
    def progress(
        self, completed: float | str | None = None, total: float | None = None, message: str | None = None
    ) -> None:
        """Tell listeners and the stall tracker that work goes on. It never extends the deadline."""
        if isinstance(completed, str):  # ctx.progress("indexing")
            completed, message = None, completed
        self._set_pending(None, False)
        self._call.emit("progress", completed=completed, total=total, text=message)

    @_from_any_thread
    def note(self, text: str, *, line: int | None = None) -> None:
        """Add a line to `Result.text`. `line` is where a program was, for `Result.error.line`."""
        if line is not None:
            self._call.draft.line = line
        self._call.draft.notes.append(str(text))
        self._call.emit("note", announce=False, text=str(text))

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
        self._call.left_running([what])

    def lingers_at(self, where: Callable[[], str]) -> None:
        """For code that runs outside Trio: if the call lingers, `where()` names the line that it is at."""
        self._stage.locate = where

    # Clocks

    def paused(self) -> AbstractContextManager[None]:
        """Wait for a person: the call's clock stops, its slot is freed, and `Timeouts.approval` applies."""
        return self._during(self._set_paused, object())

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Do real outside work: the call cannot stall, and a `MockClock` runs at the real rate."""
        with self._pending(), self.real_time():
            yield

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Wait for `what` before any real work. A call that is cut short here has not `started`."""
        self._call.waiting_for = what
        try:
            with self._pending():
                yield
        except BaseException as error:
            self._check_deadline()
            if self._stage.cause is None:  # the tool may catch this, and go on to its work
                self._call.waiting_for, self._stage.failed_wait = None, error
            raise
        self._call.waiting_for = None

    @_from_any_thread
    def _check_deadline(self) -> None:
        self._stage.check_deadline()

    def real_time(self) -> AbstractContextManager[None]:
        """Like `busy`, but the call can still stall."""
        return self._during(self._set_held, real_time())

    def frozen_time(self) -> AbstractContextManager[None]:
        """A `MockClock` stands still, for work that should take no virtual time."""
        return self._during(self._set_held, frozen_time())

    def _pending(self) -> AbstractContextManager[None]:
        """Around a wait for another task, whose progress the stall tracker cannot see."""
        return self._during(self._set_pending, object())

    @contextmanager
    def _during(self, switch: Callable[[T, bool], None], what: T) -> Iterator[None]:
        switch(what, True)
        try:
            yield
        finally:
            switch(what, False)

    @_from_any_thread
    def _set_pending(self, work: object, pending: bool) -> None:
        if self._stage.tracker is not None:
            self._stage.tracker.set_pending(work, pending)

    @_from_any_thread
    def _set_held(self, hold: ClockHold, held: bool) -> None:
        self._stage.holds = tuple(each for each in self._stage.holds if each is not hold)
        hold.release()
        if held and self._call.stage is self._stage:
            self._stage.holds += (hold,)
            hold.acquire()

    @_from_any_thread
    def _set_paused(self, pause: object, paused: bool) -> None:
        call = self._call
        if call.stage is self._stage:
            if paused:
                call.pauses[pause] = trio.current_time()
            else:
                del call.pauses[pause]
            call.update_clock_and_slot()
            if len(call.pauses) == paused:  # first in, or last out
                call.emit("paused" if paused else "resumed")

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
