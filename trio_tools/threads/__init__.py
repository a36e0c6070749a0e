"""Blocking code in a thread that is cancelled at its waits. This layer knows nothing of calls."""

from .thread import ToolThread
from .trap import ThreadCancelled
from .waits import end_trees
from .watchdog import watch_for_blocking

__all__ = ["ThreadCancelled", "ToolThread", "end_trees", "watch_for_blocking"]
