"""Checking a call and giving it its place in the queues. Nothing here waits, so calls keep their order."""

from typing import NamedTuple

from ..results import ErrorInfo, ParkedCall, Reply, Status, failure
from ..settings import check_call_timeout
from ..tools import InvalidArguments, Tool
from . import parking, report
from .call import LiveCall, Siblings
from .cause import caller_ended
from .stage import Stage
from .state import SessionState

_MAX_DEPTH = 64


class Origin(NamedTuple):
    """Where calls come from: a session, and for nested calls their parent and its stage."""

    session: SessionState
    parent: LiveCall | None = None
    caller: Stage | None = None


def submit(
    origin: Origin,
    siblings: Siblings | None,
    id: str | None,
    target: str | Tool,
    arguments: object,
    timeout: float | None,
    error: ErrorInfo | None = None,
    resumed: ParkedCall | None = None,
    registry: dict[LiveCall, None] | None = None,
) -> LiveCall:
    """A call that is ready for `dispatch`, unless it has its result because its caller has ended.

    It joins `siblings` or `registry` before any listener hears of it, since a listener may interrupt.
    """
    session, parent, caller = origin
    call = _new_call(session, id, target)
    call.arguments = arguments
    call.siblings = siblings
    if timeout is not None:
        call.timeout = check_call_timeout(timeout)
    if parent is not None:
        call.parent = parent
        call.caller = caller
        if not _may_call(session, parent, caller):
            call.set_result(report.of_refusal(call, report.cancelled(call.name, caller_ended())))
            return call
        _nest(call, parent, resumed)
    if resumed is not None:
        parking.restore(call, resumed)
    if siblings is not None:
        siblings.in_flight[call] = None
    if registry is not None:
        registry[call] = None
    call.emit("queued", arguments=arguments)
    call.refusal = _check(call, error)
    if call.refusal is None:
        _enter_queues(call)
    if parent is not None:
        call.clock.nest_in(parent.clock)
    return call


def _new_call(session: SessionState, id: str | None, target: str | Tool) -> LiveCall:
    key = session.runtime.next_key()
    if id is None:
        id = f"call_{key - session.runtime.key_base}"
    if isinstance(target, str):
        return LiveCall(session, key, id, target, session.policy.tools.by_name.get(target))
    if isinstance(target, Tool):
        return LiveCall(session, key, id, target.name, target)
    raise TypeError(f"a tool's name must be a string, not {target!r}")


def _may_call(session: SessionState, parent: LiveCall, caller: Stage | None) -> bool:
    """A stage may make calls until its grace is over."""
    if caller is None or parent.stage is not caller:
        return False
    if session.closed:  # only the clean-up of a call that was cancelled, and not a late result's hook
        return any(each.cause is not None for each in parent.lineage())
    return True


def _nest(call: LiveCall, parent: LiveCall, resumed: ParkedCall | None) -> None:
    if resumed is not None:
        parent.adopt(call, parking.take_unresumed(parent, resumed))
        return
    if parent.snapshot is not None:
        parking.drop_snapshots(parent)
    parent.adopt(call)


def _check(call: LiveCall, error: ErrorInfo | None) -> Reply | BaseException | None:
    """Set `call.validated`, or return why the call cannot be made."""
    session = call.session
    tool = call.tool
    if call.siblings is not None and call.siblings.cause is not None:
        return report.cancelled(call.name, call.siblings.cause)
    if error is not None:
        return Reply(status=Status.FAILED, error=error)
    if tool is None:
        return session.policy.refuse(call.name)
    refusal = None
    if call.parent is not None:
        refusal = _check_nesting(call, tool, list(call.parent.lineage()))
    if call.resumed is not None:
        refusal = refusal or parking.refuse_changed_schema(session, tool, call.resumed)
    if refusal is not None:
        return refusal
    try:
        call.validated = tool.parameters.validate(call.arguments, session.runtime.max_argument_bytes)
    except InvalidArguments as invalid:
        return failure("invalid_input", f"Invalid arguments for {call.name}: {invalid}")
    except BaseException as raised:  # even the `SystemExit` of a validator that uses argparse
        return raised
    return None


def _check_nesting(call: LiveCall, tool: Tool, above: list[LiveCall]) -> Reply | None:
    if len(above) > _MAX_DEPTH:
        return failure("nesting", f"Calls are nested more than {_MAX_DEPTH} deep.")
    if tool.sequential and any(each.name == call.name and each.session is call.session for each in above):
        return failure("nesting", f"{call.name} is sequential: it cannot be called from inside itself.")
    return None


def _enter_queues(call: LiveCall) -> None:
    assert call.tool is not None
    order = None if call.siblings is None else call.siblings.order
    lock = call.session.locks[call.name] if call.tool.sequential else None
    call.place.enter(order, lock, call.session.slots, nested=call.parent is not None)
