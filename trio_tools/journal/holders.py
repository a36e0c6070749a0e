"""Telling whether the process that holds a session is alive.

Each open journal locks an empty file of its own, and signs its sessions with that file's name. The kernel
drops the lock when the process dies. A stored process id would not do: ids are reused, and mean nothing
between containers that share a volume.
"""

import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_INFIX = "-holder-"
_NAME = re.compile(r"\d+-[0-9a-f]{16}")

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int, *, shared: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _lock(descriptor: int, *, shared: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


@contextmanager
def holding(path: Path) -> Iterator[str]:
    """Be a live holder of the journal at `path`, and remove what dead ones left.

    Enter it in a write transaction, so that no other process finds the file before it is locked.
    """
    _sweep(path)
    holder = f"{os.getpid()}-{secrets.token_hex(8)}"
    file = _lock_file(path, holder)
    descriptor = os.open(file, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    try:
        _lock(descriptor, shared=False)
        yield holder
    finally:
        os.close(descriptor)
        with suppress(OSError):
            file.unlink()


def is_alive(path: Path, holder: str) -> bool:
    if not _NAME.fullmatch(holder):
        return False
    try:
        with _lock_file(path, holder).open("rb") as file:
            _lock(file.fileno(), shared=True)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False


def _lock_file(path: Path, holder: str) -> Path:
    return path.with_name(path.name + _INFIX + holder)


def _sweep(path: Path) -> None:
    for name in os.listdir(path.parent):
        journal, _, holder = name.rpartition(_INFIX)
        if journal == path.name and _NAME.fullmatch(holder) and not is_alive(path, holder):
            _lock_file(path, holder).unlink(missing_ok=True)
