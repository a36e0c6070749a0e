"""The `shell` and `shell_job` tools."""

import math
import os
import shutil
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import trio
from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict

from ..processes import (
    Launcher,
    StrPath,
    check_environment,
    confine_launcher,
    describe_exit,
    open_launcher,
    relay_text,
    signal_grace,
    wait_and_end,
)
from ..results import ErrorInfo, Reply, Status, ToolError
from ..runtime import Context, Session
from ..settings import check_count, check_seconds
from ..tools import Tool, tool
from .confinement import CommandRules
from .hints import find_hints
from .invocation import open_command
from .jobs import Job, Jobs, OpenTree, open_jobs
from .transcript import OutputFiles, Transcript

_Seconds = Annotated[float, Field(gt=0)]
_Timeout = Annotated[
    _Seconds | None,
    Field(description="Stop the command after this many seconds. It cannot extend the host's limit."),
]
_Background = Annotated[bool, Field(description="Return a job number at once; the command runs on.")]
_Tty = Annotated[bool, Field(description="Give a background job a terminal, so that you can send it input.")]
_Workdir = Annotated[str | None, Field(description="Where to run it; absolute, or from the usual directory.")]
_Check = Annotated[
    bool,
    Field(description="A non-zero exit fails the call, and so raises in a program. False returns the code."),
]

_RUN = (
    "Run a {shell} command and get its output and exit code. Each command has a new shell, so `cd` and "
    "variables do not carry over. There is no terminal or stdin, so nothing can prompt. Long output is cut, "
    "and kept whole in a file. Whatever the command leaves running is stopped when it exits."
)
_BACKGROUND = " For a server, a long task or a dialogue set background=true, then use {job_tool}."
_REPLY_SECONDS = 10


class ShellResult(TypedDict):
    """Output (stdout and stderr together), the exit code once there is one, and a background job's number."""

    output: str
    exit_code: int | None
    job: int | None


class _SessionResources(NamedTuple):
    launcher: Launcher
    files: OutputFiles
    jobs: Jobs


class Shell:
    """A toolset that runs the model's commands, confined unless you say otherwise.

    Cancelling a call ends its command's whole process tree. Background jobs end with their session.

    Args:
        cwd: Where commands run; by default, the current directory.
        confine: Let commands write only under `cwd`, its Git directory, `writable` and the temporary and
            cache directories, and keep them from other processes. They can still read every file that the
            host can. Opening raises `RuntimeError` where the kernel cannot do this.
        writable: More files and directories for a confined command. One that is missing is made only if
            it is a string that ends in a slash.
        network: Whether a confined command may use the network, loopback included.
        env: Added to the few variables that are inherited.
        timeout: The host's limit in seconds, which the model can only shorten. `None` inherits.
        executable: A POSIX shell; by default bash, or sh where there is none.
        name: The tool's name. The one for jobs is this with `_job` added.
        sequential: Run the commands of one batch one after another.
        max_jobs: Background jobs running at once in a session. With 0, the model is offered none.
    """

    def __init__(
        self,
        *,
        cwd: StrPath | None = None,
        confine: bool = True,
        writable: Iterable[StrPath] = (),
        network: bool = True,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        executable: StrPath | None = None,
        name: str = "shell",
        sequential: bool = True,
        max_jobs: int = 64,
    ) -> None:
        self._cwd = None if cwd is None else os.path.normpath(_absolute(cwd))
        self._real_cwd = self._cwd and os.path.realpath(self._cwd)
        if self._cwd is not None and not os.path.isdir(self._cwd):
            raise NotADirectoryError(f"the cwd of Shell is not a directory: {self._cwd}")
        if not (isinstance(confine, bool) and isinstance(network, bool)):
            raise TypeError("confine and network of Shell must be True or False")
        if not (confine or network):
            raise ValueError("network=False needs confine=True")
        if isinstance(writable, str | os.PathLike):
            raise TypeError("writable of Shell must be a list of paths")
        self._confine = confine
        self._writable = [_absolute(path) for path in writable]
        self._network = network
        self._rules: CommandRules | None = None
        self._env = dict(env or {})
        check_environment(self._env)
        self._executable = _find_shell(executable)
        timeout = check_seconds("timeout of Shell", timeout)
        self._max_jobs = check_count("max_jobs of Shell", max_jobs, 0)
        self._job_tool = f"{name}_job"
        description = _RUN.format(shell=os.path.basename(self._executable))
        if confine:
            description += " Commands are confined: they can write only in the project and temporary files."
        if not network:
            description += " There is no network."
        if max_jobs:
            description += _BACKGROUND.format(job_tool=self._job_tool)
        run = self._run if max_jobs else self._run_in_foreground
        self._tools: list[Tool] = [
            tool(run, name=name, description=description, timeout=timeout, sequential=sequential)
        ]
        if max_jobs:
            self._tools.append(tool(self._manage_job, name=self._job_tool, timeout=timeout))

    async def __aenter__(self) -> list[Tool]:
        if self._confine and self._rules is None:
            if self._cwd is None:
                self._cwd = self._real_cwd = os.getcwd()
            self._rules = CommandRules(self._cwd, self._writable, self._network, self._env)
        schema = TypeAdapter(ShellResult).json_schema()
        return [each.replace(output_schema=schema, can_write=self._can_write) for each in self._tools]

    def _can_write(self, path: Path) -> bool:
        return self._rules is None or self._rules.can_write(path)

    async def __aexit__(self, *exc_info: object) -> None:
        """Nothing to end: commands belong to their calls, and jobs to their sessions."""

    async def _resources(self, ctx: Context[Any]) -> _SessionResources:
        launcher = await ctx.runtime_resource(open_launcher, open_launcher)
        return await ctx.session_resource(self, partial(self._open_resources, ctx.session, launcher))

    @asynccontextmanager
    async def _open_resources(self, session: Session, launcher: Launcher) -> AsyncIterator[_SessionResources]:
        async with AsyncExitStack() as exits:
            if self._rules is not None:
                launcher = confine_launcher(launcher, self._rules)
                exits.push_async_callback(launcher.aclose)
            async with open_jobs(session, self._max_jobs) as jobs:
                yield _SessionResources(launcher, OutputFiles(session.text_limit, exits), jobs)

    async def _run(
        self,
        ctx: Context[Any],
        command: str,
        timeout_seconds: _Timeout = None,
        background: _Background = False,
        tty: _Tty = False,
        workdir: _Workdir = None,
        check: _Check = True,
    ) -> Reply:
        if tty and not background:
            raise ToolError("Only a job can have a terminal: add background=true.", kind="invalid_input")
        if not background:
            return await self._run_in_foreground(ctx, command, timeout_seconds, workdir, check)
        own = await self._resources(ctx)
        with _explain_launch_failure(), ctx.busy():
            cwd = self._directory(ctx, own.files, workdir)
            job = Job(own.jobs.next_number(), command, cwd, timeout_seconds or math.inf, own.files)
            await own.jobs.start(job, self._prepare(ctx, own.launcher, command, cwd), tty)
        # A note, because it must reach the model even if the call is interrupted this instant.
        uses = "read its output, wait for it or stop it"
        if tty:
            uses = f"send it input, {uses}"
        ctx.note(f"Started job {job.number}. Use {self._job_tool} to {uses}.")
        return Reply(ShellResult(output="", exit_code=None, job=job.number), text="")

    async def _run_in_foreground(
        self,
        ctx: Context[Any],
        command: str,
        timeout_seconds: _Timeout = None,
        workdir: _Workdir = None,
        check: _Check = True,
    ) -> Reply:
        longer = "run it with background=true" if self._max_jobs else "split it into smaller pieces"
        ctx.metadata["timeout_advice"] = (
            f"That is the host's limit, which timeout_seconds cannot extend. If it needs longer, {longer}."
        )
        own = await self._resources(ctx)
        transcript = Transcript(own.files, ctx.write)

        def write(output: str) -> None:
            transcript.write(output)
            if unfinished := transcript.unfinished:
                ctx.progress(unfinished)

        with _explain_launch_failure(), ctx.busy(), trio.move_on_after(timeout_seconds or math.inf) as limit:
            cwd = self._directory(ctx, own.files, workdir)
            open_tree = self._prepare(ctx, own.launcher, command, cwd)
            try:
                async with open_tree() as tree, relay_text({tree.stdout: write}):
                    returncode = await wait_and_end(ctx, tree)
            finally:
                transcript.close()
                output = self._take_output(ctx, transcript, cwd)
        if limit.cancelled_caught:
            longer = longer if self._max_jobs else "raise timeout_seconds, up to the host's limit"
            message = (
                f"The command timed out after {timeout_seconds:g} s, its timeout_seconds, and was stopped."
            )
            return _timeout(ctx, None, message, f"If it needs longer, {longer}.")
        del ctx.metadata["timeout_advice"]
        if tree.leftovers and self._max_jobs:
            ctx.note("To keep a process running, run its command with background=true.")
        value = ShellResult(output=output, exit_code=returncode, job=None)
        return _reply(ctx, value, f"The command {describe_exit(returncode)}.", check)

    def _directory(self, ctx: Context[Any], files: OutputFiles, workdir: str | None) -> str:
        try:
            usual = self._real_cwd or os.getcwd()
        except FileNotFoundError:
            usual = ""
        # A link in its place could lead a command that was meant for the project anywhere.
        is_there = os.path.isdir(usual) and os.path.realpath(usual) == usual
        if workdir:
            path = workdir if "\0" in workdir else os.path.expanduser(workdir)
            if is_there:
                path = os.path.join(usual, path)
            if not (os.path.isabs(path) and os.path.isdir(path)):
                raise ToolError(f"The workdir {path!r} is not a directory.", kind="invalid_input")
            return path
        if is_there:
            return usual
        # Not its parent, where a command meant for the project could do harm.
        path = files.folder().path
        ctx.warn(f"The working directory {usual or 'of the host'} is gone, so the command started in {path}.")
        return path

    def _prepare(self, ctx: Context[Any], launcher: Launcher, command: str, cwd: str) -> OpenTree:
        env = self._env if self._rules is None else {**self._rules.env, **self._env}
        grace = signal_grace(ctx.grace)
        return partial(open_command, self._executable, command, env, cwd=cwd, grace=grace, launcher=launcher)

    async def _manage_job(
        self,
        ctx: Context[Any],
        job: int | None = None,
        action: Literal["read", "wait", "send", "stop"] = "read",
        timeout_seconds: _Seconds | None = None,
        input: str | None = None,
        until: str | None = None,
        check: _Check = True,
    ) -> Reply:
        r"""Get a background job's state and the output that is new since you last asked.

        Args:
            job: The job's number. Leave it out to list the jobs.
            action: `read` returns at once, and `wait` when the job ends or waits for input. `send` types
                `input` and then waits likewise, by default for at most 10 s. `stop` ends the job.
            timeout_seconds: Stop waiting after this many seconds. The job runs on.
            input: For a job with tty=true. Enter follows, unless it ends in a key such as \u0003 (Ctrl-C).
            until: Also stop waiting when the new output contains this text.
        """
        if (action == "send") != (input is not None):
            raise ToolError('`input` and action="send" go together.', kind="invalid_input")
        if until and action not in ("wait", "send"):
            raise ToolError('`until` needs action="wait" or action="send".', kind="invalid_input")
        jobs = (await self._resources(ctx)).jobs
        if job is None and action == "read":
            return Reply(ShellResult(output=str(jobs), exit_code=None, job=None), text=str(jobs))
        found = jobs.find(job)
        if action == "stop":
            found.stop()
            timeout_seconds = None
        elif action == "send" and not until:
            timeout_seconds = timeout_seconds or _REPLY_SECONDS
        try:
            if action != "read":
                await _wait(ctx, found, input, until, timeout_seconds)
        except trio.Cancelled:
            ctx.write(self._take_output(ctx, found.transcript, found.cwd))
            ctx.note(str(found))
            ctx.metadata["timeout_advice"] = 'Only the wait has ended. To go on waiting, use action="wait".'
            raise
        return self._report(ctx, found, check)

    def _report(self, ctx: Context[Any], job: Job, check: bool) -> Reply:
        output = self._take_output(ctx, job.transcript, job.cwd)
        ctx.write(output)
        for process in job.survivors:
            ctx.left_running(f"process {process}")
        value = ShellResult(output=output, exit_code=job.returncode if job.finished else None, job=job.number)
        if job.timed_out:
            return _timeout(ctx, value, str(job), "If it needs longer, start it without timeout_seconds.")
        return _reply(ctx, value, str(job), check and not job.stopped)

    def _take_output(self, ctx: Context[Any], transcript: Transcript, cwd: str) -> str:
        """The unread output. The model is also told where the rest is, and why something was refused."""
        output = transcript.take()
        if where := transcript.where(output):
            ctx.note(where)
        for hint in find_hints(output, cwd, self._executable, self._env, self._rules):
            ctx.note(hint)
        return output


async def _wait(
    ctx: Context[Any], job: Job, input: str | None, until: str | None, seconds: float | None
) -> None:
    if input is not None and job.terminal is None:
        reason = f"{job}" if job.finished else "Only a job started with tty=true takes input."
        raise ToolError(f"Nothing was sent. {reason}", kind="invalid_input")
    appeared = False
    with ctx.busy(), trio.move_on_after(seconds or math.inf):
        if input is not None:
            try:
                await job.type(input)
            except trio.Cancelled:
                ctx.warn("The job was not reading, so only part of the input may have been sent.")
                raise
        appeared = await job.wait(until, echoes=input.count(until) if input and until else 0)
    if until:
        ctx.note(f"The text that you waited for {'has' if appeared else 'has not'} appeared.")


def _reply(ctx: Context[Any], value: ShellResult, summary: str, check: bool) -> Reply:
    if not (check and value["exit_code"]):
        return Reply(value, text=summary)
    if ctx.call_id.startswith(f"{ctx.parent_id}."):  # A nested call, as from a program.
        summary += " Pass check=False to get the exit code instead of an error."
    return Reply(value, text="", status=Status.FAILED, error=ErrorInfo("exit_code", summary))


def _timeout(ctx: Context[Any], value: ShellResult | None, message: str, advice: str) -> Reply:
    ctx.metadata["timeout_advice"] = advice
    return Reply(value, text="", status=Status.TIMEOUT, error=ErrorInfo("timeout", message))


@contextmanager
def _explain_launch_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"The shell could not be started: {error}", kind="launch") from error


def _absolute(path: StrPath) -> str:
    """A final slash is kept, since it says that the path is a directory."""
    absolute = os.path.abspath(os.path.expanduser(path))
    return os.path.join(absolute, "") if os.fspath(path).endswith("/") else absolute


def _find_shell(executable: StrPath | None) -> str:
    wanted = ("bash", "sh", "/bin/sh") if executable is None else (os.fspath(executable),)
    found = next(filter(None, map(shutil.which, wanted)), None)
    if found is None:
        raise FileNotFoundError(f"Shell found no executable named {wanted[0]!r}")
    return os.path.abspath(found)
