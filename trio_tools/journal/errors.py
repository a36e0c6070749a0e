"""What a journal raises."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager


class JournalError(RuntimeError):
    """The journal was refused, or could not be read or written."""


class SessionInUseError(JournalError):
    """The session is open already, in this process or in another that is alive."""


class BusyError(JournalError):
    """Nothing was changed, and it is worth trying again: a lock is held, or the server is restarting."""


class UnconfirmedError(JournalError):
    """The connection was lost during a commit, which may or may not have taken effect."""


class DamageError(Exception):
    """The database holds something that no journal would have written."""


def is_locked(error: Exception) -> bool:
    return isinstance(error, sqlite3.OperationalError) and str(error) == "database is locked"


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn the errors of SQLite and of the disk into a `JournalError` that names the journal."""
    try:
        yield
    except (sqlite3.Error, OSError, DamageError, UnicodeDecodeError) as error:
        if is_locked(error):
            raise BusyError(f"{name} cannot be used: another process holds its write lock") from error
        # Before Python 3.11 the class is the only sign of SQLITE_CORRUPT. SQLite's message may quote the
        # damaged bytes, and then Python fails to decode it.
        damaged = type(error) in (sqlite3.DatabaseError, DamageError, UnicodeDecodeError)
        raise JournalError(f"{name} {'is damaged' if damaged else 'cannot be used'}: {error}") from error


@contextmanager
def repeatable() -> Iterator[None]:
    """Around a commit that does no harm if it is made twice."""
    try:
        yield
    except UnconfirmedError as error:
        raise BusyError(*error.args) from error


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """As `blaming`, around code that takes stored records apart."""
    with blaming(name):
        try:
            yield
        except (ValueError, LookupError, TypeError) as error:
            raise DamageError(f"a record cannot be read ({type(error).__name__}: {error})") from error
