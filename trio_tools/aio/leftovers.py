"""What a call has started on an asyncio loop, which has no nursery to say so."""

import asyncio
import concurrent.futures
import functools
import inspect
import math
import sys
import sysconfig
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import Context, ContextVar
from types import CodeType, FrameType
from typing import Any, TypeAlias

_POLL = 0.002
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

Job: TypeAlias = concurrent.futures.Future[None]

current_call: ContextVar["Leftovers | None"] = ContextVar("trio_tools asyncio call", default=None)


class Leftovers:
    """The tasks, timers, executor jobs and child processes that one call of `fn` has started.

    What `fn` itself has started is the call's own. What other code has started may serve other calls too, as
    the reader of a client that connects at first use does, so that is spared and reported. So is every timer,
    which has no `finally` to run if it were cancelled, and may be all that releases a semaphore.
    """

    def __init__(self, fn: Callable[..., object]) -> None:
        self.open = False
        self.may_have_eager_tasks = False
        self._fn = fn
        self._own: set[asyncio.Task[Any]] = set()
        self._shielded: set[asyncio.Task[Any]] = set()  # those of `_own` that are left to end
        self._spared: dict[asyncio.Task[Any] | Job, str] = {}
        self._own_jobs: set[Job] = set()  # those of `_spared`, since no thread can be cancelled
        self.timers: dict[asyncio.Handle, str] = {}
        self._prune_at = 0
        self._processes: dict[asyncio.SubprocessTransport, bool] = {}  # whether each is own

    def close_if_empty(self) -> None:
        self.open = any((self._own, self._spared, self.timers, self._processes, self.may_have_eager_tasks))

    def add_task(self, task: "asyncio.Task[Any]", frame: FrameType) -> None:
        """Sort a task by the code that asked for it."""
        frame, shielded = _caller(frame)
        if task in self._own:  # `create_task` comes by twice
            return
        if shielded or self._owns(frame):
            self._adopt(task)
        else:
            self._spare(task, f"the task {_name(task.get_coro())}, started by {frame.f_code.co_name}")

    def _adopt(self, task: "asyncio.Task[Any]") -> None:
        def add_done_callback(*args: Any, **options: Any) -> None:
            if sys._getframe(1).f_code is asyncio.shield.__code__:  # which leaves no other public trace
                self._shielded.add(task)
            type(task).add_done_callback(task, *args, **options)

        def forget(_: object) -> None:
            self._own.remove(task)
            self._shielded.discard(task)
            del task.add_done_callback

        self._own.add(task)
        self._spared.pop(task, None)  # the first time, a task factory may have hidden its maker
        task.add_done_callback(forget)
        task.add_done_callback = add_done_callback  # type: ignore[method-assign]

    def add_timer(self, timer: asyncio.Handle, callback: object, frame: FrameType) -> None:
        self.timers[timer] = f"the timer for {_name(callback)}, set by {frame.f_code.co_name}"
        if len(self.timers) > self._prune_at:  # nothing tells of a cancellation
            self.timers = {each: what for each, what in self.timers.items() if not each.cancelled()}
            self._prune_at = 2 * len(self.timers)

    def add_job(self, job: Job, future: "asyncio.Future[Any]", func: object, frame: FrameType) -> None:
        """A job is also the call's own once the wait for its `future` has been given up."""

        def give_up(_: object) -> None:
            if not (job.cancel() or job.done()):
                self._own_jobs.add(job)

        self._spare(job, f"{_name(func)}, in a thread")
        job.add_done_callback(self._own_jobs.discard)
        future.add_done_callback(give_up)
        if self._owns(_caller(frame)[0]):
            self._own_jobs.add(job)

    def _spare(self, work: "asyncio.Task[Any] | Job", what: str) -> None:
        self._spared[work] = what
        work.add_done_callback(lambda _: self._spared.pop(work, None))

    def add_process(self, process: asyncio.SubprocessTransport, frame: FrameType) -> None:
        self._processes = {**self._live_processes(), process: self._owns(_caller(frame)[0])}

    def is_users(self, namespace: dict[str, Any]) -> bool:
        """Whether these are the globals of a module that is in the tool's package, or is not installed."""
        if _package(namespace) == _package(getattr(self._function, "__globals__", {})):
            return True
        file = str(namespace.get("__file__"))
        return not (file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file)

    def own_pids(self) -> list[int]:
        """Other code's processes count too, unless it has kept a task, which may be serving one of them."""
        has_client = any(isinstance(work, asyncio.Task) for work in self._spared.copy())
        return [each.get_pid() for each, is_own in self._live_processes().items() if is_own or not has_client]

    def own_jobs(self) -> dict[Job, str]:
        return {job: what for job in self._own_jobs.copy() if (what := self._spared.get(job))}

    def awaited(self) -> list[object]:
        """The coroutines that `end` waits for."""
        return [task.get_coro() for task in self._own.copy()]

    async def end(self, patience: float) -> list[str]:
        """End the call's own tasks, and name what is spared if that outlasts `patience`."""
        loop = asyncio.get_running_loop()
        await self._end_own(patience)
        if sys.version_info >= (3, 12) and self.may_have_eager_tasks:
            for task in asyncio.all_tasks() - self._spared.keys():
                if task.get_context().get(current_call) is self:
                    self._spare(task, f"the task {_name(task.get_coro())}")
        give_up_at = loop.time() + patience
        while self._running(due_by=give_up_at) and loop.time() < give_up_at:  # no event tells of every kind
            await asyncio.sleep(_POLL)
            await self._end_own(patience)  # what is spared may have started more
        self.open = False
        running = Counter(self._running()) - Counter(self.own_jobs().values())
        return [what if count == 1 else f"{what} ({count})" for what, count in running.items()]

    async def _end_own(self, patience: float) -> None:
        while self._own:
            for task in self._own - self._shielded:
                task.cancel()
            self._shielded |= self._own  # once each, or their clean-up would be cut short
            await asyncio.wait(self._own.copy(), timeout=patience or _POLL)

    def _running(self, due_by: float = math.inf) -> list[str]:
        timers = (
            what
            for timer, what in self.timers.items()
            if not timer.cancelled() and getattr(timer, "when", lambda: 0)() <= due_by  # uvloop's may lack it
        )
        processes = (f"process {each.get_pid()}" for each in self._live_processes())
        return [*self._spared.copy().values(), *timers, *processes]

    def _live_processes(self) -> dict[asyncio.SubprocessTransport, bool]:
        return {each: is_own for each, is_own in self._processes.items() if each.get_returncode() is None}

    def _owns(self, frame: FrameType) -> bool:
        return _is_within(frame.f_code, getattr(self._function, "__code__", None))

    @functools.cached_property
    def _function(self) -> object:
        fn: Any = inspect.unwrap(self._fn)
        while isinstance(fn, functools.partial):
            fn = inspect.unwrap(fn.func)
        return fn if inspect.isroutine(fn) else fn.__call__


def _is_within(code: CodeType, outer: object) -> bool:
    return isinstance(outer, CodeType) and (
        code is outer or any(_is_within(code, inner) for inner in outer.co_consts)
    )


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_globals is globals() or _package(frame.f_globals) == "asyncio"


def _caller(frame: FrameType) -> tuple[FrameType, bool]:
    """The first frame outside asyncio from `frame` up, and whether it has called `asyncio.shield`.

    A task group counts as outside: it sees to its own tasks, and may be the host's.
    """
    shielded = False
    while frame.f_back and _is_plumbing(frame) and frame.f_globals["__name__"] != "asyncio.taskgroups":
        shielded |= frame.f_code is asyncio.shield.__code__
        frame = frame.f_back
    return frame, shielded


def _inner(work: object) -> object:
    while isinstance(work, functools.partial):  # to_thread passes partial(context.run, fn)
        work = work.args[0] if work.args and _name(work.func) == "Context.run" else work.func
    return work


def _name(work: object) -> str:
    return getattr(work := _inner(work), "__qualname__", type(work).__name__)


_watchers: dict[asyncio.AbstractEventLoop, tuple[set[object], ExitStack]] = {}


@contextmanager
def watch(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Have `loop` tell `current_call` of what it starts. Blocks may overlap in any order."""
    if loop not in _watchers:
        _watchers[loop] = set(), _install(loop)
    users, undo = _watchers[loop]
    users.add(user := object())
    try:
        yield
    finally:
        users.remove(user)
        if not users:
            del _watchers[loop]
            undo.close()


def _install(loop: asyncio.AbstractEventLoop) -> ExitStack:
    """asyncio has no hooks for this, so the methods are shadowed on this one loop object."""
    undo = ExitStack()
    for name, wrapper in _WRAPPERS.items():
        setattr(loop, name, shadow := functools.partial(wrapper, getattr(loop, name)))
        undo.callback(_unshadow, loop, name, shadow)
    return undo


def _unshadow(loop: object, name: str, shadow: "functools.partial[Any]") -> None:
    if getattr(loop, name) is shadow:  # or else somebody has wrapped ours, and it stays
        delattr(loop, name)
        if getattr(loop, name) != shadow.args[0]:  # the host had shadowed it too
            setattr(loop, name, shadow.args[0])


def _open_call() -> Leftovers | None:
    call = current_call.get()
    return call if call is not None and call.open else None


def _create_task(original: Any, /, *args: Any, **options: Any) -> Any:
    task = original(*args, **options)
    if (call := _open_call()) is not None:
        call.add_task(task, sys._getframe(1))
    return task


def _call_soon(original: Any, /, callback: Any, *args: Any, context: Context | None = None) -> Any:
    """A bare `asyncio.Task(...)` shows itself only here, as it asks for its first step."""
    if current_call.get() is not None and isinstance(
        task := getattr(callback, "__self__", None), asyncio.Task
    ):
        coroutine = task.get_coro()
        is_new = inspect.iscoroutine(coroutine) and inspect.getcoroutinestate(coroutine) == "CORO_CREATED"
        if is_new and (call := _open_call()) is not None:
            call.add_task(task, sys._getframe(1))
    return original(callback, *args, context=context)


def _is_running(original: Callable[[], bool]) -> bool:
    """A bare `asyncio.Task(..., eager_start=True)` asks only this. Finding it takes a search of all tasks."""
    if (call := _open_call()) is not None and call.is_users(sys._getframe(1).f_globals):
        call.may_have_eager_tasks = True
    return original()


def _set_timer(original: Any, /, *args: Any, **options: Any) -> Any:
    """A timer that a library sets for itself, as for a keep-alive, is none of the call's work."""
    call = _open_call()
    if call is None or _is_plumbing(frame := sys._getframe(1)):
        return original(*args, **options)
    time, callback, *rest = (
        *args,
        *(options.pop(key) for key in ("delay", "when", "callback") if key in options),
    )
    namespace = getattr(_inner(callback), "__globals__", frame.f_globals)
    if not (call.is_users(frame.f_globals) or call.is_users(namespace)):
        return original(time, callback, *rest, **options)

    def fire() -> None:
        call.timers.pop(timer, None)
        callback(*rest)

    timer = original(time, fire, **options)
    call.add_timer(timer, callback, frame)
    return timer


def _run_in_executor(original: Any, executor: Any, func: Callable[..., object], *args: object) -> Any:
    call = _open_call()
    has_threads = isinstance(executor, concurrent.futures.ThreadPoolExecutor | None)
    if call is None or not has_threads or type(executor).__name__ == "InterpreterPoolExecutor":  # it pickles
        return original(executor, func, *args)
    # asyncio's future is done as soon as it is cancelled. This one is done when the thread is.
    job = Job()

    def run() -> object:
        if not job.set_running_or_notify_cancel():
            return None
        try:
            return func(*args)
        finally:
            job.set_result(None)

    future = original(executor, run)
    call.add_job(job, future, func, sys._getframe(1))
    return future


async def _start_process(original: Callable[..., Awaitable[Any]], /, *args: Any, **options: Any) -> Any:
    transport, protocol = await original(*args, **options)
    if (call := _open_call()) is not None:
        call.add_process(transport, sys._getframe(1))
    return transport, protocol


_WRAPPERS: dict[str, Callable[..., object]] = {
    "create_task": _create_task,
    "call_soon": _call_soon,
    "is_running": _is_running,
    "call_later": _set_timer,
    "call_at": _set_timer,
    "run_in_executor": _run_in_executor,
    "subprocess_exec": _start_process,
    "subprocess_shell": _start_process,
}
