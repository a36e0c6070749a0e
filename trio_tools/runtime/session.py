"""One conversation: how its calls are submitted, and the scopes that an interrupt cancels."""

import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from types import TracebackType
from typing import Any

import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from ..processes import check_importable
from ..results import Reply, Result, Status, TextLimit
from ..scopes import never_stalls, open_plain_nursery
from ..tools import InvalidArguments, Tool, ToolList, Toolsets, ToolSource, host, nearest
from . import report
from .call import (
    Arguments,
    Batch,
    Call,
    Cause,
    LiveCall,
    RunningCall,
    Stage,
    caller_ended,
    check_call_timeout,
    interruption,
)
from .dispatch import dispatch, review
from .events import SessionLog
from .limits import Limit, Place
from .state import Policy, RuntimeState, SessionState
from .timeouts import Timeouts

_MAX_DEPTH = 64
_LONGEST_STRETCH = 0.02  # real seconds of validating a batch, after which other tasks get a turn


class Session(trio.abc.AsyncResource):
    """Made by `Runtime.open_session`. Whatever a model gets wrong comes back as a `Result`, never raised."""

    def __init__(
        self,
        runtime: RuntimeState,
        id: str,
        agent: str | None,
        policy: Policy,
        log: SessionLog | None,
        parent: "Session | None",
        caller: Stage | None,
    ) -> None:
        self.state: dict[Any, Any] = {}
        """For toolsets and loops to keep what belongs to this session."""
        self.parent = parent
        """The session of the call that opened this one."""
        self._shared = SessionState(runtime, id, agent, policy, log, partial(runtime.context_type, self))
        self._caller = caller
        self._exits = AsyncExitStack()
        self._turn: Turn | None = None
        # What an interrupt cancels: each open batch's scope, and the wait of each call that has no batch.
        self._open: dict[Batch | LiveCall, None] = {}
        self._interrupts = 0
        self._done = trio.Event()

    @property
    def id(self) -> str:
        """Given at opening, or random."""
        return self._shared.id

    @property
    def agent(self) -> str | None:
        """Selects the override in `Timeouts.agents`."""
        return self._shared.agent

    @property
    def tools(self) -> Sequence[Tool]:
        """What its model is offered."""
        return self._shared.policy.tools.offered

    @property
    def timeouts(self) -> Timeouts:
        """The runtime's time limits."""
        return self._shared.runtime.timeouts

    @property
    def text_limit(self) -> TextLimit:
        """The runtime's bound on a result's text."""
        return self._shared.runtime.text_limit

    @property
    def log(self) -> SessionLog | None:
        """Its record in the runtime's journal."""
        return self._shared.log

    @property
    def depth(self) -> int:
        """How many sessions are above it."""
        return 0 if self.parent is None else self.parent.depth + 1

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
        call = self._new_call(id, name, arguments, timeout, self._caller)
        if self._turn is not None and self._turn._encloses_this_task():
            self._turn._calls.append(call)
        self._open[call] = None
        try:
            submit(call)
            result = await dispatch(call)
        finally:
            del self._open[call]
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
        async with self._open_batch() as batch:
            give_way_at = time.perf_counter() + _LONGEST_STRETCH
            for request in requests:
                self._start(batch, request, turn)
                if time.perf_counter() > give_way_at:
                    await cancel_shielded_checkpoint()
                    give_way_at = time.perf_counter() + _LONGEST_STRETCH
        if batch.cause is None and any(call.cause for call in batch.calls):
            await checkpoint_if_cancelled()
        return _results(batch.calls)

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
            self._cancel_scopes(interruption("interrupted", "was interrupted by the user."))
        else:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(self.interrupt)

    def take_late_results(self) -> list[Result]:
        """How the tools that lingered have ended since this was last asked. Tell the model of them."""
        late = self._shared.late_results
        return [late.popleft() for _ in range(len(late))]

    async def wait_tools_changed(self) -> None:
        """Return when `tools` next changes."""
        await self._shared.policy.tools.wait_changed()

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
                    self._cancel_scopes(
                        interruption("shutdown", "was interrupted because its session closed.")
                    )
                    with trio.CancelScope(shield=True):
                        while in_flight := list(self._in_flight()):  # a long batch may still be adding some
                            await _wait_for_all(in_flight)
            finally:
                del self._shared.runtime.sessions[self]
                self._done.set()
        await trio.lowlevel.checkpoint()

    def _cancel_scopes(self, cause: Cause) -> None:
        self._interrupts += 1
        for each in list(self._open):
            each.stop(cause)
        if self._turn is not None:
            self._turn.interrupted = True
            self._turn._scope.cancel("the session was interrupted")

    @asynccontextmanager
    @enable_ki_protection
    async def _open_batch(self) -> AsyncIterator[Batch]:
        async with AsyncExitStack() as exits, open_plain_nursery() as nursery:
            batch = Batch(nursery)
            self._open[batch] = None
            exits.callback(self._open.pop, batch)
            yield batch

    def _start(self, batch: Batch, request: Call, turn: "Turn | None") -> LiveCall:
        call = self._new_call(request.id, request.name, request.arguments, request.timeout, self._caller)
        call.batch = batch
        if request.error is not None:
            call.refusal = Reply(status=Status.FAILED, error=request.error)
        batch.calls.append(call)
        if turn is not None:
            turn._calls.append(call)
        submit(call, batch.order)
        batch.nursery.start_soon(dispatch, call)
        return call

    def _new_call(
        self,
        id: str | None,
        target: str | Tool,
        arguments: object,
        timeout: float | None,
        caller: Stage | None,
    ) -> LiveCall:
        if isinstance(target, str):
            name, tool = target, self._shared.policy.tools.by_name.get(target)
        elif isinstance(target, Tool):
            name, tool = target.name, target
        else:
            raise TypeError(f"a tool's name must be a string, not {target!r}")
        if timeout is not None:
            timeout = check_call_timeout(timeout)
        number = next(self._shared.runtime.call_numbers)
        id = f"call_{number}" if id is None else id
        return LiveCall(self._shared, number, id, name, tool, arguments, timeout, caller)

    def _in_flight(self) -> Iterator[LiveCall]:
        """The calls that were made through this session's own methods."""
        for each in self._open:
            yield from (
                call for call in (each.calls if isinstance(each, Batch) else [each]) if not call.result
            )

    def _check_open(self) -> None:
        if self._shared.closed:
            raise trio.ClosedResourceError(f"session {self.id!r} is closed")

    async def _review_recovered(self, result: Result) -> Result:
        call = self._new_call(result.id, result.name, None, None, None)
        call.result = await review(call, result)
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
        self._batch: Batch | None = None

    @property
    def results(self) -> list[Result]:
        """The results so far, in the order in which the calls were made. Complete after any exit."""
        return _results(self._calls)

    @enable_ki_protection
    def start(self, call: Call) -> RunningCall:
        """Begin a call without waiting for it. A turn's started calls are siblings, like a batch."""
        if self._session._turn is not self:
            raise RuntimeError("this turn is not open")
        if self._batch is None:
            raise RuntimeError(
                "turn.start() needs `async with session.turn()`, whose exit can wait for calls"
            )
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
                call.stop()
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
    def __exit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._session._turn = None
        return self._scope.__exit__(exc_type, exc, traceback)

    @asynccontextmanager
    @enable_ki_protection
    async def _with_nursery(self) -> AsyncIterator["Turn"]:
        with self:
            async with self._session._open_batch() as self._batch:
                try:
                    yield self
                finally:
                    self._batch.stop(caller_ended())

    @enable_ki_protection
    async def __aenter__(self) -> "Turn":
        self._manager = self._with_nursery()
        return await self._manager.__aenter__()

    @enable_ki_protection
    async def __aexit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return await self._manager.__aexit__(exc_type, exc, traceback)


def _results(calls: Iterable[LiveCall]) -> list[Result]:
    return [call.result for call in calls if call.result is not None]


@never_stalls
async def _wait_for_all(calls: Iterable[LiveCall]) -> None:
    for call in calls:
        if call.result is None:
            await call.done.wait()


def submit(call: LiveCall, order: Limit | None = None) -> None:
    """Check a call and give it its place in the queues, at once, so that calls keep their order."""
    session, caller = call.session, call.caller
    if caller is not None and not caller.may_call():
        refuse_late(call)
        return
    if caller is not None:
        caller.call.adopt(call)
    call.emit("queued", arguments=call.arguments)
    if call.refusal is None:
        call.refusal = _validate(call)
    if call.refusal is None and call.tool is not None:
        limits: tuple[Limit, ...] = session.slots
        if call.tool.sequential:
            limits = (session.locks[call.name], *limits)
        if order is not None:
            limits = (order, *limits)
        call.place = Place(limits, sequential=call.tool.sequential, nested=caller is not None)
    if caller is not None and len(caller.call.nested.in_flight) == 1:
        caller.call.update_clock_and_slot()


def refuse_late(call: LiveCall) -> None:
    """Answer a call whose caller has ended. It has no events, and is no part of that caller's result."""
    call.cause = caller_ended()
    call.result = report.cancelled(call)
    call.done.set()


def _validate(call: LiveCall) -> Reply | Exception | None:
    """Set `call.validated`, or return why the call cannot be made."""
    tool, policy = call.tool, call.session.policy
    if tool is None:
        if any(call.name in source.by_name for source in policy.sources):
            return report.failure(
                "not_allowed", f"{call.name} is not allowed in this session.", Status.DENIED
            )
        meant = nearest(call.name, [each.name for each in policy.tools.offered])
        hint = f"Did you mean {meant!r}?" if meant else "Use one of the tools that you were offered."
        return report.failure("unknown_tool", f"There is no tool named {call.name[:200]!r}. {hint}")
    if call.caller is not None:
        above = [caller.call for caller in call.callers()]
        if len(above) > _MAX_DEPTH:
            return report.failure("nesting", f"Calls are nested more than {_MAX_DEPTH} deep.")
        if tool.sequential and any(each.name == call.name and each.session is call.session for each in above):
            return report.failure(
                "nesting", f"{call.name} is sequential, so it cannot be called from inside itself."
            )
    try:
        call.validated = tool.parameters.validate(call.arguments)
    except InvalidArguments as error:
        return report.failure("invalid_input", f"Invalid arguments for {call.name}: {error}")
    except Exception as error:
        return error
    return None


async def start_session(
    runtime: RuntimeState,
    inherited: Policy,
    id: str | None,
    options: Mapping[str, Any],
    parent: Session | None = None,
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
                parent_key=None if caller is None else runtime.key_base + caller.call.number,
                text_limit=runtime.text_limit,
            )
            log = await host(runtime.nursery, opening, exits)
        if sources := options.get("tools"):
            own_tools = await open_toolsets(runtime, sources, exits)
        policy = inherited.extend(own_tools, options, child=parent is not None)
        session = Session(runtime, id, agent, policy, log, parent, caller)
        exits.push_async_callback(session._shared.resources.aclose)
        runtime.check_open()
        runtime.sessions[session] = None
        session._exits = exits.pop_all()
    return session


async def open_toolsets(
    runtime: RuntimeState, sources: Iterable[ToolSource], exits: AsyncExitStack
) -> ToolList:
    toolsets = Toolsets(runtime.nursery)
    exits.push_async_callback(toolsets.aclose)
    tools = await toolsets.open(sources)
    for tool in tools:
        if tool.isolation is not None:
            check_importable(tool.fn)
    return tools
