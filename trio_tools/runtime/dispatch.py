"""The one path of every call, direct or nested: validate, queue, hooks, journal, tool, result.

A nursery waits for its children, so a result that must be on time cannot wait for the tool's nursery. The
caller therefore supervises: it starts the tool in a task that the runtime owns, and waits for it in its own
scopes. An interrupt or a parent's deadline cancels that wait, and the caller passes the cancellation on.
"""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeAlias

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection
from trio_util import move_on_when

from ..processes import WorkerPool
from ..results import Data, Result, Status, ToolError, as_data
from ..scopes import Deadline, StallScope, move_on_after_stall, never_stalls
from ..threads import ToolThread
from ..tools import InvalidArguments
from . import report
from .call import Call, Cause, LiveCall, Role, Stage
from .state import log

Code: TypeAlias = Callable[[Stage], Awaitable[Any]]

# Unwinding a few nested scopes takes a few turns of the event loop, however short the grace or late the loop.
_TURNS_TO_UNWIND = 8
_JOURNAL_PATIENCE = 30.0
_ONE_COMMIT = 0.25


@never_stalls
@enable_ki_protection
async def dispatch(call: LiveCall) -> Result:
    """Take a submitted call to its one result. If this task is cancelled, that takes at most the grace."""
    if call.result is not None:
        return call.result
    try:
        result = await _attempt(call)
        if call.session.policy.after:
            result = await review(call, result)
        if call.session.log is not None:
            result = await _store(call, result)
    except (Exception, KeyboardInterrupt) as error:  # a second Ctrl-C, or a fault of ours
        result = report.give_up(call, error)
    call.deliver(result)
    if call.ctrl_c is not None:
        raise call.ctrl_c
    return result


async def _supervise(call: LiveCall, role: Role, code: Code) -> Stage:
    """Run a hook or the tool under a deadline. Return once it has unwound, or its grace is over."""
    seconds = call.time_limit()
    stage = call.stage = Stage(call, role, seconds, Deadline(seconds))
    call.session.runtime.tasks.start_soon(_run, stage, code, name=f"{call.name} ({call.id})")
    try:
        await call.wait_in(stage.deadline.outer, stage.over.wait)
        if not stage.unwound.is_set() or call.in_flight:
            await _tear_down(stage)
    finally:
        stage.detach()
    return stage


@enable_ki_protection
async def _run(stage: Stage, code: Code) -> None:
    """The supervised task. Whatever `code` raises stays in `stage`."""
    stage.task = trio.lowlevel.current_task()
    try:
        with stage.deadline.inner:
            async with _open_nursery(stage) as stage.nursery:
                try:
                    stage.value, stage.returned = await code(stage), True
                except BaseException as error:
                    stage.fail(error)  # here too, since a stubborn task would hold it in the nursery
                    raise
                finally:
                    stage.finish()  # cancels what is left in the nursery
    except BaseException as error:
        stage.fail(error)
    stage.unwound.set()
    stage.call.session.runtime.spin_breaker.forget(stage.task)
    if stage.lingers or stage.thread is not None:
        await _see_out(stage)


async def _tear_down(stage: Stage) -> None:
    """Cancel a stage, give it the grace, and see that its nested calls have their results first."""
    call = stage.call
    stage.check_deadline()
    if stage.role == "after" and call.cause is not None:
        # The tool has finished, and its result is kept if the hook can finish within the grace.
        await _wait_out_grace(call, call.cause, stage.over)
        await _give_turns(stage.over)
    if call.cause is not None:
        stage.cancel(call.cause)
    cause = stage.cause_for_nested()
    assert cause is not None
    if stage.thread is not None:
        call.stop_nested(cause)  # no scope of ours encloses a thread's calls
    await _wait_out_grace(call, cause, stage.unwound)
    stage.closed = True
    call.stop_nested(cause)  # those that a shield has spared so far
    with trio.CancelScope(shield=True):
        for nested in call.in_flight:
            await nested.done.wait()
    await _give_turns(stage.unwound)


async def _wait_out_grace(call: LiveCall, cause: Cause, event: trio.Event) -> None:
    await _wait_through_cancellation(call, cause.time + call.session.runtime.timeouts.grace, event.wait)


async def _wait_through_cancellation(
    call: LiveCall, deadline: float, wait: Callable[[], Awaitable[object]], extra: float = 0
) -> None:
    """Await `wait()` until `deadline`. A cancellation only shortens that to the end of its own grace."""
    await call.wait_in(trio.move_on_at(deadline), wait)
    if call.cause is not None:
        grace_ends = call.cause.time + call.session.runtime.timeouts.grace
        with trio.move_on_at(min(deadline, max(grace_ends, trio.current_time() + extra)), shield=True):
            await wait()


async def _give_turns(event: trio.Event) -> None:
    for _ in range(_TURNS_TO_UNWIND):
        if not event.is_set():
            await trio.lowlevel.cancel_shielded_checkpoint()


# Up to the tool


async def _attempt(call: LiveCall) -> Result:
    """The call's result, before `after` hooks."""
    place = call.place
    if place is not None and place.waiting_at is not None:
        await call.wait_in(trio.CancelScope(), place.wait)
    call.leave_queue()
    if place is None:
        return report.refused(call)
    for hook in call.session.policy.before:
        if refusal := _refusal(call):
            return refusal
        if not (stage := await _supervise(call, "before", partial(_ask, hook))).succeeded:
            return report.outcome_of(stage)
    if call.cause is None and place.held < len(place.limits):  # a hook gave up its slot while it waited
        place.advance()
        await call.wait_in(trio.CancelScope(), place.wait)
    return _refusal(call) or report.outcome_of(await _supervise(call, "tool", _call_tool))


def _refusal(call: LiveCall) -> Result | None:
    if call.is_cancelled():
        return report.cancelled(call)
    if earlier := call.session.lingering_calls.get(call.name):
        return report.busy(call, earlier[0])
    return None


@disable_ki_protection
async def _ask(hook: Callable[..., Awaitable[object]], stage: Stage) -> None:
    call = stage.call
    assert call.tool is not None
    request = Call(call.id, call.name, dict(call.validated), call.timeout)
    answer = await hook(request, call.session.make_context(stage))
    if answer is None:
        answer = request  # it may have changed the arguments in place
    if isinstance(answer, Call) and answer.name == call.name:
        call.timeout, answer = answer.timeout or call.timeout, answer.arguments
    elif not isinstance(answer, Mapping):
        raise TypeError(
            f"a before hook returns None, new arguments or a Call of the same tool, not {answer!r}; "
            "to refuse the call, raise Denied"
        )
    parameters = call.tool.parameters
    try:
        if revised := parameters.revise(call.arguments, call.validated, answer):
            given, kept = revised
            call.arguments, call.validated = given, {**parameters.validate(given), **kept}
    except InvalidArguments as error:
        raise ToolError(f"A hook gave {call.name} invalid arguments: {error}", kind="hook") from None


def _open_nursery(stage: Stage) -> Any:
    tool = stage.call.tool
    if stage.role == "tool" and tool is not None:
        window = tool.stall_after or stage.call.session.runtime.timeouts.stall_after
        if window is not None and window < math.inf:
            return _open_tracked_nursery(stage, window)
    return trio.open_nursery()


@asynccontextmanager
async def _open_tracked_nursery(stage: Stage, window: float) -> AsyncIterator[trio.Nursery]:
    def on_stall(tracker: StallScope) -> None:
        stage.check_deadline()
        stage.cancel(Cause(Status.STALLED, "stalled", f"stalled. {tracker.diagnostic}", trio.current_time()))

    async with move_on_after_stall(window, on_stall=on_stall) as stage.tracker:
        yield stage.tracker.nursery


@disable_ki_protection
async def _call_tool(stage: Stage) -> Data:
    call, tool, session = stage.call, stage.call.tool, stage.call.session
    assert tool is not None
    context = session.make_context(stage)
    if session.log is not None:
        stage.role = "journal"
        session.record(call.event("started", arguments=call.validated))
        with context.waiting_for("the journal"):
            await session.log.flush()
        stage.role = "tool"
    if session.policy.listeners:
        session.announce(call.event("started", arguments=call.validated))
    if cause := call.cause or (call.batch and call.batch.cause):  # its caller has yet to pass this on
        stage.cancel(cause)
    await trio.lowlevel.checkpoint_if_cancelled()
    call.started = True

    def invoke(context: object) -> Any:
        args, kwargs = tool.parameters.bind(call.validated, context)
        return tool.fn(*args, **kwargs)

    if tool.isolation is not None:
        runtime = session.runtime
        pool = await context.runtime_resource(WorkerPool, partial(WorkerPool, runtime.worker_env))
        return as_data(await pool.run(context, tool.fn, *tool.parameters.bind(call.validated, None)))
    if tool.is_async:
        return as_data(await (invoke(context) if tool.runner is None else tool.runner(context, invoke)))

    def in_thread() -> Any:
        value = invoke(context)
        return value if inspect.iscoroutine(value) else as_data(value)

    stage.thread = ToolThread(in_thread, name=f"tool {call.name}", grace=context.grace, shield=tool.shield)
    try:
        value = await stage.thread.run()
    finally:
        call.started = stage.thread.started
        if not stage.thread.running:
            stage.thread = None
    if inspect.iscoroutine(value):  # from a plain wrapper around an async function
        return as_data(await (value if tool.runner is None else tool.runner(context, lambda _: value)))
    return as_data(value)


# After the tool


async def review(call: LiveCall, draft: Result) -> Result:
    """Pass a result through the `after` hooks. Unless each of them passes it, its content is withheld."""
    result = draft
    for hook in call.session.policy.after:
        if not (stage := await _supervise(call, "after", partial(_show, hook, result))).succeeded:
            return report.withhold(draft, stage)
        result = stage.value
    return result


@disable_ki_protection
async def _show(hook: Callable[..., Awaitable[object]], result: Result, stage: Stage) -> Result:
    answer = await hook(result, stage.call.session.make_context(stage))
    if not isinstance(answer, Result | None):
        raise TypeError(f"an after hook returns None or a Result, not {answer!r}")
    return report.reconcile(stage.call, result, answer or result)


async def _store(call: LiveCall, result: Result) -> Result:
    """The tool's work is done, so a journal that fails or is late costs the result only a warning."""
    journal, runtime, now = call.session.log, call.session.runtime, trio.current_time()
    assert journal is not None
    journal.record(call.event("finished", result=result))
    stored = False

    async def flush() -> None:
        nonlocal stored
        if not stored:
            await journal.flush()
            stored = True

    # A result that has used up its grace still gets time for a commit, unless the last one did not come.
    extra = 0 if runtime.journal_is_stuck else _ONE_COMMIT
    try:
        await _wait_through_cancellation(
            call, min(now + _JOURNAL_PATIENCE, max(call.due, now + extra)), flush, extra
        )
    except Exception:
        log.exception("the result of %s (%s) could not be recorded", call.name, call.id)
    runtime.journal_is_stuck = not stored
    return result if stored else report.warn(result, "This result could not be written to the journal.")


async def _see_out(stage: Stage) -> None:
    """Wait for the thread of a stage that outlived its grace; then tell how its tool ended."""
    call, runtime = stage.call, stage.call.session.runtime
    await call.done.wait()
    async with move_on_when(runtime.closing.wait):  # closing waits for no thread
        if stage.thread is not None:
            ending = await stage.thread.wait()
            stage.thread = None
            try:
                stage.value, stage.returned = as_data(ending.unwrap()), True
            except BaseException as error:
                stage.fail(error)
    if stage.thread is not None or not stage.lingers:
        return
    stage.stop_lingering()
    if stage.role != "tool":
        if stage.error is not None:
            log.error("a hook of %s (%s) raised after its result", call.name, call.id, exc_info=stage.error)
        return
    late = call.sequel()
    try:
        async with move_on_when(runtime.closing.wait):
            result = await review(late, report.late_outcome_of(late, stage))
    except Exception as error:
        result = report.give_up(late, error)
    late.result = result
    late.emit("ended", result=result)
    # A sub-agent's session may be gone, but the model above it was told that something still ran.
    sessions = (call.session, *(caller.call.session for caller in call.callers()))
    if session := next((each for each in sessions if not each.closed), None):
        session.late_results.append(result)
