"""What a call has started on an asyncio loop, which has no nursery to say so."""

import asyncio
import concurrent.futures
import functools
import inspect
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

_POLL = 0.002

current_call: ContextVar["Leftovers | None"] = ContextVar("trio_tools asyncio call", default=None)


class Leftovers:
    """The tasks, executor jobs and child processes that one call of `fn` has started."""

    def __init__(self, fn: Callable[..., object]) -> None:
        self.open = True
        self._fn = fn
        self._own: set[asyncio.Task[Any]] = set()
        self._shielded: set[asyncio.Task[Any]] = set()  # those of `_own` that are left to end
        self._spared: dict[asyncio.Future[Any] | concurrent.futures.Future[None], str] = {}
        self._processes: list[asyncio.SubprocessTransport] = []

    def __bool__(self) -> bool:
        return bool(self._own or self._spared or self._processes)

    def add_task(self, task: "asyncio.Task[Any]", coroutine: object, frame: FrameType) -> None:
        """Sort a task by the code that asked for it, the first outside asyncio from `frame` up."""
        shielded = False
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("asyncio."):
            shielded |= frame.f_code is asyncio.shield.__code__
            frame = frame.f_back
        if shielded or _is_within(frame.f_code, self._code):
            self._own.add(task)
            task.add_done_callback(self._own.discard)
            task.add_done_callback(self._shielded.discard)
            if shielded:
                self._shielded.add(task)
        else:  # it may serve other calls too, as the reader of a client that connects at first use does
            self.spare(task, f"the task {_name(coroutine)}, started by {frame.f_code.co_name}")

    def spare(self, work: "asyncio.Future[Any] | concurrent.futures.Future[None]", what: str) -> None:
        self._spared[work] = what
        work.add_done_callback(self._spared.pop)

    def add_process(self, process: asyncio.SubprocessTransport) -> None:
        self._processes = [*self._live_processes(), process]

    def pids(self) -> list[int]:
        return [process.get_pid() for process in self._live_processes()]

    def note_shields(self) -> None:
        """Find the tasks that were made first and shielded later. A cancellation would wipe out the trace."""
        for task in self._own:
            callbacks = getattr(task, "_callbacks", None) or ()
            if any(_name(callback).startswith("shield.<locals>.") for callback, _ in callbacks):
                self._shielded.add(task)

    def awaited(self) -> list[object]:
        """The coroutines that `end` waits for."""
        return [task.get_coro() for task in self._own.copy()]

    async def end(self, patience: float) -> list[str]:
        """End the call's own tasks, and name the rest if it is not over within `patience`."""
        while self._own:
            self.note_shields()
            for task in self._own - self._shielded:
                task.cancel()
            self._shielded |= self._own  # once each, or their clean-up would be cut short
            await asyncio.wait(self._own.copy(), timeout=patience or _POLL)
        self.open = False
        loop = asyncio.get_running_loop()
        give_up_at = loop.time() + patience
        while self._running() and loop.time() < give_up_at:  # noqa: ASYNC110  (no event tells of all three)
            await asyncio.sleep(_POLL)
        return [
            what if count == 1 else f"{what} ({count})" for what, count in Counter(self._running()).items()
        ]

    def _running(self) -> list[str]:
        return [*self._spared.copy().values(), *(f"process {pid}" for pid in self.pids())]

    def _live_processes(self) -> list[asyncio.SubprocessTransport]:
        return [process for process in self._processes if process.get_returncode() is None]

    @functools.cached_property
    def _code(self) -> CodeType | None:
        fn: Any = inspect.unwrap(self._fn)
        while isinstance(fn, functools.partial):
            fn = inspect.unwrap(fn.func)
        return getattr(fn if inspect.isroutine(fn) else fn.__call__, "__code__", None)


def _is_within(code: CodeType, outer: object) -> bool:
    return isinstance(outer, CodeType) and (
        code is outer or any(_is_within(code, inner) for inner in outer.co_consts)
    )


def _name(work: object) -> str:
    while isinstance(work, functools.partial):  # to_thread passes partial(context.run, fn)
        work = work.args[0] if work.args and _name(work.func) == "Context.run" else work.func
    return getattr(work, "__qualname__", type(work).__name__)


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
    undo = ExitStack()
    previous = loop.get_task_factory()
    factory = functools.partial(_create_task, previous)
    loop.set_task_factory(factory)
    undo.callback(lambda: loop.get_task_factory() is factory and loop.set_task_factory(previous))
    # asyncio has no hook for these, so they are shadowed on this one loop object.
    for name, wrapper in [
        ("run_in_executor", _run_in_executor),
        ("subprocess_exec", _start_process),
        ("subprocess_shell", _start_process),
    ]:
        setattr(loop, name, shadow := functools.partial(wrapper, getattr(loop, name)))
        undo.callback(_unshadow, loop, name, shadow)
    return undo


def _unshadow(loop: object, name: str, shadow: "functools.partial[Any]") -> None:
    if getattr(loop, name) is shadow:  # or else somebody has wrapped ours, and it stays
        setattr(loop, name, shadow.args[0])


def _open_call() -> Leftovers | None:
    call = current_call.get()
    return call if call is not None and call.open else None


def _create_task(previous: Any, loop: Any, coroutine: Any, **options: Any) -> Any:
    if previous is None:
        task = asyncio.Task(coroutine, loop=loop, **options)
    else:
        task = previous(loop, coroutine, **options)
    if (call := _open_call()) is not None:
        call.add_task(task, coroutine, sys._getframe(1))
    return task


def _run_in_executor(original: Any, executor: Any, func: Callable[..., object], *args: object) -> Any:
    call = _open_call()
    if call is None or not isinstance(executor, concurrent.futures.ThreadPoolExecutor | None):
        return original(executor, func, *args)
    # asyncio's future is done as soon as it is cancelled. This one is done when the thread is.
    job = concurrent.futures.Future[None]()

    def run() -> object:
        if not job.set_running_or_notify_cancel():
            return None
        try:
            return func(*args)
        finally:
            job.set_result(None)

    future = original(executor, run)
    future.add_done_callback(lambda _: job.cancel())
    call.spare(job, f"{_name(func)}, in a thread")
    return future


async def _start_process(original: Callable[..., Awaitable[Any]], /, *args: Any, **options: Any) -> Any:
    transport, protocol = await original(*args, **options)
    if (call := _open_call()) is not None:
        call.add_process(transport)
    return transport, protocol
