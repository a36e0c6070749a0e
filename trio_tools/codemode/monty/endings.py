"""Monty's errors, in the program's own lines and the seam's terms."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping

from pydantic_monty import ExcType, Frame, MontyRuntimeError, MontySyntaxError

from ..engine import Raised, Remark
from .corrections import RE
from .rewriting import Rewritten

# Monty cannot subclass exceptions, but these three are related as ours are.
STAND_INS: Mapping[str, ExcType] = {
    "ToolError": "OSError",
    "ToolTimeoutError": "TimeoutError",
    "Denied": "PermissionError",
}

_BY_FAILURE = {"timeout": "ToolTimeoutError", "denied": "Denied"}
_UNKNOWN_TOOL = re.compile(r"'(tools[^']*)' object has no attribute '(\w+)'")
_MISSING = re.compile(r"name '(\w+)' is not defined|No module named '([\w.]+)'")
_MAX_MESSAGE = 10_000
_MAX_FRAMES = 20


class Explainer:
    """Describes the endings of one program, which Monty knows as `filename`."""

    def __init__(self, filename: str, source: str, rewritten: Rewritten) -> None:
        self.filename = filename
        self._lines = source.rstrip().split("\n")
        self._rewritten = rewritten
        self._failures: dict[int, str] = {}

    def exception_for(self, failure: str, message: str) -> ExcType:
        """What to raise for a failed call. It is remembered, to be recognized if nothing catches it."""
        stand_in = STAND_INS[_BY_FAILURE.get(failure, "ToolError")]
        self._failures[hash((stand_in, message))] = failure
        return stand_in

    def remark(self, line: int, column: int) -> Remark:
        """The program's line, for a place in what Monty was given. Both count from 1."""
        line = min(self._rewritten.line_at(line, column - 1), len(self._lines))
        return Remark(line, self._lines[line - 1].strip()[:200])

    def explain(self, error: MontySyntaxError | MontyRuntimeError) -> Raised:
        frames = [frame for frame in error.traceback() if frame.filename.startswith("<python-input-")]
        own = [frame for frame in frames if frame.filename == self.filename]
        line = self.remark(own[-1].line, own[-1].column).line if own else None
        name, _, message = error.display("type-msg").replace(RE, "re").partition(": ")
        raised = Raised("uncaught_exception", name, message[:_MAX_MESSAGE], line, self._show(frames))
        if failure := self._failures.get(hash((name, message))):
            return dataclasses.replace(raised, type=_BY_FAILURE.get(failure, "ToolError"), failure=failure)
        unparsed = [frame.function_name for frame in frames] == [None]  # not even `<module>` was entered
        if unparsed or (not frames and name == "SyntaxError"):
            return dataclasses.replace(raised, kind="parse_error")
        return _classify(raised)

    def _show(self, frames: list[Frame]) -> str:
        if len(frames) > _MAX_FRAMES:
            frames = frames[: _MAX_FRAMES // 2] + frames[-_MAX_FRAMES // 2 :]
        return (
            "".join(["Traceback (most recent call last):\n", *map(self._show_one, frames)]) if frames else ""
        )

    def _show_one(self, frame: Frame) -> str:
        function = (frame.function_name or "<module>")[:200]
        if frame.filename != self.filename:
            return f'  File "<earlier program>", in {function}\n'
        line, text = self.remark(frame.line, frame.column)
        return f'  File "<program>", line {line}, in {function}\n    {text}\n'


def _classify(raised: Raised) -> Raised:
    if raised.message.endswith("cannot suspend in this synchronous context"):
        hint = "; call it before the generator expression, `map` or sort that needs it"
        return dataclasses.replace(raised, message=raised.message + hint)
    if raised.type == "MemoryError":
        return dataclasses.replace(raised, kind="memory_limit")
    if raised.type == "TypeError" and " cannot leave the sandbox: " in raised.message:
        return dataclasses.replace(raised, kind="unusable_value")
    if raised.type == "AttributeError" and (unknown := _UNKNOWN_TOOL.match(raised.message)):
        path = ".".join(unknown.groups())
        message = f"there is no tool named {path}"
        return dataclasses.replace(
            raised, kind="unknown_tool", message=message, name=path.removeprefix("tools.")
        )
    if raised.type in ("NameError", "ModuleNotFoundError") and (missing := _MISSING.match(raised.message)):
        return dataclasses.replace(raised, name=missing[1] or missing[2])
    return raised
