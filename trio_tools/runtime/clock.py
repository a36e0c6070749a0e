"""A call's clock, and the pauses that stop it."""

import math

import trio

from .limits import Place
from .stage import Stage


class CallClock:
    """Stops the deadline of a call's stage, and frees the call's slot, while the call only waits.

    A call is *paused* while it waits for a person, or while all of its running nested calls do.
    It is *idle* while it is paused or has nested calls in flight.
    """

    paused = False
    _began: float | None = None
    _stage: Stage | None = None
    _stops_while_idle = False

    # How many of its nested calls are in each condition.
    _in_flight = 0
    _out_of_queue = 0
    _paused_below = 0

    def __init__(self, place: Place) -> None:
        self._place = place
        self._parent: CallClock | None = None
        self._pauses: dict[object, float] = {}  # when each expires

    @property
    def pauses(self) -> int:
        """How many pauses of its own are open."""
        return len(self._pauses)

    def elapsed(self) -> float:
        if self._began is None:
            return 0.0
        # Rounded so that virtual times stay exact whatever the clock read at the start.
        return round(trio.current_time() - self._began, 9)

    def nest_in(self, parent: "CallClock") -> None:
        self._parent = parent
        parent._in_flight += 1
        if parent._in_flight == 1:
            parent._update()

    def start(self) -> None:
        """The call has left the queue."""
        self._began = trio.current_time()
        if self._parent is not None:
            self._parent._out_of_queue += 1
            if self._parent.paused:
                self._parent._update()

    def stop(self) -> None:
        """The call has its result."""
        parent = self._parent
        if parent is None:
            return
        self._parent = None
        parent._in_flight -= 1
        parent._out_of_queue -= 1
        if self.paused:
            parent._paused_below -= 1
        if parent.paused or parent._paused_below or not parent._in_flight:
            parent._update()

    def attach(self, stage: Stage, *, stops_while_idle: bool) -> None:
        self._stage = stage
        self._stops_while_idle = stops_while_idle

    def detach(self) -> None:
        """The stage's pauses end with it, even if its code lingers in one."""
        self._stage = None
        if self._pauses:
            self._pauses.clear()
            self._update()

    def begin_pause(self, pause: object, expires: float) -> None:
        self._pauses[pause] = expires
        self._update()

    def end_pause(self, pause: object) -> None:
        del self._pauses[pause]
        self._update()

    def _update(self) -> None:
        all_nested_are_paused = self._paused_below > 0 and self._paused_below == self._out_of_queue
        paused = bool(self._pauses) or all_nested_are_paused
        idle = paused or self._in_flight > 0
        if self._stage is not None:
            if self._stage.running:
                self._update_deadline(self._stage, paused, idle)
            self._update_slot(self._stage, idle)
        if paused != self.paused:
            self.paused = paused
            if self._parent is not None:
                self._parent._paused_below += 1 if paused else -1
                self._parent._update()

    def _update_deadline(self, stage: Stage, paused: bool, idle: bool) -> None:
        if paused or (idle and self._stops_while_idle):
            stage.deadline.pause(until=min(self._pauses.values(), default=math.inf))
        else:
            stage.deadline.resume()
        stage.set_pending(self, idle)

    def _update_slot(self, stage: Stage, idle: bool) -> None:
        if idle and stage.role == "before":
            self._place.release_lock_and_slots()  # or one approval would hold up every call of the tool
        elif idle:
            self._place.release_slots()
        elif stage.role == "tool":
            self._place.push_in()  # running code cannot be made to queue
