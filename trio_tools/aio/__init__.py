"""asyncio tools for a Trio host, and the whole runtime for an asyncio host."""

from .hosts import Runtime, open_runtime, run_agent
from .sessions import Session, Turn
from .tools import on_asyncio

__all__ = ["Runtime", "Session", "Turn", "on_asyncio", "open_runtime", "run_agent"]
