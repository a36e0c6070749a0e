"""For testing code that uses trio_tools. All of it works under pytest-trio's `autojump_clock`."""

from .hangs import blocks_loop, blocks_thread, dead_await, leaks_task, shields_cleanup, swallows_cancellation
from .leaks import assert_no_leaks
from .scripted import ScriptedModel
from .sessions import open_test_session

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
