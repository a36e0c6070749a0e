"""The scopes that an interrupt cancels: a session's turn, and its batches of calls."""

from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from ..results import ParkedCall, Result
from ..scopes import never_stalls, open_plain_nursery
from ..tools import Call, RunningCall
from . import parking
from .call import LiveCall, Siblings
from .cause import Cause, caller_ended
from .dispatch import dispatch_soon
from .submit import Origin, submit


class Batch:
    """Sibling calls, and the nursery in which they are dispatched."""

    def __init__(self, origin: Origin, nursery: trio.Nursery) -> None:
        self._origin = origin
        self.nursery = nursery
        self.siblings = Siblings()

    def start(self, request: Call | ParkedCall) -> LiveCall:
        resumed = None
        if isinstance(request, ParkedCall):
            resumed = request
            request = parking.as_request(resumed)
        call = submit(
            self._origin,
            self.siblings,
            request.id,
            request.name,
            request.arguments,
            request.timeout,
            request.error,
            resumed,
        )
        if call.result is None:
            dispatch_soon(self.nursery, call)
        return call

    def set_cause(self, cause: Cause) -> None:
        if self.siblings.cause is None:
            self.siblings.cause = cause


class Turns:
    """The open turn and the open batches of one session."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.current: Turn | None = None
        self._batches: list[Batch] = []

    @asynccontextmanager
    @enable_ki_protection
    async def open_batch(self) -> AsyncIterator[Batch]:
        with ExitStack() as exits:
            async with open_plain_nursery() as nursery:
                batch = Batch(self.origin, nursery)
                self._batches.append(batch)
                exits.callback(self._batches.remove, batch)  # only once its calls have ended
                yield batch

    def note(self, call: LiveCall) -> None:
        """Add `call` to the turn's results, if this task is inside the turn."""
        if self.current is not None and self.current._encloses_this_task():
            self.current._calls.append(call)

    def in_flight(self) -> list[LiveCall]:
        return [call for batch in self._batches for call in batch.siblings.in_flight]

    def set_cause(self, cause: Cause) -> None:
        for batch in self._batches:
            batch.set_cause(cause)

    def cancel(self, cause: Cause) -> None:
        for batch in self._batches:
            batch.nursery.cancel_scope.cancel(cause.kind)
        if self.current is not None:
            self.current.interrupted = True
            self.current._scope.cancel("the session was interrupted")


class Turn:
    """The value of `Session.turn()`: a cancel scope that knows the calls made inside it.

    With `async with` it is also a nursery for `start`. Leaving it cancels the started calls that are still
    in flight, and waits out their grace.
    """

    def __init__(self, turns: Turns) -> None:
        self.interrupted = False
        """Whether `Session.interrupt` has cancelled it."""
        self._turns = turns
        self._session = turns.origin.session
        self._scope = trio.CancelScope()
        self._calls: list[LiveCall] = []
        self._batch: Batch | None = None
        self._task: trio.lowlevel.Task | None = None
        self._outer_nurseries: list[trio.Nursery] = []

    @property
    def results(self) -> list[Result]:
        """The results so far, in the order in which the calls were made. Complete after any exit."""
        return results_of(self._calls)

    @enable_ki_protection
    def start(self, call: Call) -> RunningCall:
        """Begin a call without waiting for it. A turn's started calls are siblings, like a batch."""
        if self._batch is None:
            raise RuntimeError("turn.start() needs an open `async with session.turn()` block")
        self._session.check_open()
        started = self._batch.start(call)
        self._calls.append(started)
        return started

    @enable_ki_protection
    async def wait(self) -> list[Result]:
        """`results`, once they are complete. An interrupt during the wait makes it return."""
        interrupted_earlier = self.interrupted
        try:
            await wait_for_all(self._calls)
            await trio.lowlevel.checkpoint()
        except (trio.Cancelled, KeyboardInterrupt) as error:
            for call in self._calls:
                call.lose_caller()
            with trio.CancelScope(shield=True):
                await wait_for_all(self._calls)
            interrupted_now = self.interrupted and not interrupted_earlier
            if isinstance(error, KeyboardInterrupt) or not interrupted_now:
                raise
        return self.results

    def _encloses_this_task(self) -> bool:
        task = trio.lowlevel.current_task()
        nursery = None
        while task is not self._task:
            nursery = task.parent_nursery
            if nursery is None:
                return False
            task = nursery.parent_task
        # A nursery that the turn's task had opened earlier is outside it, and so are that nursery's tasks.
        return nursery not in self._outer_nurseries

    @enable_ki_protection
    def __enter__(self) -> "Turn":
        self._session.check_open()
        if self._turns.current is not None:
            raise RuntimeError(f"session {self._session.id!r} is already in a turn")
        self._scope.__enter__()
        self._turns.current = self
        self._task = trio.lowlevel.current_task()
        self._outer_nurseries = list(self._task.child_nurseries)
        return self

    @enable_ki_protection
    def __exit__(self, *exc_info: Any) -> bool:
        self._turns.current = None
        return self._scope.__exit__(*exc_info)

    @asynccontextmanager
    @enable_ki_protection
    async def _with_nursery(self) -> AsyncIterator["Turn"]:
        with self:
            async with self._turns.open_batch() as batch:
                self._batch = batch
                try:
                    yield self
                finally:
                    self._batch = None
                    batch.set_cause(caller_ended())
                    batch.nursery.cancel_scope.cancel()

    @enable_ki_protection
    async def __aenter__(self) -> "Turn":
        self._manager = self._with_nursery()
        return await self._manager.__aenter__()

    @enable_ki_protection
    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._manager.__aexit__(*exc_info)


def results_of(calls: Iterable[LiveCall]) -> list[Result]:
    return [call.result for call in calls if call.result is not None]


@never_stalls
async def wait_for_all(calls: Iterable[LiveCall]) -> None:
    for call in calls:
        await call.wait_for_result()
