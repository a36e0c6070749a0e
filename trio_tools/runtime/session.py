"""One conversation: how its calls are submitted, and the scopes that an interrupt cancels."""

import time
import uuid
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from ..results import Draft, ErrorInfo, Reply, Result, SessionLog, Status, failure
from ..scopes import never_stalls, open_plain_nursery
from ..settings import check_call_timeout
from ..tools import Arguments, Call, InvalidArguments, Policy, RunningCall, Tool, host
from .call import LiveCall, Siblings
from .dispatch import dispatch, dispatch_soon, review
from .report import cancelled, report
from .stage import Stage, caller_ended, interruption
from .state import RuntimeState, SessionState

_MAX_DEPTH = 64
_LONGEST_STRETCH = 0.02  # real seconds of validating a batch, after which other tasks get a turn


class Session(trio.abc.AsyncResource):
    """Made by `Runtime.open_session`. Whatever a model gets wrong comes back as a `Result`, never raised."""

    def __init__(
        self, shared: SessionState, parent: "Session | None", opener: LiveCall | None, caller: Stage | None
    ) -> None:
        self.id, self.agent = shared.id, shared.agent
        self.timeouts, self.text_limit = shared.runtime.timeouts, shared.runtime.text_limit
        self.log: SessionLog | None = shared.log
        """Its record in the runtime's journal."""
        self.state: dict[Any, Any] = {}
        """For toolsets and loops to keep what belongs to this session."""
        self.parent = parent
        """The session of the call that opened this one."""
        self.depth: int = 0 if parent is None else parent.depth + 1
        self._shared, self._opener, self._caller = shared, opener, caller
        self._exits = AsyncExitStack()
        self._turn: Turn | None = None
        # What an interrupt cancels: the scope of each batch, and the wait of each call that has no batch.
        self._batches: dict[Siblings, trio.Nursery] = {}
        self._calls: dict[LiveCall, None] = {}
        self._interrupts = 0
        self._done = trio.Event()
        shared.make_context = partial(shared.runtime.context_type, self)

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
        self._check_open()
        interrupts = self._interrupts
        call = self._submit(id, name, arguments, timeout, self._opener, self._caller, None)
        if self._turn is not None and self._turn._encloses_this_task():
            self._turn._calls.append(call)
        try:
            result = call.result or await dispatch(call)
        finally:
            self._calls.pop(call, None)
        if call.cause is not None and self._interrupts == interrupts:
            await checkpoint_if_cancelled()
        elif not call.started:
            await cancel_shielded_checkpoint()
        return result

    @enable_ki_protection
    async def run(self, calls: Iterable[Call]) -> list[Result]:
        """Run a batch concurrently, with results in the order of `calls`. Cancellation is as for `call`."""
        requests = list(calls)
        if not all(isinstance(request, Call) for request in requests):
            raise TypeError("run() takes Call objects")
        await checkpoint_if_cancelled()
        self._check_open()
        turn = self._turn if self._turn is not None and self._turn._encloses_this_task() else None
        started = []
        async with self._open_batch() as batch:
            give_way_at = time.perf_counter() + _LONGEST_STRETCH
            for request in requests:
                started.append(self._start(batch, request, turn))
                if batch.cause is None and time.perf_counter() > give_way_at:
                    await cancel_shielded_checkpoint()
                    give_way_at = time.perf_counter() + _LONGEST_STRETCH
        if batch.cause is None and any(call.cause for call in started):
            await checkpoint_if_cancelled()
        return _results(started)

    def turn(self) -> "Turn":
        """The scope that `interrupt` cancels, for `with` or `async with`. One at a time."""
        return Turn(self)

    @enable_ki_protection
    def interrupt(self) -> None:
        """Cancel the turn and every call in flight. It is not remembered if there are none.

        Call it from any task or any thread.
        """
        token = self._shared.runtime.token
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token:
            self._cancel_scopes("interrupted", "was interrupted by the user.")
        else:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(self.interrupt)

    def take_late_results(self) -> list[Result]:
        """How the tools that lingered have ended since this was last asked. Tell the model of them."""
        late = self._shared.late_results
        return [late.popleft() for _ in range(len(late))]

    async def wait_tools_changed(self) -> None:
        """Return when `tools` next changes."""
        with self._shared.policy.tools.watch((changed := trio.Event()).set):
            await changed.wait()

    def note(self, text: str) -> None:
        """Add a line to the result of the call that opened this session, if a call did."""
        if self._opener is not None:
            self._shared.make_context(self._opener, self._caller).note(text)

    @enable_ki_protection
    async def aclose(self) -> None:
        """Interrupt its calls and, after their results, close what it owns. It waits for none that linger."""
        if self._shared.closed:
            with trio.CancelScope(shield=True):
                await self._done.wait()
        else:
            self._shared.closed = True
            try:
                async with self._exits:
                    self._cancel_scopes("shutdown", "was interrupted because its session closed.")
                    with trio.CancelScope(shield=True):
                        while in_flight := self._in_flight():  # a long batch may still be adding some
                            await _wait_for_all(in_flight)
            finally:
                del self._shared.runtime.sessions[self]
                self._done.set()
        await trio.lowlevel.checkpoint()

    def _cancel_scopes(self, kind: str, reason: str) -> None:
        cause = interruption(kind, reason)
        self._interrupts += 1
        for batch in self._batches:  # first, since one batch's scope may enclose the others and the calls
            batch.cause = batch.cause or cause
        for call in self._calls:
            call.cancel(cause)
        for nursery in self._batches.values():
            nursery.cancel_scope.cancel(cause.kind)
        if self._turn is not None:
            self._turn.interrupted = True
            self._turn._scope.cancel("the session was interrupted")

    @asynccontextmanager
    @enable_ki_protection
    async def _open_batch(self) -> AsyncIterator[Siblings]:
        batch = Siblings()
        try:
            async with open_plain_nursery() as self._batches[batch]:
                yield batch
        finally:
            del self._batches[batch]

    def _start(self, batch: Siblings, request: Call, turn: "Turn | None") -> LiveCall:
        given = (request.id, request.name, request.arguments, request.timeout)
        call = self._submit(*given, self._opener, self._caller, batch, request.error)
        if turn is not None:
            turn._calls.append(call)
        if call.result is None:
            dispatch_soon(self._batches[batch], call)
        return call

    def _submit(
        self,
        id: str | None,
        target: str | Tool,
        arguments: object,
        timeout: float | None,
        parent: LiveCall | None,
        caller: Stage | None,
        siblings: Siblings | None,
        error: ErrorInfo | None = None,
    ) -> LiveCall:
        """Check a call and give it its place in the queues, at once, so that calls keep their order."""
        shared = self._shared
        if not isinstance(target, str | Tool):
            raise TypeError(f"a tool's name must be a string, not {target!r}")
        tool = shared.policy.tools.by_name.get(target) if isinstance(target, str) else target
        name, number = target if isinstance(target, str) else target.name, next(shared.runtime.call_numbers)
        id = f"call_{number}" if id is None else id
        timeout = None if timeout is None else check_call_timeout(timeout)
        call = LiveCall(shared, number, id, name, tool, arguments, timeout, parent, caller, siblings)
        if parent is not None:
            # Within its grace a stage may still make calls under a shield, which a thread does not have.
            in_time = caller is not None and parent.stage is caller and not (caller.thread and caller.over)
            if not in_time or (shared.closed and not any(each.cause for each in parent.lineage())):
                call.result = report(call, cancelled(name, caller_ended()))
                call.done.set()
                return call
            parent.adopt(call)
        (self._calls if siblings is None else siblings.in_flight)[call] = None
        call.emit("queued", arguments=arguments)
        if siblings is not None and siblings.cause is not None:
            call.refusal = cancelled(name, siblings.cause)
        else:
            call.refusal = _validate(call) if error is None else Reply(status=Status.FAILED, error=error)
        if call.refusal is None and tool is not None:
            lock = shared.locks[name] if tool.sequential else None
            call.place.enter(None if siblings is None else siblings.order, lock, shared.slots, bool(parent))
        if parent is not None and len(parent.nested.in_flight) == 1:
            parent.update_clock_and_slot()
        return call

    def _in_flight(self) -> list[LiveCall]:
        """The calls that were made through this session's own methods, and have no result yet."""
        batched = (call for batch in self._batches for call in batch.in_flight)
        return [call for call in (*self._calls, *batched) if call.result is None]

    def _check_open(self) -> None:
        if self._shared.closed:
            raise trio.ClosedResourceError(f"session {self.id!r} is closed")

    async def _review_recovered(self, result: Result, draft: Draft) -> Result:
        tool = self._shared.policy.tools.by_name.get(result.name)
        number = next(self._shared.runtime.call_numbers)
        call = LiveCall(self._shared, number, result.id, result.name, tool)
        call.said = draft
        call.result = await review(call, result)
        call.done.set()
        await checkpoint_if_cancelled()
        return call.result


class Turn:
    """The value of `Session.turn()`: a cancel scope that knows the calls made inside it.

    With `async with` it is also a nursery for `start`. Leaving it cancels the started calls that are still
    in flight, and waits out their grace.
    """

    def __init__(self, session: Session) -> None:
        self.interrupted = False
        """Whether `Session.interrupt` has cancelled it."""
        self._session = session
        self._scope = trio.CancelScope()
        self._calls: list[LiveCall] = []
        self._batch: Siblings | None = None

    @property
    def results(self) -> list[Result]:
        """The results so far, in the order in which the calls were made. Complete after any exit."""
        return _results(self._calls)

    @enable_ki_protection
    def start(self, call: Call) -> RunningCall:
        """Begin a call without waiting for it. A turn's started calls are siblings, like a batch."""
        if self._batch is None:
            raise RuntimeError("turn.start() needs an open `async with session.turn()` block")
        self._session._check_open()
        return self._session._start(self._batch, call, self)

    @enable_ki_protection
    async def wait(self) -> list[Result]:
        """`results`, once they are complete. An interrupt during the wait makes it return."""
        entered_in_time = not self.interrupted
        try:
            await _wait_for_all(self._calls)
            await trio.lowlevel.checkpoint()
        except (trio.Cancelled, KeyboardInterrupt) as error:
            for call in self._calls:
                call.cancel()
            with trio.CancelScope(shield=True):
                await _wait_for_all(self._calls)
            if not (entered_in_time and self.interrupted and isinstance(error, trio.Cancelled)):
                raise
        return self.results

    def _encloses_this_task(self) -> bool:
        task, nursery = trio.lowlevel.current_task(), None
        while task is not self._task:
            if (nursery := task.parent_nursery) is None:
                return False
            task = nursery.parent_task
        return nursery not in self._outer_nurseries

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
    def __exit__(self, *exc_info: Any) -> bool:
        self._session._turn = None
        return self._scope.__exit__(*exc_info)

    @asynccontextmanager
    @enable_ki_protection
    async def _with_nursery(self) -> AsyncIterator["Turn"]:
        with self:
            async with self._session._open_batch() as batch:
                self._batch = batch
                try:
                    yield self
                finally:
                    self._batch, batch.cause = None, batch.cause or caller_ended()
                    self._session._batches[batch].cancel_scope.cancel()

    @enable_ki_protection
    async def __aenter__(self) -> "Turn":
        self._manager = self._with_nursery()
        return await self._manager.__aenter__()

    @enable_ki_protection
    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._manager.__aexit__(*exc_info)


def _results(calls: Iterable[LiveCall]) -> list[Result]:
    return [call.result for call in calls if call.result is not None]


@never_stalls
async def _wait_for_all(calls: Iterable[LiveCall]) -> None:
    for call in calls:
        if call.result is None:
            await call.done.wait()


def _validate(call: LiveCall) -> Reply | BaseException | None:
    """Set `call.validated`, or return why the call cannot be made."""
    if (tool := call.tool) is None:
        return call.session.policy.refuse(call.name)
    if call.parent is not None:
        above = list(call.parent.lineage())
        if len(above) > _MAX_DEPTH:
            return failure("nesting", f"Calls are nested more than {_MAX_DEPTH} deep.")
        if tool.sequential and any(each.name == call.name and each.session is call.session for each in above):
            return failure("nesting", f"{call.name} is sequential: it cannot be called from inside itself.")
    try:
        call.validated = tool.parameters.validate(call.arguments)
    except InvalidArguments as error:
        return failure("invalid_input", f"Invalid arguments for {call.name}: {error}")
    except BaseException as error:  # even the `SystemExit` of a validator that uses argparse
        return error
    return None


async def start_session(
    runtime: RuntimeState,
    inherited: Policy,
    id: str | None,
    options: Mapping[str, Any],
    parent: Session | None = None,
    opener: LiveCall | None = None,
    caller: Stage | None = None,
) -> Session:
    await trio.lowlevel.checkpoint()
    if not isinstance(id, str | None):
        raise TypeError(f"a session's id must be a string, not {id!r}")
    id, agent = id or uuid.uuid4().hex, options.get("agent")
    runtime.check_open()
    async with AsyncExitStack() as exits:
        log, own_tools = None, None
        if runtime.journal is not None:
            opening = runtime.journal.open_session(
                id,
                agent=agent,
                parent_id=None if parent is None else parent.id,
                parent_key=None if opener is None else runtime.key_base + opener.number,
                text_limit=runtime.text_limit,
            )
            log = await host(runtime.nursery, opening, exits)
        if sources := options.get("tools"):
            own_tools = await runtime.open_toolsets(sources, exits)
        policy = inherited.extend(own_tools, options, child=parent is not None)
        session = Session(SessionState(runtime, id, agent, policy, log), parent, opener, caller)
        exits.push_async_callback(session._shared.resources.aclose)
        if log is not None and policy.after:
            await log.review_recovered(session._review_recovered)
        runtime.check_open()
        runtime.sessions[session] = None
        session._exits = exits.pop_all()
    return session
