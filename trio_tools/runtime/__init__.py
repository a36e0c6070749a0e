"""The runtime, its sessions and turns, and the one path that every call takes."""

from ..results import Event
from ..settings import Timeouts
from ..tools import Call, RunningCall
from .context import After, Before, Context, SessionOptions
from .runtime import Runtime, open_runtime
from .session import Session, Turn

__all__ = [
    "After",
    "Before",
    "Call",
    "Context",
    "Event",
    "RunningCall",
    "Runtime",
    "Session",
    "SessionOptions",
    "Timeouts",
    "Turn",
    "open_runtime",
]
