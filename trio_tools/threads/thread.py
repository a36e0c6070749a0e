"""One piece of blocking work, from its start in a thread to its end."""

import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from types import FrameType
from typing import Generic, TypeVar, cast

import outcome
import trio

from ..scopes import leaves, real_time, user_line
from .children import children_of, end_trees, present_children
from .daemons import daemons_since, set_mark
from .exits import OF_CTRL_C, listen, may_be_ctrl_c, waiters_since
from .sleeps import cut_short
from .trap import ThreadCancelled, Trap, can_trap
from .waits import Wait, current_wait, find_target

T = TypeVar("T")

# Shares of the grace: to finish unaided, for a process to obey TERM, and for everything.
_TO_FINISH, _TO_TERMINATE, _IN_ALL = 0.2, 0.3, 0.9
_LONGEST_SHARE, _LONGEST_PAUSE = 2.0, 0.25

# A wait in these is made for other threads too: a log's socket, an import, a multiplexed connection.
_SHARED = ("logging.", "importlib.", "httpcore._sync.http2.", "httpcore2._sync.http2.")
_EVENT_LOOPS = ("asyncio.", "trio.")

_TURNS = 16  # of the loop; several times what a signal takes to become a cancellation


class _NoLimiter:
    """An abandoned thread keeps its token, so hung threads would use up any real limiter."""

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        pass

    def release_on_behalf_of(self, borrower: object) -> None:
        pass


_NO_LIMITER = cast(trio.CapacityLimiter, _NoLimiter())


class ToolThread(Generic[T]):
    """Runs `work` in a thread, and cancels it at a wait for a child process, a connection or a sleep.

    Args:
        work: The blocking function. It may use `trio.from_thread`.
        name: The thread's name.
        grace: Seconds within which `run` ends, once it is cancelled.
        shield: Never stop `work`, and do not wait for it either.

    Attributes:
        left_running: Once cancelled work has ended, a phrase for each daemon that it may have left.
    """

    def __init__(self, work: Callable[[], T], *, name: str, grace: float, shield: bool) -> None:
        self._work, self._name, self._grace, self._shield = work, name, grace, shield
        self._claim = threading.Lock()  # whoever takes it first decides whether `work` runs at all
        self._refused = False
        self._busy = threading.Lock()  # held until there is an outcome
        self._outcome: outcome.Outcome[T] | None = None
        self._base: FrameType | None = None
        self._ended = trio.Event()
        self._cancelled = False
        self._news: threading.Event | None = None
        self.left_running: Sequence[str] = ()

    @property
    def started(self) -> bool:
        """Whether `work` has begun. If not when `run` ends, it never begins."""
        return self._claim.locked() and not self._refused

    @property
    def running(self) -> bool:
        """Whether `work` has begun and not ended."""
        return self.started and self._outcome is None

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> T:
        """Return or raise what `work` does.

        When cancelled, this lets `work` finish by itself for a moment, and then still returns or raises
        what it did. Otherwise it stops `work` at a wait, lets it unwind, and raises `trio.Cancelled` within
        nine tenths of the grace. If `running` is then true, the thread is stopped at its next wait.
        """
        self._token, self._mark = trio.lowlevel.current_trio_token(), set_mark()
        with real_time():
            try:
                await trio.to_thread.run_sync(
                    self._main, abandon_on_cancel=True, limiter=_NO_LIMITER, thread_name=self._name
                )
            except BaseException as cancellation:
                if not await self._cancel() or not isinstance(cancellation, trio.Cancelled):
                    raise
        assert self._outcome is not None
        return self._outcome.unwrap()

    async def wait(self) -> outcome.Outcome[T]:
        """How a thread that outlived `run` ends. One that was stopped ends in `ThreadCancelled`."""
        await self._ended.wait()
        assert self._outcome is not None
        return self._outcome

    def where(self) -> str:
        """The innermost line of the user's own code, as `file:line in function`."""
        return user_line((frame, frame.f_lineno) for frame in self._stack()) or "a thread"

    def _main(self) -> None:
        with self._busy:
            if not self._claim.acquire(blocking=False):
                return
            self._trap, self._native_id = Trap(), threading.get_native_id()
            self._began, self._inherited = time.monotonic(), present_children()  # Trio reuses its threads
            self._base = sys._getframe()
            listen(None if self._shield else self._on_exit)
            ending: outcome.Outcome[T] = outcome.capture(self._work)
            listen(None)
            self._base = None
            self._trap.spring()
            # What it returns after swallowing the exception rests on a wait that we broke.
            if _was_cancelled(ending) or (self._trap.fired and isinstance(ending, outcome.Value)):
                if isinstance(ending, outcome.Error):
                    traceback.clear_frames(ending.error.__traceback__)
                ending = outcome.Error(ThreadCancelled())
                self._end_dropped_children()
            self._outcome = ending

    def _on_exit(self, returncode: int) -> None:
        """In the thread. A child may have failed of the very Ctrl-C that is about to cancel us."""
        if not may_be_ctrl_c(returncode) or self._is_unwinding():
            return
        if any(_module(frame).startswith(_SHARED + _EVENT_LOOPS) for frame in self._stack()):
            return
        self._news = news = threading.Event()

        def turn(left: int) -> None:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(partial(turn, left - 1) if left else news.set)

        # Where Ctrl-C is likely we wait longer, since another thread may have to pass it on to the loop.
        if returncode not in OF_CTRL_C:
            turn(_TURNS)
        if not self._cancelled:
            news.wait(self._share(_TO_FINISH))
        if self._cancelled:
            self._trap.fired = True
            raise ThreadCancelled

    def _end_dropped_children(self) -> None:
        """`subprocess` lists the running children whose `Popen` is gone. Nobody else can end these."""
        dropped = {popen.pid: popen for popen in getattr(subprocess, "_active", None) or ()}
        if own := dropped.keys() & self._own_children():
            end_trees(own, self._share(_TO_TERMINATE))
            for pid in own:
                dropped[pid].poll()

    async def _cancel(self) -> bool:
        """Return whether there is an outcome that is the work's own."""
        if self._claim.acquire(blocking=False):
            self._refused = True
            return False
        self._cancelled = True
        if self._news:
            self._news.set()

        def report(watched: outcome.Outcome[None]) -> None:
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._ended.set)
            watched.unwrap()

        # A thread of its own reads /proc off the loop, in real time, and goes on after the run has ended.
        trio.lowlevel.start_thread_soon(self._watch, report, f"cancelling {self._name}")
        if not self._shield:
            with trio.move_on_after(_IN_ALL * self._grace, shield=True):
                await self._ended.wait()
        return self._outcome is not None and not _was_cancelled(self._outcome)

    def _watch(self) -> None:
        """Try to stop the thread, less and less often, until it has ended."""
        try:
            pause, backoff = self._share(_TO_FINISH), 0.001
            while not self._shield and can_trap() and not self._busy.acquire(timeout=pause):
                if self._base is not None and (wait := current_wait(self._native_id)):
                    with self._trap.lock:
                        self._try_to_stop(wait)
                pause = backoff = min(backoff * 1.05, _LONGEST_PAUSE)
        finally:
            if self._outcome is None:
                self._busy.acquire()
        # If only other threads ran commands, any daemon is theirs. If none did, `os.system` may have.
        waiters = waiters_since(self._began)
        if self._mark is not None and (not waiters or self._trap.thread in waiters):
            self.left_running = daemons_since(self._mark)

    def _try_to_stop(self, wait: Wait) -> None:
        stack = self._stack()
        if not stack or any(_module(frame).startswith(_SHARED) for frame in stack):
            return
        top, instruction, unwinding = stack[0], stack[0].f_lasti, self._is_unwinding()
        popen, method = _popen_method(stack)
        # Clean-up is left to finish, except that `with Popen()` would wait for all of the child's work.
        if method == "__init__" or (unwinding and method != "__exit__"):
            return
        if (target := find_target(wait, popen, self._own_children())) is None:
            return
        with closing(target):
            if not unwinding:
                # Only once it cannot move is it certain that it has not.
                is_held = self._trap.set(top)
                is_there = is_held and current_wait(self._native_id) == wait and self._stack()[:1] == [top]
                if not (is_there and self._trap.fire(top, instruction)):
                    return
                cut_short(wait, self._trap.thread, top)
            target.end(self._share(_TO_TERMINATE))
            if popen and wait.pid and not unwinding:
                popen.returncode = -signal.SIGTERM  # the exception replaces the status; `Popen` would say 0

    def _stack(self) -> list[FrameType]:
        """The frames of `work`, innermost first; none once the thread has left it."""
        frames = []
        frame = sys._current_frames().get(self._trap.thread) if self._base else None
        while frame is not None and frame is not self._base:
            frames.append(frame)
            frame = frame.f_back
        return frames if frame else []

    def _is_unwinding(self) -> bool:
        handled = sys._current_exceptions().get(self._trap.thread)
        error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
        while error is not None and not _is_cancellation(error):
            error = error.__context__
        return error is not None

    def _own_children(self) -> set[int]:
        # The first user of `multiprocessing` starts its fork server, the parent of everyone's workers.
        fork_server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
        return children_of(self._native_id) - self._inherited - {getattr(fork_server, "_forkserver_pid", 0)}

    def _share(self, share: float) -> float:
        return min(share * self._grace, _LONGEST_SHARE)


def _was_cancelled(ending: outcome.Outcome[T]) -> bool:
    return isinstance(ending, outcome.Error) and _is_cancellation(ending.error)


def _is_cancellation(error: BaseException) -> bool:
    return all(isinstance(leaf, ThreadCancelled | trio.Cancelled) for leaf in leaves(error))


def _popen_method(stack: list[FrameType]) -> tuple["subprocess.Popen[bytes] | None", str | None]:
    """The `Popen` that the thread is inside, and which of its methods was called."""
    for frame in reversed(stack):
        if _module(frame) == "subprocess." and isinstance(
            popen := frame.f_locals.get("self"), subprocess.Popen
        ):
            return popen, frame.f_code.co_name
    return None, None


def _module(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."
