"""What a program may learn of the system: the time, and random bytes."""

from __future__ import annotations

import datetime
import os
import time
from typing import Any

from pydantic_monty import ExternalResult

_MAX_RANDOM_BYTES = 2**20
_NO_FILES = "listing files is not supported: a program has no files here, except through tools"


class System:
    """Its clock is Trio's as of the last step, plus the real time since unless Trio's is virtual."""

    def __init__(self, now: float, *, virtual: bool) -> None:
        self._virtual = virtual
        self._epoch = time.time() - now
        self.set_time(now)

    def set_time(self, now: float) -> None:
        self._now, self._set_at = now, time.perf_counter()

    def now(self) -> float:
        return self._now if self._virtual else self._now + (time.perf_counter() - self._set_at)

    def answer(self, name: str, args: tuple[Any, ...]) -> ExternalResult | None:
        """The result of one of Monty's OS functions, or None for one that is refused."""
        value: object
        match name, args:
            case "time.time", _:
                value = self._epoch + self.now()
            case "datetime.now", [None]:
                value = self._moment(datetime.timezone.utc).replace(tzinfo=None)
            case "datetime.now", [zone]:
                value = self._moment(zone)
            case "date.today", _:
                value = self._moment(datetime.timezone.utc).date()
            case "os.urandom", [int(size)] if 0 <= size <= _MAX_RANDOM_BYTES:
                value = os.urandom(size)
            case "Path.scan", _:  # `os.walk` and `glob` would take an OSError for an empty folder
                return {"exc_type": "NotImplementedError", "message": _NO_FILES}
            case "os.environ", _:
                value = {}
            case "os.getenv", [_, default]:
                value = default
            case _:
                return None
        return {"return_value": value}

    def _moment(self, zone: datetime.tzinfo) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(self._epoch + self.now(), zone)
