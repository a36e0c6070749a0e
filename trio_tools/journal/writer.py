"""The thread that owns the file, and the event loop's way of waiting for it.

Whatever changes while one commit is on its way to the disk goes into the next, so a busy host pays for one
sync per group and an idle one never waits for a group to fill.
"""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import trio

from ..scopes import frozen_time
from .errors import JournalError, blaming
from .rows import CallRow, MessageRow
from .store import Store

T = TypeVar("T")

# How long a change that nobody waits for may stay in memory, in real seconds.
_LINGER = 0.05


class _Job(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._token = trio.lowlevel.current_trio_token()
        self._done = trio.Event()
        self._error: Exception | None = None

    def run(self) -> None:
        try:
            self._value = self._work()
        except Exception as error:
            self._error = error
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._done.set)

    async def wait(self) -> T:
        with frozen_time():
            await self._done.wait()
        if isinstance(self._error, JournalError):
            # Many tasks wait for one commit, and each needs a traceback of its own.
            raise type(self._error)(*self._error.args) from self._error.__cause__
        if self._error is not None:
            raise self._error
        return self._value


class Writer:
    """Its own thread, so that no limiter that tools have used up can hold back a commit."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._store: Store | None = None
        self._thread = threading.Thread(target=self._serve, name="trio_tools journal", daemon=True)
        self._stopped = False
        # Shared by both threads, under the lock.
        self.lock = threading.Lock()
        self._wakeup = threading.Condition(self.lock)
        self._closing = False
        self._jobs: list[_Job[Any]] = []
        self._next_commit: _Job[None] | None = None
        self._changed: dict[Callable[[], CallRow], None] = {}
        self._added: list[MessageRow] = []
        # The thread's own. They outlast a failed commit, so nothing is lost once there is room again.
        self._unwritten_calls: dict[tuple[int, int], CallRow] = {}
        self._unwritten_messages: list[MessageRow] = []

    async def start(self) -> None:
        self._thread.start()
        try:
            await self._submit(self._open).wait()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Commit what is left, close the file and end the thread, even if cancelled."""
        try:
            with trio.CancelScope(shield=True):
                await self._submit(self._close).wait()
        finally:
            if self._stopped:
                self._thread.join()

    def change_call(self, snapshot: Callable[[], CallRow]) -> None:
        """Store what `snapshot` gives at the next commit. The caller holds `lock`, as `snapshot` will."""
        self._wake_if_idle()
        self._changed[snapshot] = None

    def add_message(self, row: MessageRow) -> None:
        with self.lock:
            self._wake_if_idle()
            self._added.append(row)

    async def flush(self) -> None:
        with self.lock:
            if self._next_commit is None:
                self._next_commit = self._enqueue(self._commit)
            job = self._next_commit
        await job.wait()

    def submit(self, work: Callable[[Store], T]) -> _Job[T]:
        """Run `work` in the thread once every earlier change is stored. It runs even if nobody waits."""

        def after_commit() -> T:
            self._commit()
            assert self._store is not None
            with blaming(self._path):
                return work(self._store)

        return self._submit(after_commit)

    def _submit(self, work: Callable[[], T]) -> _Job[T]:
        with self.lock:
            return self._enqueue(work)

    def _enqueue(self, work: Callable[[], T]) -> _Job[T]:
        if self._closing:
            raise JournalError(f"the journal {self._path} is closed")
        job = _Job(work)
        self._jobs.append(job)
        self._closing = work == self._close
        self._wakeup.notify()
        return job

    def _wake_if_idle(self) -> None:
        if not (self._changed or self._added):
            self._wakeup.notify()

    def _serve(self) -> None:
        while not self._stopped:
            jobs = self._collect()
            for job in jobs:
                job.run()
            if not jobs:
                # The rows are kept, and the next flush reports the error if it lasts.
                with suppress(Exception):
                    self._commit()

    def _collect(self) -> list[_Job[Any]]:
        with self.lock:
            self._wakeup.wait_for(lambda: self._jobs or self._changed or self._added)
            self._wakeup.wait_for(lambda: self._jobs, _LINGER)
            for snapshot in self._changed:
                row = snapshot()
                self._unwritten_calls[row[:2]] = row
            self._unwritten_messages += self._added
            jobs = self._jobs
            self._jobs, self._next_commit, self._changed, self._added = [], None, {}, []
        return jobs

    def _open(self) -> None:
        with blaming(self._path):
            self._store = Store(self._path)

    def _commit(self) -> None:
        if self._unwritten_calls or self._unwritten_messages:
            assert self._store is not None
            with blaming(self._path):
                self._store.write(self._unwritten_calls.values(), self._unwritten_messages)
            self._unwritten_calls, self._unwritten_messages = {}, []

    def _close(self) -> None:
        self._stopped = True
        if self._store is not None:
            with blaming(self._path), closing(self._store):
                self._commit()
