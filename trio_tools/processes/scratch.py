"""A private temporary folder that does not outlast a crash for long."""

from __future__ import annotations

import glob
import os
import stat
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager, suppress

import trio

from ..scopes import frozen_time

_PREFIX = "trio-tools-scratch-"
_OWN_PREFIX = f"{_PREFIX}{os.urandom(3).hex()}"  # Saves trying the lock of every other session's folder.


class ScratchFolder:
    """A new folder that only this user can enter. The host holds a kernel lock on it until `aclose`.

    Attributes:
        path: Where it is.
        fd: A descriptor for it.
    """

    def __init__(self) -> None:
        while True:
            self.path = os.path.realpath(tempfile.mkdtemp(prefix=_OWN_PREFIX))
            # Another host's sweep can come before our lock.
            with suppress(BlockingIOError, FileNotFoundError), ExitStack() as lock:
                self.fd = lock.enter_context(_opened(self.path, None))
                _lock(self.fd)
                os.stat(self.path)
                self._lock = lock.pop_all()
                return

    async def aclose(self) -> None:
        """Remove it, even when cancelled, and also this user's folders whose hosts have died."""
        with self._lock, trio.CancelScope(shield=True), frozen_time():
            await trio.to_thread.run_sync(_sweep, self.path, limiter=trio.CapacityLimiter(1))


@asynccontextmanager
async def open_scratch_folder() -> AsyncIterator[str]:
    """The path of a `ScratchFolder` that lasts as long as the block."""
    async with aclosing(ScratchFolder()) as folder:
        yield folder.path


def _lock(folder: int) -> None:
    if sys.platform == "win32":
        raise NotImplementedError("this needs a POSIX system")
    import fcntl

    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _sweep(own: str) -> None:
    if sys.platform == "win32":
        raise NotImplementedError("this needs a POSIX system")
    with suppress(OSError):
        _unlock_folder(own, None)
    _remove(own)
    for path in glob.glob(os.path.join(glob.escape(os.path.dirname(own)), f"{_PREFIX}*")):
        if _OWN_PREFIX in path:
            continue
        with suppress(OSError), _opened(path, None) as folder:
            if os.fstat(folder).st_uid == os.geteuid():
                _lock(folder)
                _remove(path)


def _remove(path: str) -> None:
    """Remove a tree of any depth, whatever its modes, by moving each folder in it up to the top."""
    with suppress(OSError), _opened(path, None) as top:
        folders = _clear(top, top)
        while folders:
            name = folders.pop()
            with suppress(OSError), _opened(name, top) as folder:
                folders += _clear(folder, top)
                os.rmdir(name, dir_fd=top)
        os.rmdir(path)


def _clear(folder: int, top: int) -> list[str]:
    """Remove the files in `folder`, move its folders to `top`, and return their new names."""
    moved = []
    for name in os.listdir(folder):
        with suppress(OSError):
            if _unlock_folder(name, folder):
                moved.append(os.urandom(8).hex())
                os.rename(name, moved[-1], src_dir_fd=folder, dst_dir_fd=top)
            else:
                os.unlink(name, dir_fd=folder)
    return moved


def _unlock_folder(name: str, parent: int | None) -> bool:
    """Give its owner every right to a folder. False for anything else, such as a link to one."""
    mode = os.lstat(name, dir_fd=parent).st_mode
    if stat.S_ISDIR(mode) and ~mode & stat.S_IRWXU:
        os.chmod(name, stat.S_IRWXU, dir_fd=parent)
    return stat.S_ISDIR(mode)


@contextmanager
def _opened(name: str, parent: int | None) -> Iterator[int]:
    if sys.platform == "win32":
        raise NotImplementedError("this needs a POSIX system")
    fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)
