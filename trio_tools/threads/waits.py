"""What a thread waits on, as Linux tells it, and how to end that wait. An unknown wait is left alone."""

import os
import platform
import signal
import socket
import stat
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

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
_WNOTHREAD = 0x20000000


@dataclass(frozen=True)
class Wait:
    """A wait for a process, for descriptors, or, with neither, for time to pass."""

    pid: int | None = None
    descriptors: tuple[int, ...] = ()


def current_wait(thread: int) -> Wait | None:
    """What the thread with this native id is blocked on, if it is a kind of wait that we may end."""
    try:
        number, *rest = _read(f"/proc/self/task/{thread}/syscall").split()
        kind = _KINDS.get(int(number)) if number.isdigit() else None
        match kind, [int(argument, 16) for argument in rest]:
            case "descriptor", [descriptor, *_]:
                return Wait(descriptors=(descriptor,))
            case "poll", [address, count, *_] if count:
                polled = struct.iter_unpack("ihh", _memory(address, 8 * count))
                return Wait(descriptors=tuple(descriptor for descriptor, _, _ in polled))
            case "select", [count, reading, writing, *_]:  # with no descriptors, Python 3.10's sleep
                sets = [_memory(address, (count + 7) // 8) for address in (reading, writing) if address]
                selected = (n for n in range(count) if any(bits[n // 8] >> n % 8 & 1 for bits in sets))
                return Wait(descriptors=tuple(selected))
            case "sleep", [1, 1, *_]:  # until a monotonic time; C code, as in SQLite's lock, uses usleep
                return Wait()
            case ("wait4", [pid, *_]) | ("waitid", [1, pid, *_]):
                return Wait(pid=pid)
    except OSError:
        pass
    return None


def present_children() -> set[int]:
    """As `children_of` this thread. Every call asks, and there are rarely any, which is quicker to learn."""
    if sys.platform == "linux":
        with suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WNOTHREAD)  # it reaps nothing
            return children_of(threading.get_native_id())
    return set()


def children_of(thread: int, process: int | str = "self") -> set[int]:
    """The processes that this thread started, and that nobody has reaped."""
    try:
        return set(map(int, _read(f"/proc/{process}/task/{thread}/children").split())) if _KINDS else set()
    except OSError:
        return set()


def _read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _memory(address: int, size: int) -> bytes:
    with open("/proc/self/mem", "rb", buffering=0) as memory:  # unlike a pointer, it cannot crash
        memory.seek(address)
        return memory.read(size)


@dataclass
class Target:
    """What must end so that a wait does. For a sleep that is nothing, since nothing can cut it short."""

    connection: socket.socket | None = None
    children: set[int] = field(default_factory=set)
    pipes: tuple[int, ...] = ()

    def end(self, grace: float) -> None:
        if self.connection:
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)
        if self.children:
            pipes = {_link(f"/proc/self/fd/{pipe}") for pipe in self.pipes}
            for pipe in self.pipes:
                _feed_line(pipe)
            end_trees(self.children, grace, pipes)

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
        modes = {descriptor: os.fstat(descriptor).st_mode for descriptor in wait.descriptors}
        pipes = tuple(descriptor for descriptor, mode in modes.items() if stat.S_ISFIFO(mode))
        if pid := (popen.pid if popen else wait.pid):
            return Target(children={pid}, pipes=pipes) if pid in own else None
        if not modes:
            return Target()
        if len(pipes) == len(modes):
            names = {_link(f"/proc/self/fd/{pipe}") for pipe in pipes}
            holders = {pid for pid in own if _holds(pid, names)}
            return Target(children=holders, pipes=pipes) if holders else None
        if len(modes) == 1 and stat.S_ISSOCK(*modes.values()):
            return _connection(*modes)
    except OSError:
        pass  # the wait is over, and its descriptor closed
    return None


def _connection(descriptor: int) -> Target | None:
    waits = [current_wait(int(thread)) for thread in os.listdir("/proc/self/task")]
    if sum(descriptor in wait.descriptors for wait in waits if wait) > 1:
        return None  # another thread is using it
    # A copy, since the number may be reused. The flag keeps a default timeout from being applied to it.
    flag = getattr(socket, "SOCK_NONBLOCK", 0)
    copy = socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM | flag)
    kind, listens = (copy.getsockopt(socket.SOL_SOCKET, o) for o in (socket.SO_TYPE, socket.SO_ACCEPTCONN))
    if kind == socket.SOCK_STREAM and not listens:
        return Target(connection=copy)
    copy.close()
    return None


def _feed_line(pipe: int) -> None:
    """Give `for line in pipe` an item, so that the exception lands inside the loop's `try` or `with`."""
    path = f"/proc/self/fd/{pipe}"
    with suppress(OSError):
        if sys.platform == "linux" and not os.lstat(path).st_mode & stat.S_IWUSR:  # ours is the reading end
            with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as other_end:
                other_end.write(b"\n")


def end_trees(children: Iterable[int], grace: float, pipes: Iterable[str] = ()) -> None:
    """Send TERM to these children and their descendants, and KILL to those that outlast `grace`."""
    tree = _processes(children)
    tree += _orphans(tree, set(pipes))
    for name in ("SIGTERM", "SIGKILL"):
        tree = _freeze(tree)
        for number in (getattr(signal, name), getattr(signal, "SIGCONT")):  # noqa: B009 (not on Windows)
            for process in tree:
                with suppress(psutil.Error):
                    process.send_signal(number)
        deadline = time.monotonic() + grace
        while (tree := [each for each in tree if _is_alive(each)]) and time.monotonic() < deadline:
            time.sleep(0.002)


def _freeze(roots: list[psutil.Process]) -> list[psutil.Process]:
    """Stop whole trees, parents first, so that no shell sees a step die and starts the next."""
    tree, seen = list(roots), {root.pid for root in roots}
    for process in tree:
        with suppress(psutil.Error):
            process.suspend()
            children = {pid for thread in process.threads() for pid in children_of(thread.id, process.pid)}
            tree += _processes(children - seen)
            seen |= children
    return tree


def _processes(pids: Iterable[int]) -> list[psutil.Process]:
    found = []
    for pid in pids:
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


def _orphans(children: list[psutil.Process], pipes: set[str]) -> list[psutil.Process]:
    """Descendants whose parent has gone, known by a child's pipe or by its process group."""
    found = []
    if children and sys.platform == "linux":
        host, groups = psutil.Process(), {child.pid for child in children}
        born = min(child.create_time() for child in children)
        for process in _processes(psutil.pids()):
            with suppress(psutil.Error, OSError):
                pid = process.pid
                is_related = process.create_time() >= born and (
                    os.getpgid(pid) in groups or _holds(pid, pipes)
                )
                if is_related and host not in (process, *process.parents()):
                    found.append(process)
    return found


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _holds(pid: int, pipes: set[str]) -> bool:
    try:
        return any(_link(path) in pipes for path in Path(f"/proc/{pid}/fd").iterdir())
    except OSError:
        return False


def _link(path: str | Path) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return str(path)  # closed meanwhile; this matches no other
