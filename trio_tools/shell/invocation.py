"""Turning a model's command into a program, an environment and an input."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from ..results import ToolError

# Nobody is there to page or edit.
_UNATTENDED = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "MANPAGER": "cat",
    "EDITOR": "false",
    "VISUAL": "false",
    "GIT_EDITOR": "true",  # Accepts a merge's default message; an empty one still fails.
    "PYTHONUNBUFFERED": "1",  # Or a script killed at its deadline would seem to have printed nothing.
}
_NO_PROMPTS = {"GIT_TERMINAL_PROMPT": "0", "DEBIAN_FRONTEND": "noninteractive"}

_LONGEST_ARGUMENT = 100_000  # Linux refuses an argument or a variable over 128 KiB.
_ONE_PROGRAM = re.compile(r"""(?!\s*time\b)(?:[^;&|\n`()<>!'"\\]|'[^']*'|"[^"`$\\]*")*""")
_SCRIPT_FROM_VARIABLE = '_tt=$_TT; unset _TT; eval " $_tt"'
_SCRIPT_FROM_STDIN = 'eval " $(cat)"'


class Invocation(NamedTuple):
    """How a shell is to be started for one command."""

    argv: list[str]
    env: dict[str, str]
    stdin: bytes | None = None


def prepare(executable: str, command: str, *, tty: bool) -> Invocation:
    """Keep the command out of the shell's arguments, where `pgrep -f` and `pkill -f` would find it."""
    if not command.strip():
        raise ToolError("The command is empty.", kind="invalid_input")
    if "\0" in command:
        raise ToolError("The command contains a NUL character.", kind="invalid_input")
    try:
        script = os.fsencode(command)
    except UnicodeEncodeError as error:
        raise ToolError(f"The command cannot be encoded: {error}.", kind="invalid_input") from None
    env = _UNATTENDED if tty else {**_UNATTENDED, **_NO_PROMPTS}
    if len(script) > _LONGEST_ARGUMENT:
        if tty:
            message = f"With tty=true a command has at most {_LONGEST_ARGUMENT:,} bytes. Put it in a file."
            raise ToolError(message, kind="invalid_input")
        return Invocation([executable, "-c", _SCRIPT_FROM_STDIN], env, script)
    if executable.endswith("bash") and _ONE_PROGRAM.fullmatch(command):
        # Bash then puts the program in its own place, so we see which signal killed it.
        return Invocation([executable, "-c", "--", command], env)
    return Invocation([executable, "-c", _SCRIPT_FROM_VARIABLE], {**env, "_TT": command})
