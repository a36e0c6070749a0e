"""Turns the result of a nested call into what the program receives."""

import pydantic_core

from ..results import Result, Status
from .engine import Answer

_BY_STATUS = {Status.TIMEOUT: "timeout", Status.DENIED: "denied"}
_KEPT_KINDS = ("unknown_tool", "invalid_input", "invalid_output")


def answer_for(id: int, result: Result) -> Answer:
    data = result.data
    if not result.ok:
        failure = refusal(id, _failure_kind(result), _failure_message(result))
        return failure if data.stand_ins else failure._replace(value=data.json)
    if data.stand_ins:  # a model can make sense of a repr, but a program would take it for the real thing
        reason = f"it holds an object of type {data.stand_ins[0]} that is not data"
        message = f"{result.name} ran, but its result cannot be given to a program: {reason}."
        return refusal(id, "invalid_output", message)
    return Answer(id, data.json)


def refusal(id: int, kind: str, message: str) -> Answer:
    return Answer(id, pydantic_core.to_json(message.encode(errors="replace")), kind)


def _failure_kind(result: Result) -> str:
    kind = result.error.kind if result.error else ""
    return _BY_STATUS.get(result.status) or (kind if kind in _KEPT_KINDS else "tool_failure")


def _failure_message(result: Result) -> str:
    has_more_to_say = result.output or result.value is not None or result.still_running
    return result.text if has_more_to_say or result.error is None else result.error.message
