"""Validation that cannot be done as a call is made: of bulky arguments, and of those that a hook changed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import trio

from ..results import Result, ToolError
from ..scopes import frozen_time
from ..tools import BulkyArguments, InvalidArguments
from .job import Job
from .report import report_error
from .step import Step


def report_invalid(job: Job, error: InvalidArguments) -> Result:
    return report_error(job, "invalid_input", f"Invalid arguments for {job.name}: {error}")


async def validate_bulky(step: Step) -> None:
    job = step.job
    assert job.tool is not None and job.bulky is not None
    try:
        job.validated = await job.tool.parameters.validate_bulky(job.bulky, partial(_in_thread, job))
    except InvalidArguments as error:
        job.refusal = report_invalid(job, error)


async def revise_arguments(job: Job, changed: object) -> None:
    assert job.tool is not None
    parameters = job.tool.parameters
    try:
        if revised := parameters.revise(job.arguments, job.validated, changed):
            given, kept = revised
            try:
                validated = parameters.validate(given)
            except BulkyArguments as bulky:
                validated = await parameters.validate_bulky(bulky.arguments, partial(_in_thread, job))
            job.arguments, job.validated = given, {**validated, **kept}
    except InvalidArguments as error:
        raise ToolError(f"A hook gave {job.name} invalid arguments: {error}", kind="hook") from None


async def _in_thread(job: Job, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """It takes no virtual time. If it is cancelled, the thread soon ends by itself, to no effect."""
    with frozen_time():
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=job.session.validating)
