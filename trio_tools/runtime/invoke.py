"""What runs in the supervised task: a `before` hook, the tool, or an `after` hook."""

import inspect
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import trio
from trio.lowlevel import disable_ki_protection

from ..processes import WorkerPool
from ..results import Data, Result, Status, ToolError, as_data, peek
from ..scopes import real_time
from ..threads import ToolThread
from ..tools import Call, InvalidArguments, Tool
from . import parking
from .call import LiveCall
from .policy import Hook
from .stage import Stage

_IMMUTABLE = (str, int, float, bool, type(None))


class BeforeHooks:
    """Passes one call's arguments from hook to hook, and notes which of them they change."""

    def __init__(self, call: LiveCall) -> None:
        self._given = call.arguments
        self._original = _fingerprints(call.validated)

    @disable_ki_protection
    async def run(self, hook: Hook, call: LiveCall, stage: Stage) -> bool:
        request = Call(call.id, call.name, dict(call.validated), call.timeout)
        answer = await hook(request, call.session.make_context(call, stage))
        if answer is None:
            arguments = request.arguments  # it may have changed them in place
        elif isinstance(answer, Mapping):
            arguments = answer
        elif isinstance(answer, Call) and answer.name == call.name:
            arguments = answer.arguments
            call.timeout = answer.timeout or call.timeout
        else:
            raise TypeError(
                f"a before hook returns None, new arguments or a Call of the same tool, not {answer!r}; "
                "to refuse the call, raise Denied"
            )
        self._revise(call, arguments)
        return True

    def _revise(self, call: LiveCall, arguments: object) -> None:
        assert call.tool is not None
        parameters = call.tool.parameters
        try:
            revised = parameters.revise(self._given, call.validated, arguments)
            if revised is not None:
                self._given, untouched = revised
                validated = parameters.validate(self._given, call.session.runtime.max_argument_bytes)
                call.validated = {**validated, **untouched}
        except InvalidArguments as error:
            raise ToolError(f"A hook gave {call.name} invalid arguments: {error}", kind="hook") from None

    def warn_of_changes(self, call: LiveCall) -> None:
        """The model is told no value, since a hook may supply a secret."""
        assert call.tool is not None
        now = _fingerprints(call.validated)
        if now == self._original:
            return
        names = [name for name in {**self._original, **now} if self._original.get(name) != now.get(name)]
        shown = ", ".join(call.tool.parameters.outer_names.get(name, name) for name in names)
        call.draft.warnings.append(f"The host changed these arguments before the call ran: {shown}.")


def _fingerprints(arguments: dict[str, Any]) -> dict[str, object]:
    """For each argument, something that differs once it is replaced or changed in place."""
    return {
        name: (value,) if type(value) in _IMMUTABLE else peek(value).json for name, value in arguments.items()
    }


@disable_ki_protection
async def run_after_hook(hook: Hook, result: Result, call: LiveCall, stage: Stage) -> Result:
    answer = await hook(result, call.session.make_context(call, stage))
    if answer is None:
        answer = result
    if not isinstance(answer, Result):
        raise TypeError(f"an after hook returns None or a Result, not {answer!r}")
    if answer.status is Status.WAITING:
        raise ValueError("an after hook cannot make a call wait: use ctx.ask")
    if answer is result and type(result.value) in _IMMUTABLE:
        return result
    return await call.draft.revise(result, answer)


@disable_ki_protection
async def run_tool(call: LiveCall, stage: Stage) -> Data:
    tool = call.tool
    assert tool is not None
    runtime = call.session.runtime
    if call.started:  # it goes on from where it was parked, and says its notes again
        call.draft.notes.clear()
    elif call.snapshot is not None or call.session.log is not None:
        await _record_start(call, stage)
    call.announce("started", arguments=call.validated)
    await trio.lowlevel.checkpoint_if_cancelled()
    call.started = True
    if tool.shield:
        stage.shield()
    window = tool.stall_after or runtime.timeouts.stall_after
    if window is not None and window < math.inf:
        stage.track_stalls(window, runtime.tasks)
    return await _invoke(tool, call, stage)


async def _record_start(call: LiveCall, stage: Stage) -> None:
    await trio.lowlevel.checkpoint_if_cancelled()
    parking.drop_snapshots(call)
    if call.session.log is not None:
        # If the wait fails or is cancelled, these stay set, and the result blames the journal.
        stage.role = "journal"
        stage.waiting_for = "the journal"
        call.record("started", arguments=call.validated)
        await call.session.log.flush()
        stage.role = "tool"
        stage.waiting_for = None


async def _invoke(tool: Tool, call: LiveCall, stage: Stage) -> Data:
    """Run the function where it belongs, and turn its value into data there."""
    context: Any = None
    if tool.parameters.wants_context or tool.isolation or tool.runner:
        context = call.session.make_context(call, stage)
    if tool.isolation is not None:
        make_pool = partial(WorkerPool, call.session.runtime.worker_env)
        pool = await context.runtime_resource(WorkerPool, make_pool)
        return as_data(await pool.run(context, tool.fn, *tool.parameters.bind(call.validated, None)))

    coroutine = None
    if not tool.is_async:
        thread = ToolThread(partial(_call_sync, tool, call, stage, context), f"tool {call.name}")
        returned = await _run_in_thread(thread, call, stage)
        if isinstance(returned, Data):
            return returned
        coroutine = returned  # the function only wraps an async one
    if tool.runner is not None:
        data: Data = await tool.runner(context, partial(_call_async, tool, call, stage, coroutine))
        return data
    return await _call_async(tool, call, stage, coroutine, context)


def _call_sync(tool: Tool, call: LiveCall, stage: Stage, context: object) -> Any:
    args, kwargs = tool.parameters.bind(call.validated, context)
    value = tool.fn(*args, **kwargs)
    if inspect.iscoroutine(value):
        return value
    return as_data(value, stage.should_stop_reading)


async def _call_async(tool: Tool, call: LiveCall, stage: Stage, coroutine: Any, context: object) -> Data:
    if coroutine is None:
        args, kwargs = tool.parameters.bind(call.validated, context)
        coroutine = tool.fn(*args, **kwargs)
    return as_data(await coroutine, stage.should_stop_reading)


async def _run_in_thread(thread: ToolThread[Any], call: LiveCall, stage: Stage) -> Any:
    call.session.runtime.expect_threads()
    hold = real_time()
    stage.thread = thread
    stage.cancel_callbacks.add(thread.cancel)
    stage.acquire_hold(hold)
    try:
        return await thread.run()
    finally:
        stage.release_hold(hold)
        stage.thread = None
        call.started = thread.started
