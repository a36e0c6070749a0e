"""The host's end of a pipe to a process, and reading it as text."""

from __future__ import annotations

import os
import sys
from typing import TypeAlias

import trio

if sys.platform == "win32":
    from typing import Any

    Pipe: TypeAlias = Any  # `open_launcher` refuses first.
else:
    Pipe: TypeAlias = trio.lowlevel.FdStream


def open_pipe(*, sending: bool) -> tuple[Pipe, int]:
    """Make a pipe: our end, and the descriptor for the child."""
    reader, writer = os.pipe()
    return (Pipe(writer), reader) if sending else (Pipe(reader), writer)
