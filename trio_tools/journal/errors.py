"""What a journal raises."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class JournalError(RuntimeError):
    """The journal's file was refused, or could not be read or written."""


class SessionInUseError(JournalError):
    """The session is open already, in this process or in another that is alive."""


class DamageError(Exception):
    """The file holds something that no journal would have written."""


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn the errors of SQLite and of the disk into a `JournalError` that names the file."""
    try:
        yield
    except (sqlite3.Error, OSError, DamageError) as error:
        # Before Python 3.11 the class is the only sign of SQLITE_CORRUPT.
        damaged = type(error) in (sqlite3.DatabaseError, DamageError)
        raise JournalError(f"{path} {'is damaged' if damaged else 'cannot be used'}: {error}") from error


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """As `blaming`, around code that takes stored records apart."""
    with blaming(path):
        try:
            yield
        except (ValueError, LookupError, TypeError) as error:
            raise DamageError(f"a record cannot be read ({type(error).__name__}: {error})") from error
