"""The scope that an interrupt cancels."""

from types import TracebackType
from typing import TYPE_CHECKING

import trio
from trio.lowlevel import enable_ki_protection

from ..results import Result
from . import endings
from .call import Call, RunningCall
from .conclusion import deliver_now
from .gates import Gate
from .job import Job, wait_for_all

if TYPE_CHECKING:
    from .session import Session


def forward_cancel(jobs: list[Job], turn: "Turn | None") -> bool:
    """Cancel what a cancelled task waits for. After an interrupt that task gets results, not `Cancelled`."""
    for job in jobs:
        job.cancel()
    return turn is None or not turn.interrupted


class Turn:
    """The value of `Session.turn()`: a cancel scope that knows the calls made inside it.

    On leaving it, calls still in flight are cancelled. `async with` then waits out their grace, their
    hooks and the journal. Plain `with` cannot wait, so it reports them at once as `still_running`.
    """

    def __init__(self, session: "Session") -> None:
        self.interrupted = False
        self._session = session
        self._scope = trio.CancelScope()
        self._order = Gate(barrier=True)
        self._jobs: list[Job] = []
        self._unattended = 0
        self._waits_on_exit = False

    @property
    def results(self) -> list[Result]:
        """The results so far, in the order in which the calls were made. Complete after any exit."""
        return [job.result for job in self._jobs if job.result is not None]

    @enable_ki_protection
    def start(self, call: Call) -> RunningCall:
        """Begin a call without waiting for it. A turn's started calls are siblings, like a batch."""
        if self._session._turn is not self:
            raise RuntimeError("this turn is not open")
        self._unattended += 1
        job = self._session._begin(call, self._order, self._on_result)
        self._jobs.append(job)
        if self.interrupted:
            job.stop(endings.INTERRUPT)
        return job

    @enable_ki_protection
    async def wait(self) -> list[Result]:
        """`results`, once they are complete. An interrupt during the wait makes it return."""
        if self.interrupted or all(job.result is not None for job in self._jobs):
            await wait_for_all(self._jobs)
            await trio.lowlevel.checkpoint()
        await wait_for_all(self._jobs, lambda: forward_cancel(self._jobs, self))
        return self.results

    def _encloses_this_task(self) -> bool:
        task, nursery = trio.lowlevel.current_task(), None
        while task is not self._task:
            if (nursery := task.parent_nursery) is None:
                return False
            task = nursery.parent_task
        return nursery not in self._outer_nurseries

    def _interrupt(self) -> None:
        self.interrupted = True
        # A plain `with` block is cancelled only once its started calls have unwound: its exit cannot wait.
        if self._waits_on_exit or not self._unattended:
            self._cancel()

    def _on_result(self, result: Result) -> None:
        self._unattended -= 1
        if self.interrupted:
            self._interrupt()

    def _cancel(self) -> None:
        self._scope.cancel("the session was interrupted")

    @enable_ki_protection
    def __enter__(self) -> "Turn":
        self._session._check_open()
        if self._session._turn is not None:
            raise RuntimeError(f"session {self._session.id!r} is already in a turn")
        self._scope.__enter__()
        self._session._turn = self
        self._task = trio.lowlevel.current_task()
        self._outer_nurseries = self._task.child_nurseries
        return self

    @enable_ki_protection
    def __exit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._session._turn = None
        for job in self._jobs:
            if job.result is None:
                deliver_now(job)
        return self._scope.__exit__(exc_type, exc, traceback)

    @enable_ki_protection
    async def __aenter__(self) -> "Turn":
        self._waits_on_exit = True
        return self.__enter__()

    @enable_ki_protection
    async def __aexit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        for job in self._jobs:
            job.stop(endings.CALLER_ENDED)
        try:
            with trio.CancelScope(shield=True):
                await wait_for_all(self._jobs)
                await trio.lowlevel.checkpoint()
        except BaseException as error:  # Ctrl-C
            self.__exit__(type(error), error, error.__traceback__)
            raise
        return self.__exit__(exc_type, exc, traceback)
