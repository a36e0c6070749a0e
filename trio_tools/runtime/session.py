"""One conversation: how its calls are submitted, and the scopes that an interrupt cancels."""

import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from ..results import ParkedCall, Result, SessionLog
from ..tools import Arguments, Call, Tool, host
from . import parking
from .call import LiveCall
from .cause import Cause, by_closing, by_user
from .dispatch import dispatch, review_recovered
from .policy import Policy
from .stage import Stage
from .state import ParkedCalls, RuntimeState, SessionState
from .submit import Origin, submit
from .turn import Batch, Turn, Turns, results_of, wait_for_all

_LONGEST_STRETCH = 0.02  # real seconds of validating a batch, after which other tasks get a turn


class Session(trio.abc.AsyncResource):
    """Made by `Runtime.open_session`. Whatever a model gets wrong comes back as a `Result`, never raised."""

    def __init__(self, origin: Origin, parent: "Session | None") -> None:
        shared = origin.session
        self.id = shared.id
        self.agent = shared.agent
        self.timeouts = shared.runtime.timeouts
        self.text_limit = shared.runtime.text_limit
        self.log: SessionLog | None = shared.log
        """Its record in the runtime's journal."""
        self.state: dict[Any, Any] = shared.parked.session_state
        """For toolsets and loops to keep what belongs to this session."""
        self.parent = parent
        """The session of the call that opened this one."""
        self.depth: int = 0 if parent is None else parent.depth + 1
        self._shared = shared
        self._origin = origin
        self._exits = AsyncExitStack()
        self._turns = Turns(origin)
        self._calls: dict[LiveCall, None] = {}  # those in flight that have no batch
        self._cancellations = 0  # by `interrupt` or by closing
        # Calls that waited and will not go on, until `resume` has told of them.
        self._refused: list[Result] = []
        self._withdrawn: list[LiveCall] = []
        self._done = trio.Event()
        shared.make_context = partial(shared.runtime.context_type, self)

    @property
    def root(self) -> "Session":
        """The topmost session above it, or itself if it has no parent."""
        return self if self.parent is None else self.parent.root

    @property
    def tools(self) -> Sequence[Tool]:
        """What its model is offered."""
        return self._shared.policy.tools.offered

    @enable_ki_protection
    async def call(
        self, name: str, arguments: Arguments = None, *, timeout: float | None = None, id: str | None = None
    ) -> Result:
        """Run one tool, with a mapping or the model's JSON text as its arguments.

        On `interrupt()` it returns an `interrupted` result. On any other cancellation it tears the call
        down, waiting no longer than the grace, and then raises `Cancelled`.
        """
        await checkpoint_if_cancelled()
        self._shared.check_open()
        cancellations = self._cancellations
        call = submit(self._origin, None, id, name, arguments, timeout, registry=self._calls)
        self._turns.note(call)
        try:
            result = call.result or await dispatch(call)
        finally:
            self._calls.pop(call, None)
        cancelled_by_session = self._cancellations > cancellations
        if call.cause is not None and not cancelled_by_session:
            await checkpoint_if_cancelled()  # raises the `Cancelled` that `dispatch` caught
        elif not call.started:
            await cancel_shielded_checkpoint()  # a refused call has not let other tasks run
        return result

    @enable_ki_protection
    async def run(self, calls: Iterable[Call]) -> list[Result]:
        """Run a batch concurrently, with results in the order of `calls`. Cancellation is as for `call`."""
        requests = list(calls)
        if not all(isinstance(request, Call) for request in requests):
            raise TypeError("run() takes Call objects")
        await checkpoint_if_cancelled()
        self._shared.check_open()
        return await self._run_batch(requests)

    @enable_ki_protection
    async def resume(self, id: str | None = None) -> list[Result]:
        """Go on with the parked calls, or the one with this `id`, as a batch. Results may be `waiting` again.

        First come the results of calls that waited and cannot go on, after a crash or an interrupt.
        Cancellation is as for `call`.
        """
        await checkpoint_if_cancelled()
        self._shared.check_open()
        withdrawn = dict.fromkeys(call for call in self._withdrawn if id in (None, call.id))
        await wait_for_all(withdrawn)
        resumed = await self._run_batch(self._shared.parked.take(id))
        ended = [result for result in self._refused if id in (None, result.id)] + results_of(withdrawn)
        self._refused = [result for result in self._refused if id not in (None, result.id)]
        self._withdrawn = [call for call in self._withdrawn if call not in withdrawn]
        return ended + resumed

    @property
    def parked(self) -> Sequence[Call]:
        """The calls that `resume` would go on with."""
        return [parking.as_request(each) for each in self._shared.parked.peek()]

    @enable_ki_protection
    def withdraw(self, id: str | None = None) -> None:
        """Interrupt the parked calls, or the one with this `id`. `resume` gives their results."""
        self._shared.check_open()
        for call in self._in_flight():
            if id in (None, call.id) and parking.is_parked(call):  # and is still on its way there
                call.on_parked = partial(self._withdraw, call.id)
        self._withdraw(id)

    def _withdraw(self, id: str | None) -> None:
        # They are resumed in a batch that is already cancelled, so that each gets a result as usual.
        batch = Batch(self._origin, self._shared.runtime.tasks)
        batch.set_cause(by_user())
        for parked in self._shared.parked.take(id):
            self._withdrawn.append(batch.start(parked))

    def turn(self) -> "Turn":
        """The scope that `interrupt` cancels, for `with` or `async with`. One at a time."""
        return Turn(self._turns)

    @enable_ki_protection
    def interrupt(self) -> None:
        """Cancel the turn, and every call in flight or parked. It is not remembered if there are none.

        Call it from any task or any thread.
        """
        token = self._shared.runtime.token
        if not (trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token):
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(self.interrupt)
        elif not self._shared.closed:
            self._cancel_all(by_user())
            self.withdraw()

    def take_late_results(self) -> list[Result]:
        """How the tools that lingered have ended since this was last asked. Tell the model of them."""
        late = self._shared.late_results
        return [late.popleft() for _ in range(len(late))]

    async def wait_tools_changed(self) -> None:
        """Return when `tools` next changes."""
        changed = trio.Event()
        with self._shared.policy.tools.watch(changed.set):
            await changed.wait()

    def note(self, text: str) -> None:
        """Add a line to the result of the call that opened this session, if a call did."""
        if self._origin.parent is not None:
            self._shared.make_context(self._origin.parent, self._origin.caller).note(text)

    @enable_ki_protection
    async def aclose(self) -> None:
        """Park the calls that only wait for answers, and interrupt the rest. Then close what it owns.

        It waits for the calls' results, even if cancelled, and for nothing that lingers.
        """
        if self._shared.closed:
            with trio.CancelScope(shield=True):
                await self._done.wait()
        else:
            await self._close()
        await trio.lowlevel.checkpoint()

    async def _close(self) -> None:
        shared = self._shared
        shared.closed = True
        try:
            async with self._exits:
                for call in self._in_flight():
                    parking.park_if_waiting(call)
                self._cancel_all(by_closing())
                with trio.CancelScope(shield=True):
                    while in_flight := self._in_flight():  # a long batch may still be adding some
                        await wait_for_all(in_flight)
                if shared.log is None and self.parent is None:
                    shared.runtime.keep_parked(shared.id, shared.parked)
        finally:
            del shared.runtime.sessions[self]
            if self.parent is None and not shared.has_lingered:
                del shared.make_context  # a cycle, which would leave the conversation to the collector
            self._done.set()

    async def _run_batch(self, requests: Iterable[Call | ParkedCall]) -> list[Result]:
        calls = []
        async with self._turns.open_batch() as batch:
            give_way_at = time.perf_counter() + _LONGEST_STRETCH
            for request in requests:
                calls.append(batch.start(request))
                self._turns.note(calls[-1])
                if isinstance(request, ParkedCall):
                    continue  # closing would interrupt the rest, and not park them
                if batch.siblings.cause is None and time.perf_counter() > give_way_at:
                    await cancel_shielded_checkpoint()
                    give_way_at = time.perf_counter() + _LONGEST_STRETCH
        was_interrupted = batch.siblings.cause is not None
        if not was_interrupted and any(call.cause for call in calls):
            await checkpoint_if_cancelled()
        return results_of(calls)

    def _cancel_all(self, cause: Cause) -> None:
        self._cancellations += 1
        self._turns.set_cause(cause)  # first, since a batch's scope may enclose other batches and calls
        for call in self._calls:
            call.cancel(cause)
        self._turns.cancel(cause)

    def _in_flight(self) -> list[LiveCall]:
        """The calls that were made through this session's own methods, and have no result yet."""
        calls = (*self._calls, *self._turns.in_flight(), *self._withdrawn)
        return [call for call in calls if call.result is None]


async def start_session(
    runtime: RuntimeState,
    inherited: Policy,
    id: str | None,
    options: Mapping[str, Any],
    parent: Session | None = None,
    opener: LiveCall | None = None,
    caller: Stage | None = None,
) -> Session:
    """For a child session, `opener` is the call that opens it and `caller` that call's stage."""
    await trio.lowlevel.checkpoint()
    if not isinstance(id, str | None):
        raise TypeError(f"a session's id must be a string, not {id!r}")
    id = id or uuid.uuid4().hex
    agent = options.get("agent")
    runtime.check_open()
    async with AsyncExitStack() as exits:
        log = None
        if runtime.journal is not None:
            opening = runtime.journal.open_session(
                id,
                agent=agent,
                parent_id=None if parent is None else parent.id,
                parent_key=None if opener is None else opener.key,
                text_limit=runtime.text_limit,
            )
            log = await host(runtime.nursery, opening, exits)
        own_tools = None
        if options.get("tools"):
            own_tools = await runtime.open_toolsets(options["tools"], exits)
        policy = inherited.extend(own_tools, options, child=parent is not None)
        parked = _find_parked(runtime, id, log, opener)
        shared = SessionState(runtime, id, agent, policy, log, options.get("wait", True), parked)
        session = Session(Origin(shared, opener, caller), parent)
        exits.push_async_callback(shared.resources.aclose)
        if log is not None:
            if policy.after:
                await log.review_recovered(partial(review_recovered, shared))
            session._refused = list(log.refused)
        runtime.check_open()
        runtime.sessions[session] = None
        session._exits = exits.pop_all()
    return session


def _find_parked(
    runtime: RuntimeState, id: str, log: SessionLog | None, opener: LiveCall | None
) -> ParkedCalls:
    if log is not None:
        return ParkedCalls(log.parked)
    if opener is None:
        return runtime.parked.pop(id, None) or ParkedCalls()
    return ParkedCalls([each for each in opener.nested.unresumed.values() if each.state["session"] == id])
