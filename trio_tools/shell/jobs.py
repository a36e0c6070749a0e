"""Background jobs: process trees that belong to a session."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import trio

from ..processes import ProcessInfo, ProcessTree, describe_exit, feed, relay_text
from ..results import OutputBuffer, ToolError
from ..scopes import open_plain_nursery
from .outcome import KEPT_OUTPUT

_log = logging.getLogger("trio_tools")
_FINISHED_KEPT = 64
_COMMAND_SHOWN = 80


class Job:
    """Runs until the command and all its descendants have exited, so a daemon keeps its job alive."""

    def __init__(self, number: int, command: str, time_limit: float) -> None:
        self.number = number
        self.finished = trio.Event()
        self.returncode: int | None = None
        self.survivors: tuple[ProcessInfo, ...] = ()
        self.stopped = False
        self.timed_out = False
        self._title = " ".join(command[:_COMMAND_SHOWN].split())
        self._time_limit = time_limit
        self._unread = OutputBuffer(KEPT_OUTPUT)
        self._scope = trio.CancelScope()

    def __str__(self) -> str:
        return f"Job {self.number} (`{self._title}`) {self._state()}."

    def _state(self) -> str:
        if not self.finished.is_set():
            if self.returncode is None:
                return "is running"
            return f"is running: the command {describe_exit(self.returncode)}, but what it started has not"
        if self.timed_out:
            return f"was stopped at its limit of {self._time_limit:g} s"
        return "was stopped" if self.stopped or self.returncode is None else describe_exit(self.returncode)

    def take_output(self) -> str:
        unread, self._unread = self._unread, OutputBuffer(KEPT_OUTPUT)
        return unread.getvalue()

    def stop(self) -> None:
        self._scope.cancel()

    async def run(
        self,
        manager: AbstractAsyncContextManager[ProcessTree],
        stdin: bytes | None,
        task_status: trio.TaskStatus[None],
    ) -> None:
        try:
            async with manager as tree, relay_text({tree.stdout: self._write}) as nursery:
                task_status.started()
                if stdin is not None:
                    nursery.start_soon(feed, tree.stdin, stdin)
                await self._watch(tree)
        finally:
            self.finished.set()

    def _write(self, text: str) -> None:
        self._unread.write(text)

    async def _watch(self, tree: ProcessTree) -> None:
        try:
            with self._scope, trio.move_on_after(self._time_limit) as limit:
                self.returncode = await tree.wait()
                await tree.wait_empty()
            self.stopped, self.timed_out = self._scope.cancelled_caught, limit.cancelled_caught
        finally:
            await tree.end()
            self.returncode, self.survivors = tree.returncode, tree.survivors
            for process in tree.survivors:
                _log.warning("job %d left a process that could not be killed: %s", self.number, process)


class Jobs:
    """One session's jobs."""

    def __init__(self, nursery: trio.Nursery, limit: int) -> None:
        self._nursery = nursery
        self._limit = limit
        self._jobs: dict[int, Job] = {}
        self._finished: deque[int] = deque()
        self._last_number = 0

    async def start(
        self,
        command: str,
        manager: AbstractAsyncContextManager[ProcessTree],
        stdin: bytes | None,
        time_limit: float,
    ) -> Job:
        """Cancelling either ends the command or comes too late to be raised here."""
        if sum(not job.finished.is_set() for job in self._jobs.values()) >= self._limit:
            raise ToolError(f"{self._limit} jobs are running, which is the limit: stop one.", kind="limit")
        self._last_number += 1
        job = self._jobs[self._last_number] = Job(self._last_number, command, time_limit)
        try:
            await self._nursery.start(self._run, job, manager, stdin)
        except BaseException:
            job.stop()
            self._jobs.pop(job.number, None)
            raise
        return job

    async def _run(
        self,
        job: Job,
        manager: AbstractAsyncContextManager[ProcessTree],
        stdin: bytes | None,
        task_status: trio.TaskStatus[None],
    ) -> None:
        await job.run(manager, stdin, task_status)
        # Forgotten in the order of ending: a long job's output must outlast the short ones begun after it.
        self._finished.append(job.number)
        if len(self._finished) > _FINISHED_KEPT:
            self._jobs.pop(self._finished.popleft(), None)

    def find(self, number: int | None) -> Job:
        if number not in self._jobs:
            problem = "Say which job." if number is None else f"There is no job {number}."
            raise ToolError(f"{problem}\n{self}", kind="invalid_input")
        return self._jobs[number]

    def __str__(self) -> str:
        return "\n".join(map(str, self._jobs.values())) or "This session has no jobs."


@asynccontextmanager
async def open_jobs(limit: int) -> AsyncIterator[Jobs]:
    async with open_plain_nursery() as nursery:
        yield Jobs(nursery, limit)
        nursery.cancel_scope.cancel()
