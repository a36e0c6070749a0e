"""The `shell` and `shell_job` tools."""

import math
import os
import subprocess
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
import trio

from ..processes import StrPath, describe_exit, open_launcher, open_process_tree, signal_grace
from ..results import ErrorInfo, Reply, Status
from ..runtime import Context
from ..scopes import check_count, check_seconds
from ..tools import Tool, tool
from .invocation import Invocation, explain_launch_failure
from .jobs import Job, Jobs, open_jobs
from .outcome import KEPT_OUTPUT, ShellResult

_Seconds = Annotated[float, pydantic.Field(gt=0)]
_Timeout = Annotated[
    _Seconds | None,
    pydantic.Field(
        description="Stop the command after this many seconds. It cannot extend the host's limit."
    ),
]
_Background = Annotated[bool, pydantic.Field(description="Return a job number at once; the command runs on.")]

_RUN = (
    "Run a {shell} command and get its output and exit code. Each command has a new shell, so `cd` and "
    "variables do not carry over. There is no terminal or stdin, so nothing can prompt. Only the head and "
    "tail of long output are shown. Whatever the command leaves running is stopped when it exits."
)
_BACKGROUND = " For a server or a long task set background=true, then use {job_tool}."


class Shell:
    """A toolset that runs the model's commands with the host's own rights. It is not a sandbox.

    Cancelling a call ends its command's whole process tree. Background jobs end with their session.

    Args:
        cwd: Where commands run; by default, the current directory.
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
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        executable: StrPath | None = None,
        name: str = "shell",
        sequential: bool = True,
        max_jobs: int = 64,
    ) -> None:
        self._invocation = Invocation(executable, cwd, env)
        self._timeout = check_seconds("timeout of Shell", timeout)
        self._max_jobs = check_count("max_jobs of Shell", max_jobs, 0)
        self._job_tool = f"{name}_job"
        description = _RUN.format(shell=os.path.basename(self._invocation.executable))
        if max_jobs:
            description += _BACKGROUND.format(job_tool=self._job_tool)
        run = self._run if max_jobs else self._run_in_foreground
        self._tools: list[Tool] = [
            tool(run, name=name, description=description, timeout=self._timeout, sequential=sequential)
        ]
        if max_jobs:
            self._tools.append(tool(self._manage_job, name=self._job_tool, timeout=self._timeout))

    async def __aenter__(self) -> list[Tool]:
        schema = pydantic.TypeAdapter(ShellResult).json_schema()
        return [each.replace(output_schema=schema) for each in self._tools]

    async def __aexit__(self, *exc_info: object) -> None:
        """Nothing to end: commands belong to their calls, and jobs to their sessions."""

    async def _run(
        self,
        ctx: Context[Any],
        command: str,
        timeout_seconds: _Timeout = None,
        background: _Background = False,
    ) -> Reply:
        run = self._start_job if background else self._run_in_foreground
        return await run(ctx, command, timeout_seconds)

    async def _start_job(self, ctx: Context[Any], command: str, timeout_seconds: float | None) -> Reply:
        argv, stdin = self._invocation.prepare(command)
        manager = open_process_tree(
            argv,
            cwd=self._invocation.cwd,
            env=self._invocation.env,
            stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            grace=signal_grace(ctx.grace),
            launcher=await ctx.runtime_resource(open_launcher, open_launcher),
        )
        jobs = await self._jobs(ctx)
        with explain_launch_failure(), ctx.busy():
            job = await jobs.start(command, manager, stdin, timeout_seconds or math.inf)
        # A note, because it must reach the model even if the call is interrupted this instant.
        ctx.note(
            f"Started job {job.number}. Use {self._job_tool} to read its output, wait for it or stop it."
        )
        return Reply(ShellResult(output="", exit_code=None, job=job.number), text="")

    async def _run_in_foreground(
        self, ctx: Context[Any], command: str, timeout_seconds: _Timeout = None
    ) -> Reply:
        argv, stdin = self._invocation.prepare(command)
        with explain_launch_failure(), trio.move_on_after(timeout_seconds or math.inf):
            done = await ctx.run_process(
                argv,
                cwd=self._invocation.cwd,
                env=self._invocation.env,
                stdin=stdin,
                check=False,
                merge_stderr=True,
                max_output=KEPT_OUTPUT,
            )
            if done.leftovers and self._max_jobs:
                ctx.note("To keep a process running, run its command with background=true.")
            value = ShellResult(output=done.stdout, exit_code=done.returncode, job=None)
            return _reply(
                value, f"The command {describe_exit(done.returncode)}.", failed=done.returncode != 0
            )
        message = f"The command timed out after {timeout_seconds:g} s, its timeout_seconds, and was stopped."
        return Reply(status=Status.TIMEOUT, error=ErrorInfo("timeout", message))

    async def _manage_job(
        self,
        ctx: Context[Any],
        job: int | None = None,
        action: Literal["read", "wait", "stop"] = "read",
        timeout_seconds: _Seconds | None = None,
    ) -> Reply:
        """Get a background job's state and the output that is new since you last asked.

        Args:
            job: The job's number. Leave it out to list the jobs.
            action: `read` returns at once, `wait` when the job ends, and `stop` ends it.
            timeout_seconds: Stop waiting after this many seconds. The job runs on.
        """
        jobs = await self._jobs(ctx)
        if job is None and action == "read":
            return Reply(ShellResult(output=str(jobs), exit_code=None, job=None), text=str(jobs))
        found = jobs.find(job)
        if action == "stop":
            found.stop()
        if action != "read":
            await _wait_for(ctx, found, timeout_seconds if action == "wait" else None)
        return _report(ctx, found)

    async def _jobs(self, ctx: Context[Any]) -> Jobs:
        return await ctx.session_resource(self, lambda: open_jobs(self._max_jobs))


async def _wait_for(ctx: Context[Any], job: Job, seconds: float | None) -> None:
    try:
        with ctx.busy(), trio.move_on_after(seconds or math.inf):
            await job.finished.wait()
    except trio.Cancelled:
        ctx.write(job.take_output())
        ctx.note(f"Only the wait has ended, and a new wait is safe. {job}")
        raise


def _report(ctx: Context[Any], job: Job) -> Reply:
    output = job.take_output()
    ctx.write(output)
    for process in job.survivors:
        ctx.left_running(f"process {process}")
    exit_code = job.returncode if job.finished.is_set() else None
    value = ShellResult(output=output, exit_code=exit_code, job=job.number)
    if job.timed_out:
        return Reply(value, text="", status=Status.TIMEOUT, error=ErrorInfo("timeout", str(job)))
    return _reply(value, str(job), failed=bool(exit_code) and not job.stopped)


def _reply(value: ShellResult, summary: str, *, failed: bool) -> Reply:
    if failed:
        return Reply(value, text="", status=Status.FAILED, error=ErrorInfo("exit_code", summary))
    return Reply(value, text=summary)
