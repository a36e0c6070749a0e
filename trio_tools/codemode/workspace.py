"""What programs may use of the host's files, and the watch that is kept on their folder."""

import contextlib
import os
import stat
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import TypeAlias

import trio

from ..processes import open_scratch_folder
from ..runtime import Context
from .real_clock import move_on_after_really, sleep_really

StrPath: TypeAlias = str | os.PathLike[str]

MAX_SIZE = 2**30
MAX_FILES = 10_000
_MAX_DEPTH = 64
LIMITS = f"{MAX_SIZE // 2**20:,} MiB, {MAX_FILES:,} files and folders, and {_MAX_DEPTH} levels"

_LEAST_SCAN_INTERVAL = 0.1
_FILES_IN_TEXT = 20
_ONLY_A_FOLDER = getattr(os, "O_DIRECTORY", 0) | getattr(os, "O_NOFOLLOW", 0)  # Windows has neither


@dataclass(frozen=True, eq=False)
class Access:
    """What programs get beyond the standard library. Paths are absolute, and free of links."""

    packages: tuple[str, ...] = ()
    has_files: bool = False
    folder: str | None = None
    """The host's folder that all sessions work in, or `None` for a scratch folder each."""
    read_only: tuple[str, ...] = ()

    @classmethod
    def from_options(
        cls, packages: Iterable[str], workspace: bool | StrPath, read_only: Iterable[StrPath]
    ) -> "Access":
        for option, value in (("packages", packages), ("read_only", read_only)):
            if isinstance(value, (str, os.PathLike)):
                raise TypeError(f"{option} must be a list, such as [{value!r}]")
        names, paths = tuple(dict.fromkeys(packages)), tuple(map(_resolve, read_only))
        for name in names:
            if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
                raise ValueError(f"packages takes the names that a program would import, not {name!r}")
        folder = None if workspace is None or isinstance(workspace, bool) else _resolve(workspace)
        access = cls(names, bool(names or paths or workspace), folder, paths)
        access._check_overlaps()
        return access

    def _check_overlaps(self) -> None:
        # The kernel's rules only add up: nothing inside a folder can be kept from what the folder allows.
        for path in filter(None, (self.folder, *self.read_only)):
            if Path(os.path.realpath(tempfile.gettempdir())).is_relative_to(path):
                raise ValueError(f"{path} holds other sessions' scratch folders; name a folder inside it")
        if self.folder is None:
            return
        imported = map(os.path.realpath, (*sys.path, os.path.dirname(__file__)))
        reasons = dict.fromkeys(self.read_only, "it is read-only")
        reasons |= dict.fromkeys(
            imported, "the host imports from it, so a module left there would run unconfined"
        )
        for path, reason in reasons.items():
            if Path(path).is_relative_to(self.folder):
                raise ValueError(
                    f"the workspace cannot be {self.folder}. Programs must not change {path}: {reason}. "
                    f"Give them a folder of their own, such as {os.path.join(self.folder, 'out')}, "
                    "and name their inputs as read-only"
                )

    @property
    def files_in_words(self) -> str:
        if not self.has_files:
            return "There are no files, network or processes, except through tools."
        readable = f" You can also read, by full path: {', '.join(self.read_only)}." if self.read_only else ""
        return (
            f"You can read and write files in the working directory, and they last between programs."
            f"{readable} There are no other files, and no network or processes, except through tools."
        )

    @property
    def packages_in_words(self) -> str:
        if not self.packages:
            return "Only the standard library is here."
        return f"Only the standard library and these packages are here: {', '.join(self.packages)}."


def _resolve(path: StrPath) -> str:
    if not os.fspath(path):
        raise ValueError("a path cannot be empty")
    return os.path.realpath(os.path.expanduser(path))


@contextlib.asynccontextmanager
async def open_folder(access: Access) -> AsyncIterator[str | None]:
    if access.has_files and access.folder is None:
        async with open_scratch_folder() as folder:
            yield folder
        return
    if access.folder is not None:
        os.makedirs(access.folder, exist_ok=True)
    yield access.folder


async def session_folder(access: Access, ctx: Context) -> str | None:
    return await ctx.session_resource(access, lambda: open_folder(access)) if access.has_files else None


@dataclass
class _Contents:
    size: int = 0
    count: int = 0
    files: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    """The size, time of writing and inode of each."""

    def add_folder(self, path: str, parent: int | None = None, prefix: str = "") -> None:
        trio.from_thread.check_cancelled()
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
                    elif prefix.count("/") < _MAX_DEPTH:
                        self.add_folder(name, folder, f"{prefix}{name}/")
                    else:
                        self.size += 2 * MAX_SIZE  # anything could be in there
        finally:
            os.close(folder)

    def add_nameless_files(self, pid: int) -> None:
        """Such as those of `tempfile.TemporaryFile`."""
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if not (found := descriptor.stat()).st_nlink:
                    self.size += found.st_size


class Watch:
    """Looks at the folder before, during and after one program.

    Only a mount could give it a quota, and that needs privilege. So a program may overshoot between looks.
    """

    def __init__(self, ctx: Context, folder: str, *, is_scratch: bool) -> None:
        self._ctx = ctx
        self._folder = folder
        self._is_scratch = is_scratch
        self._before: _Contents | None = None
        self._pid: int | None = None
        self.exceeded = False

    async def begin(self, pid: int) -> None:
        self._pid = pid
        with self._ctx.frozen_time():
            self._before = await self._scan()
        # Or programs that each overshoot would fill the disk between them. The worker cannot lift the limit.
        overfull = self._is_scratch and self._before.size >= 2 * MAX_SIZE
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

    async def report(self, *, cancelled: bool) -> None:
        """Add the files that were written to the call's result."""
        self._pid = None
        if self._before is None:
            return
        with self._ctx.frozen_time():
            patience = self._ctx.grace / 4 if cancelled else float("inf")
            async with move_on_after_really(patience, shield=cancelled):
                files, earlier = (await self._scan()).files, self._before.files
                self._list(
                    {name: files[name][0] for name in sorted(files) if files[name] != earlier.get(name)}
                )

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
                now.add_folder(self._folder)
                if pid is not None:
                    now.add_nameless_files(pid)

        now = _Contents()
        await trio.to_thread.run_sync(scan, self._pid, limiter=trio.CapacityLimiter(1))
        if (before := self._before) is not None:
            # What a folder of the host's held is not the program's doing. One that only deletes passes.
            base = _Contents() if self._is_scratch else before
            self.exceeded |= now.size > before.size and now.size - base.size >= MAX_SIZE
            self.exceeded |= now.count > before.count and now.count - base.count > MAX_FILES
        return now
