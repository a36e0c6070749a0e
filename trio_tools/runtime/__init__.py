"""The runtime, its sessions and turns, and the one path that every call takes."""

from ..processes import CompletedCommand
from .call import Call, RunningCall
from .context import After, Before, Context, SessionOptions
from .events import CallState, Event, Listener, Recorder, SessionLog, Statistics
from .runtime import Runtime, open_runtime
from .session import Session, Turn
from .timeouts import Timeouts

__all__ = [
    "After",
    "Before",
    "Call",
    "CallState",
    "CompletedCommand",
    "Context",
    "Event",
    "Listener",
    "Recorder",
    "RunningCall",
    "Runtime",
    "Session",
    "SessionLog",
    "SessionOptions",
    "Statistics",
    "Timeouts",
    "Turn",
    "open_runtime",
]
