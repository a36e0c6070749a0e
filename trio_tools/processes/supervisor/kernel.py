"""What the helpers ask of Linux: settings of their own, and finding and signalling their descendants."""

from __future__ import annotations

import ctypes
import os
import struct
from collections import namedtuple

from .landlock import call

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_SET_SECCOMP = 22
_PR_SET_CHILD_SUBREAPER = 36
_SECCOMP_MODE_FILTER = 2
_INSTRUCTION_SIZE = 8
_MAX_COMMAND = 256
# By number, because portable builds of Python, such as conda's, leave out `os.pidfd_open`.
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434

# Not typing.NamedTuple: importing typing would slow every start.
Process = namedtuple("Process", ["pid", "name", "parent", "start_time", "zombie"])


def adopt_orphans(adopt: bool = True) -> None:
    """Make this process a subreaper: its orphaned descendants become its children. Never for the host."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, adopt, 0, 0, 0)


def hide_memory() -> None:
    """Keep this process and its forks from being traced or read, until they `exec`."""
    call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def filter_system_calls(program: bytes) -> None:
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // _INSTRUCTION_SIZE, ctypes.addressof(instructions))
    call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, header, 0, 0)


def signal_on_parent_death(number: int) -> None:
    call("prctl", _PR_SET_PDEATHSIG, number, 0, 0, 0)


def set_name(name: bytes) -> None:
    call("prctl", _PR_SET_NAME, name, 0, 0, 0)


def open_pidfd(pid: int) -> int | None:
    """None if the process is gone, or the kernel has no pidfds."""
    try:
        return call("syscall", _SYS_PIDFD_OPEN, pid, 0)
    except OSError:
        return None


def _read(pid: int, file: str) -> bytes:
    try:
        fd = os.open(f"/proc/{pid}/{file}", os.O_RDONLY)
        try:
            return os.read(fd, 1024)
        finally:
            os.close(fd)
    except OSError:
        return b""


def look_up(pid: int) -> Process | None:
    head, _, tail = _read(pid, "stat").rpartition(b")")
    fields = tail.split(None, 20)
    if not fields:
        return None
    return Process(pid, head.partition(b"(")[2], int(fields[1]), int(fields[19]), fields[0] == b"Z")


def describe(process: Process) -> tuple[int, str, str]:
    command = _read(process.pid, "cmdline")[:_MAX_COMMAND].replace(b"\0", b" ").strip()
    return process.pid, process.name.decode(errors="replace"), command.decode(errors="replace")


def send(process: Process, *signals: int) -> bool:
    """Signal `process`, never another that has taken its pid. False if we may not."""
    # Opened before the check, so that it is known to refer to the process that was checked.
    pidfd = open_pidfd(process.pid)
    try:
        current = look_up(process.pid)
        if current is not None and current.start_time == process.start_time:
            for number in signals:
                if pidfd is None:
                    os.kill(process.pid, number)
                else:
                    call("syscall", _SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)
    except ProcessLookupError:
        pass
    except PermissionError:
        return False
    finally:
        if pidfd is not None:
            os.close(pidfd)
    return True


class Snapshot:
    """Who is whose child, from one pass over /proc."""

    def __init__(self) -> None:
        self.children: dict[int, list[Process]] = {}
        for entry in os.listdir("/proc"):
            if entry.isdigit() and (process := look_up(int(entry))):
                self.children.setdefault(process.parent, []).append(process)

    def descendants(self, pid: int, *, skip: set[int] | None = None) -> list[Process]:
        """Parents first, without the branches under `skip`. `pid` must be ourselves or an unreaped child."""
        found = [child for child in self.children.get(pid, ()) if not skip or child.pid not in skip]
        for parent in found:
            # The pass is not atomic: a "child" older than its parent belongs to the pid's last owner.
            found.extend(
                child for child in self.children.get(parent.pid, ()) if child.start_time >= parent.start_time
            )
        return found
