"""The one scope that starts and ends a process tree."""

from __future__ import annotations

import math
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from typing import TypeAlias

import trio

from ..scopes import real_time
from .environment import check_environment, child_environment
from .launch import Confinement, Launch, Launcher, ProcessTree
from .pipes import Pipe, open_pipe

StrPath: TypeAlias = str | os.PathLike[str]

_LONGEST_SIGNAL_GRACE = 600.0


def signal_grace(budget: float) -> float:
    """The `grace` for a tree that must be gone within `budget` seconds: KILL and reaping need the rest."""
    return min(budget / 2, _LONGEST_SIGNAL_GRACE)


def _platform_launcher() -> Launcher:
    if sys.platform == "linux":
        from .supervised import SupervisedLauncher

        return SupervisedLauncher()
    elif sys.platform == "win32":  # noqa: RET505 (mypy skips other platforms by branch)
        raise NotImplementedError("trio_tools cannot run processes on Windows; use WSL")
    else:
        from .groups import GroupLauncher

        return GroupLauncher()


@asynccontextmanager
async def open_launcher() -> AsyncIterator[Launcher]:
    """Share helper processes among trees, which makes each much cheaper to start.

    Nothing is started before the first tree. Leaving the block waits for the helpers to exit, even
    when cancelled.
    """
    launcher = _platform_launcher()
    try:
        yield launcher
    finally:
        with trio.CancelScope(shield=True), real_time():
            await launcher.aclose()


def confine_launcher(launcher: Launcher, rules: Confinement) -> Launcher:
    """A launcher whose trees share one confinement, and so can signal each other. Linux only.

    `launcher` is from `open_launcher`. Close the new one first.
    """
    if sys.platform == "linux":
        from .supervised import ConfinedLauncher, SupervisedLauncher

        assert isinstance(launcher, SupervisedLauncher)
        return ConfinedLauncher(launcher, rules)
    raise NotImplementedError("only Linux can confine a process tree")


@asynccontextmanager
async def open_process_tree(
    command: Sequence[StrPath],
    *,
    cwd: StrPath | None = None,
    env: Mapping[str, str | None] | None = None,
    stdin: int = subprocess.DEVNULL,
    stdout: int = subprocess.PIPE,
    stderr: int = subprocess.PIPE,
    grace: float = 1.0,
    launcher: Launcher | None = None,
) -> AsyncIterator[ProcessTree]:
    """Run `command` in a session of its own, for as long as the block lasts.

    Leaving the block, cancelled or not, sends TERM to whatever still runs, waits up to `grace` real
    seconds, sends KILL, reaps, and closes the pipes. On Linux that reaches every descendant, and also
    happens if this process is killed.

    Args:
        command: The program and its arguments. No shell reads them.
        cwd: The working directory; by default, the current one.
        env: Added to the few variables that are inherited (`INHERITED_VARIABLES` and `XDG_*`). A value
            of `None` leaves one out.
        stdin: `subprocess.DEVNULL`, `subprocess.PIPE` or a file descriptor. A terminal that no session
            controls becomes the command's controlling terminal.
        stdout: As `stdin`.
        stderr: Likewise, or `subprocess.STDOUT`.
        grace: Seconds between TERM and KILL.
        launcher: From `open_launcher`. Without one, the tree gets helper processes of its own.

    Raises:
        OSError: The command could not be started.
    """
    argv = _encode_command(command)
    variables = _encode_environment(env or {})
    if isinstance(grace, bool) or not isinstance(grace, int | float) or not 0 <= grace < math.inf:
        raise ValueError(f"grace must be a finite number of seconds, not {grace!r}")
    directory = os.fsencode(os.path.abspath(os.curdir if cwd is None else cwd))  # noqa: ASYNC240
    pipes: dict[str, Pipe] = {}
    async with AsyncExitStack() as stack:
        launcher = launcher or await stack.enter_async_context(open_launcher())
        with ExitStack() as child_ends, real_time():

            def connect(name: str, stream: int) -> int:
                if stream != subprocess.PIPE:
                    return _check_stream(name, stream)
                pipes[name], child_end = open_pipe(sending=name == "stdin")
                stack.callback(pipes[name].close)
                child_ends.callback(os.close, child_end)
                return child_end

            streams = connect("stdin", stdin), connect("stdout", stdout), connect("stderr", stderr)
            tree = await launcher.start(Launch(argv, directory, variables, streams, pipes, grace))
        try:
            yield tree
        finally:
            await tree.end()


def _check_stream(name: str, stream: int) -> int:
    special = (subprocess.DEVNULL, subprocess.STDOUT) if name == "stderr" else (subprocess.DEVNULL,)
    if not isinstance(stream, int) or (stream < 0 and stream not in special):
        raise ValueError(
            f"{name} must be subprocess.PIPE, subprocess.DEVNULL or a descriptor, not {stream!r}"
        )
    return stream


def _encode_command(command: Sequence[StrPath]) -> list[bytes]:
    if isinstance(command, str | bytes | os.PathLike):
        raise TypeError("command must be a list of arguments; for shell syntax use ['sh', '-c', text]")
    argv = [os.fsencode(argument) for argument in command]
    if not argv:
        raise ValueError("command is empty")
    if any(b"\0" in argument for argument in argv):
        raise ValueError("command contains a NUL character")
    return argv


def _encode_environment(env: Mapping[str, str | None]) -> dict[bytes, bytes]:
    check_environment(env)
    variables = {**child_environment(), **env}
    return {os.fsencode(name): os.fsencode(value) for name, value in variables.items() if value is not None}
