"""Running a command as part of a call."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import trio

from ..results import OutputBuffer, ToolError
from ..settings import check_count
from .launch import ProcessInfo, ProcessTree, describe_exit
from .pipes import feed, relay_text
from .tree import StrPath, open_launcher, open_process_tree, signal_grace

_DRAIN = 0.25  # For a filter such as `> >(tee log)`, which ends just after the command.
_MAX_OUTPUT = 16 * 1024 * 1024

T = TypeVar("T")


class CallContext(Protocol):
    """What this layer needs of the `Context` of the call that it works for."""

    @property
    def grace(self) -> float: ...
    @property
    def session(self) -> Any: ...
    def write(self, text: str) -> None: ...
    def note(self, text: str) -> None: ...
    def warn(self, text: str) -> None: ...
    def left_running(self, what: str) -> None: ...
    def busy(self) -> AbstractContextManager[None]: ...
    def waiting_for(self, what: str) -> AbstractContextManager[None]: ...
    async def runtime_resource(
        self, key: Hashable, factory: Callable[[], AbstractAsyncContextManager[T]]
    ) -> T: ...


@dataclass(frozen=True)
class CompletedCommand:
    """What `Context.run_process` returns."""

    returncode: int
    """The exit code, or minus the signal that killed it."""
    stdout: str
    stderr: str
    truncated: bool
    """Whether a stream passed `max_output`. Its text then says how much of the middle is missing."""
    leftovers: tuple[ProcessInfo, ...]
    """Descendants that outlived the command and were stopped."""


async def run_process(
    ctx: CallContext,
    command: Sequence[StrPath],
    *,
    cwd: StrPath | None = None,
    env: Mapping[str, str] | None = None,
    stdin: str | bytes | None = None,
    check: bool = True,
    echo: bool = True,
    merge_stderr: bool = False,
    max_output: int = _MAX_OUTPUT,
) -> CompletedCommand:
    """Run a command to its end, in a process tree that belongs to this call.

    When the command exits, or this is cancelled, what remains of the tree gets TERM, then after half the
    call's grace KILL. Output written until then is kept, and a process that survives is named in the result.

    Args:
        command: The program and its arguments. No shell reads them.
        cwd: The working directory; by default, the current one.
        env: Added to the few variables that are inherited.
        stdin: All of the command's input; by default it has none.
        check: Raise `ToolError` if the exit code is not zero.
        echo: Also pass output to `ctx.write`, where listeners and the model see it.
        merge_stderr: Send standard error to `stdout`, keeping the order of the two.
        max_output: Bytes kept of each stream: its head and its tail.

    Raises:
        OSError: The command could not be started.
    """
    check_count("max_output", max_output, 2)
    if not isinstance(stdin, str | bytes | None):
        raise TypeError(f"stdin must be the input itself, as str or bytes, not {type(stdin).__name__}")
    stdout = OutputBuffer(max_output)
    stderr = OutputBuffer(max_output)
    with ctx.busy():
        async with open_process_tree(
            command,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
            stderr=subprocess.STDOUT if merge_stderr else subprocess.PIPE,
            grace=signal_grace(ctx.grace),
            launcher=await ctx.runtime_resource(open_launcher, open_launcher),
        ) as tree:
            pipes = {tree.stdout: stdout} if merge_stderr else {tree.stdout: stdout, tree.stderr: stderr}
            writers = {pipe: _tee(kept, ctx) if echo else kept.write for pipe, kept in pipes.items()}
            async with relay_text(writers) as nursery:
                if stdin is not None:
                    nursery.start_soon(feed, tree.stdin, stdin.encode() if isinstance(stdin, str) else stdin)
                returncode = await wait_and_end(ctx, tree)
    if check and returncode != 0:
        raise ToolError(f"{os.fsdecode(command[0])} {describe_exit(returncode)}.", kind="exit_code")
    truncated = max(stdout.size, stderr.size) > max_output // 2 * 2
    return CompletedCommand(returncode, stdout.getvalue(), stderr.getvalue(), truncated, tree.leftovers)


async def end_tree(ctx: CallContext, tree: ProcessTree) -> None:
    """End the tree, and name in the result what survives."""
    await tree.end()
    for process in tree.survivors:
        ctx.left_running(f"process {process}")


async def wait_and_end(ctx: CallContext, tree: ProcessTree) -> int:
    """Wait for the command, end its tree even if cancelled, and tell the model what that had to stop."""
    try:
        returncode = await tree.wait()
        with trio.move_on_after(_DRAIN):
            await tree.wait_empty()
    finally:
        await end_tree(ctx, tree)
    if tree.leftovers:
        ctx.note(f"Stopped what the command left running: {', '.join(map(str, tree.leftovers))}.")
    return returncode


def _tee(kept: OutputBuffer, ctx: CallContext) -> Callable[[str], None]:
    def write(text: str) -> None:
        kept.write(text)
        ctx.write(text)

    return write
