"""What a tool or a hook can ask of the runtime."""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeAlias, cast

import trio
from trio.lowlevel import enable_ki_protection
from typing_extensions import TypedDict, TypeVar, Unpack

from .. import processes
from ..results import Image, Listener, Result
from ..scopes import ClockHold, frozen_time, real_time
from ..threads import OnCancel
from ..tools import Arguments, Call, Injected, RunningCall, Tool, ToolSource
from . import asking, parking
from .call import LiveCall
from .dispatch import dispatch, dispatch_soon
from .session import Session, start_session
from .stage import Stage
from .submit import Origin, submit

Deps = TypeVar("Deps", default=Any, covariant=True)
T = TypeVar("T")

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
    wait: bool
    """`False` parks a call that only waits for answers, and reports it as `waiting`."""


def check_options(options: SessionOptions) -> SessionOptions:
    unknown = options.keys() - SessionOptions.__annotations__.keys()
    if unknown:
        raise TypeError(f"unknown session option {min(unknown)!r}")
    return options


class Context(Injected, Generic[Deps]):
    """Given to a hook, and to any tool parameter annotated with it.

    A sync tool may use, from its thread, every method that is not async, except `start`.
    """

    def __init__(self, session: Session, call: LiveCall, stage: Stage) -> None:
        self._call = call
        self._stage = stage
        self._loop_queue = call.session.runtime.loop_queue
        self.session = session
        self.session_id = session.id
        self.call_id = call.id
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
        return self._stage.share_nursery()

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

    @property
    def journal_file(self) -> Path | None:
        """The journal's file, if it is one. A tool must give a model no way to write it."""
        journal = self._call.session.runtime.journal
        return None if journal is None else journal.path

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
        call = self._submit(self._stage, name, arguments, timeout)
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
        resume: str | None = None,
    ) -> RunningCall:
        """Begin a nested call, which is cancelled if it is still in flight when this one ends.

        `resume` is the id of the call that it goes on with, which was in flight when this one was parked.
        """
        # An ended stage's nursery takes no more tasks, and `submit` refuses a call with no caller.
        caller = self._stage if self._stage.running else None
        call = self._submit(caller, name, arguments, timeout, resume)
        if call.result is None:
            call.on_result = on_result
            dispatch_soon(self._stage.nursery, call)
        elif on_result is not None:
            on_result(call.result)
        return call

    def _submit(
        self,
        caller: Stage | None,
        target: str | Tool,
        arguments: Arguments,
        timeout: float | None,
        resume: str | None = None,
    ) -> LiveCall:
        parent = self._call
        origin = Origin(parent.session, parent, caller)
        if resume is None:
            id = f"{parent.id}.{len(parent.draft.calls) + 1}"
            return submit(origin, parent.nested, id, target, arguments, timeout)
        for parked in parent.nested.unresumed.values():
            if parked.id == resume:
                return submit(origin, parent.nested, resume, target, arguments, timeout, resumed=parked)
        raise ValueError(f"there is no parked call {resume!r} to resume")

    @asynccontextmanager
    async def open_session(
        self, id: str | None = None, **options: Unpack[SessionOptions]
    ) -> AsyncIterator[Session]:
        """A child session, whose calls are nested calls of this one.

        It inherits the session's tools, hooks, listeners and `deps`, and can only narrow its `allow`.
        Its own `tools` shadow inherited ones of the same name.
        """
        shared = self._call.session
        shared.check_open()
        check_options(options)
        with self._pending():
            child = await start_session(
                shared.runtime, shared.policy, id, options, self.session, self._call, self._stage
            )
        try:
            yield child
        finally:
            with self._pending():
                await child.aclose()

    run_process = processes.run_process

    # Cancellation

    def on_cancel(self, callback: Callable[[], object]) -> OnCancel:
        """A block during which a cancellation of the call runs `callback`, once, in a thread of its own.

        If the call is already cancelled, it runs at once. It never runs after the block, whose exit waits
        for it. On an event loop a plain `with` waits a tenth of a second at most; `async with` has no limit.
        """
        if not callable(callback) or inspect.iscoroutinefunction(callback):
            raise TypeError(f"on_cancel takes a sync function, not {callback!r}")
        self._stage.uses_on_cancel = True
        return OnCancel(self._stage, callback, partial(self.left_running, "its on_cancel callback"))

    # Questions

    @enable_ki_protection
    async def ask(self, content: object) -> Any:
        """Store a question for a person, and return what `Runtime.answer` is given for it.

        The wait is a pause, and past `Timeouts.approval` the call ends as `unanswered`. Cancelling it
        withdraws the question. In a `before` hook the call may be parked meanwhile; the hook then runs
        again, and the same question about the same arguments gets its stored answer.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._call.stage is not self._stage:
            raise trio.ClosedResourceError("this call has ended, and can ask nothing")
        with self._pause(math.inf):  # the question has its own expiry, which outlives this process
            return await asking.ask(self._call, self._stage, content)

    @property
    def parked_state(self) -> Any:
        """What `parkable` saved, if this call was parked and is going on. Otherwise `None`."""
        return parking.tool_state(self._call.resumed)

    @contextmanager
    def parkable(self, save: Callable[[], object]) -> Iterator[None]:
        """Around a wait for nested calls, in a tool that can go on from what `save()` returns.

        That is JSON data, or `None` to wait in place for now. To be parked is to be cancelled; on resuming,
        the tool is called again and finds the data in `parked_state`.
        """
        self._stage.save = save
        is_cancelled = True
        try:
            parking.snapshot_or_park(self._call)
            yield
            is_cancelled = False
        finally:
            self._stage.save = None
            if not (is_cancelled and parking.is_parked(self._call)):
                parking.drop_snapshots(self._call)  # it goes on, and may do what must not be done twice

    # Saying things that outlive a timeout

    def write(self, text: str) -> None:
        """Add to `Result.output`."""
        if not isinstance(text, str):
            raise TypeError(f"ctx.write() takes text, not {type(text).__name__}")
        self._on_loop(self._write, text)

    def _write(self, text: str) -> None:
        self._call.draft.output.write(text)
        self._stage.note_progress()
        if not self._call.session.policy.after:  # they may be there to keep secrets off the disk
            self._call.record("output", text=text)
        self._call.announce("output", text=text)

    def progress(
        self, completed: float | str | None = None, total: float | None = None, message: str | None = None
    ) -> None:
        """Tell listeners and the stall tracker that work goes on. It never extends the deadline."""
        if isinstance(completed, str):  # ctx.progress("indexing")
            message = completed
            completed = None
        self._on_loop(self._stage.note_progress)
        self._on_loop(partial(self._call.emit, "progress", completed=completed, total=total, text=message))

    def note(self, text: str, *, line: int | None = None) -> None:
        """Add a line to `Result.text`. `line` is where a program was, for `Result.error.line`."""
        self._on_loop(self._note, str(text), line)

    def _note(self, text: str, line: int | None) -> None:
        if line is not None:
            self._call.draft.line = line
        self._call.draft.notes.append(text)
        self._call.record("note", text=text)

    def warn(self, text: str) -> None:
        """Add to `Result.warnings`, which the model reads too."""
        self._on_loop(self._call.draft.warnings.append, str(text))

    def attach(self, image: Image) -> None:
        """Add to `Result.images`."""
        if not isinstance(image, Image):
            raise TypeError(f"ctx.attach() takes an Image, not {type(image).__name__}")
        self._on_loop(self._call.draft.images.append, image)

    def left_running(self, what: str) -> None:
        """Own up to something that could not be stopped. It sets `Result.still_running`."""
        self._on_loop(self._call.count_lingering, +1)
        self.warn(f"Still running: {what}")

    def lingers_at(self, where: Callable[[], str]) -> None:
        """For code that runs outside Trio: if the call lingers, `where()` names the line that it is at."""
        self._stage.locate = where

    def relies_on(self, who: str) -> None:
        """For work that is done elsewhere: a stall says that `who` was silent, and names no lines of code."""
        self._stage.worker = who

    # Clocks

    def paused(self) -> AbstractContextManager[None]:
        """Wait for a person: the call's clock stops, its slot is freed, and `Timeouts.approval` applies."""
        return self._pause(self.session.timeouts.approval)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Do real outside work: the call cannot stall, and a `MockClock` runs at the real rate."""
        with self._pending(), self.real_time():
            yield

    @contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        """Wait for `what` before any real work. A call that is cut short here has not `started`."""
        self._stage.waiting_for = what
        try:
            with self._pending():
                yield
        except BaseException as error:
            self._while_current(self._stage.check_deadline)
            # After a cancellation, `waiting_for` stays set for the result. Any other error the tool may
            # catch, and go on to its work.
            if self._stage.cause is None:
                self._stage.waiting_for = None
                self._stage.failed_wait = error
            raise
        self._stage.waiting_for = None

    def real_time(self) -> AbstractContextManager[None]:
        """Like `busy`, but the call can still stall."""
        return self._hold(real_time())

    def frozen_time(self) -> AbstractContextManager[None]:
        """A `MockClock` stands still, for work that should take no virtual time."""
        return self._hold(frozen_time())

    def _pending(self) -> AbstractContextManager[None]:
        """Around a wait for another task, whose progress the stall tracker cannot see."""
        set_pending = partial(self._stage.set_pending, object())
        return self._between(partial(set_pending, True), partial(set_pending, False))

    def _hold(self, hold: ClockHold) -> AbstractContextManager[None]:
        return self._between(partial(self._stage.acquire_hold, hold), partial(self._stage.release_hold, hold))

    def _pause(self, seconds: float) -> AbstractContextManager[None]:
        pause = object()
        return self._between(
            partial(self._call.begin_pause, pause, seconds), partial(self._call.end_pause, pause)
        )

    @contextmanager
    def _between(self, begin: Callable[[], None], end: Callable[[], None]) -> Iterator[None]:
        self._while_current(begin)
        try:
            yield
        finally:
            self._while_current(end)

    def _while_current(self, change: Callable[[], None]) -> None:
        """A stage's holds and pauses end with it, and code that lingers can begin no more."""

        def apply() -> None:
            if self._call.stage is self._stage:
                change()

        self._on_loop(apply)
        self._loop_queue.flush()

    @enable_ki_protection
    def _on_loop(self, function: Callable[..., None], *args: object) -> None:
        """From any thread, have the event loop call `function`, unless the call has its result by then."""

        def apply() -> None:
            if self._call.result is None:
                function(*args)

        if self._call.result is None:
            self._loop_queue.put(apply)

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
