"""What a thread waits on, as Linux tells it, and how to end that wait. An unknown wait is left alone."""

import math
import os
import platform
import re
import select
import socket
import stat
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from .children import end_trees, processes

# By what the first arguments name. Locks (futex) and event loops (epoll) are missing on purpose.
_SYSTEM_CALLS = {
    "x86_64": {
        "descriptor": (0, 1, 19, 20, 42, 44, 45, 46, 47),  # read, write, connect, send, recv and their kin
        "poll": (7, 271),
        "select": (23, 270),
        "sleep": (230,),
        "wait4": (61,),
        "waitid": (247,),
    },
    "aarch64": {
        "descriptor": (63, 64, 65, 66, 203, 206, 207, 211, 212),
        "poll": (73,),
        "select": (72,),
        "sleep": (115,),
        "wait4": (260,),
        "waitid": (95,),
    },
}
_KINDS = {
    number: kind
    for kind, numbers in _SYSTEM_CALLS.get(platform.machine(), {}).items()
    for number in numbers
    if sys.platform == "linux" and sys.maxsize > 2**32
}


@dataclass(frozen=True)
class Wait:
    """A wait for a process, for descriptors, or, with neither, for time to pass."""

    thread: int
    pid: int | None = None
    descriptors: tuple[int, ...] = ()
    wakes_at: int | None = None
    """The address of the time at which a sleep ends."""


def current_wait(thread: int) -> Wait | None:
    """What the thread with this native id is blocked on, if it is a kind of wait that we may end."""
    try:
        number, *rest = Path(f"/proc/self/task/{thread}/syscall").read_bytes().split()
        kind = _KINDS.get(int(number)) if number.isdigit() else None
        match kind, [int(argument, 16) for argument in rest]:
            case "descriptor", [descriptor, *_]:
                return Wait(thread, descriptors=(descriptor,))
            case "poll", [address, count, *_] if count:
                polled = struct.iter_unpack("ihh", read_memory(address, 8 * count))
                return Wait(thread, descriptors=tuple(descriptor for descriptor, _, _ in polled))
            case "select", [count, reading, writing, *_]:  # with no descriptors, Python 3.10's sleep
                sets = [read_memory(address, (count + 7) // 8) for address in (reading, writing) if address]
                selected = (n for n in range(count) if any(bits[n // 8] >> n % 8 & 1 for bits in sets))
                return Wait(thread, descriptors=tuple(selected))
            case "sleep", [1, 1, address, *_]:  # until a monotonic time; SQLite's lock, in C, uses usleep
                return Wait(thread, wakes_at=address)
            case ("wait4", [pid, *_]) | ("waitid", [1, pid, *_]):
                return Wait(thread, pid=pid)
    except OSError:
        pass
    return None


def read_memory(address: int, size: int) -> bytes:
    with open("/proc/self/mem", "rb", buffering=0) as memory:  # unlike a pointer, it cannot crash
        memory.seek(address)
        return memory.read(size)


@dataclass
class Target:
    """What must end so that a wait does. For a sleep that is nothing."""

    connection: socket.socket | None = None
    children: set[int] = field(default_factory=set)
    pipes: dict[int, str] = field(default_factory=dict)

    def end(self, grace: float) -> None:
        if self.connection:
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)
        if self.children:
            born = min((child.create_time() for child in processes(self.children)), default=math.inf)
            for pipe in self.pipes:
                _feed_line(pipe)
            end_trees(self.children, grace)
            if held := {name for pipe, name in self.pipes.items() if not _has_hung_up(pipe)}:
                end_trees(_orphans_holding(held, born), grace)

    def close(self) -> None:
        if self.connection:
            self.connection.close()


def find_target(wait: Wait, popen: "subprocess.Popen[bytes] | None", own: set[int]) -> Target | None:
    """What to end, or None if that may be somebody else's.

    Args:
        popen: The process in whose method the thread waits.
        own: The processes that the thread's present work started.
    """
    if any(descriptor <= 2 for descriptor in wait.descriptors):
        return None  # the host's standard streams
    try:
        names = {descriptor: _name(descriptor) for descriptor in wait.descriptors}
        pipes = {descriptor: name for descriptor, name in names.items() if name.startswith(("pipe:", "pty:"))}
        if pid := (popen.pid if popen else wait.pid):
            return Target(children={pid}, pipes=pipes) if pid in own else None
        if not names:
            return Target()
        if pipes == names:
            holders = {pid for pid in own if _holds(pid, set(pipes.values()))}
            return Target(children=holders, pipes=pipes) if holders else None
        if len(names) == 1 and names[wait.descriptors[0]].startswith("socket:"):
            return _connection(wait.descriptors[0], wait.thread)
    except OSError:
        pass  # the wait is over, and its descriptor closed
    return None


def _name(descriptor: int) -> str:
    """Its link in /proc; for a terminal that we control, `pty:` and the link of its other end."""
    name = os.readlink(f"/proc/self/fd/{descriptor}")
    if name.endswith("/ptmx"):
        for number in re.findall(r"tty-index:\s*(\d+)", Path(f"/proc/self/fdinfo/{descriptor}").read_text()):
            return f"pty:/dev/pts/{number}"
    return name


def _connection(descriptor: int, thread: int) -> Target | None:
    if _census.threads_waiting_on(descriptor) - {thread}:
        return None
    # A copy, since the number may be reused. The flag keeps a default timeout from being applied to it.
    flag = getattr(socket, "SOCK_NONBLOCK", 0)
    copy = socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM | flag)
    kind, listens = (copy.getsockopt(socket.SOL_SOCKET, o) for o in (socket.SO_TYPE, socket.SO_ACCEPTCONN))
    if kind == socket.SOCK_STREAM and not listens:
        return Target(connection=copy)
    copy.close()
    return None


class _Census:
    """The waits of all threads. A dead server times out many calls at once, and they share one count."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waits: list[Wait | None] = []
        self._good_until = -math.inf

    def threads_waiting_on(self, descriptor: int) -> set[int]:
        with self._lock:
            if time.monotonic() > self._good_until:
                self._waits = [current_wait(int(thread)) for thread in os.listdir("/proc/self/task")]
                self._good_until = time.monotonic() + 0.1
            seen = [wait for wait in self._waits if wait and descriptor in wait.descriptors]
        return {wait.thread for wait in seen if current_wait(wait.thread) == wait}


_census = _Census()


def _feed_line(pipe: int) -> None:
    """Give `for line in pipe` an item, so that the exception lands inside the loop's `try` or `with`."""
    path = f"/proc/self/fd/{pipe}"
    with suppress(OSError):
        if sys.platform == "linux" and not os.lstat(path).st_mode & stat.S_IWUSR:  # ours is the reading end
            with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as other_end:
                other_end.write(b"\n")


def _has_hung_up(pipe: int) -> bool:
    if sys.platform != "linux":
        return True
    poller = select.poll()
    poller.register(pipe, 0)
    return bool(poller.poll(0))


def _orphans_holding(pipes: set[str], born: float) -> Iterator[int]:
    """Descendants of a child that was `born` then, known only by its pipes since their parents have gone."""
    host = psutil.Process()
    for process in processes(psutil.pids()):
        with suppress(psutil.Error):
            holds = process.create_time() >= born and _holds(process.pid, pipes)
            if holds and host not in (process, *process.parents()):
                yield process.pid


def _holds(pid: int, pipes: set[str]) -> bool:
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):  # closed meanwhile
                if (name := os.readlink(f"/proc/{pid}/fd/{descriptor}")) in pipes or f"pty:{name}" in pipes:
                    return True
    return False
