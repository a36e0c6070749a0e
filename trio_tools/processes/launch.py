"""What a process tree needs from an operating system's way of starting and ending one, and what it learns."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import psutil


class ProcessInfo(NamedTuple):
    """A process. As text it shows its name but not its `command`, whose arguments may hold secrets."""

    pid: int
    name: str
    command: str

    def __str__(self) -> str:
        return f"`{self.name}` (pid {self.pid})"


def describe_exit(returncode: int) -> str:
    """Such as "exited with code 1" or "was killed by SIGSEGV"."""
    if returncode >= 0:
        return f"exited with code {returncode}"
    try:
        return f"was killed by {signal.Signals(-returncode).name}"
    except ValueError:
        return f"was killed by signal {-returncode}"


def is_alive(process: psutil.Process) -> bool:
    """False for a zombie, and for a process whose pid has passed to another."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def group_members(group: int) -> set[psutil.Process]:
    """The processes in a process group."""
    if sys.platform == "win32":
        raise NotImplementedError("this needs a POSIX system")
    members = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group:
                members.add(psutil.Process(pid))
    return members


@dataclass(frozen=True)
class Launch:
    """A command to start."""

    argv: list[bytes]
    cwd: bytes
    env: dict[bytes, bytes]
    streams: tuple[int, int, int]  # descriptors or `subprocess` constants
    grace: float


class Teardown(NamedTuple):
    """What ending a tree found: the processes that it signalled, and those that outlived it."""

    stopped: tuple[ProcessInfo, ...] = ()
    survivors: tuple[ProcessInfo, ...] = ()


class PlatformTree(Protocol):
    """The part of a `ProcessTree` that depends on the operating system."""

    pid: int

    def poll(self) -> int | None:
        """The command's exit status, or `None` while it runs."""

    async def wait(self) -> int:
        """Return the exit status once the command has exited."""

    async def wait_empty(self) -> None:
        """Return once its descendants have exited too."""

    async def end(self) -> Teardown:
        """Called once, under a shield."""


class Launcher(Protocol):
    """Starts process trees. `open_launcher` makes one; pass it to `open_process_tree`."""

    async def start(self, launch: Launch) -> PlatformTree:
        """Start the command, as the root of a new tree."""

    async def aclose(self) -> None:
        """Called once, under a shield."""
