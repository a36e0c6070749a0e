"""The runtime, its sessions and turns, and the one path that every call takes."""

from .context import After, Before, Context, SessionOptions
from .runtime import Runtime, open_runtime
from .session import Session
from .turn import Turn

__all__ = ["After", "Before", "Context", "Runtime", "Session", "SessionOptions", "Turn", "open_runtime"]
