"""Makes the usual ways to run a loop, sleep, use a pool or leave mean here what they mean in a script."""

import asyncio
import builtins
import concurrent.futures
import contextlib
import contextvars
import inspect
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from .loop import HostLoop

_FRAMES_UNDER_PROGRAM = 20


class Streams:
    """Unbuffered, so that a kill loses no print. Made in advance, since wrapping a descriptor needs fstat."""

    def __init__(self) -> None:
        self._raw = _Unclosable(1, "w", closefd=False)
        self._raw.seekable = lambda: False  # type: ignore[method-assign]

    def restore(self) -> None:
        out = io.TextIOWrapper(self._raw, "utf-8", "backslashreplace", write_through=True)
        vars(sys).update(stdout=out, stderr=out, __stdout__=out, __stderr__=out, stdin=io.StringIO())

    def flush(self) -> None:
        """The program may have put buffered streams in their place."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()

    def mute(self) -> None:
        sys.stdout = sys.stderr = io.StringIO()


class _Unclosable(io.FileIO):
    def close(self) -> None:
        """Stay open: a discarded wrapper closes what it wraps."""


def adapt(loop: HostLoop, run: Callable[..., Any]) -> None:
    _adapt_asyncio(loop, _on_main_thread(run, elsewhere=_refuse_loop))
    _patch(time, sleep=_on_main_thread(loop.sleep, elsewhere=time.sleep))
    sys.setrecursionlimit(sys.getrecursionlimit() + _FRAMES_UNDER_PROGRAM)
    _patch(threading.Thread, start=_refuse_thread)
    _patch(concurrent.futures.ThreadPoolExecutor, submit=_submit_inline)
    _patch(concurrent.futures, ProcessPoolExecutor=concurrent.futures.ThreadPoolExecutor)
    _patch(builtins, exit=sys.exit, quit=sys.exit)
    system = os.uname_result(("Linux", "sandbox", "", "", ""))
    _patch(os, uname=lambda: system, cpu_count=lambda: 1, sched_getaffinity=lambda pid: {0})
    if sqlite := sys.modules.get("_sqlite3"):
        _patch(sqlite, connect=_without_temporary_files(sqlite.connect))


def _patch(target: object, **replacements: object) -> None:
    for name, replacement in replacements.items():
        setattr(target, name, replacement)


def _on_main_thread(function: Callable[..., Any], *, elsewhere: Callable[..., Any]) -> Callable[..., Any]:
    """A package may call the program's functions on threads of its own, which must not run the loop."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == threading.main_thread().ident:
            return function(*args, **kwargs)
        return elsewhere(*args, **kwargs)

    return call


def _refuse_loop(main: Any, **options: object) -> NoReturn:
    main.close()
    raise RuntimeError("asyncio.run cannot be used in a function that a package calls on its own thread")


def _adapt_asyncio(loop: HostLoop, run: Callable[..., Any]) -> None:
    class Runner:
        def __init__(self, **options: object) -> None:
            self._context = contextvars.copy_context()

        def __enter__(self) -> "Runner":
            return self

        def __exit__(self, *exc_info: object) -> None:
            pass

        def run(self, coro: Any, *, context: contextvars.Context | None = None) -> Any:
            return loop.run_until_complete(loop.create_task(coro, context=context or self._context))

        def get_loop(self) -> HostLoop:
            return loop

        close = __exit__

    def all_tasks(_: object = None) -> "set[asyncio.Task[Any]]":
        # Code under `asyncio.run` must not find, and wait for, the task that called it.
        current = asyncio.current_task()
        tasks = asyncio.tasks.all_tasks()
        return {
            task for task in tasks if task is current or not getattr(task.get_coro(), "cr_running", False)
        }

    def as_completed(fs: Any, **options: Any) -> Any:
        # It would start them in the order of their addresses, which no replay could repeat.
        if not inspect.isawaitable(fs):
            fs = [asyncio.ensure_future(each) for each in dict.fromkeys(fs)]
        return asyncio.tasks.as_completed(fs, **options)

    _patch(asyncio, all_tasks=all_tasks, as_completed=as_completed, run=run)
    _patch(asyncio, new_event_loop=lambda: loop, set_event_loop=lambda loop: None)
    if sys.version_info >= (3, 11):
        _patch(asyncio, Runner=Runner)


def _without_temporary_files(connect: Callable[..., Any]) -> Callable[..., Any]:
    def connect_in_memory(*args: Any, **kwargs: Any) -> Any:
        connection = connect(*args, **kwargs)
        connection.execute("PRAGMA temp_store = MEMORY")  # a large sort would spill to disk
        return connection

    return connect_in_memory


def _refuse_thread(thread: threading.Thread) -> NoReturn:
    raise RuntimeError("a program cannot start threads; use asyncio.gather or asyncio.create_task")


def _submit_inline(
    executor: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> "concurrent.futures.Future[Any]":
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()
    try:
        future.set_result(function(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future
