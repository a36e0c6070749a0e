"""What a journal raises."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager


class JournalError(RuntimeError):
    """The journal was refused, or could not be read or written."""


class SessionInUseError(JournalError):
    """The session is open already, in this process or in another that is alive."""


class BusyError(JournalError):
    """It is worth trying again: a lock is held, or the server is restarting."""


class UnconfirmedError(BusyError):
    """The connection was lost during a commit. Try again only what does no harm if it is done twice."""


class DamageError(Exception):
    """The database holds something that no journal would have written."""


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn the errors of SQLite and of the disk into a `JournalError` that names the journal."""
    try:
        yield
    except (sqlite3.Error, OSError, DamageError, UnicodeDecodeError) as error:
        if str(error) == "database is locked":
            raise BusyError(f"{name} cannot be used: another process holds its write lock") from error
        # Before Python 3.11 the class is the only sign of SQLITE_CORRUPT. SQLite's message may quote the
        # damaged bytes, and then Python fails to decode it.
        damaged = type(error) in (sqlite3.DatabaseError, DamageError, UnicodeDecodeError)
        raise JournalError(f"{name} {'is damaged' if damaged else 'cannot be used'}: {error}") from error


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """As `blaming`, around code that takes stored records apart."""
    with blaming(name):
        try:
            yield
        except (ValueError, LookupError, TypeError) as error:
            raise DamageError(f"a record cannot be read ({type(error).__name__}: {error})") from error
