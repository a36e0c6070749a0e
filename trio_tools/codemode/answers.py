"""Turns the result of a nested call into what the program receives."""

import pydantic_core

from ..results import Image, Result, Status
from .engine import Answer

_NOT_DATA = "it holds an object of type"
_BY_STATUS = {Status.TIMEOUT: "timeout", Status.DENIED: "denied"}
_KEPT_KINDS = ("unknown_tool", "invalid_input", "invalid_output")


def answer_for(id: int, result: Result) -> Answer:
    try:
        value = pydantic_core.to_json(result.value, fallback=_describe_image)
    except Exception as error:  # a value's own serializers may raise anything
        if result.ok:
            return refusal(id, "invalid_output", _unusable(result, error))
        value = b"null"
    if result.ok:
        return Answer(id, value)
    return refusal(id, _failure_kind(result), _failure_message(result))._replace(value=value)


def refusal(id: int, kind: str, message: str) -> Answer:
    return Answer(id, pydantic_core.to_json(message.encode(errors="replace")), kind)


def _describe_image(value: object) -> str:
    if isinstance(value, Image):
        return repr(value)
    raise TypeError(f"{_NOT_DATA} {type(value).__name__}")


def _unusable(result: Result, error: Exception) -> str:
    # Any other error's own text may quote the value, which may be a secret.
    if _NOT_DATA in str(error):
        reason = _NOT_DATA + str(error).rpartition(_NOT_DATA)[2]
    else:
        reason = "it holds text or bytes that are not UTF-8" if "utf-8" in str(error) else "it is not data"
    return f"{result.name} ran, but its result cannot be given to a program: {reason}."


def _failure_kind(result: Result) -> str:
    kind = result.error.kind if result.error else ""
    return _BY_STATUS.get(result.status) or (kind if kind in _KEPT_KINDS else "tool_failure")


def _failure_message(result: Result) -> str:
    has_more_to_say = result.output or result.value is not None or result.still_running
    return result.text if has_more_to_say or result.error is None else result.error.message
