"""Measures a workspace while a program runs, and finds the files that it wrote."""

import contextlib
import math
import os
import stat
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

import trio

from ..runtime import Context
from ..scopes import frozen_time
from .real_clock import move_on_after_really, sleep_really
from .workspace import MAX_DEPTH, MAX_FILES, MAX_SIZE, Folder

_LEAST_SCAN_INTERVAL = 0.1
_FILES_IN_TEXT = 20
_ONLY_A_FOLDER = getattr(os, "O_DIRECTORY", 0) | getattr(os, "O_NOFOLLOW", 0)  # Windows has neither


@dataclass
class _Contents:
    size: int = 0
    count: int = 0
    files: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    """The size, time of writing and inode of each."""
    check_cancelled: Callable[[], None] = lambda: None

    def add_folder(self, path: str, parent: int, prefix: str = "") -> None:
        self.check_cancelled()
        # By descriptor, so that a program cannot lead the host outside by swapping a folder for a link.
        folder = os.open(path, _ONLY_A_FOLDER, dir_fd=parent)
        try:
            for name in os.listdir(folder):
                self.count += 1
                with contextlib.suppress(OSError):  # it has gone, or it is not ours to see
                    found = os.lstat(name, dir_fd=folder)
                    if not stat.S_ISDIR(found.st_mode):
                        self.size += found.st_size
                        self.files[prefix + name] = found.st_size, found.st_mtime_ns, found.st_ino
                    elif prefix.count("/") < MAX_DEPTH:
                        self.add_folder(name, folder, f"{prefix}{name}/")
                    else:
                        self.size += 2 * MAX_SIZE  # anything could be in there
        finally:
            os.close(folder)

    def add_nameless_files(self, pid: int) -> None:
        """Such as those of `tempfile.TemporaryFile`."""
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                found = descriptor.stat()
                if found.st_nlink == 0:
                    self.size += found.st_size


class Watch:
    """Looks at the folder before, during and after one program.

    Only a mount could give it a quota, and that needs privilege. So a program may overshoot between looks.
    """

    def __init__(self, ctx: Context, folder: Folder) -> None:
        self._ctx = ctx
        self._folder = folder
        self._before: _Contents | None = None
        self._pid: int | None = None
        self.exceeded = False

    async def begin(self, pid: int) -> None:
        self._pid = pid
        self._before = await self._scan()
        # Or programs that each overshoot would fill the disk between them. The worker cannot lift the limit.
        overfull = self._folder.is_scratch and self._before.size >= 2 * MAX_SIZE
        if sys.platform == "linux":
            import resource

            with contextlib.suppress(ProcessLookupError):
                _, most = resource.prlimit(pid, resource.RLIMIT_FSIZE)
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (0 if overfull else most, most))

    async def wait_until_exceeded(self) -> None:
        interval = _LEAST_SCAN_INTERVAL
        while not self.exceeded:
            await sleep_really(interval)
            started = perf_counter()
            await self._scan()
            interval = max(_LEAST_SCAN_INTERVAL, 4 * (perf_counter() - started))

    def has_changed(self) -> bool:
        """Whether anything was written, made or removed since `begin`."""
        assert self._before is not None
        now = _Contents()
        with contextlib.suppress(OSError):
            now.add_folder(".", self._folder.fd)
        return now.count != self._before.count or now.files != self._before.files

    async def report(self, *, cancelled: bool) -> None:
        """Add the files that were written to the call's result."""
        self._pid = None
        if self._before is None:
            return
        with self._ctx.frozen_time():
            seconds = self._ctx.grace / 4 if cancelled else math.inf
            async with move_on_after_really(seconds, shield=cancelled):
                files = (await self._scan()).files
                written = sorted(name for name in files if files[name] != self._before.files.get(name))
                self._list({name: files[name][0] for name in written})

    def _list(self, sizes: dict[str, int]) -> None:
        sizes = {os.fsencode(name).decode(errors="backslashreplace"): size for name, size in sizes.items()}
        self._ctx.metadata["files"] = names = list(sizes)
        if names:
            shown = ", ".join(f"{name!r} ({sizes[name]:,} bytes)" for name in names[:_FILES_IN_TEXT])
            more = f", and {len(names) - _FILES_IN_TEXT:,} more" if len(names) > _FILES_IN_TEXT else ""
            self._ctx.note(f"Files written: {shown}{more}.")

    async def _scan(self) -> _Contents:
        def scan(pid: int | None) -> None:
            with contextlib.suppress(OSError):  # a tool removed the folder, or the worker has died
                now.add_folder(".", self._folder.fd)
                if pid is not None:
                    now.add_nameless_files(pid)

        now = _Contents(check_cancelled=trio.from_thread.check_cancelled)
        with frozen_time():  # or a `MockClock` would jump over the grace while a last scan ends
            await trio.to_thread.run_sync(scan, self._pid, limiter=trio.CapacityLimiter(1))
        before = self._before
        if before is not None:
            # What a folder of the host's held is not the program's doing. One that only deletes passes.
            base = _Contents() if self._folder.is_scratch else before
            self.exceeded |= now.size > before.size and now.size - base.size >= MAX_SIZE
            self.exceeded |= now.count > before.count and now.count - base.count > MAX_FILES
        return now
