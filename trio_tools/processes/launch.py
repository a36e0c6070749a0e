"""What a process tree is on every system. `supervised` and `groups` each start and end one in their way."""

from __future__ import annotations

import os
import signal
import sys
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import psutil
import trio

from ..scopes import real_time
from .pipes import Pipe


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
    pipes: dict[str, Pipe]  # our ends, by the stream's name
    grace: float


class ProcessTree(ABC):
    """A command and all its descendants. Made by `open_process_tree`.

    Attributes:
        pid: The command's process id; or its helper's, if it killed that before we learned its own.
        leftovers: Once ended, the descendants that were still running and had to be signalled.
        survivors: Once ended, the processes that could not be killed.
    """

    pid = 0
    leftovers: tuple[ProcessInfo, ...] = ()
    survivors: tuple[ProcessInfo, ...] = ()

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._signalled: tuple[ProcessInfo, ...] = ()
        self._ended = False
        self._ending_lock = trio.Lock()

    @property
    def stdin(self) -> Pipe:
        """A `trio.abc.SendStream`, if the tree was opened with `stdin=subprocess.PIPE`."""
        return self._pipe("stdin")

    @property
    def stdout(self) -> Pipe:
        """A `trio.abc.ReceiveStream`. Descendants may hold it open after the command has exited."""
        return self._pipe("stdout")

    @property
    def stderr(self) -> Pipe:
        """As `stdout`."""
        return self._pipe("stderr")

    def _pipe(self, name: str) -> Pipe:
        if name not in self._launch.pipes:
            raise RuntimeError(f"this tree was not opened with {name}=subprocess.PIPE")
        return self._launch.pipes[name]

    @property
    @abstractmethod
    def returncode(self) -> int | None:
        """The command's exit code, minus the signal that killed it, or None while it runs."""

    @abstractmethod
    async def wait(self) -> int:
        """Wait for the command itself to exit, whatever its descendants do. Cancelling stops nothing."""

    @abstractmethod
    async def wait_empty(self) -> None:
        """Wait until the command and all its descendants have exited. Cancelling stops nothing."""

    async def end(self) -> None:
        """End the tree now, leaving the pipes open to be read. Cannot be cancelled; may be repeated."""
        if self._ended:
            return
        with trio.CancelScope(shield=True), real_time():
            async with self._ending_lock:
                if not self._ended:
                    await self._end()
                    self._ended = True
                    gone = {self.pid, *(process.pid for process in self.survivors)}
                    self.leftovers = tuple(process for process in self._signalled if process.pid not in gone)

    @abstractmethod
    async def _end(self) -> None:
        """Called once, under a shield. It sets `_signalled` and `survivors`."""


class Launcher(Protocol):
    """Starts process trees. `open_launcher` makes one; pass it to `open_process_tree`."""

    async def start(self, launch: Launch) -> ProcessTree:
        """Start the command, as the root of a new tree."""

    async def aclose(self) -> None:
        """Called once, under a shield."""


class Confinement(Protocol):
    """The rules for the trees of a `confine_launcher`."""

    seccomp_filter: bytes
    """A BPF program, or nothing."""

    def create_ruleset(self) -> int:
        """A new descriptor from `landlock.create_ruleset`."""

    def inodes(self) -> object:
        """A rule holds for an inode, so the ruleset is made again when this changes."""
