"""Background jobs: process trees that belong to a session."""

from __future__ import annotations

import logging
import math
import sys
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from typing import Any, TypeAlias

import trio
from trio_util import RepeatedEvent

from ..processes import ProcessInfo, ProcessTree, describe_exit, relay_text
from ..results import ToolError
from ..runtime import Session
from ..scopes import open_plain_nursery
from .transcript import OutputFiles, Transcript

if sys.platform == "win32":
    Terminal: TypeAlias = Any  # `open_launcher` refuses first.
else:
    from .terminal import Terminal

OpenTree: TypeAlias = Callable[..., AbstractAsyncContextManager[ProcessTree]]

_log = logging.getLogger("trio_tools")
_FINISHED_KEPT = 64
_COMMAND_SHOWN = 80
# No event tells that a job has begun to wait for input, so we poll.
_FIRST_INTERVAL = 0.01
_LONGEST_INTERVAL = 0.2


class _Search:
    """Looks for a text in output that comes in pieces. Its first `echoes` appearances are our own typing."""

    def __init__(self, text: str, echoes: int) -> None:
        self._text = text
        self._missing = echoes + 1
        self._overlap = ""

    def add(self, output: str) -> None:
        *before, rest = (self._overlap + output).split(self._text)
        self._missing -= len(before)
        self._overlap = rest[-len(self._text) :]

    def is_found(self, unfinished: str) -> bool:
        return (self._overlap + unfinished).count(self._text) >= self._missing


class Job:
    """Runs until the command and all its descendants have exited, so a daemon keeps its job alive."""

    def __init__(self, number: int, command: str, cwd: str, time_limit: float, files: OutputFiles) -> None:
        self.number = number
        self.name = f"Job {number} (`{' '.join(command[:_COMMAND_SHOWN].split())}`)"
        self.cwd = cwd
        self.transcript = Transcript(files, self._search)
        self.terminal: Terminal | None = None
        self.finished = False
        self.returncode: int | None = None
        self.survivors: tuple[ProcessInfo, ...] = ()
        self.stopped = False
        self.timed_out = False
        self._time_limit = time_limit
        self._scope = trio.CancelScope()
        self._changed = RepeatedEvent()
        self._searches: set[_Search] = set()
        self._told_of_prompt = False
        self._prompt_ended_wait = False

    def __str__(self) -> str:
        return f"{self.name} {self._state()}."

    def _state(self) -> str:
        """Only ever asked for in order to tell the model."""
        if self._prompt_ended_wait or (self.terminal is not None and self.terminal.is_waiting()):
            self._prompt_ended_wait = False
            self._told_of_prompt = True
            return "is waiting for input"
        if not self.finished:
            if self.returncode is None:
                return "is running"
            return f"is running: the command {describe_exit(self.returncode)}, but what it started has not"
        if self.timed_out:
            return f"was stopped at its limit of {self._time_limit:g} s"
        return "was stopped" if self.stopped or self.returncode is None else describe_exit(self.returncode)

    def stop(self) -> None:
        self._scope.cancel()

    async def type(self, text: str) -> None:
        if self.terminal is not None:
            await self.terminal.type(text)
        self._told_of_prompt = False

    async def wait(self, until: str | None = None, echoes: int = 0) -> bool:
        """Wait until it ends, waits for input, or its unread output has `until`. True for the last.

        A server may listen for keys as it works, so a prompt that the model knows of ends no wait for a text.
        """
        search = _Search(until, echoes) if until else None
        if search is not None:
            search.add(self.transcript.unread)
            self._searches.add(search)
        try:
            interval = _FIRST_INTERVAL
            while search is None or not search.is_found(self.transcript.unfinished):
                if self.finished:
                    return False
                ignore_prompt = self._scope.cancel_called or (until and self._told_of_prompt)
                with trio.move_on_after(math.inf if self.terminal is None or ignore_prompt else interval):
                    await self._changed.wait()
                    interval = _FIRST_INTERVAL
                    continue
                if self.terminal is not None and self.terminal.is_waiting():
                    self._prompt_ended_wait = True  # A second look could find one of its processes awake.
                    return search is not None and search.is_found(self.transcript.unfinished)
                interval = min(2 * interval, _LONGEST_INTERVAL)
            return True
        finally:
            self._searches.discard(search)

    async def run(self, open_tree: OpenTree, tty: bool, task_status: trio.TaskStatus[None]) -> None:
        try:
            with ExitStack() as exits:
                terminal = Terminal(exits) if tty else None
                async with (
                    open_tree(terminal=terminal.device if terminal else None) as tree,
                    relay_text({terminal.stream if terminal else tree.stdout: self._write}),
                ):
                    self.terminal = terminal
                    task_status.started()
                    await self._watch(tree)
        finally:
            self.transcript.close()
            self.finished = True
            self._changed.set()

    def _write(self, output: str) -> None:
        self.transcript.write(output)
        self._changed.set()

    def _search(self, text: str) -> None:
        for search in self._searches:
            search.add(text)

    async def _watch(self, tree: ProcessTree) -> None:
        try:
            with self._scope, trio.move_on_after(self._time_limit) as limit:
                self.returncode = await tree.wait()
                await tree.wait_empty()
            self.stopped = self._scope.cancelled_caught
            self.timed_out = limit.cancelled_caught
        finally:
            self.terminal = None
            await tree.end()
            self.returncode = tree.returncode
            self.survivors = tree.survivors
            for process in tree.survivors:
                _log.warning("job %d left a process that could not be killed: %s", self.number, process)


class Jobs:
    """One session's jobs."""

    def __init__(self, session: Session, nursery: trio.Nursery, limit: int) -> None:
        self._nursery = nursery
        self._limit = limit
        self._jobs: dict[int, Job] = {}
        self._finished: deque[int] = deque()
        # The root session counts, because a sub-agent's session closes and may be resumed.
        self._last_numbers: dict[str, int] = session.root.state.setdefault(Jobs, {})
        self._id = session.id
        # A call is stored before it starts a job, so no job before a crash had a higher number than this.
        self._earlier_calls = 0 if session.log is None else session.log.earlier_calls
        self._reopened = bool(self._earlier_calls) or self._id in self._last_numbers

    def running(self) -> list[Job]:
        return [job for job in self._jobs.values() if not job.finished]

    def next_number(self) -> int:
        if len(self.running()) >= self._limit:
            raise ToolError(f"{self._limit} jobs are running, which is the limit: stop one.", kind="limit")
        self._last_numbers[self._id] = max(self._last_numbers.get(self._id, 0), self._earlier_calls) + 1
        return self._last_numbers[self._id]

    async def start(self, job: Job, open_tree: OpenTree, tty: bool) -> None:
        """Cancelling either ends the command or comes too late to be raised here."""

        async def run(task_status: trio.TaskStatus[None]) -> None:
            await job.run(open_tree, tty, task_status)
            # Forgotten in the order of ending: a long job's output must outlast short ones begun after it.
            self._finished.append(job.number)
            if len(self._finished) > _FINISHED_KEPT:
                self._jobs.pop(self._finished.popleft(), None)

        self._jobs[job.number] = job
        try:
            await self._nursery.start(run)
        except BaseException:
            job.stop()
            self._jobs.pop(job.number, None)
            raise

    def find(self, number: int | None) -> Job:
        if number not in self._jobs:
            problem = "Say which job." if number is None else f"There is no job {number}."
            raise ToolError(f"{problem}\n{self}", kind="invalid_input")
        return self._jobs[number]

    def __str__(self) -> str:
        listing = "\n".join(map(str, self._jobs.values())) or "This session has no jobs."
        if self._reopened:
            listing += "\nThis session was resumed, and every job from before that has ended."
        return listing


@asynccontextmanager
async def open_jobs(session: Session, limit: int) -> AsyncIterator[Jobs]:
    async with open_plain_nursery() as nursery:
        jobs = Jobs(session, nursery, limit)
        try:
            yield jobs
        finally:
            for job in jobs.running():
                session.note(f"{job.name} was stopped, because the session that started it has closed.")
            nursery.cancel_scope.cancel()
