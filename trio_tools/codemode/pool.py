"""Caps the workers in use, and keeps a session's worker between its programs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext

import trio

from ..scopes import Alarms, frozen_time, is_virtual, open_plain_nursery
from .engine import Engine, Worker, WorkerError


class Seat:
    """One session's place in the pool."""

    def __init__(self) -> None:
        self.lost_state: str | None = None
        """Why its kept variables are gone, until the model has been told."""
        self.closed = False


class Pool:
    def __init__(self, engine: Engine, nursery: trio.Nursery, max_workers: int, idle_timeout: float) -> None:
        self.alarms = Alarms()
        """For its programs' limits, which would otherwise cost a task each."""
        nursery.start_soon(self.alarms.run)
        self._engine = engine
        # A hold does nothing on a real clock, but finding that out shows in a small program's time.
        self._hold_clock = frozen_time if is_virtual() else nullcontext
        self._nursery = nursery
        self._idle_timeout = idle_timeout
        self._slots = trio.Semaphore(max_workers)
        self._idle: dict[Seat, tuple[Worker, trio.CancelScope]] = {}  # the longest idle comes first

    async def take(self, seat: Seat) -> Worker:
        """Return the seat's kept worker or a fresh one, which must then go to `keep` or `discard`."""
        if seat in self._idle:
            if (worker := self._claim(seat)).is_alive:
                return worker
            seat.lost_state = "their sandbox was ended from outside"
            await self.discard(worker)
        if self._idle and not self._slots.value:
            self._evict_longest_idle()
        try:
            self._slots.acquire_nowait()
        except trio.WouldBlock:
            await self._slots.acquire()
        try:
            with self._hold_clock():
                return await self._engine.new_worker()
        except BaseException:
            self._slots.release()
            raise

    async def discard(self, worker: Worker) -> None:
        try:
            with self._hold_clock():
                await worker.aclose()
        finally:
            self._slots.release()

    def keep(self, seat: Seat, worker: Worker) -> None:
        scope = trio.CancelScope(deadline=trio.current_time() + self._idle_timeout)
        self._idle[seat] = worker, scope
        self._nursery.start_soon(self._hold, seat, worker, scope)
        if seat.closed:
            scope.cancel()
        elif self._slots.statistics().tasks_waiting:
            self._evict_longest_idle()

    @asynccontextmanager
    async def open_seat(self) -> AsyncIterator[Seat]:
        seat = Seat()
        try:
            yield seat
        finally:
            seat.closed = True
            if seat in self._idle:
                await self.discard(self._claim(seat))

    def _claim(self, seat: Seat) -> Worker:
        worker, scope = self._idle.pop(seat)
        scope.cancel()
        return worker

    def _evict_longest_idle(self) -> None:
        seat = next(iter(self._idle))
        seat.lost_state = "their sandbox was needed for another session"
        self._nursery.start_soon(self.discard, self._claim(seat))

    async def _hold(self, seat: Seat, worker: Worker, scope: trio.CancelScope) -> None:
        try:
            with scope:
                await trio.sleep_forever()
        finally:
            if self._idle.get(seat) == (worker, scope):
                seat.lost_state = f"their sandbox was idle for {self._idle_timeout:g} s"
                await self.discard(self._claim(seat))


@asynccontextmanager
async def open_pool(engine: Engine, max_workers: int, idle_timeout: float) -> AsyncIterator[Pool]:
    """Raise `RuntimeError` if no worker can be had, so that the host learns it before a model does."""
    async with engine, open_plain_nursery() as nursery:
        pool = Pool(engine, nursery, max_workers, idle_timeout)
        try:
            await pool.discard(await pool.take(Seat()))
        except WorkerError as error:
            raise RuntimeError(str(error)) from error.__cause__
        yield pool
        nursery.cancel_scope.cancel()
