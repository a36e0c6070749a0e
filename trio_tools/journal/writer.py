"""The thread that owns the connection.

Whatever changes while one commit is on its way to the disk goes into the next, so a busy host pays for one
sync per group and an idle one never waits for a group to fill.
"""

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import trio

from ..scopes import wall_time
from . import questions
from .database import Location
from .errors import BusyError, JournalError, SessionInUseError, blaming, repeatable
from .jobs import Job, own_copy, shielded
from .questions import Listeners
from .rows import CallRow
from .store import Changes, Claim, Row, Store

T = TypeVar("T")
Claiming = Callable[[Store], Claim]
Claims = dict[str, Claim | Exception]
logger = logging.getLogger("trio_tools.journal")

# In real seconds: how long a change that nobody waits for may stay in memory, and one that failed may rest.
_LINGER = 0.05
_RETRY = 0.5
_LISTEN = 0.1  # how often to look for other processes' answers, while any call waits for one


class Writer:
    """Its own thread, so that no limiter that tools have used up can hold back a commit.

    Changes go by their session's id, so that one whose rows cannot be stored holds up no other.
    """

    def __init__(self, location: Location) -> None:
        self._location = location
        self._listeners = Listeners()
        self._store: Store | None = None
        self._thread = threading.Thread(target=self._serve, name="trio_tools journal", daemon=True)
        self._stopped = False
        # Shared by both threads, under the lock.
        self.lock = threading.RLock()
        self._wakeup = threading.Condition(self.lock)
        self._closing = False
        self._jobs: list[Job[Any]] = []
        self._next_commit: Job[dict[str, JournalError]] | None = None
        self._changed: dict[Callable[[], CallRow], str] = {}
        self._added: list[tuple[str, Row]] = []
        self._next_claims: Job[Claims] | None = None
        self._to_claim: dict[str, Claiming] = {}
        self._to_release: list[str] = []
        # The thread's own. They outlast a failed commit, so nothing is lost once there is room again.
        self._unwritten: defaultdict[str, Changes] = defaultdict(Changes)
        self._lost: dict[str, JournalError] = {}  # the sessions that another host took, until they close
        self._next_tending = 0.0

    async def start(self) -> None:
        self._thread.start()
        try:
            await self._enqueue(self._open).wait()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Commit what is left, close the file and end the thread, even if cancelled."""
        with self.lock:
            last_commit = self._enqueue(self._commit_or_raise)
            close = self._enqueue(self._close)
            self._closing = True
        with shielded():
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

    def add(self, session: str, row: Row) -> None:
        with self.lock:
            self._wake_if_idle()
            self._added.append((session, row))

    async def flush(self, session: str) -> None:
        await self.stored(session, self._commit_soon())

    async def stored(self, session: str, commit: Job[dict[str, JournalError]]) -> None:
        errors = await commit.wait()
        if session in errors:
            raise own_copy(errors[session])

    async def claim(self, session: str, claiming: Claiming) -> Claim:
        """Sessions that open at the same moment share a commit."""
        with self.lock:
            if self._next_claims is None or self._closing:
                self._next_claims = self._enqueue(partial(self._claim, self._to_claim, {}))
            self._to_claim[session] = claiming
            job = self._next_claims
        claim = (await job.wait()).pop(session)
        if isinstance(claim, Exception):
            raise own_copy(claim)
        return claim

    async def run(self, work: Callable[[Store], T], after: Collection[str] = ()) -> T:
        """Run `work` in the thread once the earlier changes of those sessions are stored.

        It runs even if this is cancelled.
        """

        def after_commit() -> T:
            self._commit_or_raise(after)
            assert self._store is not None
            with blaming(self._location.name):
                return work(self._store)

        return await self._enqueue(after_commit).wait()

    async def answer(self, id: str, value: str) -> None:
        now = wall_time()

        def store_and_tell(store: Store) -> None:
            questions.answer(store.db, id, value, now)
            self._listeners.tell(id, value)

        await self.run(store_and_tell)

    async def wait_for_answer(self, id: str) -> str:
        token = trio.lowlevel.current_trio_token()
        send, receive = trio.open_memory_channel[str](math.inf)

        def tell(answer: str) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(send.send_nowait, answer)

        with self._listeners.listening(id, tell):
            # This also wakes the thread, which keeps looking for as long as anyone listens.
            try:
                await self.run(lambda store: self._listeners.look_up(store.db, id))
            except JournalError:  # A wait of days must outlast an outage.
                self._listeners.behind = True
            return await receive.receive()

    def release(self, session: str) -> Job[dict[str, JournalError]]:
        """Let other processes open a session, in the same commit as its last changes, however late."""
        with self.lock:
            self._to_claim.pop(session, None)  # Releases come first, so a claim that was cancelled must go.
            self._to_release.append(session)
            return self._commit_soon()

    def _commit_soon(self) -> Job[dict[str, JournalError]]:
        with self.lock:
            if self._next_commit is None or self._closing:
                self._next_commit = self._enqueue(self._commit)
            return self._next_commit

    def _enqueue(self, work: Callable[[], T]) -> Job[T]:
        with self.lock:
            if self._closing:
                raise JournalError(f"the journal {self._location.name} is closed")
            job = Job(work)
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
                job.run(partial(self._tell_busy, jobs))
            if not jobs:
                # The rows are kept, and the next flush reports the error if it lasts.
                with suppress(Exception):
                    self._commit()
            if not self._stopped and time.monotonic() >= self._next_tending:
                self._tend()

    def _tend(self) -> None:
        self._next_tending = time.monotonic() + _LISTEN
        if self._store is not None:
            with suppress(JournalError), blaming(self._location.name):  # It is tried again.
                self._listeners.hear_others(self._store.db)
                self._store.db.tend()

    def _longest_sleep(self) -> float | None:
        if self._listeners:
            return _LISTEN
        if self._unwritten or (self._store is not None and self._store.db.needs_tending):
            return _RETRY
        return None

    def _tell_busy(self, jobs: list[Job[Any]]) -> None:
        with self.lock:
            waiting = jobs + self._jobs
        for job in waiting:
            job.tell_busy()

    def _collect(self) -> list[Job[Any]]:
        with self.lock:
            self._wakeup.wait_for(lambda: self._jobs or self._changed or self._added, self._longest_sleep())
            if self._changed or self._added:
                self._wakeup.wait_for(lambda: self._jobs, _LINGER)
            for snapshot, session in self._changed.items():
                call = snapshot()
                self._unwritten[session].calls[call.number] = call
            for session, row in self._added:
                self._unwritten[session].rows.append(row)
            for session in self._to_release:
                self._unwritten[session].release = True
            jobs = self._jobs
            self._jobs, self._changed, self._added, self._to_claim, self._to_release = [], {}, [], {}, []
            self._next_commit = self._next_claims = None
        return jobs

    def _open(self) -> None:
        with blaming(self._location.name):
            self._store = Store(self._location.open())

    def _claim(self, wanted: dict[str, Claiming], claims: Claims) -> Claims:
        """Each session gets its claim or its own error. A retry goes on with those that have neither."""
        claims.update({session: error for session, error in self._commit().items() if session in wanted})
        rest = [session for session in wanted if session not in claims]
        if len(rest) > 1:
            with suppress(Exception):
                return claims | self._claim_together({session: wanted[session] for session in rest})
        for session in rest:
            try:
                claims.update(self._claim_together({session: wanted[session]}))
            except BusyError:
                raise
            except Exception as error:
                claims[session] = error
        return claims

    def _claim_together(self, wanted: dict[str, Claiming]) -> Claims:
        assert self._store is not None
        with blaming(self._location.name), repeatable(), self._store.db.transaction():
            return {session: claiming(self._store) for session, claiming in wanted.items()}

    def _commit(self) -> dict[str, JournalError]:
        """Store all that can be stored, and return the errors of the sessions that failed."""
        apart = [session for session, changes in self._unwritten.items() if changes.error]
        together = [session for session, changes in self._unwritten.items() if not changes.error]
        if together and not self._write(together) and len(together) > 1:
            apart += together
        for session in apart:
            self._write([session])
        failed = {session: changes.error for session, changes in self._unwritten.items() if changes.error}
        return failed | self._lost

    def _commit_or_raise(self, sessions: Collection[str] | None = None) -> None:
        for failed, error in self._commit().items():
            if sessions is None or failed in sessions:
                raise own_copy(error)

    def _write(self, sessions: list[str]) -> bool:
        assert self._store is not None
        try:
            with blaming(self._location.name), repeatable():
                lost = self._store.write({session: self._unwritten[session] for session in sessions})
        except BusyError:
            raise
        except JournalError as error:
            for session in sessions:
                self._unwritten[session].error = error
            return False
        for session in lost:
            message = f"session {session!r} was taken over by another host, which took this one for dead"
            if self._unwritten[session].calls or self._unwritten[session].rows:
                logger.warning("Records may have been dropped: %s", message)
            self._lost[session] = SessionInUseError(message)
        for session in sessions:
            if self._unwritten.pop(session).release:
                self._lost.pop(session, None)
        return True

    def _close(self) -> None:
        self._stopped = True
        if self._store is not None:
            with blaming(self._location.name):
                self._store.db.close()
