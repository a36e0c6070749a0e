"""The end of every call: `after` hooks, the journal, delivery."""

import dataclasses
from functools import partial

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from ..results import ErrorInfo, Result, Section, Status, fit
from . import endings
from .call import After
from .context import Context
from .job import Job, wait_for_all
from .report import reconcile, report_ending, report_step, withhold
from .state import log
from .step import Abandoned, Step

_JOURNAL_PATIENCE = 30.0


def time_limit(job: Job) -> float:
    """The seconds that the tool has, and that each hook has for itself."""
    tool, session = job.tool, job.session
    if tool is None:
        return job.timeout or session.tool_timeout
    return (
        job.timeout or tool.timeout or (session.task_timeout if tool.kind == "task" else session.tool_timeout)
    )


async def conclude(job: Job, result: Result, *, hooks: bool = True) -> None:
    session = job.session
    if hooks and session.policy.after:
        job.draft = result
        result = await _review(job, result)
    if session.log is not None and job.result is None:
        job.final = result
        session.record(job.event("finished", result=result))
        result = await _flush(job, result)
    _deliver(job, result)


async def _review(job: Job, draft: Result) -> Result:
    result = draft
    for hook in job.session.policy.after:
        step = Step(job, "after", time_limit(job), conclude_without)
        if job.stopped is not None:
            step.stop(job.stopped, job.grace_ends)
        await step.run(partial(_show, hook, result))
        if not step.succeeded:
            return withhold(job, draft, step)
        result = step.value
    return result


@disable_ki_protection
async def _show(hook: After, result: Result, step: Step) -> Result:
    answer = await hook(result, Context(step))
    if not isinstance(answer, Result | None):
        raise TypeError(f"an after hook returns None or a Result, not {answer!r}")
    return reconcile(step.job, result, answer or result)


async def _flush(job: Job, result: Result) -> Result:
    """The tool's work is done, so a journal that fails costs the result a warning, not its life."""
    assert job.session.log is not None
    try:
        with trio.fail_after(_JOURNAL_PATIENCE):
            await job.session.log.flush()
    except Exception:
        log.exception("the result of %s (%s) could not be recorded", job.name, job.id)
        warning = "This result could not be written to the journal."
        text = fit([Section(result.text), Section(f"Warning: {warning}")], result.text_limit)
        return dataclasses.replace(result, text=text, warnings=(*result.warnings, warning))
    return result


def _deliver(job: Job, result: Result) -> None:
    if job.result is None:
        job.deliver(result)
        if job.session.policy.listeners:
            job.session.announce(job.event("finished", result=result))


def conclude_without(step: Step) -> None:
    """Carry a call on in a new task, since its own is stuck in `step`."""
    step.task.context.copy().run(lambda: step.runtime.calls.start_soon(_carry_on, step, name=step.job.name))


@enable_ki_protection
async def _carry_on(step: Step) -> None:
    job = step.job
    try:
        await wait_for_all(job.children)
        if job.draft is None:
            await conclude(job, report_step(job, step))
        else:
            await conclude(job, withhold(job, job.draft, step), hooks=False)
    except BaseException as error:
        recover(job, error)


def recover(job: Job, error: BaseException) -> None:
    """Something escaped a call's task. Even a fault of ours must not leave its caller waiting."""
    if not isinstance(error, Abandoned):
        log.error("the result of %s (%s) could not be made", job.name, job.id, exc_info=error)
        problem = ErrorInfo(
            "internal", f"The result of {job.name} could not be made; its outcome is unknown."
        )
        _deliver(
            job, Result(job.id, job.name, Status.FAILED, error=problem, started=job.started, exception=error)
        )


def deliver_now(job: Job) -> None:
    """Tear a call down and deliver its result at once, for a caller that cannot wait out the grace."""
    job.stop(endings.CALLER_ENDED)
    for child in job.children:
        deliver_now(child)
    if job.result is not None:
        return
    if (step := job.step) is not None:
        step.abandon()
    result = job.final
    if result is None:
        result = job.draft or _outcome_so_far(job)
        if job.session.policy.after:
            result = withhold(job, result, None)
        job.session.record(job.event("finished", result=result))
    _deliver(job, result)


def _outcome_so_far(job: Job) -> Result:
    step = job.last_step
    if step is not None and (step.role == "tool" or not step.succeeded):
        return report_step(job, step)
    return job.refusal or report_ending(job, job.stopped or endings.CALLER_ENDED)
