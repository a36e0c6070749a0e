"""What a tool or a hook can ask of the runtime."""

from collections.abc import AsyncIterator, Callable, Hashable, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, cast

import trio
from typing_extensions import TypeVar, Unpack

from .. import processes
from ..results import Image, Result
from ..scopes import ClockHold, frozen_time, real_time
from ..tools import Injected, Tool
from .call import Arguments, RunningCall
from .step import Step

if TYPE_CHECKING:
    from .policy import SessionOptions
    from .session import Session

Deps = TypeVar("Deps", default=Any, covariant=True)
T = TypeVar("T")
P = ParamSpec("P")


def _from_any_thread(
    method: Callable[Concatenate["Context[Any]", P], None],
) -> Callable[Concatenate["Context[Any]", P], None]:
    """Runs `method` on the event loop, and not at all once the call has its result."""

    @wraps(method)
    @trio.lowlevel.enable_ki_protection
    def on_loop(self: "Context[Any]", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not trio.lowlevel.in_trio_run():
            with suppress(trio.RunFinishedError):
                trio.from_thread.run_sync(
                    partial(on_loop, self, *args, **kwargs), trio_token=self._step.runtime.token
                )
        elif self._job.result is None:
            method(self, *args, **kwargs)

    return on_loop


class Context(Injected, Generic[Deps]):
    """Given to a hook, and to any tool parameter annotated with it.

    A sync tool may use, from its thread, every method that is not async, except `start`.
    """

    __slots__ = ("_job", "_step")

    def __init__(self, step: Step) -> None:
        self._step = step
        self._job = step.job

    @property
    def nursery(self) -> trio.Nursery:
        """The call's own nursery. What is left in it is cancelled when the tool returns."""
        assert self._step.nursery is not None
        return self._step.nursery

    @property
    def deps(self) -> Deps:
        return cast(Deps, self._job.session.policy.deps)

    @property
    def call_id(self) -> str:
        return self._job.id

    @property
    def parent_id(self) -> str | None:
        """The id of the call that made this one."""
        return self._job.parent_id

    @property
    def session_id(self) -> str:
        return self._job.session.id

    @property
    def session(self) -> "Session":
        return self._job.session.public

    @property
    def tool(self) -> Tool | None:
        """The tool being called. `None` only in an `after` hook, for a name that has no tool."""
        return self._job.tool

    @property
    def tools(self) -> Mapping[str, Tool]:
        """All that the session may call; the same object until that changes."""
        return self._job.session.policy.tools.by_name

    @property
    def grace(self) -> float:
        """The seconds that clean-up has, after a cancellation, before the result goes out without it."""
        return self._step.runtime.timeouts.grace

    @property
    def metadata(self) -> dict[str, Any]:
        """Becomes `Result.metadata`."""
        return self._job.remark().metadata

    # Nested calls

    async def call(
        self, name: str | Tool, arguments: Arguments = None, *, timeout: float | None = None
    ) -> Result:
        """Make a nested call. If this task is cancelled, the call is torn down first.

        A `Tool` given in place of a name need not be one of the session's.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        return await self.start(name, arguments, timeout=timeout).wait()

    def start(
        self,
        name: str | Tool,
        arguments: Arguments = None,
        *,
        timeout: float | None = None,
        on_result: Callable[[Result], object] | None = None,
    ) -> RunningCall:
        """Begin a nested call, which is cancelled if it is still in flight when this one ends."""
        job = self._job
        nested = job.nested or job.nest()
        id = f"{job.id}.{len(nested.results) + 1}"
        return job.session.public._submit(id, name, arguments, timeout, self._step, nested.order, on_result)

    @asynccontextmanager
    async def open_session(
        self, id: str | None = None, **options: Unpack["SessionOptions"]
    ) -> AsyncIterator["Session"]:
        """A child session, whose calls are nested calls of this one.

        It inherits the session's tools, hooks, listeners and `deps`, and can only narrow its `allow`.
        Its own `tools` shadow inherited ones of the same name.
        """
        with self._pending():
            child = await self.session._start_child(self._step, id, options)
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
        self._job.remark().output.write(text)
        self._excuse(0)
        self._job.emit("output", text=text)

    @_from_any_thread
    def progress(
        self, completed: float | str | None = None, total: float | None = None, message: str | None = None
    ) -> None:
        """Tell listeners and the stall tracker that work goes on. It never extends the deadline."""
        if isinstance(completed, str):  # ctx.progress("indexing")
            completed, message = None, completed
        self._excuse(0)
        self._job.emit("progress", completed=completed, total=total, text=message)

    @_from_any_thread
    def note(self, text: str, *, line: int | None = None) -> None:
        """Add a line to `Result.text`. `line` is where a program was, for `Result.error.line`."""
        if line is not None:
            self._job.remark().line = line
        self._job.remark().notes.append(str(text))
        self._job.session.record(self._job.event("note", text=str(text)))

    @_from_any_thread
    def warn(self, text: str) -> None:
        """Add to `Result.warnings`, which the model reads too."""
        self._job.remark().warnings.append(str(text))

    @_from_any_thread
    def attach(self, image: Image) -> None:
        """Add to `Result.images`."""
        if not isinstance(image, Image):
            raise TypeError(f"ctx.attach() takes an Image, not {type(image).__name__}")
        self._job.remark().images.append(image)

    @_from_any_thread
    def left_running(self, what: str) -> None:
        """Own up to something that could not be stopped. It sets `Result.still_running`."""
        self._job.count_lingering(+1)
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
        """Wait for `what` before any real work. A call that ends in this block never started, and says why."""
        self._job.started = False
        try:
            with self._pending():
                yield
        except trio.Cancelled:
            self.note(f"It was still waiting for {what}.")
            raise
        self._job.started = True

    def real_time(self) -> AbstractContextManager[None]:
        """Like `busy`, but the call can still stall."""
        return self._holding(real_time())

    def frozen_time(self) -> AbstractContextManager[None]:
        """A `MockClock` stands still, for work that should take no virtual time."""
        return self._holding(frozen_time())

    @contextmanager
    def _pending(self) -> Iterator[None]:
        """Around a wait for another task, whose progress the stall tracker cannot see."""
        self._excuse(+1)
        try:
            yield
        finally:
            self._excuse(-1)

    @contextmanager
    def _holding(self, hold: ClockHold) -> Iterator[None]:
        self._set_hold(hold, True)
        try:
            yield
        finally:
            self._set_hold(hold, False)

    @_from_any_thread
    def _set_hold(self, hold: ClockHold, held: bool) -> None:
        self._step.set_hold(hold, held)

    @_from_any_thread
    def _set_pause(self, pause: object, paused: bool) -> None:
        self._step.set_pause(pause, paused)

    @_from_any_thread
    def _excuse(self, change: int) -> None:
        if self._step.tracker is not None:
            self._step.tracker.excuse(change)

    # State that outlives the call

    async def session_resource(
        self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]
    ) -> T:
        """What `factory()` yields. It is entered once per session, in its own task, and exited with it."""
        with self._pending():
            return await self._job.session.resources.get(key, factory)

    async def runtime_resource(
        self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]
    ) -> T:
        """Like `session_resource`, once per runtime."""
        with self._pending():
            return await self._step.runtime.resources.get(key, factory)
