"""Blocking code in a thread that is cancelled at its waits. This layer knows nothing of calls."""

from .children import end_trees
from .loop import call_on_loop, watch_for_blocking
from .thread import ToolThread
from .trap import ThreadCancelled

__all__ = ["ThreadCancelled", "ToolThread", "call_on_loop", "end_trees", "watch_for_blocking"]
