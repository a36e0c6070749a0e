"""The queues that a call passes before it runs: its siblings' order, its tool's lock, and the two slots.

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
    exclusive: bool = False
    nested: deque["Place"] = field(default_factory=deque)  # these go first: their callers' clocks are running
    top_level: deque["Place"] = field(default_factory=deque)

    def let_in(self, place: "Place") -> bool:
        """Count `place` in, if there is room and nobody waits ahead of it."""
        if self.exclusive or self.inside >= self.most:
            return False
        queue = self.nested or self.top_level
        if queue and queue[0] is not place:
            return False
        if self.barrier and place.sequential:
            if self.inside:
                return False
            self.exclusive = True
        self.inside += 1
        return True

    def serve(self) -> None:
        """Let in those that wait, for as long as there is room."""
        while queue := self.nested or self.top_level:
            place = queue[0]
            if place.waiting_at is not self:  # it has left
                queue.popleft()
            elif self.let_in(place):
                queue.popleft()
                place.pass_limit()
            else:
                return


class Place:
    """One call's way through its limits, in order. It holds the first `_held` of them."""

    sequential = False
    waiting_at: Limit | None = None
    _limits: tuple[Limit, ...] = ()
    _held = 0
    _before_lock = 0
    _before_slots = 0
    _nested = False
    _admitted: trio.Event | None = None

    def enter(self, order: Limit | None, lock: Limit | None, slots: tuple[Limit, ...], nested: bool) -> None:
        if order is not None:
            self._limits += (order,)
        self._before_lock = len(self._limits)
        if lock is not None:
            self._limits += (lock,)
            self.sequential = True
        self._before_slots = len(self._limits)
        self._limits += slots
        self._nested = nested
        self.advance()

    def advance(self) -> None:
        """Take the limits that it lacks, or queue at the first that is full."""
        for limit in self._limits[self._held :]:
            if not limit.let_in(self):
                queue = limit.nested if self._nested else limit.top_level
                queue.append(self)
                self.waiting_at = limit
                return
            self._held += 1
        if self.waiting_at is not None:
            self._leave_queue()

    def pass_limit(self) -> None:
        """The limit at which it waited has let it in."""
        self._held += 1
        self.advance()

    async def wait(self) -> None:
        """Return once it has left the queue."""
        if self.waiting_at is not None:
            if self._admitted is None:
                self._admitted = trio.Event()
            await self._admitted.wait()

    def release_slots(self) -> None:
        self.release(keep=self._before_slots)

    def release_lock_and_slots(self) -> None:
        self.release(keep=self._before_lock)

    def release(self, keep: int = 0) -> None:
        """Leave the queue, and all but the first `keep` limits."""
        waited_at = self.waiting_at
        if waited_at is not None:
            self._leave_queue()
            waited_at.serve()
        while self._held > keep:
            self._held -= 1
            limit = self._limits[self._held]
            limit.inside -= 1
            limit.exclusive = False
            if limit.nested or limit.top_level:
                limit.serve()

    def push_in(self) -> None:
        """Take the limits that it lacks, full or not."""
        for limit in self._limits[self._held :]:
            limit.inside += 1
        self._held = len(self._limits)

    def _leave_queue(self) -> None:
        self.waiting_at = None
        if self._admitted is not None:
            self._admitted.set()
            self._admitted = None
