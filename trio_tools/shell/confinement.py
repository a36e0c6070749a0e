"""What a confined command may do."""

from __future__ import annotations

import errno
import logging
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ..processes import landlock, links_in, scratch_root
from .caches import Caches
from .git import git_directory

TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
_DEVICES = tuple(
    f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
)
_AF_UNIX = 1

_log = logging.getLogger("trio_tools")


class CommandRules:
    """The rules of one open `Shell`. Links are resolved once, now, so that no command can redirect them.

    Raises:
        RuntimeError: This system cannot apply them, or a command could have redirected a named path.
    """

    def __init__(self, cwd: str, writable: Sequence[str], network: bool, env: Mapping[str, str]) -> None:
        if cause := landlock.why_unavailable():
            raise _refusal(cause)
        self.seccomp_filter = b"" if network else _network_filter()
        self.named = [cwd, *writable]
        caches = Caches(cwd, env)
        # For messages alone, and it outranks LC_ALL: hints are found in English.
        self.env = {"LANGUAGE": "en", **caches.env}
        wanted = [*self.named, *TEMPORARY, *_DEVICES, *caches.paths]
        temporary = env.get("TMPDIR", os.environ.get("TMPDIR", ""))
        if os.path.isabs(temporary):
            wanted.append(temporary)
        if git := git_directory(Path(os.path.realpath(cwd)), caches.homes):
            wanted.append(str(git))
        self._paths = self._resolve(wanted, caches.withheld)
        root = scratch_root()
        if self.can_write(Path(root)):
            _log.warning(
                "Shell commands can change other sessions' files in %s. "
                "Set XDG_STATE_HOME to a folder that the host can write and they cannot.",
                root,
            )

    def _resolve(self, wanted: list[str], once_writable: set[Path]) -> set[Path]:
        """Follow no link that a command could have made, under an earlier `Shell`, to reach further."""
        real = {path: Path(os.path.realpath(path)) for path in wanted}
        targets = {*real.values(), *once_writable}
        suspects = {}
        for path in wanted:
            for link in links_in(path):
                if _is_under(link.parent, targets):
                    suspects[path] = link
        granted = {real[path] for path in wanted if path not in suspects}
        for path in self.named:
            if path in suspects and not _is_under(real[path], granted):
                raise RuntimeError(
                    f"Shell will not follow the link {suspects[path]}, which a command could have made. "
                    f"If commands should write in {real[path]}, name that in place of {path}."
                )
        for path in wanted:
            # A rule needs a folder that exists. Without the slash, it might be meant as a file.
            if path.endswith("/") and path not in suspects:
                with suppress(OSError):
                    os.makedirs(real[path])
        return {path for path in granted if granted.isdisjoint(path.parents)}

    def can_write(self, path: Path) -> bool:
        """`path` must be free of links."""
        return _is_under(path, self._paths)

    def inodes(self) -> list[int | None]:
        return [_inode(path) for path in self._paths]

    def create_ruleset(self) -> int:
        with ExitStack() as descriptors:
            writable = []
            for path in self._paths:
                with suppress(OSError):  # It is gone, or is now a loop of links.
                    fd = os.open(path, landlock.O_PATH)
                    descriptors.callback(os.close, fd)
                    pinned = f"/proc/self/fd/{fd}"
                    if os.readlink(pinned) == str(path):  # No link has taken its place.
                        writable.append(pinned)
            return landlock.create_ruleset(writable=writable)


def _refusal(cause: str) -> RuntimeError:
    return RuntimeError(
        f"Shell cannot confine commands here: {cause}. "
        "Shell(confine=False) runs them with all the rights of the host."
    )


def _inode(path: Path) -> int | None:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return None


def _is_under(path: Path, folders: set[Path]) -> bool:
    return not folders.isdisjoint([path, *path.parents])


def _network_filter() -> bytes:
    """A seccomp program that refuses network sockets. On most kernels Landlock would stop only TCP."""
    try:
        import pyseccomp
    except (ImportError, RuntimeError) as error:
        raise _refusal(f"network=False needs the system library libseccomp ({error})") from error
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    refuse = pyseccomp.ERRNO(errno.ENETDOWN)
    rules.add_rule(refuse, "socket", pyseccomp.Arg(0, pyseccomp.NE, _AF_UNIX))
    rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "io_uring_setup")  # It makes sockets without `socket`.
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
