"""What a process tree needs from an operating system's way of starting and ending one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Protocol


class ProcessInfo(NamedTuple):
    """A process. As text it shows its name but not its `command`, whose arguments may hold secrets."""

    pid: int
    name: str
    command: str

    def __str__(self) -> str:
        return f"`{self.name}` (pid {self.pid})"


@dataclass(frozen=True)
class Launch:
    argv: list[bytes]
    cwd: bytes
    env: dict[bytes, bytes]
    streams: tuple[int, int, int]  # descriptors or `subprocess` constants
    grace: float


class Ending(NamedTuple):
    stopped: tuple[ProcessInfo, ...] = ()
    survivors: tuple[ProcessInfo, ...] = ()


class Running(Protocol):
    pid: int

    def poll(self) -> int | None: ...

    async def wait(self) -> int: ...

    async def wait_empty(self) -> None: ...

    async def end(self) -> Ending:
        """Called once, under a shield."""


class Launcher(Protocol):
    """Starts process trees. `open_launcher` makes one; pass it to `open_process_tree`."""

    async def start(self, launch: Launch) -> Running: ...

    async def aclose(self) -> None:
        """Called once, under a shield."""
