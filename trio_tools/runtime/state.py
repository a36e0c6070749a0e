"""What the calls of one runtime, and of one session, share."""

import itertools
import logging
import secrets
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import trio

from ..processes import check_importable
from ..results import Recorder, Result, SessionLog, TextLimit
from ..scopes import SpinBreaker
from ..settings import Timeouts
from ..tools import Policy, Resources, ToolList, Toolsets, ToolSource
from .limits import Limit
from .stage import Stage

log = logging.getLogger("trio_tools")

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

    async def open_toolsets(self, sources: Iterable[ToolSource], exits: AsyncExitStack) -> ToolList:
        exits.push_async_callback((toolsets := Toolsets(self.nursery)).aclose)
        tools = await toolsets.open(sources)
        for tool in tools:
            if tool.isolation is not None:
                check_importable(tool.fn)
        return tools

    def raise_ctrl_c(self, error: BaseException) -> None:
        """Close the runtime in good order, and raise `error` out of `open_runtime`."""

        async def propagate() -> None:
            raise error

        if not self.nursery.cancel_scope.cancel_called:
            self.nursery.start_soon(propagate)
            self.nursery.cancel_scope.cancel()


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
