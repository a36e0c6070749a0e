"""A durable record of calls and messages, from which a session continues after a crash."""

from .errors import JournalError, SessionInUseError
from .journal import Journal
from .trees import StoredCall
from .view import JournalView, StoredSession, read_journal

__all__ = [
    "Journal",
    "JournalError",
    "JournalView",
    "SessionInUseError",
    "StoredCall",
    "StoredSession",
    "read_journal",
]
