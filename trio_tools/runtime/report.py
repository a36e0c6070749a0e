"""From how a step ended to the result of its call."""

import dataclasses
import traceback
from typing import Any

from ..results import (
    Denied,
    ErrorInfo,
    Reply,
    Result,
    Section,
    Status,
    ToolError,
    compose_text,
    describe_calls,
    fit,
    images_in,
    plain_result,
)
from ..scopes import leaves
from .endings import Ending
from .job import Job
from .state import log
from .step import Step

_TOLD_IN_TEXT = ("status", "value", "output", "error", "calls")
_MOST_ERRORS = 10
_NOTICEABLE_OVERRUN = 0.01  # less is a tool that returned within the very turn in which its deadline fell
_SUBJECTS = {
    "validation": "Validating the arguments of {}",
    "before": "A hook before {}",
    "journal": "Recording the start of {}",
    "tool": "{}",
    "after": "A hook after {}",
}


def report_step(job: Job, step: Step) -> Result:
    """The result of a call whose tool has ended, or that a hook or the journal kept from running."""
    if step.overrun > _NOTICEABLE_OVERRUN:
        log.warning(
            "%s overran its deadline by %.3f s while the event loop was blocked", job.name, step.overrun
        )
        job.remark().warnings.append(
            f"{job.name} ran {step.overrun:.3g} s past its deadline: the event loop was blocked, "
            "so it could not be cancelled."
        )
    if step.role == "tool" and step.returned and step.error is None and step.stopped is None:
        return _report_value(job, step.value)
    reply = _failure(job, step)
    if step.role == "tool" and step.returned:
        late = step.value if isinstance(step.value, Reply) else Reply(step.value)
        if step.stopped is not None:
            job.remark().notes.append("It ran to its end in spite of the cancellation.")
        reply = dataclasses.replace(late, status=reply.status, error=reply.error)
    return _report(job, reply, step.error)


def report_ending(job: Job, ending: Ending) -> Result:
    return report_error(job, ending.kind, f"{job.name} {ending.reason}", ending.status)


def report_error(job: Job, kind: str, message: str, status: Status = Status.FAILED) -> Result:
    return _report(job, Reply(status=status, error=ErrorInfo(kind, message)))


def report_exception(job: Job, subject: str, error: BaseException) -> Result:
    return _report(job, _raised(job, subject, "exception", error), error)


def withhold(job: Job, draft: Result, step: Step | None) -> Result:
    """The result of a call whose `after` hooks did not pass it: its outcome, and nothing that it said."""
    unseen = ErrorInfo("cancelled", f"The turn ended before hooks had seen the result of {job.name}.")
    reply = Reply(status=Status.INTERRUPTED, error=unseen) if step is None else _failure(job, step)
    assert reply.error is not None
    message = f"{reply.error.message}\nThe call itself ended as {draft.status}; its result is withheld."
    return Result(
        job.id,
        job.name,
        reply.status,
        error=ErrorInfo(reply.error.kind, message),
        elapsed=draft.elapsed,
        started=draft.started,
        still_running=job.lingering > 0,
        metadata={"timeout": True} if reply.status is Status.TIMEOUT else {},
        exception=None if step is None else step.error,
        text_limit=draft.text_limit,
    )


def reconcile(job: Job, old: Result, new: Result) -> Result:
    """What a hook made of `old`, as this call's result, with a bounded text that tells no more than it.

    `dataclasses.replace(result, value=redacted)` carries the old text along, secret and all.
    """
    remarks, limit = job.remark(), old.text_limit
    changed = {name for name in _TOLD_IN_TEXT if getattr(new, name) is not getattr(old, name)}
    if new is not old and "text" not in vars(new):  # made from scratch
        changed, remarks.text_is_a_hooks = set(_TOLD_IN_TEXT), False
    elif new.text is not old.text:
        changed, remarks.text_is_a_hooks = set(), True
    if not remarks.text_is_a_hooks:
        if changed & {"status", "error"}:
            remarks.notes.clear()
        if changed & {"status", "error", "value"}:
            remarks.body = None
        text = _compose(job, new)
    elif changed:
        raise ValueError(
            f"an earlier hook set this result's text, so a hook that changes {min(changed)} must too"
        )
    else:
        added = (
            [] if new.text is not old.text else [each for each in new.warnings if each not in old.warnings]
        )
        text = fit([Section(new.text), *(Section(f"Warning: {each}") for each in added)], limit)
    return dataclasses.replace(new, id=job.id, text=text, text_limit=limit)


def _report_value(job: Job, value: Any) -> Result:
    if isinstance(value, Reply):
        return _report(job, value)
    if job.remarks is not None or job.lingering or job.nested is not None:
        return _report(job, Reply(value))
    result = plain_result(job.id, job.name, value, job.elapsed(), job.session.runtime.text_limit)
    # Text is composed at first use, but a model must read a mutable value as it was when returned.
    if job.parent is None and not isinstance(value, (str, int, float)):
        _ = result.text
    return result


def _report(job: Job, reply: Reply, exception: BaseException | None = None) -> Result:
    remarks = job.remark()
    remarks.body, remarks.show_output = reply.text, reply.show_output
    error = reply.error
    if error is None and reply.status is not Status.OK:
        error = ErrorInfo(str(reply.status), f"{job.name}: {reply.status}.")
    if error is not None and error.line is None and remarks.line is not None:
        error = dataclasses.replace(error, line=remarks.line)
    result = Result(
        job.id,
        job.name,
        reply.status,
        reply.value,
        images=(*images_in(reply.value), *reply.images, *remarks.images),
        output=remarks.output.getvalue(),
        error=error,
        calls=() if job.nested is None else tuple(job.nested.results),
        warnings=tuple(remarks.warnings),
        elapsed=job.elapsed(),
        started=job.started,
        still_running=job.lingering > 0,
        metadata={**remarks.metadata, **({"timeout": True} if reply.status is Status.TIMEOUT else {})},
        exception=exception,
        text_limit=job.session.runtime.text_limit,
    )
    vars(result)["text"] = _compose(job, result)
    return result


def _compose(job: Job, result: Result) -> str:
    remarks, arguments = job.remark(), [] if job.nested is None else job.nested.arguments
    # An ordinary tool's nested calls are the host's business; a program's or a sub-agent's are the model's.
    detailed = (
        not result.ok
        and job.tool is not None
        and job.tool.kind != "tool"
        and len(result.calls) == len(arguments)
    )
    return compose_text(
        result,
        body=remarks.body,
        notes=remarks.notes,
        calls=describe_calls(result.calls, arguments) if detailed else None,
        show_output=remarks.show_output,
    )


def _failure(job: Job, step: Step) -> Reply:
    subject = _SUBJECTS[step.role].format(job.name)
    kind = {"validation": "exception", "tool": "exception", "journal": "journal"}.get(step.role, "hook")
    raised = None if step.error is None else _raised(job, subject, kind, step.error)
    if (ending := step.stopped) is not None:
        subject = job.name if ending.status is Status.INTERRUPTED else subject
        return Reply(status=ending.status, error=ErrorInfo(ending.kind, f"{subject} {ending.reason}"))
    if raised is not None:
        return raised
    if step.returned:
        cause = "left behind a task that would not stop"
    elif step.abandoned:
        cause = "was cancelled because a task that it started failed"
    else:
        cause = "cancelled its own nursery before it had a value"
    return Reply(status=Status.FAILED, error=ErrorInfo(kind, f"{subject} {cause}."))


def _raised(job: Job, subject: str, kind: str, error: BaseException) -> Reply:
    errors = leaves(error)
    if not all(isinstance(each, ToolError) for each in errors):
        log.error("%s (%s) raised", subject, job.id, exc_info=error)
    lines = dict.fromkeys(_describe(job, subject, each) for each in errors)
    status = Status.DENIED if isinstance(error, Denied) else Status.FAILED
    message = "\n".join(list(lines)[:_MOST_ERRORS])
    return Reply(
        status=status, error=ErrorInfo(error.kind if isinstance(error, ToolError) else kind, message)
    )


def _describe(job: Job, subject: str, error: BaseException) -> str:
    if isinstance(error, Denied):
        return f"{job.name} was denied: {error}" if str(error) else f"{job.name} was denied."
    if isinstance(error, ToolError):
        return str(error) or f"{subject} failed."
    if job.session.runtime.show_errors:
        return f"{subject} raised {''.join(traceback.format_exception_only(error)).strip()}"
    return f"{subject} raised {type(error).__name__}."
