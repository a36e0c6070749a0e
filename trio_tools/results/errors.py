"""Exceptions whose messages are meant for the model."""

import trio


class ToolError(Exception):
    """Raise it from a tool or hook to fail the call with a message that the model may read."""

    def __init__(self, message: str = "", *, kind: str = "tool_error") -> None:
        super().__init__(message)
        self.kind = kind


class Denied(ToolError):
    """Raise it from a `before` hook to refuse the call."""

    def __init__(self, message: str = "", *, kind: str = "denied") -> None:
        super().__init__(message, kind=kind)


class ToolTimeoutError(ToolError, trio.TooSlowError):
    """`Result.unwrap` raises it for a call that timed out."""
