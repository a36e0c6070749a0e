"""The thread that owns the file, and the event loop's way of waiting for it.

Whatever changes while one commit is on its way to the disk goes into the next, so a busy host pays for one
sync per group and an idle one never waits for a group to fill.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import trio

from ..scopes import frozen_time, real_time
from .errors import JournalError, LockedError, blaming
from .file import BUSY_TIMEOUT
from .rows import CallRow, EndingRow, MessageRow
from .store import Changes, Store

T = TypeVar("T")

# In real seconds: how long a change that nobody waits for may stay in memory, and one that failed may rest.
_LINGER = 0.05
_RETRY = 0.5


class _Job(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._token = trio.lowlevel.current_trio_token()
        self._done = trio.Event()
        self._done_or_locked = trio.Event()
        self._error: Exception | None = None
        self._give_up = time.monotonic() + BUSY_TIMEOUT

    def run(self, on_locked: Callable[[], None]) -> None:
        while True:
            try:
                self._value = self._work()
            except LockedError as error:
                if time.monotonic() < self._give_up:
                    on_locked()
                    continue
                self._error = error
            except Exception as error:
                self._error = error
            break
        self._tell(self._finish)

    def tell_locked(self) -> None:
        if not self._done_or_locked.is_set():
            self._tell(self._done_or_locked.set)

    def _tell(self, news: Callable[[], None]) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(news)

    def _finish(self) -> None:
        self._done.set()
        self._done_or_locked.set()

    async def wait_for_disk(self) -> None:
        """Wait until it is done, or only another process's lock holds it up."""
        with frozen_time():
            await self._done_or_locked.wait()

    async def wait(self) -> T:
        await self.wait_for_disk()
        if not self._done.is_set():
            with real_time():  # or, under a MockClock, no deadline would fall while the lock was held
                await self._done.wait()
        if self._error is not None:
            raise _own_copy(self._error)
        return self._value


def _own_copy(error: Exception) -> Exception:
    """Many tasks wait for one commit, and each needs a traceback of its own."""
    if not isinstance(error, JournalError):
        return error
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__
    return copy


class Writer:
    """Its own thread, so that no limiter that tools have used up can hold back a commit.

    Changes go by their session's id, so that one whose rows cannot be stored holds up no other.
    """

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
        self._next_commit: _Job[dict[str, JournalError]] | None = None
        self._changed: dict[Callable[[], CallRow], str] = {}
        self._added: list[tuple[str, MessageRow | EndingRow]] = []
        # The thread's own. They outlast a failed commit, so nothing is lost once there is room again.
        self._unwritten: defaultdict[str, Changes] = defaultdict(Changes)

    async def start(self) -> None:
        self._thread.start()
        try:
            await self._submit(self._open).wait()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Commit what is left, close the file and end the thread, even if cancelled."""
        with self.lock:
            last_commit = self._enqueue(self._commit_or_raise)
            close = self._enqueue(self._close)
            self._closing = True
        with trio.CancelScope(shield=True):
            try:
                await close.wait()
            finally:
                if self._stopped:
                    self._thread.join()
            await last_commit.wait()

    def change_call(self, session: str, snapshot: Callable[[], CallRow]) -> None:
        """Store what `snapshot` gives at the next commit. The caller holds `lock`, as `snapshot` will."""
        self._wake_if_idle()
        self._changed[snapshot] = session

    def add(self, session: str, row: MessageRow | EndingRow) -> None:
        with self.lock:
            self._wake_if_idle()
            self._added.append((session, row))

    async def flush(self, session: str) -> None:
        with self.lock:
            if self._next_commit is None or self._closing:
                self._next_commit = self._enqueue(self._commit)
            job = self._next_commit
        if error := (await job.wait()).get(session):
            raise _own_copy(error)

    def submit(self, work: Callable[[Store], T], *, after: Collection[str] | None = None) -> _Job[T]:
        """Run `work` in the thread once the earlier changes of those sessions, or of all, are stored.

        It runs even if nobody waits.
        """

        def after_commit() -> T:
            self._commit_or_raise(after)
            assert self._store is not None
            with blaming(self._path):
                return work(self._store)

        return self._submit(after_commit)

    def release(self, session: str) -> _Job[None]:
        """Let other processes open a session, in the same commit as its last changes, however late."""

        def commit_and_release() -> None:
            self._unwritten[session].release = True
            self._commit_or_raise([session])

        return self._submit(commit_and_release)

    def _submit(self, work: Callable[[], T]) -> _Job[T]:
        with self.lock:
            return self._enqueue(work)

    def _enqueue(self, work: Callable[[], T]) -> _Job[T]:
        if self._closing:
            raise JournalError(f"the journal {self._path} is closed")
        job = _Job(work)
        self._jobs.append(job)
        self._wakeup.notify()
        return job

    def _wake_if_idle(self) -> None:
        if not (self._changed or self._added):
            self._wakeup.notify()

    def _serve(self) -> None:
        while not self._stopped:
            jobs = self._collect()
            for job in jobs:
                job.run(partial(self._tell_locked, jobs))
            if not jobs:
                # The rows are kept, and the next flush reports the error if it lasts.
                with suppress(Exception):
                    self._commit()

    def _tell_locked(self, jobs: list[_Job[Any]]) -> None:
        with self.lock:
            waiting = jobs + self._jobs
        for job in waiting:
            job.tell_locked()

    def _collect(self) -> list[_Job[Any]]:
        with self.lock:
            patience = _RETRY if self._unwritten else None
            self._wakeup.wait_for(lambda: self._jobs or self._changed or self._added, patience)
            self._wakeup.wait_for(lambda: self._jobs, _LINGER)
            for snapshot, session in self._changed.items():
                call = snapshot()
                self._unwritten[session].calls[call.number] = call
            for session, row in self._added:
                if isinstance(row, EndingRow):
                    self._unwritten[session].endings.append(row)
                else:
                    self._unwritten[session].messages.append(row)
            jobs = self._jobs
            self._jobs, self._next_commit, self._changed, self._added = [], None, {}, []
        return jobs

    def _open(self) -> None:
        with blaming(self._path):
            self._store = Store(self._path)

    def _commit(self) -> dict[str, JournalError]:
        """Store all that can be stored, and return the errors of the sessions that failed."""
        apart = [session for session, changes in self._unwritten.items() if changes.error]
        together = [session for session, changes in self._unwritten.items() if not changes.error]
        if together and not self._write(together) and len(together) > 1:
            apart += together
        for session in apart:
            self._write([session])
        return {session: changes.error for session, changes in self._unwritten.items() if changes.error}

    def _commit_or_raise(self, sessions: Collection[str] | None = None) -> None:
        for failed, error in self._commit().items():
            if sessions is None or failed in sessions:
                raise _own_copy(error)

    def _write(self, sessions: list[str]) -> bool:
        assert self._store is not None
        try:
            with blaming(self._path):
                self._store.write({session: self._unwritten[session] for session in sessions})
        except LockedError:
            raise
        except JournalError as error:
            for session in sessions:
                self._unwritten[session].error = error
            return False
        for session in sessions:
            del self._unwritten[session]
        return True

    def _close(self) -> None:
        self._stopped = True
        if self._store is not None:
            with blaming(self._path):
                self._store.close()
