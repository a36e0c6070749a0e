"""What is compared: some work, written once for every strategy."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import trio

TIE_BREAK = 1e-9
"""Trio wakes tasks that are due together in random order. A timer this much later always comes second."""


@dataclass(frozen=True)
class Work:
    """One tool. Its times are multiples of the limit, so that it means the same on either clock."""

    name: str
    body: Callable[[Any], Any] | str
    """An async or sync function of an `Env` (a sync one gets a thread), or the source of a program."""
    _: KW_ONLY
    value: object = "done"
    """What it returns if it runs to its end. It matters for a program, and for a function that returns
    after it was told to stop."""
    allowance: float = 1
    """Its own time limit."""
    open_ended: bool = False
    """Its author has declared that it may run for as long as it reports progress."""
    approval: float = 0
    """How long a person takes to approve it before it runs."""
    asyncio: bool = False
    """Its body is an async function written for asyncio."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise ValueError(f"the name of a Work must be an identifier, not {self.name!r}")
        if not (isinstance(self.body, str) or callable(self.body)):
            raise TypeError(f"the body of {self.name} must be a function or source text, not {self.body!r}")
        check_positive(f"the allowance of {self.name}", self.allowance)
        if self.approval:
            check_positive(f"the approval of {self.name}", self.approval)
        if self.asyncio and not inspect.iscoroutinefunction(self.body):
            raise TypeError(f"{self.name} has asyncio=True, so its body must be an async function")
        if self.kind == "program" and (self.approval or self.open_ended):
            raise ValueError(f"{self.name} is a program: give approval or open_ended to the tools it calls")

    @property
    def kind(self) -> Literal["task", "asyncio", "thread", "program"]:
        """Where its body runs."""
        if isinstance(self.body, str):
            return "program"
        if self.asyncio:
            return "asyncio"
        return "task" if inspect.iscoroutinefunction(self.body) else "thread"


@dataclass(frozen=True)
class Scenario:
    """A batch of calls that start together. Its times are multiples of the limit."""

    name: str
    calls: Sequence[Work]
    _: KW_ONLY
    about: str = ""
    group: str = "Your own"
    nested: Sequence[Work] = ()
    """What its programs can call as `tools.name()`."""
    healthy: bool = False
    """Every call must return its value, however late. Otherwise, any true answer on time will do."""
    wanted: Sequence[str] = ()
    """Side effects that must happen, even if that is after the answer."""
    interrupt_at: float | None = None
    """When the user presses Esc."""
    real_time: bool = False
    """Threads, commands and computing need the real clock. All else repeats exactly on a virtual one."""
    watch: float = 4
    """How long it is observed."""

    def __post_init__(self) -> None:
        check_name("Scenario", self.name)
        if not isinstance(self.calls, Sequence) or not all(isinstance(each, Work) for each in self.works):
            raise TypeError(f"the calls of {self.name!r} must be a list of Work objects")
        if not self.calls:
            raise ValueError(f"{self.name!r} makes no call")
        check_distinct(f"tools in {self.name!r}", [each.name for each in self.works])
        if not self.real_time and any(each.kind in ("thread", "asyncio") for each in self.works):
            raise ValueError(f"{self.name!r} has a sync or asyncio function, so it needs real_time=True")
        if any(each.kind == "program" for each in self.nested):
            raise ValueError(f"{self.name!r} has a nested program, but a program cannot call a program")
        if isinstance(self.wanted, str):
            raise TypeError(f"wanted must be a list of side effects, such as [{self.wanted!r}]")
        check_positive(f"the watch of {self.name!r}", self.watch)
        if self.interrupt_at is not None:
            check_positive(f"interrupt_at of {self.name!r}", self.interrupt_at)
        least = max(each.approval for each in self.calls) if self.healthy else self.due
        if self.watch <= least:
            raise ValueError(f"{self.name!r} must be watched for longer than {least:g} limits: raise watch")

    @property
    def works(self) -> tuple[Work, ...]:
        """Its top-level calls, and then those that programs make."""
        return (*self.calls, *self.nested)

    @property
    def has_programs(self) -> bool:
        """Whether it needs the sandbox."""
        return any(each.kind == "program" for each in self.works)

    @property
    def due(self) -> float:
        """When a strategy should give up."""
        own = max(each.approval + each.allowance for each in self.calls)
        return min(own, self.interrupt_at or math.inf)


@dataclass(frozen=True)
class Timing:
    """The seconds that every strategy is given."""

    limit: float
    grace: float
    """For work to unwind after it has been told to stop."""
    slack: float
    """For a busy machine: how much later still an answer may be, and how long dying processes may take."""

    @classmethod
    def of(cls, scenario: Scenario, real_limit: float) -> "Timing":
        """The virtual clock's fixed times, or for a real-time scenario, times that follow `real_limit`."""
        return cls(real_limit, real_limit / 2, real_limit / 2) if scenario.real_time else cls(60, 1, 0)


class Aborted(Exception):
    """Raised in code that listened to a signal which fired."""


class Signal:
    """An abort signal in the manner of the web's `AbortController`: only code that listens is stopped.

    It fires once, and keeps the first reason.
    """

    def __init__(self) -> None:
        self.reason: str | None = None
        self._listeners: list[Callable[[str], object]] = []

    def abort(self, reason: str) -> None:
        """Fire."""
        if self.reason is None:
            self.reason = reason
            for listener in list(self._listeners):
                listener(reason)

    @contextmanager
    def calling(self, listener: Callable[[str], object]) -> Iterator[None]:
        """Call `listener(reason)` if the signal has fired or fires during the block."""
        self._listeners.append(listener)
        try:
            if self.reason is not None:
                listener(self.reason)
            yield
        finally:
            self._listeners.remove(listener)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Cancel the block when the signal fires, and then raise `Aborted`."""
        with trio.CancelScope() as scope, self.calling(scope.cancel):
            yield
        if scope.cancelled_caught:
            raise Aborted(self.reason)


def check_positive(what: str, number: object) -> None:
    if isinstance(number, bool) or not isinstance(number, int | float) or not 0 < number < math.inf:
        raise ValueError(f"{what} must be a number above zero, not {number!r}")


def check_distinct(what: str, names: Sequence[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two {what} are named {repeated[0]!r}")


def check_name(what: str, name: object) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise ValueError(f"the name of a {what} must be one line of text, not {name!r}")
