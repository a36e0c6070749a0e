"""The runtime, its sessions and turns, and the one path that every call takes."""

from ..processes import CompletedCommand
from .call import After, Before, Call, RunningCall
from .context import Context
from .events import Event, Listener
from .policy import SessionOptions
from .recording import Recorder, SessionLog
from .runtime import Runtime, open_runtime
from .session import Session
from .statistics import CallState, Statistics
from .timeouts import Timeouts
from .turn import Turn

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
