"""What a child process inherits of the host's environment."""

from __future__ import annotations

import os
from collections.abc import Mapping

INHERITED_VARIABLES = (
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "TMPDIR",
    "TZ",
    "LANG",
    "LC_ALL",
    "LC_CTYPE",
    "VIRTUAL_ENV",
)

# Without these, some installations of Python cannot start.
INTERPRETER_VARIABLES = ("PYTHONHOME", "LD_LIBRARY_PATH")


def inherit(names: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name in names if (value := os.environ.get(name)) is not None}


def check_environment(env: Mapping[str, str]) -> None:
    """Raise unless a process can be given `env`. Values may be secrets, so no message shows one."""
    for name, value in env.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError(f"{name!r} is not a valid name for an environment variable")
        if not isinstance(value, str):
            raise TypeError(f"environment variable {name} must be a str, not {type(value).__name__}")
        if "\0" in value:
            raise ValueError(f"environment variable {name} contains a NUL character")
