"""From how a call ended to its result."""

import traceback

from ..results import (
    Data,
    Denied,
    ErrorInfo,
    Reply,
    Result,
    Status,
    ToolError,
    as_data,
    failure,
    plain_result,
)
from ..scopes import leaves
from . import parking
from .call import LiveCall
from .cause import Cause
from .stage import Stage
from .state import log

_NOTICEABLE_OVERRUN = 0.01  # less is a tool that returned within the very turn in which its deadline fell
_MOST_ERRORS = 10
_NOTHING = as_data(None)
_SUBJECTS = {
    "before": "A hook before {}",
    "journal": "Recording the start of {}",
    "tool": "{}",
    "after": "A hook after {}",
}
_ERROR_KINDS = {"before": "hook", "journal": "journal", "tool": "exception", "after": "hook"}
# What asyncio, the libraries built on it, and Trio say when asyncio code runs under Trio.
_NEEDS_ASYNCIO = ("no running event loop", "no current event loop", "unrecognized yield message")
# How LangGraph and pydantic-ai pause a run. Their adapters raise these again.
_FRAMEWORK_PAUSES = {"GraphInterrupt", "ApprovalRequired", "CallDeferred"}


def of_stage(call: LiveCall, stage: Stage) -> Result:
    """The result of a call whose tool has ended, or that a hook or the journal kept from running."""
    if stage.cause is None:
        _warn_of_overrun(call, stage.ended_at - stage.deadline.at)
    tool_returned = stage.role == "tool" and stage.value is not None
    if tool_returned and stage.succeeded:
        return _result(call, None, stage.value)
    if parking.is_parked(call):
        return _waiting(call)
    if stage.cause is not None and stage.cause.status is Status.WAITING:
        parking.abandon_nested(call)
    notes = call.draft.notes
    was_waiting = stage.waiting_for is not None and not tool_returned
    ended_before_its_work = was_waiting or stage.failed_while_waiting
    worked_before_parking = parking.tool_state(call.resumed) is not None
    if ended_before_its_work and not worked_before_parking:
        call.started = False
    if was_waiting and stage.cause is not None:
        notes.append(f"It was still waiting for {stage.waiting_for}.")
    if tool_returned and stage.cause is not None:
        notes.append("It ran to its end in spite of the cancellation.")
    if stage.thread is not None:
        notes.append(f"Its thread has not stopped. It is at {stage.where()}.")
    elif stage.locate is not None and not stage.done:
        notes.append(f"It has not stopped. It is at {stage.where()}.")
    data = stage.value if tool_returned else _NOTHING
    return _result(call, _problem_in(call, stage), data, stage.error)


def of_refusal(call: LiveCall, refusal: Reply | BaseException) -> Result:
    """The result of a call that cannot begin its next stage."""
    if parking.is_parked(call):
        return _waiting(call)
    if isinstance(refusal, Reply):
        return _result(call, refusal)
    problem = _explain(call, f"Validating the arguments of {call.name}", "exception", refusal)
    return _result(call, problem, exception=refusal)


def of_late_ending(call: LiveCall, stage: Stage, elapsed: float) -> Result:
    """How a tool ended that had lingered past its call's result."""
    if stage.error is not None:
        problem = _explain(call, call.name, "exception", stage.error)
        return call.draft.finish(_NOTHING, problem, elapsed=elapsed, exception=stage.error)
    if stage.value is not None:
        return call.draft.finish(stage.value, None, elapsed=elapsed)
    problem = failure("cancelled", f"{call.name} has now stopped.", Status.INTERRUPTED)
    return call.draft.finish(_NOTHING, problem, elapsed=elapsed)


def of_fault(call: LiveCall, error: BaseException) -> Result:
    """A result with no content, since no hook has seen it."""
    if isinstance(error, KeyboardInterrupt):
        status = Status.INTERRUPTED
        info = ErrorInfo("interrupted", f"{call.name} was interrupted by Ctrl-C.")
    else:
        log.error("the result of %s (%s) could not be made", call.name, call.id, exc_info=error)
        status = Status.FAILED
        info = ErrorInfo("internal", f"The result of {call.name} could not be made; its outcome is unknown.")
    return Result(
        call.id,
        call.name,
        status,
        error=info,
        started=call.started,
        still_running=call.lingering > 0,
        exception=error,
    )


def withheld(call: LiveCall, result: Result, stage: Stage) -> Result:
    """Why an `after` hook did not pass `result`, how the call had ended, and nothing that it said."""
    problem = _problem_in(call, stage)
    assert problem.error is not None
    message = f"{problem.error.message}\nThe call itself ended as {result.status}; its result is withheld."
    return Result(
        result.id,
        result.name,
        Status(problem.status),
        error=ErrorInfo(problem.error.kind, message),
        elapsed=result.elapsed,
        started=result.started,
        still_running=call.lingering > 0,
        metadata={"timeout": True} if problem.status is Status.TIMEOUT else {},
        exception=stage.error,
        text_limit=result.text_limit,
    )


def cancelled(subject: str, cause: Cause) -> Reply:
    if cause.status is Status.WAITING:  # it moved on, and lost its snapshot, just as it was being parked
        return failure("shutdown", f"{subject} was interrupted as it was being parked.", Status.INTERRUPTED)
    return failure(cause.kind, f"{subject} {cause.reason}", cause.status)


def _result(
    call: LiveCall, problem: Reply | None, data: Data = _NOTHING, exception: BaseException | None = None
) -> Result:
    elapsed = call.clock.elapsed()
    if problem or call.has_draft or call.lingering or data.reply or data.stand_ins or data.images:
        return call.draft.finish(
            data,
            problem,
            elapsed=elapsed,
            started=call.started,
            still_running=call.lingering > 0,
            exception=exception,
        )
    return plain_result(call.id, call.name, data, elapsed, call.session.runtime.text_limit)


def _waiting(call: LiveCall) -> Result:
    return Result(
        call.id,
        call.name,
        Status.WAITING,
        text=f"{call.name} is waiting for an answer.",
        calls=tuple(call.draft.calls),
        elapsed=call.clock.elapsed(),
        started=call.started,
        still_running=call.lingering > 0,
        questions=parking.open_questions(call),
    )


def _warn_of_overrun(call: LiveCall, seconds: float) -> None:
    if seconds > _NOTICEABLE_OVERRUN:
        log.warning("%s overran its deadline by %.3f s while the event loop was blocked", call.name, seconds)
        call.draft.warnings.append(
            f"{call.name} ran {seconds:.3g} s past its deadline: the event loop was blocked, "
            "so it could not be cancelled."
        )


def _problem_in(call: LiveCall, stage: Stage) -> Reply:
    """Why a stage did not succeed."""
    subject = _SUBJECTS[stage.role].format(call.name)
    kind = _ERROR_KINDS[stage.role]
    explanation = None
    was_stopped_by_callback = stage.cause is not None and stage.uses_on_cancel  # and so is expected to raise
    if stage.error is not None and not was_stopped_by_callback:
        explanation = _explain(call, subject, kind, stage.error)  # which logs it, whatever is reported
    if stage.cause is not None:
        if stage.cause.status is Status.INTERRUPTED:
            return cancelled(call.name, stage.cause)
        return cancelled(subject, stage.cause)
    if explanation is not None:
        return explanation
    if stage.done:
        return failure(kind, f"{subject} cancelled its own nursery before it had a value.")
    return failure(kind, f"{subject} was cancelled because a task that it started failed.")


def _explain(call: LiveCall, subject: str, kind: str, error: BaseException) -> Reply:
    """Log an unexpected `error` that `subject` raised, and say what a model may read of it."""
    errors = leaves(error)
    if not all(isinstance(each, ToolError) or _is_framework_pause(each) for each in errors):
        log.error("%s (%s) raised", subject, call.id, exc_info=error)
    distinct_lines = dict.fromkeys(_describe(call, subject, kind, each) for each in errors)
    message = "\n".join(list(distinct_lines)[:_MOST_ERRORS])
    if isinstance(error, Denied):
        return failure(error.kind, message, Status.DENIED)
    if isinstance(error, ToolError):
        return failure(error.kind, message)
    return failure(kind, message)


def _describe(call: LiveCall, subject: str, kind: str, error: BaseException) -> str:
    raised = f"{subject} raised {type(error).__name__}"
    if isinstance(error, Denied):
        return f"{call.name} was denied: {error}" if str(error) else f"{call.name} was denied."
    if isinstance(error, ToolError):
        return str(error) or f"{subject} failed."
    if type(error) in (RuntimeError, TypeError) and any(words in str(error) for words in _NEEDS_ASYNCIO):
        return (
            f"{raised}: it uses asyncio, and runs under Trio. "
            "The host must wrap it in trio_tools.aio.on_asyncio."
        )
    if kind == "hook" and type(error) is TypeError and "await" in str(error):
        return f"{raised}: a hook must be an async function."
    if _is_framework_pause(error):
        return (
            f"{raised}, which can pause only a call that its framework makes directly. "
            "To wait for a person here, the host must use ctx.ask."
        )
    if call.session.runtime.show_errors:
        return f"{subject} raised {''.join(traceback.format_exception_only(error)).strip()}"
    return f"{raised}."


def _is_framework_pause(error: BaseException) -> bool:
    return any(cls.__name__ in _FRAMEWORK_PAUSES for cls in type(error).__mro__)
