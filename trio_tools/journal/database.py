"""What the journal needs of a database. All of it blocks. The SQL is common to SQLite and PostgreSQL."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeVar

from .errors import DamageError, JournalError

T = TypeVar("T")

FORMAT_VERSION = 2
BUSY_TIMEOUT = 10.0
_ROWS_PER_STATEMENT = 64  # Old SQLite builds allow 999 parameters.
_STATEMENT_SIZE = 2**20  # Past this, rows go singly: PostgreSQL hangs up on a statement of 1 GiB.


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Reader(Protocol):
    """A connection that can read."""

    name: str

    def execute(self, sql: str, parameters: Sequence[object] = ()) -> Cursor:
        """Each `?` stands for the next parameter."""

    def is_alive(self, holder: str) -> bool:
        """Whether the journal that signs its sessions with this name is still open."""


class Database(Reader, Protocol):
    """A connection that can write, and is a live holder until it is closed."""

    holder: str
    """A process id, a dash, whatever the database needs, and perhaps `@` and the machine's name."""
    needs_tending: bool

    def transaction(self, size: int = 0) -> AbstractContextManager[None]:
        """Commit durably, or not at all. `size` is about how many bytes it will write."""

    def tend(self) -> None:
        """Do what must be done from time to time. Called at least every second while `needs_tending`."""

    def announce(self) -> None:
        """Once this transaction commits, others' `has_news` will be true."""

    def has_news(self) -> bool:
        """Whether another connection may have stored an answer since this was last called."""

    def erase_soon(self) -> None:
        """Leave no copy of what this transaction deletes, as far as that can be done."""

    def close(self) -> None: ...


class Location(Protocol):
    """Where a journal is."""

    @property
    def name(self) -> str:
        """For messages, so it has no password."""

    @property
    def path(self) -> Path | None: ...

    def read(self) -> AbstractContextManager[Reader]:
        """One consistent view. It neither blocks a writer nor writes."""

    def open(self) -> Database:
        """Make the tables, or bring them to the present format, if need be."""


def check_version(name: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise JournalError(
            f"{name} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade trio_tools"
        )
    if version < 1:
        raise DamageError(f"its format version is {version}")


def insert(db: Reader, table: str, rows: Sequence[Sequence[object]], on_conflict: str) -> None:
    # Not executemany: it gives up the GIL for each row, and a busy event loop is slow to give it back.
    for chunk in chunks(rows):
        parameters = [*chain(*chunk)]
        if len(chunk) > 1 and text_size(parameters) > _STATEMENT_SIZE:
            for row in chunk:
                insert(db, table, [row], on_conflict)
        else:
            values = ",".join([marks(chunk[0])] * len(chunk))
            db.execute(f"INSERT INTO {table} VALUES {values} ON CONFLICT {on_conflict}", parameters)


def text_size(values: Iterable[object]) -> int:
    return sum([len(each) for each in values if type(each) is str])


def chunks(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """As many at a time as one statement can take."""
    for start in range(0, len(items), _ROWS_PER_STATEMENT):
        yield items[start : start + _ROWS_PER_STATEMENT]


def marks(parameters: Sequence[object]) -> str:
    return f"({','.join('?' * len(parameters))})"
