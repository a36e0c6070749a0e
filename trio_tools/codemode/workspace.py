"""What programs may use of the host's files, and the folder that each session works in."""

import os
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from ..processes import ScratchFolder, landlock, links_in, scratch_root
from ..runtime import Context, Session
from ..tools import Tool

StrPath: TypeAlias = str | os.PathLike[str]
WorkspaceOption: TypeAlias = bool | StrPath | Callable[[Session], StrPath]

MAX_SIZE = 2**30
MAX_FILES = 10_000
MAX_DEPTH = 64
LIMITS = f"{MAX_SIZE // 2**20:,} MiB, {MAX_FILES:,} files and folders, and {MAX_DEPTH} levels"


@dataclass(frozen=True, eq=False)
class Folder:
    """An open workspace. It is used by descriptor, since a confined command may put a link at its path."""

    fd: int
    named: str | None = None
    """The path that the host gave it; `None` for a scratch folder."""

    @property
    def is_scratch(self) -> bool:
        return self.named is None

    @property
    def path(self) -> Path:
        """Where it is now."""
        return Path(f"/proc/self/fd/{self.fd}").readlink()


@dataclass(frozen=True, eq=False)
class Access:
    """What programs get beyond the standard library. Paths are absolute, and free of links."""

    packages: tuple[str, ...] = ()
    has_files: bool = False
    workspace: str | Callable[[Session], StrPath] | None = None
    """The folder of all sessions, a function that names each one's, or `None` for a scratch folder each."""
    read_only: tuple[str, ...] = ()
    links: tuple[Path, ...] = ()
    """The symbolic links that led to `workspace` when it was given."""

    @classmethod
    def from_options(
        cls, packages: Iterable[str], workspace: WorkspaceOption, read_only: Iterable[StrPath]
    ) -> "Access":
        for option, value in (("packages", packages), ("read_only", read_only)):
            if isinstance(value, (str, os.PathLike)):
                raise TypeError(f"{option} must be a list, such as [{value!r}]")
        names = tuple(dict.fromkeys(packages))
        for name in names:
            if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
                raise ValueError(f"packages takes the names that a program would import, not {name!r}")
        paths = tuple(map(_resolve, read_only))
        for path in paths:
            _check_holds_no_scratch(path)
        if workspace is None or isinstance(workspace, bool):
            return cls(names, bool(names or paths or workspace), None, paths)
        if callable(workspace):
            return cls(names, True, workspace, paths)
        folder = _resolve(workspace)
        _check_workspace(folder, paths)
        return cls(names, True, folder, paths, tuple(links_in(os.path.expanduser(workspace))))

    def can_write(self, path: Path) -> bool:
        """A function's folders are not known ahead. Each is refused in turn if it holds the journal."""
        return isinstance(self.workspace, str) and path.is_relative_to(self.workspace)

    async def folder_of(self, ctx: Context) -> Folder | None:
        """The folder of this call's session. Raises `OSError` or `ValueError` if it cannot be used."""
        if not self.has_files:
            return None
        for link in self.links:  # a command of an earlier runtime may have left it there
            if any(_could_redirect(tool, link) for tool in ctx.tools.values()):
                raise _linked(str(link))
        folder = await ctx.session_resource(self, lambda: self.open_folder(ctx))
        if folder.named is not None and os.fstat(folder.fd).st_nlink == 0:  # as after `rm -r out; mkdir out`
            again = self._make_and_open(folder.named)
            os.dup2(again, folder.fd, inheritable=False)
            os.close(again)
        return folder

    @asynccontextmanager
    async def open_folder(self, ctx: Context | None) -> AsyncIterator[Folder]:
        if isinstance(self.workspace, str):
            path = self.workspace
        elif self.workspace is not None and ctx is not None:
            path = _named_folder(self.workspace, ctx, self.read_only)
        else:
            async with aclosing(ScratchFolder()) as scratch:
                yield Folder(scratch.fd)
            return
        folder = Folder(self._make_and_open(path), path)
        try:
            yield folder
        finally:
            os.close(folder.fd)

    def _make_and_open(self, path: str) -> int:
        if os.path.realpath(path) == path:
            os.makedirs(path, mode=0o700 if callable(self.workspace) else 0o777, exist_ok=True)
            fd = os.open(path, landlock.O_PATH)
            if os.readlink(f"/proc/self/fd/{fd}") == path:  # a link may have come since the first look
                return fd
            os.close(fd)
        raise _linked(path)

    @property
    def files_in_words(self) -> str:
        if not self.has_files:
            return "There are no files, network or processes, except through tools."
        until = " until this session closes" if self.workspace is None else ""
        readable = f" You can also read, by full path: {', '.join(self.read_only)}." if self.read_only else ""
        return (
            f"You can read and write files in the working directory, and they last between programs{until}."
            f"{readable} There are no other files, and no network or processes, except through tools."
        )

    @property
    def packages_in_words(self) -> str:
        if not self.packages:
            return "Only the standard library is here."
        return f"Only the standard library and these packages are here: {', '.join(self.packages)}."


def _could_redirect(tool: Tool, link: Path) -> bool:
    """Whether a model could have made this link through the tool, to a place that the tool cannot write."""
    return tool.can_write is not None and tool.can_write(link) and not tool.can_write(link.resolve())


def _linked(path: str) -> OSError:
    return OSError(
        f"the workspace {path} leads through a symbolic link, which a confined command may have made. "
        "Remove the link, or name the real folder"
    )


def _resolve(path: StrPath) -> str:
    if not os.fspath(path):
        raise ValueError("a path cannot be empty")
    return os.path.realpath(os.path.expanduser(path))


def _named_folder(name: Callable[[Session], StrPath], ctx: Context, read_only: Iterable[str]) -> str:
    session = ctx.session.root
    given = os.path.expanduser(name(session))
    # An id may come from a request, and must not lead to another session's folder, or to all of them.
    id_is_a_path = session.id == "." or ("/" in session.id and session.id.strip("./") in given)
    if not given or id_is_a_path or ".." in Path(given).parts:
        raise ValueError(
            f"{given!r} cannot be the workspace of session {session.id!r}: its path may not hold '..', "
            "nor an id that holds '/'. Quote or hash such ids"
        )
    path = os.path.abspath(given)
    _check_workspace(path, read_only)
    for readable in read_only:
        if Path(path).is_relative_to(readable):
            raise ValueError(f"the workspace cannot be {path}: every session may read {readable}")
    if ctx.journal_file is not None and ctx.journal_file.is_relative_to(path):
        raise ValueError(f"the workspace cannot be {path}: its programs could write the journal's file")
    return path


# The kernel's rules only add up: nothing inside a folder can be kept from what the folder allows.


def _check_holds_no_scratch(path: str) -> None:
    if Path(scratch_root()).is_relative_to(path):
        raise ValueError(f"{path} holds other sessions' scratch folders; name a folder inside it")


def _check_workspace(folder: str, read_only: Iterable[str]) -> None:
    _check_holds_no_scratch(folder)
    imported = map(os.path.realpath, (*sys.path, os.path.dirname(__file__)))
    reasons = dict.fromkeys(read_only, "it is read-only")
    reasons |= dict.fromkeys(
        imported, "the host imports from it, so a module left there would run unconfined"
    )
    for path, reason in reasons.items():
        if Path(path).is_relative_to(folder):
            raise ValueError(
                f"the workspace cannot be {folder}. Programs must not change {path}: {reason}. "
                f"Give them a folder of their own, such as {os.path.join(folder, 'out')}, "
                "and name their inputs as read-only"
            )
