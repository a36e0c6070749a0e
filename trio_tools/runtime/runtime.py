"""The owner of every call's task and of what sessions share."""

from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

import trio
from typing_extensions import Unpack

from ..processes import check_environment
from ..results import TextLimit
from ..scopes import Alarms, open_plain_nursery
from ..tools import ToolSource
from .call import After, Before
from .events import Listener
from .gates import Gate, check_limit
from .policy import SessionOptions, extend
from .recording import Recorder
from .resources import host
from .session import Session, open_toolsets, start_session
from .state import Policy, RuntimeState, log
from .statistics import Statistics, take_statistics, whereabouts
from .timeouts import Timeouts


class Runtime:
    """The value of `open_runtime`."""

    def __init__(self, state: RuntimeState, policy: Policy) -> None:
        self._state = state
        self._policy = policy

    @asynccontextmanager
    async def open_session(
        self, id: str | None = None, **options: Unpack[SessionOptions]
    ) -> AsyncIterator[Session]:
        """A session that is closed when the block ends. `SessionOptions` lists the options."""
        async with await self.start_session(id, **options) as session:
            yield session

    async def start_session(self, id: str | None = None, **options: Unpack[SessionOptions]) -> Session:
        """A session that outlives this task: it stays open until its `aclose`, or the runtime's end."""
        return await start_session(self._state, self._policy, id, options)

    def statistics(self) -> Statistics:
        return take_statistics(self._state)


@asynccontextmanager
async def open_runtime(
    tools: Iterable[ToolSource] = (),
    *,
    timeouts: Timeouts | None = None,
    before: Before | Iterable[Before] | None = None,
    after: After | Iterable[After] | None = None,
    on_event: Listener | Iterable[Listener] | None = None,
    max_concurrency: float = 10_000,
    show_errors: bool = False,
    text_limit: TextLimit | None = None,
    journal: Recorder | None = None,
    worker_env: Mapping[str, str] | None = None,
) -> AsyncIterator[Runtime]:
    """Start `tools` (tools, plain functions and toolsets) and give a runtime that runs them.

    However the block ends, calls are cancelled and have their grace before toolsets close. Then the exit
    waits for tasks that still linger, and logs where they are; it never waits for threads. An error
    raised in the block leaves it as itself, not in a group.

    `show_errors` lets the model read the message of an unexpected exception, which may hold secrets.
    `worker_env` adds to the few variables that tools with `isolation="process"` inherit.
    """
    if not isinstance(timeouts, Timeouts | None):
        raise TypeError(f"timeouts must be a Timeouts, such as Timeouts(tool=60), not {timeouts!r}")
    check_environment(worker_env or {})
    slots, alarms = Gate(check_limit(max_concurrency)), Alarms()
    async with open_plain_nursery() as nursery, AsyncExitStack() as exits:
        calls = await host(nursery, _open_call_nursery(alarms), exits)
        state = RuntimeState(
            nursery=nursery,
            calls=calls,
            alarms=alarms,
            timeouts=timeouts or Timeouts(),
            slots=slots,
            show_errors=show_errors,
            text_limit=text_limit or TextLimit(),
            journal=journal,
            worker_env=worker_env or {},
        )
        exits.callback(_log_lingering, state)
        if journal is not None:
            await host(nursery, journal, exits)
        exits.push_async_callback(state.resources.aclose)
        tool_list = await open_toolsets(state, tools, exits)
        exits.push_async_callback(_close_sessions, state)
        hooks = SessionOptions(before=before, after=after, on_event=on_event)
        yield Runtime(state, extend(Policy(tool_list, [tool_list]), None, hooks))


@asynccontextmanager
async def _open_call_nursery(alarms: Alarms) -> AsyncIterator[trio.Nursery]:
    async with trio.open_nursery() as timekeeping:
        timekeeping.start_soon(alarms.run, name="trio_tools alarms")
        async with trio.open_nursery() as calls:
            yield calls
        timekeeping.cancel_scope.cancel()


async def _close_sessions(state: RuntimeState) -> None:
    state.closed = True
    async with open_plain_nursery() as nursery:
        for session in list(state.sessions.values()):
            nursery.start_soon(session.aclose)


def _log_lingering(state: RuntimeState) -> None:
    holders = defaultdict(list)
    for step in state.lingering:
        if step.lingers_in_a_task:
            holders[step.job.name, whereabouts(step)].append(step.job.id)
    for (name, where), (first, *others) in holders.items():
        calls = f"{first} and {len(others)} more" if others else first
        log.warning("closing waits for %s (%s), which has not stopped: %s", name, calls, where)
