"""Queues that a call passes before it runs: its siblings' order, its tool's lock, and the two limits."""

import math
from collections import deque
from typing import TYPE_CHECKING

from ..scopes import check_count

if TYPE_CHECKING:
    from .job import Job


class Gate:
    """Lets in `limit` jobs at once, in order. At a `barrier`, a sequential job is let in alone."""

    __slots__ = ("_alone", "_barrier", "_limit", "_nested", "_top_level", "inside")

    def __init__(self, limit: float = math.inf, *, barrier: bool = False) -> None:
        self.inside = 0
        self._limit = limit
        self._barrier = barrier
        self._alone = False
        # Nested jobs go first: their callers' clocks are already running.
        self._nested: deque[Job] = deque()
        self._top_level: deque[Job] = deque()

    def take(self, job: "Job") -> bool:
        """Let `job` in, if there is room and nobody waits ahead of it."""
        if self._alone or self.inside >= self._limit:
            return False
        if (queue := self._nested or self._top_level) and queue[0] is not job:
            return False
        if self._barrier and job.sequential:
            if self.inside:
                return False
            self._alone = True
        self.inside += 1
        return True

    def queue(self, job: "Job") -> None:
        """Have `job` wait. It is told its turn through `Job.admit`."""
        (self._top_level if job.parent is None else self._nested).append(job)
        job.waiting_at = self

    def leave(self) -> None:
        self.inside -= 1
        self._alone = False
        if self._nested or self._top_level:
            self._serve()

    def withdraw(self, job: "Job") -> None:
        job.waiting_at = None
        self._serve()

    def _serve(self) -> None:
        while queue := self._nested or self._top_level:
            job = queue[0]
            if job.waiting_at is not self:
                queue.popleft()
            elif self.take(job):
                queue.popleft().admit()
            else:
                return


def check_limit(limit: float) -> float:
    return limit if limit == math.inf else check_count("max_concurrency", limit, 1)
