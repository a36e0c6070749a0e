"""The queues that a call passes before it runs: its siblings' order, its tool's lock, and the two limits.

Trio's own locks will not do. Trio starts tasks in random order, so a call must take its place before its
task runs; nested calls go first; and running code must get its slot back without a wait.
"""

import math
from collections import deque
from dataclasses import dataclass, field

import trio


@dataclass(slots=True, eq=False)
class Limit:
    """Lets in `most` places at once, in order. At a `barrier`, a sequential call's place is let in alone."""

    most: float = math.inf
    barrier: bool = False
    inside: int = 0
    alone: bool = False
    nested: deque["Place"] = field(default_factory=deque)  # these go first: their callers' clocks are running
    top_level: deque["Place"] = field(default_factory=deque)

    def let_in(self, place: "Place") -> bool:
        """Count `place` in, if there is room and nobody waits ahead of it."""
        if self.alone or self.inside >= self.most:
            return False
        if (queue := self.nested or self.top_level) and queue[0] is not place:
            return False
        if self.barrier and place.sequential:
            if self.inside:
                return False
            self.alone = True
        self.inside += 1
        return True

    def serve(self) -> None:
        while queue := self.nested or self.top_level:
            place = queue[0]
            if place.waiting_at is not self:  # it has left
                queue.popleft()
            elif self.let_in(place):
                queue.popleft()
                place.held += 1
                place.advance()
            else:
                return


@dataclass(slots=True, eq=False)
class Place:
    """One call's way through `limits`, of which it holds the first `held`."""

    limits: tuple[Limit, ...] = ()
    before_lock: int = 0
    before_slots: int = 0
    sequential: bool = False
    nested: bool = False
    held: int = 0
    waiting_at: Limit | None = None
    _admitted: trio.Event | None = None

    def enter(self, order: Limit | None, lock: Limit | None, slots: tuple[Limit, ...], nested: bool) -> None:
        first = tuple(filter(None, (order, lock)))
        self.limits, self.before_lock, self.before_slots = first + slots, int(order is not None), len(first)
        self.sequential, self.nested = lock is not None, nested
        self.advance()

    def advance(self) -> None:
        """Take the limits that it lacks, or queue at the first that is full."""
        for limit in self.limits[self.held :]:
            if not limit.let_in(self):
                (limit.nested if self.nested else limit.top_level).append(self)
                self.waiting_at = limit
                return
            self.held += 1
        self._leave_queue()

    def _leave_queue(self) -> None:
        if self._admitted is not None:
            self._admitted.set()
        self.waiting_at = self._admitted = None

    async def wait(self) -> None:
        """Return once it has left the queue."""
        if self.waiting_at is not None:
            if self._admitted is None:
                self._admitted = trio.Event()
            await self._admitted.wait()

    def release(self, keep: int = 0) -> None:
        """Leave the queue, and all but the first `keep` limits."""
        if (waited_at := self.waiting_at) is not None:
            self._leave_queue()
            waited_at.serve()
        while self.held > keep:
            self.held -= 1
            limit = self.limits[self.held]
            limit.inside -= 1
            limit.alone = False
            if limit.nested or limit.top_level:
                limit.serve()

    def push_in(self) -> None:
        """Take the limits that it lacks, full or not."""
        for limit in self.limits[self.held :]:
            limit.inside += 1
        self.held = len(self.limits)
