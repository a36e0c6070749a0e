"""Blocking code in a thread that is cancelled at its waits. This layer knows nothing of calls."""

from .thread import ToolThread
from .trap import ThreadCancelled

__all__ = ["ThreadCancelled", "ToolThread"]
