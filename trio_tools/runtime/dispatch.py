"""The one path of every call, direct or nested: queue, hooks, journal, tool, result.

A nursery waits for its children, so a result that must be on time cannot wait for the tool's nursery. The
caller therefore supervises: it starts the tool in a task that the runtime owns, and waits for it in its own
scopes. An interrupt or a parent's deadline cancels that wait, and the caller passes the cancellation on.
"""

import contextvars
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeAlias

import trio
from trio.lowlevel import enable_ki_protection
from trio_util import move_on_when

from ..results import Draft, EventKind, Reply, Result, Status, add_warning, failure
from ..scopes import leaves, never_stalls
from . import parking, report
from .call import LiveCall, Siblings
from .cause import by_ctrl_c
from .invoke import BeforeHooks, run_after_hook, run_tool
from .stage import Role, Stage
from .state import SessionState, log

Code: TypeAlias = Callable[[LiveCall, Stage], Awaitable[Any]]

_STEPS_TO_UNWIND = 8
_LONGEST_COMMIT = 30.0
_USUAL_COMMIT = 0.25


async def _supervise(call: LiveCall, role: Role, code: Code) -> Stage:
    """Run a hook or the tool under a deadline. Return once it has unwound, or its grace is over."""
    runtime = call.session.runtime
    stage = call.begin_stage(role)
    runtime.tasks.start_soon(_run, call, stage, code, name=f"{call.name} ({call.id})")
    try:
        await call.wait_in(stage.deadline.move_on(), stage.wait, call.on_wait_aborted)
        if not stage.done or call.has_nested_in_flight:
            await _tear_down(call, stage)
    finally:
        runtime.loop_queue.drain()  # its threads may have said more
        call.end_stage(stage)
    return stage


@enable_ki_protection
async def _run(call: LiveCall, stage: Stage, code: Code) -> None:
    """The supervised task. Whatever `code` returns or raises stays in `stage`."""
    try:
        with stage.scope:
            async with trio.open_nursery() as nursery:
                stage.begin(nursery)
                try:
                    stage.value = await code(call, stage)
                except BaseException as error:
                    _fail(call, stage, error)  # here too, since a stubborn task would hold it in the nursery
                    raise
                finally:
                    stage.finish()
    except BaseException as error:
        _fail(call, stage, error)
    stage.exit()
    if stage in call.session.runtime.lingering:
        await _tell_ending(call, stage)


async def _tear_down(call: LiveCall, stage: Stage) -> None:
    """Cancel a stage, give it the grace, and see that its nested calls have their results first."""
    runtime = call.session.runtime
    stage.check_deadline()
    if call.cause is not None:
        if stage.role == "after":  # the tool has finished, and its result is kept if the hook can finish too
            await _wait_within_grace(call, partial(stage.wait, call.on_wait_aborted))
            await _let_unwind(stage)
        stage.cancel(call.cause)
    if stage.task is not None and not stage.done:
        runtime.spin_breaker.watch(stage.task)
    await _wait_within_grace(call, stage.wait_until_done, stage.ended_at + runtime.timeouts.grace)
    call.stage = None  # it may make no more calls
    nested = list(call.nested.in_flight)  # those that a shield protected during the grace
    for each in nested:
        each.cancel()
    for each in nested:
        with trio.CancelScope(shield=True):
            await each.wait_for_result()
    await _let_unwind(stage)


@never_stalls
@enable_ki_protection
async def dispatch(call: LiveCall) -> Result:
    """Take a submitted call to its one result. If this task is cancelled, that takes at most the grace."""
    try:
        result = await _attempt(call)
        if result.status is not Status.WAITING:
            if call.snapshot is not None:
                parking.drop_snapshots(call)
            if call.session.policy.after:
                result = await review(call, result)
        if call.session.log is not None:
            result = await _store(call, result)
    except (Exception, KeyboardInterrupt) as error:  # a fault of ours, or a Ctrl-C that cuts the grace short
        if isinstance(error, KeyboardInterrupt):
            call.ctrl_c = error
        parking.drop_snapshots(call)
        result = report.of_fault(call, error)
        call.record("finished", result=result)
    _deliver(call, result)
    if call.ctrl_c is not None:
        raise call.ctrl_c
    return result


def dispatch_soon(nursery: trio.Nursery, call: LiveCall) -> None:
    """Dispatch `call` in a task of `nursery`. One that is queued gets its task only when its turn comes."""
    siblings = call.siblings
    if siblings is None or not call.queued:
        nursery.start_soon(dispatch, call)
        return
    context = contextvars.copy_context()  # its task must inherit the caller's, whoever starts it
    siblings.taskless[call] = lambda: context.run(nursery.start_soon, dispatch, call)
    if not siblings.has_starter:
        siblings.has_starter = True
        nursery.start_soon(_start_in_order, siblings)


@never_stalls
@enable_ki_protection
async def _start_in_order(siblings: Siblings) -> None:
    """Give each queued call its task as it leaves the queue."""
    try:
        while siblings.taskless:
            first = next(iter(siblings.taskless))
            await first.place.wait()
            siblings.give_task(first)
    except trio.Cancelled:  # each still needs its result, and will meet the same cancellation
        for call in list(siblings.taskless):
            siblings.give_task(call)
    finally:
        siblings.has_starter = False


async def _attempt(call: LiveCall) -> Result:
    """The call's result, before `after` hooks."""
    if call.queued:
        await call.wait_in(trio.CancelScope(), call.place.wait)
    call.clock.start()
    if call.refusal is not None:
        return report.of_refusal(call, call.refusal)
    parking.park_behind_barrier(call)
    if call.session.policy.before:
        refused = await _run_before_hooks(call)
        if refused is not None:
            return refused
    obstacle = _obstacle(call)
    if obstacle is not None:
        return report.of_refusal(call, obstacle)
    return report.of_stage(call, await _supervise(call, "tool", run_tool))


async def _run_before_hooks(call: LiveCall) -> Result | None:
    """The call's result, if it ends here."""
    hooks = BeforeHooks(call)
    for hook in call.session.policy.before:
        obstacle = _obstacle(call)
        if obstacle is not None:
            return report.of_refusal(call, obstacle)
        stage = await _supervise(call, "before", partial(hooks.run, hook))
        if not stage.succeeded:
            return report.of_stage(call, stage)
    hooks.warn_of_changes(call)
    if call.cause is None:
        call.place.advance()  # a hook that waited gave up the call's slot
        if call.queued:
            await call.wait_in(trio.CancelScope(), call.place.wait)
    return None


def _obstacle(call: LiveCall) -> Reply | None:
    """Why the next stage must not begin."""
    if trio.current_effective_deadline() == -math.inf:
        call.lose_caller()
    if call.cause is not None:
        return report.cancelled(call.name, call.cause)
    if not call.place.sequential:
        return None
    for stage, other in call.session.runtime.lingering.items():
        if stage.role == "tool" and other.session is call.session and other.name == call.name:
            message = (
                f"{call.name} runs one call at a time, and its earlier call {other.id} is still running "
                "although it was cancelled. Try again later, or try a different way."
            )
            return failure("busy", message)
    return None


async def review(call: LiveCall, result: Result) -> Result:
    """Pass a result through the `after` hooks. Unless each of them passes it, its content is withheld."""
    passed = result
    for hook in call.session.policy.after:
        stage = await _supervise(call, "after", partial(run_after_hook, hook, passed))
        if not stage.succeeded:
            return report.withheld(call, result, stage)
        passed = stage.value
    return passed


async def review_recovered(session: SessionState, result: Result, draft: Draft) -> Result:
    """`review` for a call that a crash cut short."""
    tool = session.policy.tools.by_name.get(result.name)
    call = LiveCall(session, session.runtime.next_key(), result.id, result.name, tool)
    call.use_draft(draft)
    reviewed = await review(call, result)
    call.set_result(reviewed)
    await trio.lowlevel.checkpoint_if_cancelled()
    return reviewed


async def _store(call: LiveCall, result: Result) -> Result:
    """The tool's work is done, so a journal that fails or is late costs the result only a warning."""
    journal = call.session.log
    runtime = call.session.runtime
    assert journal is not None
    call.record(_last_event(result), result=result)
    now = trio.current_time()
    result_is_due = call.deadline() + runtime.timeouts.grace
    deadline = min(result_is_due, now + _LONGEST_COMMIT)
    # Even a result that has used up its grace gets time for a commit, unless the previous commit never came.
    at_least_until = now if runtime.journal_is_stuck else now + _USUAL_COMMIT
    stored = False
    try:
        stored = await _wait_within_grace(call, journal.flush, deadline, at_least_until)
    except Exception:
        log.exception("the result of %s (%s) could not be recorded", call.name, call.id)
    runtime.journal_is_stuck = not stored
    if stored:
        return result
    return add_warning(result, "This result could not be written to the journal.")


def _deliver(call: LiveCall, result: Result) -> None:
    if result.status is Status.WAITING:
        parking.keep(call)
    elif call.has_questions:
        parking.forget_questions(call)
    call.deliver(result)
    call.announce(_last_event(result), result=result)
    if call.parent is not None:
        parking.snapshot_or_park(call.parent)  # its siblings may be all that is left, and only wait


def _last_event(result: Result) -> EventKind:
    return "parked" if result.status is Status.WAITING else "finished"


async def _wait_within_grace(
    call: LiveCall,
    wait: Callable[[], Awaitable[object]],
    deadline: float = math.inf,
    at_least_until: float = -math.inf,
) -> bool:
    """Await `wait()` until `deadline`, and say whether it finished.

    If the call is cancelled, the wait is begun again under a shield, and ends with the grace.
    Neither limit ends it before `at_least_until`.
    """
    if await call.wait_in(trio.move_on_at(max(deadline, at_least_until)), wait):
        return True
    if call.cause is not None:
        deadline = min(deadline, call.cause.time + call.session.runtime.timeouts.grace)
        with trio.move_on_at(max(deadline, at_least_until), shield=True):
            await wait()
            return True
    return False


async def _let_unwind(stage: Stage) -> None:
    """Leaving nested scopes takes a task a few steps, which it gets however short the grace was."""
    for _ in range(_STEPS_TO_UNWIND):
        if not stage.done:
            await trio.lowlevel.cancel_shielded_checkpoint()


def _fail(call: LiveCall, stage: Stage, error: BaseException) -> None:
    for each in leaves(error):
        if isinstance(each, KeyboardInterrupt):
            stage.cancel(by_ctrl_c())
            call.session.runtime.raise_ctrl_c(each)
            return
    stage.fail(error)


async def _tell_ending(call: LiveCall, stage: Stage) -> None:
    """A stage that lingered has ended. If it is the tool's, a second result says how."""
    runtime = call.session.runtime
    await call.wait_for_result()
    if runtime.lingering.pop(stage, None) is None:  # closing has abandoned its thread
        return
    call.count_lingering(-1)
    if stage.role != "tool":
        if stage.error is not None:
            log.error("a hook of %s (%s) raised after its result", call.name, call.id, exc_info=stage.error)
        return
    # Hooks need a call that has no result and was not cancelled.
    late = LiveCall(call.session, call.key, call.id, call.name, call.tool)
    late.timeout = call.timeout
    late.validated = call.validated
    try:
        async with move_on_when(runtime.closing.wait):
            late.set_result(await review(late, report.of_late_ending(late, stage, call.clock.elapsed())))
    except Exception as error:
        late.set_result(report.of_fault(late, error))
    assert late.result is not None
    call.emit("ended", result=late.result)
    # A sub-agent's session may be gone, but the model above it was told that something still ran.
    for each in call.lineage():
        if not each.session.closed:
            each.session.late_results.append(late.result)
            return
