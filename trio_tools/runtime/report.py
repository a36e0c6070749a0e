"""From how a call ended to its result."""

from ..results import Data, ErrorInfo, Reply, Result, Status, ToolError, as_data, explain, failure
from ..scopes import leaves
from .call import LiveCall
from .stage import Cause, Stage
from .state import log

_NOTICEABLE_OVERRUN = 0.01  # less is a tool that returned within the very turn in which its deadline fell
_NOTHING = as_data(None)
_SUBJECTS = {"before": "A hook before", "journal": "Recording the start of", "after": "A hook after"}


def report_stage(call: LiveCall, stage: Stage) -> Result:
    """The result of a call whose tool has ended, or that a hook or the journal kept from running."""
    if stage.cause is None and (overrun := stage.over_at - stage.deadline.at) > _NOTICEABLE_OVERRUN:
        log.warning("%s overran its deadline by %.3f s while the event loop was blocked", call.name, overrun)
        call.draft.warnings.append(
            f"{call.name} ran {overrun:.3g} s past its deadline: the event loop was blocked, "
            "so it could not be cancelled."
        )
    data = stage.value if stage.role == "tool" and stage.returned else _NOTHING
    if stage.role == "tool" and stage.succeeded:
        return report(call, None, data)
    if stage.returned:
        call.waiting_for = None
    elif stage.error is not None and stage.error is stage.failed_wait:
        call.started = False
    if call.waiting_for is not None:
        call.draft.notes.append(f"It was still waiting for {call.waiting_for}.")
    if stage.cause is not None and stage.role == "tool" and stage.returned:
        call.draft.notes.append("It ran to its end in spite of the cancellation.")
    if stage.thread is not None:
        call.draft.notes.append(f"Its thread could not be stopped. It is at {stage.where()}.")
    return report(call, problem_in(call, stage), data, stage.error)


def report_late(call: LiveCall, stage: Stage) -> Result:
    """How a tool ended that had lingered past its call's result."""
    if stage.error is not None:
        return report(call, raised(call, call.name, "exception", stage.error), exception=stage.error)
    if stage.returned:
        return report(call, None, stage.value)
    return report(call, failure("cancelled", f"{call.name} has now stopped.", Status.INTERRUPTED))


def report_fault(call: LiveCall, error: BaseException) -> Result:
    """A result with no content, since no hook has seen it."""
    if isinstance(error, KeyboardInterrupt):
        status, info = Status.INTERRUPTED, ErrorInfo("interrupted", f"{call.name} was interrupted by Ctrl-C.")
    else:
        log.error("the result of %s (%s) could not be made", call.name, call.id, exc_info=error)
        message = f"The result of {call.name} could not be made; its outcome is unknown."
        status, info = Status.FAILED, ErrorInfo("internal", message)
    running = call.lingering > 0
    return Result(
        call.id, call.name, status, error=info, started=call.started, still_running=running, exception=error
    )


def report(
    call: LiveCall, problem: Reply | None, data: Data = _NOTHING, exception: BaseException | None = None
) -> Result:
    elapsed, started, running = call.elapsed(), call.started and not call.waiting_for, call.lingering > 0
    if problem or data.reply or data.stand_ins or data.images or call.said or running:
        return call.draft.finish(
            data, problem, elapsed=elapsed, started=started, still_running=running, exception=exception
        )
    limit = call.session.runtime.text_limit
    return Result(call.id, call.name, Status.OK, data.value, elapsed=elapsed, text_limit=limit, data=data)


def problem_in(call: LiveCall, stage: Stage) -> Reply:
    """Why a stage did not succeed."""
    subject = call.name if stage.role == "tool" else f"{_SUBJECTS[stage.role]} {call.name}"
    kind = {"tool": "exception", "journal": "journal"}.get(stage.role, "hook")
    problem = None if stage.error is None else raised(call, subject, kind, stage.error)
    if stage.cause is not None:
        return cancelled(call.name if stage.cause.status is Status.INTERRUPTED else subject, stage.cause)
    if stage.unwound.is_set():
        return problem or failure(kind, f"{subject} cancelled its own nursery before it had a value.")
    return problem or failure(kind, f"{subject} was cancelled because a task that it started failed.")


def cancelled(subject: str, cause: Cause) -> Reply:
    return failure(cause.kind, f"{subject} {cause.reason}", cause.status)


def raised(call: LiveCall, subject: str, kind: str, error: BaseException) -> Reply:
    if not all(isinstance(each, ToolError) for each in leaves(error)):
        log.error("%s (%s) raised", subject, call.id, exc_info=error)
    return explain(error, call.name, subject, kind, show_errors=call.session.runtime.show_errors)
