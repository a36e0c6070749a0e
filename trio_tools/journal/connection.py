"""One connection to PostgreSQL, on which no statement waits without limit."""

import itertools
import math
import re
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import psycopg

from .database import Cursor, text_size
from .errors import BusyError, JournalError

TIMEOUT = 30.0  # for a statement
_SLOWEST_UPLOAD = 2**20  # bytes a second
_WORTH_RETRYING = (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected)


class Connection:
    """A server that hangs still acknowledges packets, so neither TCP nor libpq would ever give up on it."""

    def __init__(self, name: str, parameters: Mapping[str, Any]) -> None:
        self.name = name
        try:
            # Nothing is prepared: a plan made while the tables were small would be kept as they grew.
            self._db = psycopg.connect(
                autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor, **parameters
            )
        except psycopg.Error as error:
            raise JournalError(f"{name} cannot be used: {error}") from error
        self.info = self._db.info
        self._deadline = math.inf
        self._closing = threading.Event()
        # A copy, since libpq may close its own descriptor at any moment, and the number be used again.
        self._socket = socket.socket(fileno=socket.dup(self._db.fileno()))
        self._watchdog = threading.Thread(target=self._watch, name="trio_tools journal watchdog", daemon=True)
        self._watchdog.start()

    @property
    def is_lost(self) -> bool:
        return self._db.closed

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> Cursor:
        with self._waiting(TIMEOUT + text_size(parameters) / _SLOWEST_UPLOAD):
            return self._db.execute(_numbered(sql), parameters)

    def was_notified(self) -> bool:
        with self._waiting(TIMEOUT):
            return bool(list(self._db.notifies(timeout=0)))

    def close(self) -> None:
        self._closing.set()
        self._watchdog.join()
        self._socket.close()
        self._db.close()

    @contextmanager
    def _waiting(self, seconds: float) -> Iterator[None]:
        self._deadline = time.monotonic() + seconds
        try:
            yield
        except psycopg.Error as error:
            if time.monotonic() > self._deadline:
                raise BusyError(f"{self.name} did not answer for {seconds:.0f} s") from error
            kind = BusyError if self.is_lost or isinstance(error, _WORTH_RETRYING) else JournalError
            raise kind(f"{self.name} cannot be used: {error}") from error
        finally:
            self._deadline = math.inf

    def _watch(self) -> None:
        while not self._closing.wait(TIMEOUT / 30):
            if time.monotonic() > self._deadline:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)


@lru_cache(maxsize=256)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
