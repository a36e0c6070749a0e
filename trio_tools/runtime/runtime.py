"""The owner of every tool's task, and of what sessions share."""

import os
import signal
import sys
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from signal import SIGINT

import trio
from trio_util import move_on_when, wait_all
from typing_extensions import Unpack

from ..processes import check_environment
from ..results import Listener, Recorder, Statistics, TextLimit
from ..scopes import leaves, open_plain_nursery
from ..settings import Timeouts, check_concurrency
from ..threads import watch_for_blocking
from ..tools import Policy, ToolSource, host
from .call import LiveCall
from .context import After, Before, Context, SessionOptions, check_options
from .limits import Limit
from .session import Session, start_session
from .state import RuntimeState, log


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
        return await start_session(self._state, self._policy, id, check_options(options))

    def statistics(self) -> Statistics:
        """A snapshot of what is running, queued and lingering."""
        sessions = self._state.sessions
        calls = list(_with_nested(call for each in sessions for call in each._in_flight() if not call.parent))
        return Statistics(
            sessions=len(sessions),
            running=tuple(call.snapshot() for call in calls if not call.queued),
            queued=tuple(call.snapshot() for call in calls if call.queued),
            lingering=tuple(call.snapshot(stage.where()) for stage, call in self._state.lingering.items()),
        )


def _with_nested(calls: Iterable[LiveCall]) -> Iterator[LiveCall]:
    for call in calls:
        yield call
        yield from _with_nested(call.nested.in_flight)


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
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            "trio_tools.open_runtime needs Trio; under asyncio, use trio_tools.aio.open_runtime"
        )
    if not isinstance(timeouts, Timeouts | None):
        raise TypeError(f"timeouts must be a Timeouts, such as Timeouts(tool=60), not {timeouts!r}")
    if not isinstance(text_limit, TextLimit | None):
        raise TypeError(f"text_limit must be a TextLimit, such as TextLimit(bytes=9000), not {text_limit!r}")
    if journal is not None and not hasattr(journal, "open_session"):
        raise TypeError(f"journal must be a trio_tools.journal.Journal(path), not {journal!r}")
    check_environment(worker_env or {})
    slots = Limit(check_concurrency(max_concurrency))
    async with open_plain_nursery() as nursery, AsyncExitStack() as exits:
        state = RuntimeState(
            nursery=nursery,
            tasks=await host(nursery, _open_task_nursery(), exits),
            context_type=Context,
            timeouts=timeouts or Timeouts(),
            slots=slots,
            show_errors=show_errors,
            text_limit=text_limit or TextLimit(),
            journal=journal,
            worker_env=worker_env or {},
        )
        exits.push_async_exit(partial(_wait_for_lingering, state))
        if journal is not None:
            await host(nursery, journal, exits)
        exits.push_async_callback(state.resources.aclose)
        tool_list = await state.open_toolsets(tools, exits)
        exits.push_async_callback(_close_sessions, state)
        hooks = SessionOptions(before=before, after=after, on_event=on_event)
        yield Runtime(state, Policy(tool_list, [tool_list]).extend(None, hooks))


@asynccontextmanager
async def _open_task_nursery() -> AsyncIterator[trio.Nursery]:
    async with trio.open_nursery() as tasks:
        with watch_for_blocking(tasks, partial(log.warning, "%s is blocking the event loop at %s")):
            yield tasks


async def _close_sessions(state: RuntimeState) -> None:
    state.closed = True
    try:
        async with open_plain_nursery() as nursery:
            for session in list(state.sessions):
                nursery.start_soon(session.aclose)
    finally:
        state.closing.set()


async def _wait_for_lingering(
    state: RuntimeState, _: object, error: BaseException | None, __: object
) -> None:
    """Trio cannot abandon a task, so only the end of the process gets past one that will not stop."""
    if not (stages := [stage for stage in state.lingering if not stage.unwound.is_set()]):
        return
    ids = defaultdict(list)
    for stage in stages:
        ids[state.lingering[stage].name, stage.where()].append(state.lingering[stage].id)
    holders = "; ".join(
        f"{name} ({first}{f' and {len(others)} more' if others else ''}), which has not stopped: {where}"
        for (name, where), (first, *others) in ids.items()
    )
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(SIGINT) is signal.SIG_IGN:
        log.warning("closing waits for %s", holders)
        return
    # In any task but the main one, the first Ctrl-C arrives as a cancellation that names it.
    pressed = error is not None and any(
        "KeyboardInterrupt" in str(each if isinstance(each, trio.Cancelled) else type(each))
        for each in leaves(error)
    )
    pressed_here = False
    with trio.CancelScope(shield=True), trio.open_signal_receiver(SIGINT) as presses:
        log.warning("closing waits for %s", holders)
        async with move_on_when(wait_all, *(stage.unwound.wait for stage in stages)):
            async for _ in presses:
                if pressed or pressed_here:
                    log.error("exiting on a second Ctrl-C, without %s", holders)
                    with suppress(Exception):
                        sys.stdout.flush()
                    os._exit(128 + SIGINT)
                pressed_here = True
    if pressed_here:
        signal.raise_signal(SIGINT)  # for the handler that it was meant for
