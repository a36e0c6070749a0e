"""Blocking code beside the event loop. This layer knows nothing of calls."""

from .loop import call_on_loop, watch_for_blocking
from .on_cancel import OnCancel
from .thread import FromThreadScopes, ToolThread

__all__ = ["FromThreadScopes", "OnCancel", "ToolThread", "call_on_loop", "watch_for_blocking"]
