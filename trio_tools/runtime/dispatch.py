"""The one path of every call, direct or nested: validate, queue, hooks, journal, tool, result.

A nursery waits for its children, so a result that must be on time cannot wait for the tool's nursery. The
caller therefore supervises: it starts the tool in a task that the runtime owns, and waits for it in its own
scopes. An interrupt or a parent's deadline cancels that wait, and the caller passes the cancellation on.
"""

import contextvars
import inspect
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeAlias

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection
from trio_util import move_on_when

from ..processes import WorkerPool
from ..results import (
    Data,
    Reply,
    Result,
    Status,
    ToolError,
    add_warning,
    as_data,
    failure,
    paced_data,
    withhold,
)
from ..scopes import Deadline, StallScope, leaves, move_on_after_stall, never_stalls
from ..threads import ToolThread
from ..tools import Call, Hook, InvalidArguments, Tool
from .call import LiveCall
from .report import cancelled, problem_in, raised, report, report_fault, report_late, report_stage
from .stage import Cause, Role, Stage, by_ctrl_c
from .state import log

Code: TypeAlias = Callable[[LiveCall, Stage], Awaitable[Any]]

_STEPS_TO_UNWIND = 8
_JOURNAL_PATIENCE, _ONE_COMMIT = 30.0, 0.25


async def _supervise(call: LiveCall, role: Role, code: Code) -> Stage:
    """Run a hook or the tool under a deadline. Return once it has unwound, or its grace is over."""
    deadline = Deadline(call.time_limit())
    stage = call.stage = Stage(role, deadline, deadline.move_on())
    call.session.runtime.tasks.start_soon(_run, call, stage, code, name=f"{call.name} ({call.id})")
    try:
        await call.wait_in(deadline.move_on(), partial(stage.wait, call.relay))
        if not stage.unwound.is_set() or (call.children and call.children.in_flight):
            await _tear_down(call, stage)
    finally:
        _let_go(call, stage)
    return stage


@enable_ki_protection
async def _run(call: LiveCall, stage: Stage, code: Code) -> None:
    """The supervised task. Whatever `code` returns or raises stays in `stage`."""
    stage.task = trio.lowlevel.current_task()
    try:
        with stage.scope:
            async with _open_nursery(call, stage) as stage.nursery:
                try:
                    stage.value, stage.returned = await code(call, stage), True
                except BaseException as error:
                    _fail(call, stage, error)  # here too, since a stubborn task would hold it in the nursery
                    raise
                finally:
                    stage.finish()
    except BaseException as error:
        _fail(call, stage, error)
    stage.unwound.set()
    if stage.thread is not None or stage in call.session.runtime.lingering:
        await _see_out(call, stage)


async def _tear_down(call: LiveCall, stage: Stage) -> None:
    """Cancel a stage, give it the grace, and see that its nested calls have their results first."""
    runtime, nested = call.session.runtime, call.nested.in_flight
    stage.check_deadline()
    if call.cause is not None:
        if stage.role == "after":  # the tool has finished, and its result is kept if the hook can finish too
            await _wait_through_cancellation(call, math.inf, partial(stage.wait, call.relay))
            await _let_unwind(stage)
        stage.cancel(call.cause)
    if stage.task is not None and not stage.unwound.is_set():
        runtime.spin_breaker.watch(stage.task)
    if stage.thread is not None:  # no scope encloses the calls of a thread
        for each in nested:
            each.cancel()
    await _wait_through_cancellation(call, stage.over_at + runtime.timeouts.grace, stage.unwound.wait)
    call.stage = None  # it may make no more calls
    for each in nested:  # those that a shield has spared so far
        each.cancel()
    for each in list(nested):
        with trio.CancelScope(shield=True):
            await each.done.wait()
    await _let_unwind(stage)


@never_stalls
@enable_ki_protection
async def dispatch(call: LiveCall) -> Result:
    """Take a submitted call to its one result. If this task is cancelled, that takes at most the grace."""
    try:
        result = await _attempt(call)
        if call.session.policy.after:
            result = await review(call, result)
        if call.session.log is not None:
            result = await _store(call, result)
    except (Exception, KeyboardInterrupt) as error:  # a fault of ours, or a Ctrl-C that cuts the grace short
        call.ctrl_c = error if isinstance(error, KeyboardInterrupt) else call.ctrl_c
        result = report_fault(call, error)
        call.emit("finished", announce=False, result=result)
    call.deliver(result)
    if call.ctrl_c is not None:
        raise call.ctrl_c
    return result


def dispatch_soon(nursery: trio.Nursery, call: LiveCall) -> None:
    """Dispatch `call` in a task of `nursery`. Siblings that are queued share one task, which is cheaper."""
    if call.siblings is None or not call.queued:
        nursery.start_soon(dispatch, call)
        return
    call.start_task = partial(contextvars.copy_context().run, nursery.start_soon, dispatch, call)
    call.siblings.queued.append(call)
    if len(call.siblings.queued) == 1:
        nursery.start_soon(_start_in_order, call.siblings.queued)


@never_stalls
@enable_ki_protection
async def _start_in_order(calls: deque[LiveCall]) -> None:
    try:
        while calls:
            await calls[0].place.wait()
            calls.popleft().ensure_task()
    except trio.Cancelled:  # each still needs its result, and will meet the same cancellation
        while calls:
            calls.popleft().ensure_task()


async def _attempt(call: LiveCall) -> Result:
    """The call's result, before `after` hooks."""
    place, refusal = call.place, call.refusal
    if call.queued:
        await call.wait_in(trio.CancelScope(), place.wait)
    call.leave_queue()
    if isinstance(refusal, BaseException):
        subject = f"Validating the arguments of {call.name}"
        return report(call, raised(call, subject, "exception", refusal), exception=refusal)
    if refusal is not None:
        return report(call, refusal)
    for hook in call.session.policy.before:
        if obstacle := _obstacle(call):
            return report(call, obstacle)
        if not (stage := await _supervise(call, "before", partial(_ask, hook))).succeeded:
            return report_stage(call, stage)
    if call.cause is None and place.held < len(place.limits):  # a hook gave up its slot while it waited
        place.advance()
        await call.wait_in(trio.CancelScope(), place.wait)
    if obstacle := _obstacle(call):
        return report(call, obstacle)
    return report_stage(call, await _supervise(call, "tool", _call_tool))


async def review(call: LiveCall, result: Result) -> Result:
    """Pass a result through the `after` hooks. Unless each of them passes it, its content is withheld."""
    passed = result
    for hook in call.session.policy.after:
        if not (stage := await _supervise(call, "after", partial(_show, hook, passed))).succeeded:
            running = call.lingering > 0
            return withhold(result, problem_in(call, stage), still_running=running, exception=stage.error)
        passed = stage.value
    return passed


async def _store(call: LiveCall, result: Result) -> Result:
    """The tool's work is done, so a journal that fails or is late costs the result only a warning."""
    journal, runtime, now = call.session.log, call.session.runtime, trio.current_time()
    call.emit("finished", announce=False, result=result)
    stored = False

    async def flush() -> None:
        nonlocal stored
        if journal is not None and not stored:
            await journal.flush()
            stored = True

    # A result that has used up its grace still gets time for a commit, unless the last one did not come.
    least = now + (0 if runtime.journal_is_stuck else _ONE_COMMIT)
    due = (call.expires or now + call.time_limit()) + runtime.timeouts.grace
    try:
        await _wait_through_cancellation(call, min(now + _JOURNAL_PATIENCE, max(due, least)), flush, least)
    except Exception:
        log.exception("the result of %s (%s) could not be recorded", call.name, call.id)
    runtime.journal_is_stuck = not stored
    return result if stored else add_warning(result, "This result could not be written to the journal.")


async def _wait_through_cancellation(
    call: LiveCall, deadline: float, wait: Callable[[], Awaitable[object]], least: float = 0
) -> None:
    """Await `wait()` until `deadline`. A cancellation cuts that to the end of its grace, or to `least`."""
    await call.wait_in(trio.move_on_at(deadline), wait)
    if call.cause is not None:
        grace_ends = call.cause.time + call.session.runtime.timeouts.grace
        with trio.move_on_at(min(deadline, max(grace_ends, least)), shield=True):
            await wait()


async def _let_unwind(stage: Stage) -> None:
    """Leaving nested scopes takes a task a few steps, which it gets however short the grace was."""
    for _ in range(_STEPS_TO_UNWIND):
        if not stage.unwound.is_set():
            await trio.lowlevel.cancel_shielded_checkpoint()


def _obstacle(call: LiveCall) -> Reply | None:
    if trio.current_effective_deadline() == -math.inf:
        call.cancel()
    if call.cause is not None:
        return cancelled(call.name, call.cause)
    for stage, other in call.session.runtime.lingering.items() if call.tool and call.tool.sequential else ():
        if stage.role == "tool" and other.session is call.session and other.name == call.name:
            message = (
                f"{call.name} runs one call at a time, and its earlier call {other.id} is still running "
                "although it was cancelled. Try again later, or try a different way."
            )
            return failure("busy", message)
    return None


def _open_nursery(call: LiveCall, stage: Stage) -> Any:
    window = (call.tool and call.tool.stall_after) or call.session.runtime.timeouts.stall_after
    if window and window < math.inf and stage.role == "tool":
        return _open_tracked_nursery(stage, window)
    return trio.open_nursery()


@asynccontextmanager
async def _open_tracked_nursery(stage: Stage, window: float) -> AsyncIterator[trio.Nursery]:
    def on_stall(tracker: StallScope) -> None:
        stage.check_deadline()
        stage.cancel(Cause(Status.STALLED, "stalled", f"stalled. {tracker.diagnostic}", trio.current_time()))

    async with move_on_after_stall(window, on_stall=on_stall) as stage.tracker:
        yield stage.tracker.nursery


def _fail(call: LiveCall, stage: Stage, error: BaseException) -> None:
    if ctrl_c := next((each for each in leaves(error) if isinstance(each, KeyboardInterrupt)), None):
        stage.cancel(by_ctrl_c())
        call.session.runtime.raise_ctrl_c(ctrl_c)
    else:
        stage.fail(error)


def _let_go(call: LiveCall, stage: Stage) -> None:
    """The call goes on without `stage`. If anything of that still runs, it lingers."""
    call.stage = None
    if stage.role != "after":
        call.expires = stage.deadline.at
    for hold in stage.holds:
        hold.release()
    if call.pauses:
        call.pauses.clear()
        call.update_clock_and_slot()
    if stage.thread is not None or not stage.unwound.is_set():
        stage.scope.cancel()
        call.session.runtime.lingering[stage] = call
        call.count_lingering(+1)


async def _see_out(call: LiveCall, stage: Stage) -> None:
    """Wait for the thread of a stage that lingers, and then tell how its tool ended."""
    runtime, thread = call.session.runtime, stage.thread
    await call.done.wait()
    async with move_on_when(runtime.closing.wait):  # closing waits for no thread
        if thread is not None:
            ending, stage.thread = await thread.wait(), None
            try:
                stage.value, stage.returned = as_data(ending.unwrap()), True
            except BaseException as error:
                stage.fail(error)
    if stage.thread is not None or runtime.lingering.pop(stage, None) is None:
        return
    call.count_lingering(-1)
    if stage.role != "tool":
        if stage.error is not None:
            log.error("a hook of %s (%s) raised after its result", call.name, call.id, exc_info=stage.error)
        return
    late = LiveCall(call.session, call.number, call.id, call.name, call.tool, timeout=call.timeout)
    late.began, late.started = call.began, call.started
    late.left_running(thread.left_running if thread else ())
    try:
        async with move_on_when(runtime.closing.wait):
            late.result = await review(late, report_late(late, stage))
    except Exception as error:
        late.result = report_fault(late, error)
    late.done.set()
    call.emit("ended", result=late.result)
    # A sub-agent's session may be gone, but the model above it was told that something still ran.
    if session := next((each.session for each in call.lineage() if not each.session.closed), None):
        session.late_results.append(late.result)


# What runs in the supervised task


@disable_ki_protection
async def _ask(hook: Hook, call: LiveCall, stage: Stage) -> None:
    assert call.tool is not None
    request = Call(call.id, call.name, dict(call.validated), call.timeout)
    answer = await hook(request, call.session.make_context(call, stage))
    if answer is None:
        answer = request  # it may have changed the arguments in place
    if isinstance(answer, Call) and answer.name == call.name:
        call.timeout, answer = answer.timeout or call.timeout, answer.arguments
    elif not isinstance(answer, Mapping):
        raise TypeError(
            f"a before hook returns None, new arguments or a Call of the same tool, not {answer!r}; "
            "to refuse the call, raise Denied"
        )
    try:
        if revised := call.tool.parameters.revise(call.arguments, call.validated, answer):
            given, kept = revised
            call.arguments, call.validated = given, {**call.tool.parameters.validate(given), **kept}
    except InvalidArguments as error:
        raise ToolError(f"A hook gave {call.name} invalid arguments: {error}", kind="hook") from None


@disable_ki_protection
async def _show(hook: Hook, result: Result, call: LiveCall, stage: Stage) -> Result:
    answer = await hook(result, call.session.make_context(call, stage))
    if not isinstance(answer, Result | None):
        raise TypeError(f"an after hook returns None or a Result, not {answer!r}")
    return await call.draft.revise(result, answer or result)


@disable_ki_protection
async def _call_tool(call: LiveCall, stage: Stage) -> Data:
    tool, session = call.tool, call.session
    assert tool is not None
    if session.log is not None:
        stage.role = "journal"
        call.emit("started", announce=False, arguments=call.validated)
        with session.make_context(call, stage).waiting_for("the journal"):
            await session.log.flush()
        stage.role = "tool"
    if session.policy.listeners:
        call.emit("started", store=False, arguments=call.validated)
    await trio.lowlevel.checkpoint_if_cancelled()
    call.started = True
    return await _invoke(tool, call, stage)


async def _invoke(tool: Tool, call: LiveCall, stage: Stage) -> Data:
    """Run the function where it belongs, and turn its value into data there."""
    runtime, parameters = call.session.runtime, tool.parameters
    needs_context = parameters.wants_context or tool.isolation or tool.runner
    context: Any = call.session.make_context(call, stage) if needs_context else None

    def start(context: object) -> Any:
        args, kwargs = parameters.bind(call.validated, context)
        return tool.fn(*args, **kwargs)

    def is_unwanted() -> bool:
        if trio.lowlevel.in_trio_task():  # reading a value there keeps the deadline from firing
            stage.check_deadline()
        return stage.cause is not None and not tool.shield

    def in_thread() -> Any:
        return value if inspect.iscoroutine(value := start(context)) else as_data(value, is_unwanted)

    async def on_a_loop(context: object) -> Data:
        return await paced_data(await (coroutine or start(context)), is_unwanted)

    coroutine = None
    if tool.isolation is not None:
        pool = await context.runtime_resource(WorkerPool, partial(WorkerPool, runtime.worker_env))
        return as_data(await pool.run(context, tool.fn, *parameters.bind(call.validated, None)))
    if not tool.is_async:
        name, grace = f"tool {call.name}", runtime.timeouts.grace
        thread = stage.thread = ToolThread(in_thread, name=name, grace=grace, shield=tool.shield)
        try:
            if isinstance(coroutine := await thread.run(), Data):  # unless it only wraps an async function
                return coroutine
        finally:
            call.started, stage.thread = thread.started, thread if thread.running else None
            call.left_running(thread.left_running)
    return await (on_a_loop(context) if tool.runner is None else tool.runner(context, on_a_loop))
