"""Tool calls and sandboxed programs for AI agents on Trio.

Every call gets one truthful result, on time. What it started is torn down, or the result says what still
runs.
"""

from .agent import Agent, Subagents, run_agent
from .codemode import CodeMode
from .processes import CompletedCommand
from .results import (
    AnswerError,
    Denied,
    ErrorInfo,
    Event,
    Image,
    Question,
    Reply,
    Result,
    Statistics,
    Status,
    TextLimit,
    ToolError,
    ToolTimeoutError,
)
from .runtime import Context, Runtime, Session, Turn, open_runtime
from .scopes import StalledError, StallScope, fail_after_stall, move_on_after_stall
from .settings import Timeouts
from .shell import Shell
from .tools import Call, RunningCall, Tool, ToolList, Toolset, ToolSource, open_tools, tool

__all__ = [
    "Agent",
    "AnswerError",
    "Call",
    "CodeMode",
    "CompletedCommand",
    "Context",
    "Denied",
    "ErrorInfo",
    "Event",
    "Image",
    "Question",
    "Reply",
    "Result",
    "RunningCall",
    "Runtime",
    "Session",
    "Shell",
    "StallScope",
    "StalledError",
    "Statistics",
    "Status",
    "Subagents",
    "TextLimit",
    "Timeouts",
    "Tool",
    "ToolError",
    "ToolList",
    "ToolSource",
    "ToolTimeoutError",
    "Toolset",
    "Turn",
    "fail_after_stall",
    "move_on_after_stall",
    "open_runtime",
    "open_tools",
    "run_agent",
    "tool",
]
