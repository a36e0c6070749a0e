"""For testing code that uses trio_tools. All of it works under pytest-trio's `autojump_clock`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ..runtime import Session, open_runtime
from ..tools import ToolSource
from .hangs import blocks_loop, blocks_thread, dead_await, leaks_task, shields_cleanup, swallows_cancellation
from .leaks import assert_no_leaks
from .scripted import ScriptedModel

__all__ = [
    "ScriptedModel",
    "assert_no_leaks",
    "blocks_loop",
    "blocks_thread",
    "dead_await",
    "leaks_task",
    "open_test_session",
    "shields_cleanup",
    "swallows_cancellation",
]

_RUNTIME_OPTIONS = ("timeouts", "show_errors", "text_limit", "max_argument_bytes", "journal", "worker_env")


@asynccontextmanager
async def open_test_session(*tools: ToolSource, **options: Any) -> AsyncIterator[Session]:
    """A session on a runtime of its own. It takes the options of `open_runtime` and of `open_session`."""
    for_runtime = {name: options.pop(name) for name in _RUNTIME_OPTIONS if name in options}
    async with open_runtime(tools, **for_runtime) as runtime, runtime.open_session(**options) as session:
        yield session
