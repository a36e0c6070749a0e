"""Private folders that confined commands cannot write, and that do not outlast a crash for long."""

from __future__ import annotations

import os
import platform
import stat
import sys
import tempfile
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from functools import cache

import trio

from ..scopes import frozen_time

# A lock on a folder holds on one machine, and several may share a home. So each sweeps only its own.
_PREFIX = f"trio-tools-scratch-{zlib.crc32(os.fsencode(platform.node())):08x}-"
_OWN_PREFIX = f"{_PREFIX}{os.urandom(3).hex()}"  # Saves trying the lock of every other session's folder.


def scratch_root() -> str:
    """Where scratch folders are made: `trio-tools` in `$XDG_STATE_HOME`, by default `~/.local/state`.

    Every confined command can write in the temporary directory, so that serves only if this cannot.
    """
    state = os.environ.get("XDG_STATE_HOME", "")
    home = os.path.expanduser("~")
    if not os.path.isabs(state) and is_ours(home):
        state = os.path.join(home, ".local", "state")
    if os.path.isabs(state):
        with suppress(OSError):
            return _usable_root(os.path.join(state, "trio-tools"))
    return os.path.realpath(tempfile.gettempdir())


@cache  # Or a command could send later folders to the temporary directory, with a `chmod` of this one.
def _usable_root(root: str) -> str:
    os.makedirs(root, 0o700, exist_ok=True)
    tempfile.TemporaryFile(dir=root).close()  # `os.access` does not know if the host itself is confined.
    return os.path.realpath(root)


def is_ours(folder: str | int) -> bool:
    """Whether it exists and is this user's. Under sudo the home folder is not, so make nothing there."""
    try:
        return sys.platform == "win32" or os.stat(folder).st_uid == os.geteuid()
    except OSError:
        return False


class ScratchFolder:
    """A new folder that only this user can enter. The host holds a kernel lock on it until `aclose`.

    Attributes:
        path: Where it is, free of links.
        fd: A descriptor for it, which stays right whatever becomes of the path.
    """

    def __init__(self) -> None:
        root = scratch_root()
        os.makedirs(root, 0o700, exist_ok=True)
        while True:
            self.path = tempfile.mkdtemp(prefix=_OWN_PREFIX, dir=root)
            # Another host's sweep can come before our lock.
            with suppress(BlockingIOError, FileNotFoundError), ExitStack() as lock:
                self.fd = lock.enter_context(_opened(self.path))
                _lock(self.fd)
                os.stat(self.path)
                self._lock = lock.pop_all()
                return

    async def aclose(self) -> None:
        """Remove it, even when cancelled, and also this user's folders whose hosts have died."""
        with self._lock, trio.CancelScope(shield=True), frozen_time():
            await trio.to_thread.run_sync(self._remove, limiter=trio.CapacityLimiter(1))

    def _remove(self) -> None:
        with suppress(OSError):
            os.chmod(self.fd, stat.S_IRWXU)
            _empty(self.fd)
            os.rmdir(self.path)
        with suppress(OSError):
            sweep_scratch_folders(os.path.dirname(self.path))


@asynccontextmanager
async def open_scratch_folder() -> AsyncIterator[str]:
    """The path of a `ScratchFolder` that lasts as long as the block."""
    async with aclosing(ScratchFolder()) as folder:
        yield folder.path


def sweep_scratch_folders(root: str) -> None:
    """Remove this user's scratch folders in `root` whose hosts have died."""
    with _opened(root) as parent:
        for name in os.listdir(parent):
            if name.startswith(_PREFIX) and not name.startswith(_OWN_PREFIX):
                with suppress(OSError), _opened(name, parent) as folder:
                    if is_ours(folder):
                        _lock(folder)
                        _empty(folder)
                        os.rmdir(name, dir_fd=parent)


def _lock(folder: int) -> None:
    if sys.platform != "win32":  # `_opened` refuses first.
        import fcntl

        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _empty(top: int) -> None:
    """Empty a tree of any depth, whatever its modes, by moving each folder in it up to the top."""
    names = _clear(top, top)
    while names:
        name = names.pop()
        with suppress(OSError), _opened(name, top) as folder:
            names += _clear(folder, top)
            os.rmdir(name, dir_fd=top)


def _clear(folder: int, top: int) -> list[str]:
    """Remove the files in `folder`, move its folders to `top`, and return their new names."""
    moved = []
    for name in os.listdir(folder):
        with suppress(OSError):
            mode = os.lstat(name, dir_fd=folder).st_mode
            if not stat.S_ISDIR(mode):
                os.unlink(name, dir_fd=folder)
                continue
            if mode & stat.S_IRWXU != stat.S_IRWXU:
                os.chmod(name, stat.S_IRWXU, dir_fd=folder)
            moved.append(os.urandom(8).hex())
            os.rename(name, moved[-1], src_dir_fd=folder, dst_dir_fd=top)
    return moved


@contextmanager
def _opened(name: str, parent: int | None = None) -> Iterator[int]:
    if sys.platform == "win32":
        raise NotImplementedError("this needs a POSIX system")
    fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)
