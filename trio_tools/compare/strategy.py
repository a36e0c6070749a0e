"""A way of limiting calls, and what it is given to work with."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import trio

from .. import Status
from .probe import Probe
from .scenario import Scenario, Signal, Timing, Work, check_name


@dataclass(frozen=True)
class Answer:
    """What a strategy tells the model about one call."""

    status: str
    """One of `Status`."""
    value: object = None
    _: KW_ONLY
    still_running: bool = False
    """Whether it says that the work may not have stopped."""
    text: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "status", Status(self.status).value)


@dataclass
class Trial:
    """One scenario under one strategy. The bodies in `works` report to the harness when they run."""

    scenario: Scenario
    strategy: "Strategy"
    timing: Timing
    works: Sequence[Work]
    background: trio.Nursery
    """Outlives every call, as an event loop does."""
    probe: Probe
    interrupt: Signal = field(default_factory=Signal)
    """Fires when the user presses Esc."""
    state: Any = None
    """What the strategy's `setup` yielded."""
    token: trio.lowlevel.TrioToken = field(default_factory=trio.lowlevel.current_trio_token)

    def limit_of(self, work: Work) -> float:
        """The seconds that `work` may take."""
        return work.allowance * self.timing.limit

    async def approval_of(self, work: Work) -> None:
        """Wait until the person has approved `work`."""
        await trio.sleep(work.approval * self.timing.limit)


@dataclass(frozen=True)
class Strategy:
    """`call` runs one piece of work and answers for it. Only a calling program ever cancels it."""

    name: str
    call: Callable[[Trial, Work], Awaitable[Answer]]
    _: KW_ONLY
    about: str = ""
    setup: Callable[[Trial], AbstractAsyncContextManager[Any]] | None = None
    """Entered before the clock starts, and still open while leftovers are counted. By default it opens the
    sandbox in which `Env.perform` runs programs."""

    def __post_init__(self) -> None:
        check_name("Strategy", self.name)
        if not callable(self.call):
            raise TypeError(f"{self.name!r} needs an async function of (trial, work), not {self.call!r}")
