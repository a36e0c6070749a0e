"""From how a call ended to its result."""

import dataclasses
import traceback

from ..results import (
    Data,
    Denied,
    ErrorInfo,
    Reply,
    Result,
    Section,
    Status,
    ToolError,
    as_data,
    compose_text,
    describe_calls,
    fit,
)
from ..scopes import leaves
from .call import LiveCall, Stage
from .state import log

_TOLD_IN_TEXT = ("status", "value", "output", "error", "calls")
_MOST_ERRORS = 10
_NOTICEABLE_OVERRUN = 0.01  # less is a tool that returned within the very turn in which its deadline fell
_NOTHING = as_data(None)
_SUBJECTS = {
    "before": "A hook before {}",
    "journal": "Recording the start of {}",
    "tool": "{}",
    "after": "A hook after {}",
}
# What asyncio, the libraries built on it, and Trio say when asyncio code runs under Trio.
_NEEDS_ASYNCIO = ("no running event loop", "no current event loop", "unrecognized yield message")


def outcome_of(stage: Stage) -> Result:
    """The result of a call whose tool has ended, or that a hook or the journal kept from running."""
    call = stage.call
    if stage.overrun > _NOTICEABLE_OVERRUN:
        log.warning(
            "%s overran its deadline by %.3f s while the event loop was blocked", call.name, stage.overrun
        )
        call.draft.warnings.append(
            f"{call.name} ran {stage.overrun:.3g} s past its deadline: the event loop was blocked, "
            "so it could not be cancelled."
        )
    data = stage.value if stage.role == "tool" and stage.returned else _NOTHING
    if stage.role == "tool" and stage.succeeded:
        return _report(call, data)
    if stage.cause is not None and call.waiting_for is not None:
        call.draft.notes.append(f"It was still waiting for {call.waiting_for}.")
    if stage.cause is not None and stage.role == "tool" and stage.returned:
        call.draft.notes.append("It ran to its end in spite of the cancellation.")
    if stage.thread is not None and stage.lingers:
        call.draft.notes.append(f"Its thread could not be stopped. It is at {stage.where()}.")
    return _report(call, data, _failure(stage), stage.error)


def late_outcome_of(call: LiveCall, stage: Stage) -> Result:
    """How a tool ended that had lingered past its call's result."""
    data = stage.value if stage.returned else _NOTHING
    if stage.error is not None:
        return _report(call, data, _raised(call, call.name, "exception", stage.error), stage.error)
    if stage.returned:
        return _report(call, data)
    return _report(call, data, failure("cancelled", f"{call.name} has now stopped.", Status.INTERRUPTED))


def refused(call: LiveCall) -> Result:
    if isinstance(error := call.refusal, Exception):
        subject = f"Validating the arguments of {call.name}"
        return _report(call, _NOTHING, _raised(call, subject, "exception", error), error)
    return _report(call, _NOTHING, error)


def cancelled(call: LiveCall) -> Result:
    cause = call.cause
    assert cause is not None
    return _report(call, _NOTHING, failure(cause.kind, f"{call.name} {cause.reason}", cause.status))


def busy(call: LiveCall, earlier_id: str) -> Result:
    message = (
        f"{call.name} runs one call at a time, and its earlier call {earlier_id} is still running "
        "although it was cancelled. Try again later, or try a different way."
    )
    return _report(call, _NOTHING, failure("busy", message))


def give_up(call: LiveCall, error: BaseException) -> Result:
    """A result with no content, since no hook has seen it. Nobody waits for it to be stored."""
    if isinstance(error, KeyboardInterrupt):
        call.ctrl_c = error
        status, problem = (
            Status.INTERRUPTED,
            ErrorInfo("interrupted", f"{call.name} was interrupted by Ctrl-C."),
        )
    else:
        log.error("the result of %s (%s) could not be made", call.name, call.id, exc_info=error)
        message = f"The result of {call.name} could not be made; its outcome is unknown."
        status, problem = Status.FAILED, ErrorInfo("internal", message)
    running = call.lingering > 0
    result = Result(
        call.id,
        call.name,
        status,
        error=problem,
        started=call.started,
        still_running=running,
        exception=error,
    )
    call.session.record(call.event("finished", result=result))
    return result


def warn(result: Result, warning: str) -> Result:
    text = fit([Section(result.text), Section(f"Warning: {warning}")], result.text_limit)
    return dataclasses.replace(result, text=text, warnings=(*result.warnings, warning))


def withhold(draft: Result, stage: Stage) -> Result:
    """The result of a call whose `after` hooks did not pass it: its outcome, and nothing that it said."""
    call, reply = stage.call, _failure(stage)
    assert reply.error is not None
    message = f"{reply.error.message}\nThe call itself ended as {draft.status}; its result is withheld."
    return Result(
        call.id,
        call.name,
        Status(reply.status),
        error=ErrorInfo(reply.error.kind, message),
        elapsed=draft.elapsed,
        started=draft.started,
        still_running=call.lingering > 0,
        metadata={"timeout": True} if reply.status is Status.TIMEOUT else {},
        exception=stage.error,
        text_limit=draft.text_limit,
    )


def reconcile(call: LiveCall, old: Result, new: Result) -> Result:
    """What a hook made of `old`, as this call's result, with a bounded text that tells no more than it.

    `dataclasses.replace(result, value=redacted)` carries the old text along, secret and all.
    """
    draft, limit = call.draft, old.text_limit
    changed = {name for name in _TOLD_IN_TEXT if getattr(new, name) is not getattr(old, name)}
    if new is not old and "text" not in vars(new):  # made from scratch
        changed, draft.text_is_a_hooks = set(_TOLD_IN_TEXT), False
    elif new.text is not old.text:
        changed, draft.text_is_a_hooks = set(), True
    added = [] if new.text is not old.text else [each for each in new.warnings if each not in old.warnings]
    new = dataclasses.replace(new, data=as_data(new.value))  # the hook may have changed the value in place
    if not draft.text_is_a_hooks:
        if changed & {"status", "error"}:
            draft.notes.clear()
        if changed & {"status", "error", "value"}:
            draft.body = None
        text = _compose(call, new)
    elif changed:
        raise ValueError(
            f"an earlier hook set this result's text, so a hook that changes {min(changed)} must too"
        )
    else:
        text = fit([Section(new.text), *(Section(f"Warning: {each}") for each in added)], limit)
    return dataclasses.replace(new, id=call.id, text=text, text_limit=limit)


def _report(
    call: LiveCall, data: Data, problem: Reply | None = None, exception: BaseException | None = None
) -> Result:
    limit = call.session.runtime.text_limit
    if not (problem or data.reply or call.said or call.children or call.lingering):  # only a value
        return Result(
            call.id,
            call.name,
            Status.OK,
            data.value,
            images=data.images,
            warnings=data.warnings,
            elapsed=call.elapsed(),
            text_limit=limit,
            data=data,
        )
    draft, reply = call.draft, data.reply or Reply()
    draft.body, draft.show_output = reply.text, reply.show_output
    status, error = Status((problem or reply).status), (problem or reply).error
    if error is None and status is not Status.OK:
        error = ErrorInfo(str(status), f"{call.name}: {status}.")
    if error is not None and error.line is None and draft.line is not None:
        error = dataclasses.replace(error, line=draft.line)
    result = Result(
        call.id,
        call.name,
        status,
        data.value,
        images=(*data.images, *reply.images, *draft.images),
        output=draft.output.getvalue(),
        error=error,
        calls=() if call.children is None else tuple(call.children.results),
        warnings=(*draft.warnings, *data.warnings),
        elapsed=call.elapsed(),
        started=call.started and call.waiting_for is None,
        still_running=call.lingering > 0,
        metadata={**draft.metadata, **({"timeout": True} if status is Status.TIMEOUT else {})},
        exception=exception,
        text_limit=limit,
        data=data,
    )
    vars(result)["text"] = _compose(call, result)
    return result


def _compose(call: LiveCall, result: Result) -> str:
    draft, arguments = call.draft, [] if call.children is None else call.children.arguments
    # An ordinary tool's nested calls are the host's business; a program's or a sub-agent's are the model's.
    detailed = (
        not result.ok
        and call.tool is not None
        and call.tool.kind != "tool"
        and len(result.calls) == len(arguments)
    )
    return compose_text(
        result,
        body=draft.body,
        notes=draft.notes,
        calls=describe_calls(result.calls, arguments) if detailed else None,
        show_output=draft.show_output,
    )


def failure(kind: str, message: str, status: Status = Status.FAILED) -> Reply:
    return Reply(status=status, error=ErrorInfo(kind, message))


def _failure(stage: Stage) -> Reply:
    call = stage.call
    subject = _SUBJECTS[stage.role].format(call.name)
    kind = {"tool": "exception", "journal": "journal"}.get(stage.role, "hook")
    raised = None if stage.error is None else _raised(call, subject, kind, stage.error)
    if (cause := stage.cause) is not None:
        subject = call.name if cause.status is Status.INTERRUPTED else subject
        return failure(cause.kind, f"{subject} {cause.reason}", cause.status)
    if raised is not None:
        return raised
    if stage.lingers:
        return failure(kind, f"{subject} was cancelled because a task that it started failed.")
    return failure(kind, f"{subject} cancelled its own nursery before it had a value.")


def _raised(call: LiveCall, subject: str, kind: str, error: BaseException) -> Reply:
    errors = leaves(error)
    if not all(isinstance(each, ToolError) for each in errors):
        log.error("%s (%s) raised", subject, call.id, exc_info=error)
    lines = dict.fromkeys(_describe(call, subject, each) for each in errors)
    return failure(
        error.kind if isinstance(error, ToolError) else kind,
        "\n".join(list(lines)[:_MOST_ERRORS]),
        Status.DENIED if isinstance(error, Denied) else Status.FAILED,
    )


def _describe(call: LiveCall, subject: str, error: BaseException) -> str:
    if isinstance(error, Denied):
        return f"{call.name} was denied: {error}" if str(error) else f"{call.name} was denied."
    if isinstance(error, ToolError):
        return str(error) or f"{subject} failed."
    if type(error) in (RuntimeError, TypeError) and any(words in str(error) for words in _NEEDS_ASYNCIO):
        return (
            f"{subject} raised {type(error).__name__}: it uses asyncio, and runs under Trio. "
            "The host must wrap it in trio_tools.aio.on_asyncio."
        )
    if call.session.runtime.show_errors:
        return f"{subject} raised {''.join(traceback.format_exception_only(error)).strip()}"
    return f"{subject} raised {type(error).__name__}."
