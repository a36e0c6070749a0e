"""Letting go of a call that only waits for answers, and going on with it later.

Whenever a whole tree of calls only waits, a snapshot of it is stored. The snapshot is dropped before anything
in the tree starts or ends. So a call that goes on from one never repeats a tool, whenever its host stopped.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from ..results import ErrorInfo, ParkedCall, Question, Reply, Result, Status, failure, peek, restore_bytes
from ..tools import Call, Tool
from .call import LiveCall
from .cause import by_parking
from .questions import Receipt
from .state import SessionState, log

States = dict[LiveCall, dict[str, Any]]

_SCHEMA_DIGESTS = WeakKeyDictionary[Tool, str]()


def digest(*parts: object) -> str:
    return hashlib.sha256(peek(parts).json).hexdigest()


def _schema_digest(tool: Tool) -> str:
    if tool not in _SCHEMA_DIGESTS:
        _SCHEMA_DIGESTS[tool] = digest(tool.input_schema)
    return _SCHEMA_DIGESTS[tool]


def snapshot_or_park(call: LiveCall) -> None:
    """If the tree that `call` is in only waits for answers, take a snapshot; with `wait=False`, park it."""
    if not call.clock.paused:
        return
    *_, top = call.lineage()
    if top.cause is not None or not top.clock.paused:
        return
    can_park = not top.session.wait and not _is_storing(top)
    if top.snapshot is not None and not can_park:
        return
    if not _only_waits(top):
        return
    try:
        states: States = {}
        if not _collect_states(top, states):
            return
        _take_snapshot(top, states)
    except Exception:
        log.exception("%s (%s) could not be parked, and waits in place", top.name, top.id)
        return
    if can_park:
        top.cancel(by_parking())


def park_if_waiting(call: LiveCall) -> None:
    if call.parent is None and call.snapshot is not None:
        call.cancel(by_parking())


def park_behind_barrier(call: LiveCall) -> None:
    """Park a call that would overtake a parked sibling, where either of the two is sequential."""
    batch = call.siblings
    if batch is None or call.cause is not None:
        return
    ahead = []
    if batch.parked_barrier is not None:
        ahead = [batch.parked_barrier]
    elif call.place.sequential:
        ahead = list(batch.parked)
    if not ahead and call.resumed is not None:  # it may have been resumed without those ahead of it
        ahead = [id for id in call.resumed.state.get("behind", ()) if call.session.parked.has(id)]
    if ahead:
        _take_snapshot(call, {call: {**_state(call, None), "behind": ahead}})
        call.cancel(by_parking())


def drop_snapshots(call: LiveCall) -> None:
    """`call` is about to do something that its snapshot, and those above it, would not know of."""
    for each in call.lineage():
        if each.snapshot is not None:
            each.snapshot = None
            if each.session.log is not None:
                each.session.log.park(each.key, None)


def is_parked(call: LiveCall) -> bool:
    return call.cause is not None and call.cause.status is Status.WAITING and call.snapshot is not None


def keep(call: LiveCall) -> None:
    """Keep a call that has been parked, for its session's `resume`."""
    if call.parent is not None:  # the snapshot of the top call holds it
        return
    assert call.snapshot is not None
    call.session.parked.add(call.snapshot)
    if call.siblings is not None:
        call.siblings.parked.append(call.id)
        if call.place.sequential:
            call.siblings.parked_barrier = call.id
    if call.on_parked is not None:
        call.on_parked()


def abandon_nested(call: LiveCall) -> None:
    """`call` lost its snapshot as it was being parked. Nested calls that were parked end with it."""
    for index, result in enumerate(call.draft.calls):
        if result.status is Status.WAITING:
            call.draft.calls[index] = _abandoned(result)
            for question in result.questions:
                call.session.questions.withdraw(question.id)


def _abandoned(result: Result) -> Result:
    if result.status is not Status.WAITING:
        return result
    return _not_resumed(result.id, result.name, map(_abandoned, result.calls), result.started)


def forget_questions(call: LiveCall) -> None:
    """The call has its result. A journal drops its questions by itself."""
    if call.session.log is None:
        receipts = [*call.questions.asked, *call.questions.unrepeated]
        for parked in call.nested.unresumed.values():
            receipts += (receipt for each in _walk(parked) for receipt in _receipts(each))
        for receipt in receipts:
            call.session.questions.withdraw(receipt.id)


def open_questions(call: LiveCall) -> tuple[Question, ...]:
    """What a call that has just been parked waits for, in it or below it."""
    below = (question for result in call.draft.calls for question in result.questions)
    return (*call.questions.open.values(), *below)


# Taking a snapshot


def _only_waits(call: LiveCall) -> bool:
    """Whether `call`, and each call below it, can do nothing until a question is answered."""
    stage = call.stage
    if call.cause is not None:
        return False
    if stage is None:
        return call.siblings is not None and call.place.waiting_at is call.siblings.order  # behind a barrier
    if not stage.running:
        return False
    if stage.role == "before":
        return bool(call.questions.open) and not call.has_nested_in_flight
    if stage.role != "tool" or stage.save is None or not call.has_nested_in_flight:
        return False
    return all(map(_only_waits, reversed(call.nested.in_flight)))  # the latest is the likeliest not to


def _is_storing(call: LiveCall) -> bool:
    return call.questions.storing > 0 or any(map(_is_storing, reversed(call.nested.in_flight)))


def _collect_states(call: LiveCall, states: States) -> bool:
    """Add the state of `call` and of those below it. Return whether each tool among them could save one."""
    if call.stage is None or call.stage.save is None:
        # Until its tool runs, only a new question changes a call's state, and that drops its snapshot.
        states[call] = _state(call, None) if call.snapshot is None else dict(call.snapshot.state)
        return True
    saved = call.stage.save()
    if saved is None:
        return False
    states[call] = _state(call, saved)
    return all(_collect_states(each, states) for each in call.nested.in_flight)


def _state(call: LiveCall, saved: object) -> dict[str, Any]:
    assert call.tool is not None
    return {
        "session": call.session.id,
        "schema": _schema_digest(call.tool),
        "questions": [list(receipt) for receipt in (*call.questions.asked, *call.questions.unrepeated)],
        "notes": list(call.draft.notes),
        "tool": tool_state(call.resumed) if saved is None else saved,
        **_stored_arguments(call),
    }


def _stored_arguments(call: LiveCall) -> dict[str, Any]:
    """A program gives its calls their arguments again. For any other call, they are stored."""
    if call.parent is not None and call.parent.session is call.session:
        return {}
    arguments = call.arguments
    if isinstance(arguments, str):
        return {"text": arguments, "timeout": call.timeout}
    assert call.tool is not None
    stored = {"json": peek(arguments).json.decode(), "timeout": call.timeout}
    copy = _arguments(stored)
    validate = partial(call.tool.parameters.validate, max_bytes=call.session.runtime.max_argument_bytes)
    if copy != arguments and validate(copy) != validate(arguments):
        raise TypeError("its arguments cannot be stored as JSON")
    return stored


def _take_snapshot(call: LiveCall, states: States) -> ParkedCall:
    calls = list(call.draft.calls)
    for index, parked in call.nested.unresumed.items():
        calls[index] = parked
    for each in call.nested.in_flight:
        calls[each.index] = _take_snapshot(each, states)
    state = states[call]
    row = None
    if call.snapshot is not None and call.snapshot.state == state:
        row = call.snapshot.place
    elif call.session.log is not None:
        row = call.session.log.park(call.key, state)
    order = call.key if call.resumed is None else call.resumed.order
    call.snapshot = ParkedCall(call.id, call.name, state, calls, list(call.draft.arguments), row, order)
    return call.snapshot


# Going on from one


def as_request(parked: ParkedCall) -> Call:
    """The call that a session was given."""
    state = parked.state
    return Call(parked.id, parked.name, _arguments(state), state["timeout"])


def _arguments(state: Mapping[str, Any]) -> object:
    if "text" in state:
        return state["text"]
    return restore_bytes(json.loads(state["json"]))


def tool_state(parked: ParkedCall | None) -> Any:
    """What the tool had saved, if it had started."""
    return None if parked is None else parked.state["tool"]


def restore(call: LiveCall, parked: ParkedCall) -> None:
    """Make `call`, which is being submitted, the continuation of `parked`."""
    call.resumed = parked
    call.snapshot = parked
    call.started = tool_state(parked) is not None
    call.questions.unrepeated = _receipts(parked)
    call.draft.notes = list(parked.state["notes"])  # in case it ends before its tool can say them again
    call.draft.arguments = list(parked.arguments)
    call.draft.calls = [_outcome(each) for each in parked.calls]
    for index, each in enumerate(parked.calls):
        if isinstance(each, ParkedCall):
            call.nested.unresumed[index] = each
    if call.session.log is not None:
        call.session.log.resume(call.key, parked)


def take_unresumed(parent: LiveCall, parked: ParkedCall) -> int | None:
    """The index at which `parent` had this nested call."""
    unresumed = parent.nested.unresumed
    for index, each in unresumed.items():
        if each.id == parked.id and each.state["session"] == parked.state["session"]:
            del unresumed[index]
            return index
    return None


def refuse_changed_schema(session: SessionState, tool: Tool | None, parked: ParkedCall) -> Reply | None:
    """An approval was for what the arguments meant then."""
    for each in _walk(parked):
        if each.state["session"] != session.id:
            continue
        now = tool if each is parked else session.policy.tools.by_name.get(each.name)
        if now is not None and _schema_digest(now) != each.state["schema"]:
            message = f"{parked.name} cannot go on: the schema of {each.name} changed while it waited."
            return failure("host_stopped", message, Status.INTERRUPTED)
    return None


def _receipts(parked: ParkedCall) -> list[Receipt]:
    return [Receipt(*each) for each in parked.state["questions"]]


def _walk(parked: ParkedCall) -> Iterator[ParkedCall]:
    yield parked
    for each in parked.calls:
        if isinstance(each, ParkedCall):
            yield from _walk(each)


def _outcome(call: Result | ParkedCall) -> Result:
    """For a parked call, the result that stands unless its caller goes on with it."""
    if isinstance(call, Result):
        return call
    return _not_resumed(call.id, call.name, map(_outcome, call.calls), tool_state(call) is not None)


def _not_resumed(id: str, name: str, calls: Iterable[Result], started: bool) -> Result:
    error = ErrorInfo("cancelled", f"{name} was waiting for an answer, and its caller did not go on.")
    return Result(id, name, Status.INTERRUPTED, error=error, calls=tuple(calls), started=started)
