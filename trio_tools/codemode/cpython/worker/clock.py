"""The program's clocks. They follow the host's, and every reading is recorded, so that it can be replayed."""

import ctypes
import datetime
import functools
import gc
import itertools
import time
from collections.abc import Callable, Iterator
from time import monotonic_ns
from typing import Any

_EXACT_READINGS = 10_000
_PRECISION = 10_000


class Clock:
    """Each turn gives the host's time. To that it adds the real time since, unless the host's is virtual.

    A busy-wait takes millions of readings. So after the first `_EXACT_READINGS` of a turn, the clock creeps
    by a nanosecond a reading, and catches up once it lags by one part in `_PRECISION` of the turn.
    """

    def __init__(self) -> None:
        self.begin_turn(0.0, 0.0, True, [])

    def begin_turn(self, now: float, date: float, frozen: bool, recorded: list[int]) -> None:
        self._now = now
        self._date = date
        self._frozen = frozen
        self._began = monotonic_ns()
        self._replayed = _expand(recorded) if recorded else None
        self.readings: list[int] = []
        """Pairs: nanoseconds since the turn began, and how many readings crept on from there."""

    def monotonic(self) -> float:
        return self._now + self._elapsed() / 1e9

    def date(self) -> float:
        return self._date + self._elapsed() / 1e9

    def _elapsed(self) -> int:
        if self._frozen:
            return 0
        elapsed = monotonic_ns() - self._began
        if self._replayed is not None:
            return next(self._replayed, elapsed)
        readings = self.readings
        if len(readings) < 2 * _EXACT_READINGS or elapsed - readings[-2] > elapsed // _PRECISION:
            readings += elapsed, 0
            return elapsed
        readings[-1] += 1
        return readings[-2] + readings[-1]

    def install(self) -> None:
        """Take the place of the real clocks in `time` and `datetime`."""
        for name, read in (
            ("time", self.date),
            ("monotonic", self.monotonic),
            ("perf_counter", self.monotonic),
        ):
            setattr(time, name, read)
            setattr(time, f"{name}_ns", _in_nanoseconds(read))
        for name in ("localtime", "gmtime", "ctime"):
            setattr(time, name, _with_default(getattr(time, name), 0, self.date))
        vars(time)["asctime"] = _with_default(time.asctime, 0, time.localtime)
        vars(time)["strftime"] = _with_default(time.strftime, 1, time.localtime)

        def now(cls: Any, tz: datetime.tzinfo | None = None) -> Any:
            return cls.fromtimestamp(self.date(), tz)

        def utcnow(cls: Any) -> Any:
            return cls.fromtimestamp(self.date(), datetime.timezone.utc).replace(tzinfo=None)

        def today(cls: Any) -> Any:
            return cls.fromtimestamp(self.date())

        _replace_class_methods(datetime.datetime, now, utcnow)
        _replace_class_methods(datetime.date, today)


def _expand(readings: list[int]) -> Iterator[int]:
    pairs = zip(readings[::2], readings[1::2], strict=True)
    return itertools.chain.from_iterable(range(first, first + crept + 1) for first, crept in pairs)


def _in_nanoseconds(read: Callable[[], float]) -> Callable[[], int]:
    return lambda: int(read() * 1e9)


def _with_default(function: Callable[..., Any], index: int, present: Callable[[], Any]) -> Callable[..., Any]:
    """`function`, whose argument at `index` is its last, and means the present if it is left out."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if args[index:] in ((), (None,)):
            return function(*args[:index], present())
        return function(*args)

    return call


def _replace_class_methods(cls: type, *methods: Callable[..., Any]) -> None:
    """A type written in C takes no `setattr`, and a subclass would fail packages' type checks."""
    (attributes,) = gc.get_referents(vars(cls))
    for method in methods:
        attributes[method.__name__] = classmethod(method)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))
