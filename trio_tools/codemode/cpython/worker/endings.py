"""Describes how a program ended, in its own lines."""

import asyncio
import builtins
import traceback
from collections.abc import Iterable
from typing import Any

from .calls import ToolError
from .places import calling_frame, in_program, parked_frame, source_of
from .toolbox import UnknownToolError, UnknownToolImportError
from .typos import TypoError
from .values import UnusableValueError

_MAX_MESSAGE = 10_000
_MAX_FRAMES = 20
_MAX_RELATED = 5
_MAX_WAITS = 20
_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())


def unparsable(error: Exception) -> dict[str, Any]:
    if not isinstance(error, SyntaxError):
        return _raised("parse_error", error, _message(error))
    shown = "".join(traceback.format_exception_only(error)[:-1])[:_MAX_MESSAGE]
    return _raised("parse_error", error, error.msg, line=error.lineno, traceback=shown)


def mistyped(typo: TypoError, keywords: dict[str, list[str]]) -> dict[str, Any]:
    details = {"line": typo.node.lineno, "name": typo.path[:200], "has_run": False}
    if typo.keyword is None:
        return _raised("unknown_tool", typo, "", **details)
    known = ", ".join(keywords[typo.path]) or "none"
    error = ToolError(f"tools.{typo.path} has no parameter {typo.keyword!r}. It takes: {known}.")
    return _raised("uncaught_exception", error, _message(error), failure="invalid_input", **details)


def uncaught(error: BaseException, filename: str, value_line: int | None) -> dict[str, Any]:
    """An error with none of the program's frames came from awaiting or sending its value."""
    if isinstance(error.__cause__, StopIteration) and line_of(error, filename) is None:
        error = error.__cause__  # it became a RuntimeError only because the top level runs as a coroutine
    # "Unhandled errors in a TaskGroup" tells a model nothing, so the first of them stands for the group.
    first, *others = _leaves(error)
    parts = [f"{_traceback(cause)}{summary(cause)}\n\nWhich led to:\n" for cause in _causes(first)]
    parts += [f"{_traceback(other)}{summary(other)}\n\nAnd also:\n" for other in others[:_MAX_RELATED]]
    parts.append(_traceback(first) or _traceback(error))
    return _raised(
        _kind(first),
        first,
        _message(first),
        line=line_of(first, filename) or line_of(error, filename) or value_line,
        traceback="".join(parts),
        name=_missing_name(first),
        failure=str(first.kind) if isinstance(first, ToolError) else None,
    )


def waits(tasks: "Iterable[asyncio.Task[Any]]") -> list[tuple[int, str]]:
    coroutines = [task.get_coro() for task in tasks]
    # A running task is only inside `asyncio.run`; what it waits for is among the others.
    frames = [parked_frame(each) for each in coroutines if not getattr(each, "cr_running", False)]
    places = {(frame.f_lineno, source_of(frame)[:200]): None for frame in (*frames, calling_frame()) if frame}
    return list(places)[:_MAX_WAITS]


def line_of(error: BaseException, filename: str) -> int | None:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == filename]
    return lines[-1] if lines else None


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {_message(error)}".removesuffix(": ")


def _raised(kind: str, error: BaseException, message: str, **details: object) -> dict[str, Any]:
    return {"raised": {"kind": kind, "type": type(error).__name__, "message": message, **details}}


def _kind(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "memory_limit"
    if isinstance(error, (UnknownToolError, UnknownToolImportError)):
        return "unknown_tool"
    return "unusable_value" if isinstance(error, UnusableValueError) else "uncaught_exception"


def _missing_name(error: BaseException) -> str | None:
    if isinstance(
        error, (NameError, ModuleNotFoundError, UnknownToolError, UnknownToolImportError)
    ) and isinstance(error.name, str):
        return error.name[:200]
    return None


def _message(error: BaseException) -> str:
    try:
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
    except Exception:
        return "(its __str__ failed)"
    left_out = len(text) - _MAX_MESSAGE
    return text if left_out <= 0 else f"{text[:_MAX_MESSAGE]}... ({left_out:,} more characters)"


def _leaves(error: Any) -> list[BaseException]:
    if isinstance(error, _GROUP):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while len(chain) <= _MAX_RELATED:
        cause = chain[0].__cause__ if chain[0].__suppress_context__ else chain[0].__context__
        if cause is None or cause in chain:
            break
        chain.insert(0, cause)
    return [cause for cause in chain[:-1] if not isinstance(cause, asyncio.CancelledError)]


def _traceback(error: BaseException) -> str:
    entries = [
        traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if in_program(frame)
    ]
    lines = [text[:500].rstrip("\n") + "\n" for text in traceback.format_list(entries)]
    if (left_out := len(lines) - _MAX_FRAMES) > 0:
        lines[_MAX_FRAMES // 2 : -_MAX_FRAMES // 2] = [f"  [{left_out} more frames]\n"]
    return "".join(["Traceback (most recent call last):\n", *lines]) if lines else ""
