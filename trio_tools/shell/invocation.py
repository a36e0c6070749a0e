"""Handing a model's command to a shell."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ..processes import ProcessTree, feed, open_process_tree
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


@asynccontextmanager
async def open_command(
    executable: str, command: str, env: dict[str, str], *, terminal: int | None = None, **options: Any
) -> AsyncIterator[ProcessTree]:
    """Start a shell on `command`, with all its output on one stream. `options` are `open_process_tree`'s.

    The command is kept out of the shell's arguments, where `pgrep -f` and `pkill -f` would find it.
    """
    if not command.strip():
        raise ToolError("The command is empty.", kind="invalid_input")
    if "\0" in command:
        raise ToolError("The command contains a NUL character.", kind="invalid_input")
    try:
        script = os.fsencode(command)
    except UnicodeEncodeError as error:
        raise ToolError(f"The command cannot be encoded: {error}.", kind="invalid_input") from None
    is_long = len(script) > _LONGEST_ARGUMENT
    if terminal is None:
        env = {**_NO_PROMPTS, **env}
    elif is_long:
        message = f"With tty=true a command has at most {_LONGEST_ARGUMENT:,} bytes. Put it in a file."
        raise ToolError(message, kind="invalid_input")
    else:
        options.update(stdin=terminal, stdout=terminal)
    if is_long:
        arguments = [_SCRIPT_FROM_STDIN]
        options["stdin"] = subprocess.PIPE
    elif executable.endswith("bash") and _ONE_PROGRAM.fullmatch(command):
        # Bash then puts the program in its own place, so we see which signal killed it.
        arguments = ["--", command]
    else:
        arguments = [_SCRIPT_FROM_VARIABLE]
        env = {**env, "_TT": command}
    async with open_process_tree(
        [executable, "-c", *arguments], env={**_UNATTENDED, **env}, stderr=subprocess.STDOUT, **options
    ) as tree:
        if is_long:
            await feed(tree.stdin, script)  # The shell reads it all before it writes anything.
        yield tree
