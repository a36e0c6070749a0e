"""The one path of every call, direct or nested: validate, queue, hooks, journal, tool, result."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from ..processes import WorkerPool
from ..results import Result, Status, read_iterators
from ..tools import BulkyArguments, InvalidArguments, Tool, nearest
from . import endings
from .call import Before, Call, check_call_timeout
from .conclusion import conclude, conclude_without, recover, time_limit
from .context import Context
from .gates import Gate
from .job import Job
from .report import report_ending, report_error, report_exception, report_step
from .state import SessionState
from .step import Body, Role, Step
from .threads import run_in_thread
from .validation import report_invalid, revise_arguments, validate_bulky

MAX_DEPTH = 64


@enable_ki_protection
def submit(
    session: SessionState,
    id: str | None,
    target: str | Tool,
    arguments: object,
    timeout: float | None,
    caller: Step | None,
    order: Gate | None = None,
    on_result: Callable[[Result], object] | None = None,
) -> Job:
    """Begin a call. Only the host's own mistakes raise; whatever a model got wrong becomes the result."""
    if not isinstance(target, (str, Tool)):
        raise TypeError(f"a tool's name must be a string, not {target!r}")
    if timeout is not None:
        timeout = check_call_timeout(timeout)
    number = next(session.runtime.call_numbers)
    name = target if isinstance(target, str) else target.name
    job = Job(
        session,
        number,
        f"call_{number}" if id is None else id,
        name,
        arguments,
        timeout,
        _main,
        on_result,
        [],
    )
    if caller is not None:
        if caller.over:
            job.deliver(report_ending(job, endings.CALLER_ENDED))
            return job
        caller.job.adopt(job)
    is_only_child = caller is not None and len(job.siblings.in_flight) == 1
    if caller is session.caller:
        session.jobs[job] = None
    job.refusal = _prepare(job, target, order)
    if session.observed:
        job.emit("queued", arguments=arguments)
        if job.stopped is not None:  # by a listener
            job.gates = ()
    job.advance()
    if is_only_child and caller is not None:
        caller.job.settle()
    return job


def _prepare(job: Job, target: str | Tool, order: Gate | None) -> Result | None:
    session = job.session
    tool = job.tool = session.policy.tools.by_name.get(target) if isinstance(target, str) else target
    if tool is None:
        return _no_such_tool(job)
    if job.depth > MAX_DEPTH:
        return report_error(job, "nesting", f"Calls are nested more than {MAX_DEPTH} deep.")
    if tool.sequential and _is_inside_itself(job):
        problem = f"{job.name} is sequential, so it cannot be called from inside itself."
        return report_error(job, "nesting", problem)
    try:
        job.validated = tool.parameters.validate(job.arguments)
    except BulkyArguments as bulky:
        job.bulky = bulky.arguments
    except InvalidArguments as error:
        return report_invalid(job, error)
    except Exception as error:
        return report_exception(job, f"Validating the arguments of {job.name}", error)
    job.gates = session.slots
    if tool.sequential:
        job.sequential = True
        job.gates = (session.locks[tool.name], *job.gates)
    if order is not None:
        job.gates = (order, *job.gates)
    return None


def _no_such_tool(job: Job) -> Result:
    policy = job.session.policy
    if any(job.name in source.by_name for source in policy.sources):
        return report_error(job, "not_allowed", f"{job.name} is not allowed in this session.", Status.DENIED)
    meant = nearest(job.name, policy.tools.by_name)
    hint = f"Did you mean {meant!r}?" if meant else "Use one of the tools that you were offered."
    return report_error(job, "unknown_tool", f"There is no tool named {job.name[:200]!r}. {hint}")


def _is_inside_itself(job: Job) -> bool:
    ancestor = job.parent
    while ancestor is not None and not (ancestor.name == job.name and ancestor.session is job.session):
        ancestor = ancestor.parent
    return ancestor is not None


@enable_ki_protection
async def _main(job: Job) -> None:
    try:
        await conclude(job, job.refusal or await _attempt(job))
    except BaseException as error:
        recover(job, error)


async def _attempt(job: Job) -> Result:
    session, tool = job.session, job.tool
    assert tool is not None
    if (job.bulky or job.sequential or session.has_preludes) and (refusal := await _clear_to_run(job)):
        return refusal
    if job.stopped is not None:
        return report_ending(job, job.stopped)
    stops_for_calls = tool.kind == "program" and job.timeout is None and tool.timeout is None
    step = Step(job, "tool", time_limit(job), conclude_without, stops_for_calls)
    stall_after = tool.stall_after or session.runtime.timeouts.stall_after
    await step.run(_run_tool, tool.parameters.wants_context, stall_after)
    return report_step(job, step)


async def _clear_to_run(job: Job) -> Result | None:
    """Pass all that comes before the tool. If something keeps it from running, the call's result."""
    if (
        job.bulky
        and job.stopped is None
        and (failure := await _prelude(job, "validation", validate_bulky) or job.refusal)
    ):
        return failure
    if job.sequential and (refusal := _refuse_overlap(job)):
        return refusal
    for hook in job.session.policy.before:
        if job.stopped is None and (failure := await _prelude(job, "before", partial(_ask, hook))):
            return failure
    if job.stopped is None and not job.has_slot:
        await job.regain_slot()
        if job.sequential and (refusal := _refuse_overlap(job)):
            return refusal
    if job.stopped is None and job.session.log is not None:
        return await _prelude(job, "journal", _record)
    return None


def _refuse_overlap(job: Job) -> Result | None:
    for step in job.session.runtime.lingering:
        if step.role == "tool" and step.job.session is job.session and step.job.name == job.name:
            message = (
                f"{job.name} runs one call at a time, and its earlier call {step.job.id} is still running "
                "although it was cancelled. Try again later, or try a different way."
            )
            return report_error(job, "busy", message)
    return None


async def _prelude(job: Job, role: Role, body: Body) -> Result | None:
    """Run something that must succeed before the tool may; if it does not, the call's result."""
    step = Step(job, role, time_limit(job), conclude_without)
    await step.run(body, nursery=role == "before")
    return None if step.succeeded else report_step(job, step)


@disable_ki_protection
async def _ask(hook: Before, step: Step) -> None:
    job = step.job
    assert job.tool is not None
    call = Call(job.id, job.name, dict(job.validated), job.timeout)
    answer = await hook(call, Context(step))
    if answer is None:
        answer = call  # it may have changed the arguments in place
    if isinstance(answer, Call) and answer.name == job.name:
        job.timeout, answer = answer.timeout or job.timeout, answer.arguments
    elif not isinstance(answer, Mapping):
        raise TypeError(
            f"a before hook returns None, new arguments or a Call of the same tool, not {answer!r}; "
            "to refuse the call, raise Denied"
        )
    await revise_arguments(job, answer)


async def _record(step: Step) -> None:
    job = step.job
    assert job.session.log is not None
    job.session.record(job.event("started", arguments=job.validated))
    await job.session.log.flush()


@disable_ki_protection
async def _run_tool(step: Step) -> Any:
    job, tool = step.job, step.job.tool
    assert tool is not None
    parameters = tool.parameters
    args, kwargs = parameters.bind(job.validated, Context(step) if parameters.wants_context else None)
    if job.session.policy.listeners:
        job.session.announce(job.event("started", arguments=job.validated))
        await trio.lowlevel.checkpoint_if_cancelled()  # a listener may have interrupted
    job.started = True
    if tool.isolation is not None:
        pool = await step.runtime.resources.get(WorkerPool, partial(WorkerPool, step.runtime.worker_env))
        return await pool.run(Context(step), tool.fn, args, kwargs)
    if tool.is_async:
        return read_iterators(await tool.fn(*args, **kwargs))
    return await run_in_thread(step, lambda: read_iterators(tool.fn(*args, **kwargs)))
