"""What a confined command may do, and how the model learns of a refusal."""

from __future__ import annotations

import errno
import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ..processes import Launch, Launcher, PlatformTree, confine_launcher, landlock

TEMPORARY = ("/tmp", "/var/tmp", "/dev/shm")
_DEVICES = tuple(
    f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
)

_DENIED = re.compile(
    r"(?i)permission denied(?! \(|, please)|operation not permitted|no new privileges|EACCES"
)
_INSPECTING = re.compile(r"/proc/\d+/|ptrace")
_SIGNALLING = re.compile(r"kill|\[Errno 1\] [^:]*$")
_PATH = re.compile(r"""[^\s'"`\u2018\u2019:(]*/[^\s'"`\u2018\u2019:,)]*""")
_OFFLINE = re.compile(
    r"(?i)network is down|ENETDOWN|EAI_AGAIN|name resolution|not resolve|(n't|not|to) connect"
)
_NO_NETWORK = "Commands have no network, not even loopback. The host allows it with network=True."
_AF_UNIX = 1
_MOST_REFUSALS = 3
_SEARCHED = 25_000  # At each end: about what the model reads.


class CommandRules:
    """The rules of one open `Shell`. Links are resolved once, now, so that no command can redirect them.

    Raises:
        RuntimeError: This system cannot apply them.
    """

    def __init__(self, cwd: str, writable: Sequence[str], network: bool, env: Mapping[str, str]) -> None:
        if cause := landlock.why_unavailable():
            raise _refusal(cause)
        self.seccomp_filter = b"" if network else _network_filter()
        variables = {**os.environ, **env}
        home = variables.get("HOME") or os.path.expanduser("~")
        cache = variables.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
        npm_cache = os.path.join(home, ".npm")
        with suppress(OSError):
            os.mkdir(cache, 0o700)
        for path in writable:
            if not os.path.lexists(path):
                os.makedirs(path, exist_ok=True)
        self.env = {"LANGUAGE": "en"}  # For messages alone, and it outranks LC_ALL: `explain` reads English.
        if not os.path.isdir(npm_cache):
            self.env["npm_config_cache"] = os.path.join(cache, "npm")
        self._named = [cwd, *writable]
        others = [
            *_git_directory(cwd),
            *TEMPORARY,
            variables.get("TMPDIR") or "",
            cache,
            npm_cache,
            *_DEVICES,
        ]
        self._paths = [*map(os.path.realpath, [*self._named, *filter(os.path.isabs, others)])]

    def __str__(self) -> str:
        return f"can write only under {', '.join(self._named)} and the temporary and cache directories"

    def inodes(self) -> list[int | None]:
        """A rule holds for an inode, so the rules must be made again when this changes."""
        return [_inode(path) for path in self._paths]

    def create_ruleset(self) -> int:
        with ExitStack() as descriptors:
            writable = []
            for path in self._paths:
                with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    fd = os.open(path, landlock.O_PATH)
                    descriptors.callback(os.close, fd)
                    if os.readlink(pinned := f"/proc/self/fd/{fd}") == path:  # No link has taken its place.
                        writable.append(pinned)
            return landlock.create_ruleset(writable=writable)

    def explain(self, output: str, cwd: str, executable: str) -> list[str]:
        """Advice for the refusals that `output` seems to report. The kernel does not tell us of them."""
        output = output[:_SEARCHED] + output[_SEARCHED:][-_SEARCHED:]
        lines = (line.removeprefix(executable) for line in output.splitlines() if _DENIED.search(line))
        advice = dict.fromkeys(filter(None, (self._explain_line(line, cwd) for line in lines)))
        if self.seccomp_filter and _OFFLINE.search(output):
            advice[_NO_NETWORK] = None
        return list(advice)[-_MOST_REFUSALS:]

    def _explain_line(self, line: str, cwd: str) -> str | None:
        if "privileges" in line:
            rule = "cannot gain privileges"
        elif _INSPECTING.search(line):
            rule = "cannot inspect a process that this session did not start"
        elif "not permitted" in line:
            if not _SIGNALLING.search(line):
                return None
            rule = "cannot signal a process that this session did not start"
        else:
            paths = [path.replace("\0", "") for path in _PATH.findall(line)]
            # A relative path that leads nowhere may be from another directory, after a `cd`.
            known = [
                path for path in paths if os.path.isabs(path) or os.path.lexists(os.path.join(cwd, path))
            ]
            outside = [path for path in paths if not self._allows(os.path.join(cwd, path))]
            if paths and known == paths and not outside:
                return None
            what = f"a write to {outside[-1][:200]}" if outside else "a write"
            return f"If {what} was refused: commands {self}. The host allows more with writable=[...]."
        return f"Commands are confined, and {rule}. Only the host can allow that, with confine=False."

    def _allows(self, path: str) -> bool:
        """False for a granted directory itself, which cannot be removed."""
        return any(str(parent) in self._paths for parent in Path(os.path.realpath(path)).parents)


class SessionLauncher:
    """Starts one session's commands in one confinement, so that they can signal each other."""

    def __init__(self, shared: Launcher, rules: CommandRules) -> None:
        self._shared = shared
        self._rules = rules
        self._confined: Launcher | None = None
        self._inodes: list[int | None] = []

    async def start(self, launch: Launch) -> PlatformTree:
        rules = self._rules
        if (inodes := rules.inodes()) != self._inodes or self._confined is None:
            await self.aclose()
            self._inodes = inodes
            self._confined = confine_launcher(self._shared, rules.create_ruleset, rules.seccomp_filter)
        return await self._confined.start(launch)

    async def aclose(self) -> None:
        if self._confined is not None:
            await self._confined.aclose()


def _refusal(cause: str) -> RuntimeError:
    return RuntimeError(
        f"Shell cannot confine commands here: {cause}. "
        "Shell(confine=False) runs them with all the rights of the host."
    )


def _inode(path: str) -> int | None:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return None


def _git_directory(cwd: str) -> Iterator[str]:
    """That of a worktree or a submodule. Commands can rewrite `.git`, so the directory must point back."""
    cwd = os.path.realpath(cwd)
    if own := _follow(cwd, ".git", "gitdir: "):
        worktrees = os.path.dirname(own)
        if worktrees.endswith("/worktrees") and _follow(own, "gitdir", "") == os.path.join(cwd, ".git"):
            if os.path.isfile(os.path.join(common := os.path.dirname(worktrees), "HEAD")):
                yield common
        elif _follow(own, "config", "\tworktree = ") == cwd:
            yield own


def _follow(directory: str, name: str, prefix: str) -> str | None:
    """The path that one of Git's files gives after `prefix`."""
    file = Path(directory, name)
    with suppress(OSError, ValueError):
        if file.is_file() and (match := re.search(f"(?m)^{prefix}(.+)", os.fsdecode(file.read_bytes()))):
            return os.path.realpath(os.path.join(directory, match[1].rstrip()))
    return None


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
