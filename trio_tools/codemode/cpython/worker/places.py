"""Finds the program's own lines among the frames of the libraries under it."""

import linecache
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

FILENAME_PREFIX = "<program"

Origin = Sequence[tuple[str, int, str]]


def remember_source(filename: str, source: str) -> None:
    linecache.cache[filename] = (len(source), None, [f"{line}\n" for line in source.split("\n")], filename)


def in_program(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(FILENAME_PREFIX)


def source_of(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()


def calling_frame() -> FrameType | None:
    """The program's innermost frame on the current stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not in_program(frame):
        frame = frame.f_back
    return frame


def calling_line() -> int | None:
    frame = calling_frame()
    return frame.f_lineno if frame else None


def program_line(origin: Origin | None) -> int | None:
    """The line at which the program made a coroutine, given its `cr_origin`."""
    for filename, line, _ in origin or ():
        if filename.startswith(FILENAME_PREFIX):
            return line
    return None


def parked_frame(awaitable: Any) -> FrameType | None:
    """The program's innermost frame in a suspended coroutine."""
    found = None
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "gi_frame", None):
        if in_program(frame):
            found = frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "gi_yieldfrom", None)
    return found
