"""The owner of every tool's task, and of what sessions share."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import trio
from typing_extensions import Unpack

from ..processes import check_environment
from ..results import Listener, Question, Recorder, Statistics, TextLimit
from ..scopes import open_plain_nursery
from ..settings import Timeouts, check_concurrency, check_count
from ..threads import watch_for_blocking
from ..tools import MAX_BYTES, ToolSource, host
from .call import LiveCall
from .context import After, Before, Context, SessionOptions, check_options
from .limits import Limit
from .policy import Policy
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

    async def questions(self) -> list[Question]:
        """The open questions, oldest first. With a journal, those of every process that shares it."""
        self._state.check_open()
        return await (self._state.journal or self._state.questions).questions()

    async def answer(self, id: str, value: object) -> None:
        """Answer a question with any JSON value. A call that waits in place goes on; resume a parked one.

        Raises `AnswerError`, and changes nothing, if the question is unknown, answered or expired.
        If this is cancelled, the answer may still be stored.
        """
        self._state.check_open()
        if not isinstance(id, str):
            raise TypeError(f"answer() takes a question's id, not {id!r}")
        await (self._state.journal or self._state.questions).answer(id, json.dumps(value))

    def statistics(self) -> Statistics:
        """A snapshot of what is running, queued and lingering."""
        sessions = self._state.sessions
        top_calls = [call for session in sessions for call in session._in_flight() if call.parent is None]
        calls = list(_with_nested(top_calls))
        return Statistics(
            sessions=len(sessions),
            running=tuple(call.state() for call in calls if not call.queued),
            queued=tuple(call.state() for call in calls if call.queued),
            lingering=tuple(call.state(stage.where()) for stage, call in self._state.lingering.items()),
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
    max_argument_bytes: int = MAX_BYTES,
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
        raise TypeError(f"journal must be a trio_tools.journal.Journal, not a {type(journal).__name__}")
    check_environment(worker_env or {})
    check_count("max_argument_bytes", max_argument_bytes, 1)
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
            max_argument_bytes=max_argument_bytes,
            journal=journal,
            worker_env=worker_env or {},
        )
        exits.callback(_log_lingering, state)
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
        state.abandon_threads()


def _log_lingering(state: RuntimeState) -> None:
    """Trio cannot abandon a task, so closing is about to wait for these."""
    ids_by_place = defaultdict(list)
    for stage, call in state.lingering.items():
        if not stage.done:
            ids_by_place[call.name, stage.where()].append(call.id)
    for (name, where), ids in ids_by_place.items():
        more = f" and {len(ids) - 1} more" if len(ids) > 1 else ""
        log.warning("closing waits for %s (%s%s), which has not stopped: %s", name, ids[0], more, where)
