"""Validation that cannot be done as a call is made: of bulky arguments, and of those that a hook changed."""

from functools import partial
from typing import Any

import trio

from ..results import ToolError
from ..scopes import frozen_time
from ..tools import InvalidArguments
from .job import Job
from .step import Step


def describe_invalid(job: Job, error: InvalidArguments) -> str:
    return f"Invalid arguments for {job.name}: {error}"


async def validate_in_bulk(step: Step) -> None:
    job = step.job
    try:
        job.validated = await _validate_in_thread(job, job.arguments)
    except InvalidArguments as error:
        raise ToolError(describe_invalid(job, error), kind="invalid_input") from None


async def revise_arguments(job: Job, changed: object) -> None:
    assert job.tool is not None and job.validated is not None
    try:
        if revised := job.tool.parameters.revise(job.arguments, job.validated, changed):
            given, kept = revised
            if (validated := job.tool.parameters.validate_at_once(given)) is None:
                validated = await _validate_in_thread(job, given)
            job.arguments, job.validated = given, {**validated, **kept}
    except InvalidArguments as error:
        raise ToolError(f"A hook gave {job.name} invalid arguments: {error}", kind="hook") from None


async def _validate_in_thread(job: Job, arguments: object) -> dict[str, Any]:
    """It takes no virtual time. If it is cancelled, the thread soon ends by itself, to no effect."""
    assert job.tool is not None
    validate = partial(job.tool.parameters.validate, arguments, in_thread=True)
    with frozen_time():
        return await trio.to_thread.run_sync(validate, abandon_on_cancel=True, limiter=job.session.validating)
