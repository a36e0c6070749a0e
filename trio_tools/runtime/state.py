"""What the calls of one runtime, and of one session, share."""

import inspect
import itertools
import logging
import secrets
import threading
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import trio

from ..results import Listener, Recorder, Result, SessionLog, TextLimit
from ..scopes import SpinBreaker
from ..settings import Timeouts, check_concurrency
from ..tools import Resources, Tool, ToolList, is_pattern, name_matches
from .limits import Limit
from .stage import Stage

log = logging.getLogger("trio_tools")

Hook: TypeAlias = Callable[..., Awaitable[object]]

_MOST_LATE_RESULTS = 1000  # a host with a loop of its own may never take them


@dataclass(eq=False)
class RuntimeState:
    nursery: trio.Nursery
    """Holds the block of `open_runtime` and the toolsets; an error here closes the runtime."""
    tasks: trio.Nursery
    """Holds the task of each running tool and hook. It is shielded: only a task's caller cancels it."""
    context_type: Callable[..., Any]
    """`Context`, which is built on sessions and on dispatch, and so cannot be imported by them."""
    timeouts: Timeouts
    slots: Limit
    show_errors: bool
    text_limit: TextLimit
    journal: Recorder | None
    worker_env: Mapping[str, str]

    def __post_init__(self) -> None:
        self.token = trio.lowlevel.current_trio_token()
        self.thread = threading.get_ident()
        self.call_numbers = itertools.count(1)
        self.key_base = secrets.randbits(62)  # so that one listener can serve several runtimes
        self.resources = Resources(self.nursery)
        self.spin_breaker = SpinBreaker(patience=min(self.timeouts.grace, 1.0))
        self.sessions: dict[Any, None] = {}
        self.lingering: dict[Stage, Any] = {}
        """The stages that have outlived their grace, with their calls."""
        self.journal_is_stuck = False
        self.closed = False
        self.closing = trio.Event()
        """Set once its sessions have closed."""

    def check_open(self) -> None:
        if self.closed:
            raise trio.ClosedResourceError("the runtime is closed")

    def raise_ctrl_c(self, error: BaseException) -> None:
        """Close the runtime in good order, and raise `error` out of `open_runtime`."""

        async def propagate() -> None:
            raise error

        if not self.nursery.cancel_scope.cancel_called:
            self.nursery.start_soon(propagate)
            self.nursery.cancel_scope.cancel()


@dataclass(frozen=True)
class Policy:
    """What a session inherits from its runtime or its parent session, and adds to."""

    tools: ToolList
    """What may be called."""
    sources: Sequence[ToolList]
    """Every tool that exists, allowed or not."""
    allow: Sequence[Callable[[Tool], bool]] = ()
    before: Sequence[Hook] = ()
    after: Sequence[Hook] = ()
    listeners: Sequence[Listener] = ()
    deps: Any = None
    max_concurrency: float = 64

    def extend(
        self, own_tools: ToolList | None, options: Mapping[str, Any], *, child: bool = False
    ) -> "Policy":
        """A `child` session's own tools shadow inherited ones; elsewhere a clash of names is an error."""
        listeners = _callbacks("on_event", options)
        if any(map(inspect.iscoroutinefunction, listeners)):
            raise TypeError("on_event must be a sync function; to do async work, have it send to a channel")
        tools, sources, allow = self.tools, self.sources, self.allow
        if own_tools is not None:
            sources = (*sources, own_tools)
        if (narrower := options.get("allow")) is not None:
            allow = (*allow, narrower if callable(narrower) else _matching(narrower))
        if sources is not self.sources or allow is not self.allow:
            tools = ToolList.merged(
                sources, keep=lambda tool: all(allows(tool) for allows in allow), later_wins=child
            )
        return Policy(
            tools,
            sources,
            allow,
            before=(*self.before, *_callbacks("before", options)),
            after=(*_callbacks("after", options), *self.after),
            listeners=(*self.listeners, *listeners),
            deps=options.get("deps", self.deps),
            max_concurrency=check_concurrency(options.get("max_concurrency", self.max_concurrency)),
        )


def _callbacks(option: str, options: Mapping[str, Any]) -> tuple[Callable[..., Any], ...]:
    given = options.get(option)
    listed = () if given is None else tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(map(callable, listed)):
        raise TypeError(f"{option} must be a function or a list of functions, not {given!r}")
    return listed


def _matching(patterns: Iterable[str]) -> Callable[[Tool], bool]:
    names = {patterns} if isinstance(patterns, str) else set(patterns)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"allow must hold tool names or patterns, not {patterns!r}")
    globs = list(filter(is_pattern, names))
    return lambda tool: tool.name in names or any(name_matches(tool.name, glob) for glob in globs)


@dataclass(eq=False)
class SessionState:
    runtime: RuntimeState
    id: str
    agent: str | None
    policy: Policy
    log: SessionLog | None
    make_context: Callable[..., Any] = field(init=False)

    def __post_init__(self) -> None:
        self.slots = (Limit(self.policy.max_concurrency), self.runtime.slots)
        self.locks: dict[str, Limit] = defaultdict(partial(Limit, 1))
        self.late_results: deque[Result] = deque(maxlen=_MOST_LATE_RESULTS)
        self.resources = Resources(self.runtime.nursery)
        self.closed = False
