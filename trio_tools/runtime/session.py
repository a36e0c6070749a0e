"""One conversation."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from ..processes import check_importable
from ..results import Result
from ..scopes import wait_forwarding_cancel
from ..tools import Tool, ToolList, Toolsets, ToolSource
from . import endings
from .call import Arguments, Call
from .dispatch import submit
from .endings import Ending
from .gates import Gate
from .job import Job, wait_for_all
from .policy import SessionOptions, extend
from .recording import SessionLog
from .resources import host
from .state import Policy, RuntimeState, SessionState
from .step import Step
from .timeouts import Timeouts
from .turn import Turn, forward_cancel


class Session(trio.abc.AsyncResource):
    """Made by `Runtime.open_session`. Whatever a model gets wrong comes back as a `Result`, never raised."""

    def __init__(self, state: SessionState, exits: AsyncExitStack) -> None:
        self.state: dict[Any, Any] = {}
        """For toolsets and loops to keep what belongs to this session."""
        self._state = state
        self._exits = exits
        self._turn: Turn | None = None
        self._interrupts = 0
        self._done = trio.Event()
        self._submit = partial(submit, state)
        state.public = self

    @property
    def id(self) -> str:
        return self._state.id

    @property
    def agent(self) -> str | None:
        return self._state.agent

    @property
    def tools(self) -> Sequence[Tool]:
        """What its model is offered."""
        return self._state.policy.tools.offered

    @property
    def timeouts(self) -> Timeouts:
        return self._state.runtime.timeouts

    @property
    def log(self) -> SessionLog | None:
        """Its record in the runtime's journal."""
        return self._state.log

    @property
    def parent(self) -> "Session | None":
        """The session of the call that opened this one."""
        return None if self._state.caller is None else self._state.caller.job.session.public

    @property
    def depth(self) -> int:
        return 0 if self.parent is None else self.parent.depth + 1

    @enable_ki_protection
    async def call(
        self, name: str, arguments: Arguments = None, *, timeout: float | None = None, id: str | None = None
    ) -> Result:
        """Run one tool, with a mapping or the model's JSON text as its arguments.

        On `interrupt()` it returns an `interrupted` result. On any other cancellation it tears the call
        down, waiting no longer than the grace, and then raises `Cancelled`.
        """
        turn = self._turn and self._own_turn()
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_open()
        job = submit(self._state, id, name, arguments, timeout, self._state.caller)
        if turn is not None:
            turn._jobs.append(job)
        if job.result is None:
            on_cancel = job.forward_cancel if turn is None else partial(forward_cancel, [job], turn)
            await wait_forwarding_cancel(job.waiters, on_cancel)
        return job.result or await job.wait()

    @enable_ki_protection
    async def run(self, calls: Iterable[Call]) -> list[Result]:
        """Run a batch concurrently, with results in the order of `calls`. Cancellation is as for `call`."""
        batch = list(calls)
        if not all(isinstance(call, Call) for call in batch):
            raise TypeError("run() takes Call objects")
        turn = self._turn and self._own_turn()
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_open()
        order = Gate(barrier=True)
        interrupts = self._interrupts
        jobs = [self._begin(call, order) for call in batch]
        if self._interrupts != interrupts:  # by a listener, while the batch was being queued
            self._stop(jobs, endings.INTERRUPT)
        if turn is not None:
            turn._jobs += jobs
        if all(job.result is not None for job in jobs):
            await trio.lowlevel.checkpoint()
        await wait_for_all(jobs, partial(forward_cancel, jobs, turn))
        return [job.result for job in jobs if job.result is not None]

    def turn(self) -> Turn:
        """The scope that `interrupt` cancels, for `with` or `async with`. One at a time."""
        return Turn(self)

    @enable_ki_protection
    def interrupt(self) -> None:
        """Cancel the turn and every call in flight. It is not remembered if there are none.

        Call it from any task or any thread.
        """
        token = self._state.runtime.token
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token:
            self._end_all(endings.INTERRUPT)
        else:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(self.interrupt)

    @enable_ki_protection
    async def aclose(self) -> None:
        """Interrupt its calls and, after their results, close what it owns. It waits for none that linger."""
        if self._state.closed:
            with trio.CancelScope(shield=True):
                await self._done.wait()
        else:
            await self._close()
        await trio.lowlevel.checkpoint()

    async def _close(self) -> None:
        self._state.closed = True
        try:
            async with self._exits:
                self._end_all(endings.SHUTDOWN)
                await wait_for_all(list(self._state.jobs))
        finally:
            del self._state.runtime.sessions[self._state]
            self._done.set()

    def _end_all(self, ending: Ending) -> None:
        self._interrupts += 1
        self._stop(list(self._state.jobs), ending)
        if self._turn is not None:
            self._turn._interrupt()

    def _stop(self, jobs: list[Job], ending: Ending) -> None:
        grace_ends = self._state.runtime.end_of_grace()
        for job in jobs:
            job.stop(ending, grace_ends)

    def _own_turn(self) -> Turn | None:
        turn = self._turn
        if turn is None or not turn._encloses_this_task():
            return None
        if turn.interrupted:
            turn._cancel()
        return turn

    def _check_open(self) -> None:
        if self._state.closed:
            raise trio.ClosedResourceError(f"session {self.id!r} is closed")

    def _begin(self, call: Call, order: Gate, on_result: Callable[[Result], object] | None = None) -> Job:
        self._check_open()
        state = self._state
        return submit(state, call.id, call.name, call.arguments, call.timeout, state.caller, order, on_result)

    async def _start_child(self, caller: Step, id: str | None, options: SessionOptions) -> "Session":
        self._check_open()
        return await start_session(self._state.runtime, self._state.policy, id, options, caller)


async def start_session(
    runtime: RuntimeState,
    inherited: Policy,
    id: str | None,
    options: SessionOptions,
    caller: Step | None = None,
) -> Session:
    await trio.lowlevel.checkpoint()
    if not isinstance(id, str | None):
        raise TypeError(f"a session's id must be a string, not {id!r}")
    id, agent = id or uuid.uuid4().hex, options.get("agent")
    _check_runtime_open(runtime)
    async with AsyncExitStack() as exits:
        log, own_tools = None, None
        if runtime.journal is not None:
            parent_id, parent_key = (
                (None, None) if caller is None else (caller.job.session.id, caller.job.key)
            )
            opening = runtime.journal.open_session(
                id, agent=agent, parent_id=parent_id, parent_key=parent_key, text_limit=runtime.text_limit
            )
            log = await host(runtime.nursery, opening, exits)
        if sources := options.get("tools"):
            own_tools = await open_toolsets(runtime, sources, exits)
        policy = extend(inherited, own_tools, options, child=caller is not None)
        state = SessionState(runtime, id, agent, policy, log, caller)
        exits.push_async_callback(state.resources.aclose)
        _check_runtime_open(runtime)
        session = runtime.sessions[state] = Session(state, exits.pop_all())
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


def _check_runtime_open(runtime: RuntimeState) -> None:
    if runtime.closed:
        raise trio.ClosedResourceError("the runtime is closed")
