"""Work for the writer's thread, and an event loop's way of waiting for it: Trio's, or asyncio's."""

import copy
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import trio
from outcome import Error, Outcome, Value

from ..scopes import frozen_time, real_time
from .database import BUSY_TIMEOUT
from .errors import BusyError, UnconfirmedError, blaming
from .store import Store


@dataclass
class Job:
    work: Callable[[Store], Any]
    session: str | None
    """It does not run unless this session's earlier rows are stored."""
    outcome: Outcome[Any] | None = None
    is_withdrawn: bool = False


Runner = Callable[[Store, list[Job]], None]
"""Gives each job its outcome, or raises `BusyError` to be called again with those that have none."""


def run_nothing(store: Store, jobs: list[Job]) -> None:
    """For those who only wait for a commit."""


def run_each(store: Store, jobs: list[Job]) -> None:
    for job in jobs:
        try:
            with blaming(store.db.name):
                job.outcome = Value(job.work(store))
        except Exception as error:
            if isinstance(error, BusyError) and not isinstance(error, UnconfirmedError):
                raise
            job.outcome = Error(error)


def run_in_one_commit(store: Store, jobs: list[Job]) -> None:
    """For work that does no harm if it is done twice. If any fails, each has a commit of its own."""
    try:
        with blaming(store.db.name), store.db.transaction():
            values = [job.work(store) for job in jobs]
    except BusyError:
        raise
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].outcome = Error(error)
        else:
            for job in jobs:
                run_in_one_commit(store, [job])
    else:
        for job, value in zip(jobs, values, strict=True):
            job.outcome = Value(value)


def current_loop() -> tuple[Callable[[Callable[[], None]], object], Any]:
    """How another thread calls into this event loop, and the loop's class of events."""
    if trio.lowlevel.in_trio_task():
        return trio.lowlevel.current_trio_token().run_sync_soon, trio.Event
    import asyncio  # slow to import, and loaded if it is running

    return asyncio.get_running_loop().call_soon_threadsafe, asyncio.Event


class Batch:
    """The tasks of one event loop that wait for the next commit, and the jobs that follow it.

    They are woken together, since each message to a loop costs more than most jobs.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.jobs: list[Job] = []
        self.is_over = False
        self.errors: Mapping[Any, Exception] = {}
        """Of the sessions whose rows the commit did not store."""
        self._error: Exception | None = None
        self._give_up = time.monotonic() + BUSY_TIMEOUT
        self._call_soon, event = current_loop()
        self._done = event()
        self._done_or_busy = event()

    def run(self, store: Store, errors: Mapping[str, Exception]) -> None:
        self.errors = errors
        due = [job for job in self.jobs if not (job.outcome or job.is_withdrawn or job.session in errors)]
        self.runner(store, due)
        self.end()

    def put_off(self, error: BusyError) -> None:
        if time.monotonic() >= self._give_up:
            self.end(error)
        elif not self._done_or_busy.is_set():
            self._tell(self._done_or_busy.set)

    def end(self, error: Exception | None = None) -> None:
        self._error = error
        self.is_over = True
        self._tell(self._wake)

    def _tell(self, news: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # The loop has ended.
            self._call_soon(news)

    def _wake(self) -> None:
        self._done.set()
        self._done_or_busy.set()

    async def wait_for_disk(self) -> None:
        """Wait until it is over, or only another process holds it up."""
        with frozen_time():
            await self._done_or_busy.wait()

    async def wait(self) -> None:
        await self.wait_for_disk()
        if not self._done.is_set():
            with real_time():  # or, under a MockClock, no deadline would fall while the database was busy
                await self._done.wait()

    def check(self, session: str | None = None) -> None:
        """Raise if the batch failed, or that session's rows were not stored."""
        error = self.errors.get(session, self._error)
        if error is not None:
            raise copy.copy(error) from error.__cause__  # Each task needs a traceback of its own.
