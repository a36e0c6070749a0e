"""The thread that owns the connection.

Whatever changes while one commit is on its way to the disk goes into the next, so a busy host pays for one
sync per group and an idle one never waits for a group to fill.
"""

import math
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import closing, nullcontext, suppress
from typing import TypeVar, cast

import trio

from ..scopes import wall_time
from . import questions
from .database import BUSY_TIMEOUT, Database, Location
from .errors import BusyError, JournalError, blaming
from .jobs import Batch, Job, Runner, current_loop, run_each, run_in_one_commit, run_nothing
from .rows import CallInFlight, Row
from .store import Claim, Store

T = TypeVar("T")

# In real seconds.
_LINGER = 0.05  # how long a change that nobody waits for may stay in memory
_RETRY = 0.5  # how long one that failed may rest, or `_RETRY_SOON` if somebody waits for it
_RETRY_SOON = 0.01
_LISTEN = 0.1  # how often to look for other processes' answers, while any call waits for one


class Writer:
    """Its own thread, so that no limiter that tools have used up can hold back a commit."""

    def __init__(self, location: Location) -> None:
        self.in_flight: dict[int, CallInFlight] = {}
        """By their keys. Of all sessions, since a call's parent may be in another."""
        self._location = location
        self._listeners = questions.Listeners()
        self._thread = threading.Thread(target=self._serve, name="trio_tools journal", daemon=True)
        self._lifetime = Batch(run_nothing)  # It ends with the thread.
        # Shared by both threads, under the lock.
        self.lock = threading.RLock()
        self._wakeup = threading.Condition(self.lock)
        self._closing = False
        self._batches: dict[Hashable, Batch] = {}
        self._changed: dict[CallInFlight, None] = {}  # in order, so that a parent is stored first
        self._added: list[tuple[str, Row]] = []
        # The thread's own.
        self._taken: list[Batch] = []
        self._next_tending = 0.0

    async def start(self) -> None:
        opening = self.next_batch()
        self._thread.start()
        try:
            await opening.wait()
            opening.check()
        except BaseException:
            with suppress(JournalError):
                await self.stop()
            raise

    async def stop(self) -> None:
        """Commit what is left, close the database and end the thread, even if cancelled.

        On asyncio a cancellation ends the wait, and the thread finishes by itself.
        """
        with self.lock:
            last = self._lifetime if self._closing else self.next_batch()
            self._closing = True
        with trio.CancelScope(shield=True) if trio.lowlevel.in_trio_task() else nullcontext():
            await last.wait()
            await self._lifetime.wait()
        self._thread.join()
        self._lifetime.check()
        last.check(min(last.errors, default=None))

    def change_call(self, call: CallInFlight) -> None:
        """Store the call as it stands at the next commit. The caller holds `lock`."""
        self._wake_if_idle()
        self._changed[call] = None

    def note_child(self, key: int, session: str) -> None:
        """The call with this key has opened a child session."""
        call = self.in_flight.get(key)
        if call is not None and session not in call.sessions:
            with self.lock:
                call.sessions += (session,)
                self.change_call(call)

    def add(self, session: str, row: Row) -> None:
        with self.lock:
            self._wake_if_idle()
            self._added.append((session, row))

    def next_batch(self, runner: Runner = run_nothing) -> Batch:
        """It follows the commit of all that has been added so far."""
        key = runner, current_loop()
        with self.lock:
            if self._closing:
                raise JournalError(f"the journal {self._location.name} is closed")
            if key not in self._batches:
                self._batches[key] = Batch(runner)
                self._wakeup.notify()
            return self._batches[key]

    async def run(self, work: Callable[[Store], T], after: str | None = None) -> T:
        """Run `work` in the thread, even if this is cancelled, once the session `after` is stored."""
        return cast(T, await self._submit(Job(work, after), run_each))

    async def claim(self, session: str, work: Callable[[Store], Claim]) -> Claim:
        """Sessions that open at the same moment share a commit."""
        job = Job(work, session)
        try:
            return cast(Claim, await self._submit(job, run_in_one_commit))
        finally:
            job.is_withdrawn = True  # or, if this was cancelled, it could run after the session's release

    async def answer(self, id: str, value: str) -> None:
        now = wall_time()

        def store_and_tell(store: Store) -> None:
            questions.answer(store.db, id, value, now)
            self._listeners.tell(id, value)

        await self.run(store_and_tell)

    async def wait_for_answer(self, id: str) -> str:
        await trio.lowlevel.checkpoint_if_cancelled()  # as a call that is being parked is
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

    async def _submit(self, job: Job, runner: Runner) -> object:
        with self.lock:
            batch = self.next_batch(runner)
            batch.jobs.append(job)
        await batch.wait()
        if job.outcome is None:
            batch.check(job.session)
        assert job.outcome is not None
        return job.outcome.unwrap()

    def _wake_if_idle(self) -> None:
        if not (self._changed or self._added):
            self._wakeup.notify()

    def _serve(self) -> None:
        try:
            with blaming(self._location.name), closing(self._open()) as db:
                store = Store(db)
                while not self._closing or self._batches or self._taken:
                    self._collect(store)
                    self._commit_and_run(store)
                    self._tend(db)
        except Exception as error:
            with self.lock:
                self._closing = True
            for batch in [*self._taken, *self._batches.values(), self._lifetime]:
                batch.end(error)
        else:
            self._lifetime.end()

    def _open(self) -> Database:
        """A service's workers all create the file at once, and SQLite does not wait for every lock."""
        give_up = time.monotonic() + BUSY_TIMEOUT
        while True:
            try:
                with blaming(self._location.name):
                    return self._location.open()
            except BusyError:
                if time.monotonic() >= give_up:
                    raise
                time.sleep(_RETRY_SOON)

    def _commit_and_run(self, store: Store) -> None:
        """A batch that finds the database busy is kept for the next turn, and holds up no commit.

        Later jobs wait for it, or an opening could overtake a deletion whose caller was cancelled.
        """
        try:
            errors = store.commit()
        except BusyError as error:
            for batch in self._taken:
                batch.put_off(error)
        else:
            busy = None
            for batch in self._taken:
                if busy and batch.jobs:
                    batch.put_off(busy)
                    continue
                try:
                    batch.run(store, errors)
                except BusyError as error:
                    batch.put_off(error)
                    busy = None if batch.is_over else error
        self._taken = [batch for batch in self._taken if not batch.is_over]

    def _tend(self, db: Database) -> None:
        if not self._closing and time.monotonic() >= self._next_tending:
            self._next_tending = time.monotonic() + _LISTEN
            with suppress(JournalError), blaming(db.name):  # It is tried again.
                self._listeners.hear_others(db)
                db.tend()

    def _collect(self, store: Store) -> None:
        """Wait until there is something to do, and take it from the event loops."""
        with self.lock:
            self._wakeup.wait_for(lambda: self._batches or self._changed or self._added, self._rest(store))
            if self._changed or self._added:
                self._wakeup.wait_for(lambda: self._batches, _LINGER)
            for call in self._changed:
                store.add(call.session_id, call.snapshot())
            for session, row in self._added:
                store.add(session, row)
            # Openings go last, or one could overtake a deletion by joining an earlier opening's batch.
            self._taken += sorted(self._batches.values(), key=lambda batch: batch.runner is run_in_one_commit)
            self._changed.clear()
            self._added.clear()
            self._batches.clear()

    def _rest(self, store: Store) -> float | None:
        if self._taken:
            return _RETRY_SOON
        if self._listeners:
            return _LISTEN
        if store.unwritten or store.db.needs_tending:
            return _RETRY
        return None
