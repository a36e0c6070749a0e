"""Holds on a `MockClock`, whose autojump knows nothing of threads and processes."""

import math
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import trio

if TYPE_CHECKING:
    from trio.testing import MockClock


@dataclass
class _Holds:
    clock: "MockClock"
    own_rate: float
    own_threshold: float
    real: int = 0
    frozen: int = 0

    def change(self, real: bool, by: int) -> None:
        if not (self.real or self.frozen):
            self.own_rate, self.own_threshold = self.clock.rate, self.clock.autojump_threshold
        if real:
            self.real += by
        else:
            self.frozen += by
        if self.real or self.frozen:
            self.clock.rate, self.clock.autojump_threshold = (1.0 if self.real else 0.0), math.inf
        else:
            self.clock.rate, self.clock.autojump_threshold = self.own_rate, self.own_threshold


_RUN_HOLDS = trio.lowlevel.RunVar[_Holds | None]("trio_tools clock holds", default=None)


class ClockHold:
    """Keeps a `MockClock` from jumping while it is held. Does nothing on any other clock.

    Use it as a context manager, or call `acquire` and `release`, which are idempotent.
    """

    def __init__(self, *, real: bool) -> None:
        self._real = real
        self._holds: _Holds | None = None

    def acquire(self) -> None:
        if self._holds is not None or (clock := mock_clock()) is None:
            return
        self._holds = _RUN_HOLDS.get() or _Holds(clock, clock.rate, clock.autojump_threshold)
        _RUN_HOLDS.set(self._holds)
        self._holds.change(self._real, +1)

    def release(self) -> None:
        if self._holds is not None:
            self._holds.change(self._real, -1)
            self._holds = None

    def __enter__(self) -> "ClockHold":
        self.acquire()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()


def real_time() -> ClockHold:
    """A hold under which virtual time passes at the real rate. It wins over `frozen_time`."""
    return ClockHold(real=True)


def frozen_time() -> ClockHold:
    """A hold under which virtual time stands still."""
    return ClockHold(real=False)


def is_virtual() -> bool:
    """Whether this run's clock is a `MockClock`."""
    return mock_clock() is not None


def mock_clock() -> "MockClock | None":
    # Importing trio.testing would import pytest too; whoever has a MockClock has imported it already.
    testing = sys.modules.get("trio.testing")
    clock = trio.lowlevel.current_clock() if testing and trio.lowlevel.in_trio_run() else None
    return cast("MockClock", clock) if testing and isinstance(clock, testing.MockClock) else None
