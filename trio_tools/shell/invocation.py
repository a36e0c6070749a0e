"""Turning a model's command into a program, a directory and an environment."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ..processes import StrPath, check_environment
from ..results import ToolError

# Nobody is there to page, edit or answer.
_UNATTENDED = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "EDITOR": "false",
    "VISUAL": "false",
    "GIT_EDITOR": "true",  # Accepts a merge's default message; an empty one still fails.
    "GIT_TERMINAL_PROMPT": "0",
    "DEBIAN_FRONTEND": "noninteractive",
    "PYTHONUNBUFFERED": "1",  # Or a script killed at its deadline would seem to have printed nothing.
}
_LONGEST_ARGUMENT = 100_000  # Linux refuses one over 128 KiB.
_SCRIPT_FROM_STDIN = 'eval "$(cat)"'


class Invocation:
    def __init__(
        self, executable: StrPath | None, cwd: StrPath | None, env: Mapping[str, str] | None
    ) -> None:
        self.env = {**_UNATTENDED, **(env or {})}
        check_environment(self.env)
        self.cwd = None if cwd is None else os.path.abspath(os.path.expanduser(cwd))
        if self.cwd is not None and not os.path.isdir(self.cwd):
            raise NotADirectoryError(f"the cwd of Shell is not a directory: {self.cwd}")
        wanted = ("bash", "sh", "/bin/sh") if executable is None else (os.fspath(executable),)
        found = next(filter(None, map(shutil.which, wanted)), None)
        if found is None:
            raise FileNotFoundError(f"Shell found no executable named {wanted[0]!r}")
        self.executable = os.path.abspath(found)

    def prepare(self, command: str) -> tuple[list[str], bytes | None]:
        """The arguments that run `command`, and the input that they need."""
        if not command.strip():
            raise ToolError("The command is empty.", kind="invalid_input")
        if "\0" in command:
            raise ToolError("The command contains a NUL character.", kind="invalid_input")
        try:
            script = os.fsencode(command)
        except UnicodeEncodeError as error:
            raise ToolError(f"The command cannot be encoded: {error}.", kind="invalid_input") from None
        if len(script) <= _LONGEST_ARGUMENT:
            return [self.executable, "-c", "--", command], None
        return [self.executable, "-c", _SCRIPT_FROM_STDIN], script


@contextmanager
def explain_launch_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"The shell could not be started: {error}", kind="launch") from error
