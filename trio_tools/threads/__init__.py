"""Blocking code beside the event loop. This layer knows nothing of calls."""

from .loop import LoopQueue, watch_for_blocking
from .on_cancel import OnCancel
from .thread import FromThreadScopes, ToolThread

__all__ = ["FromThreadScopes", "LoopQueue", "OnCancel", "ToolThread", "watch_for_blocking"]
