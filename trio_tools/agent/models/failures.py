"""What a provider's error means: whether to wait, to change the request, or to give up.

The status or the error's type decides whose fault it is. Only for a refusal of the request are the words
read, since providers and the servers that imitate them share no codes for its cause.
"""

from __future__ import annotations

import re

from ..formats import Message
from ..model import (
    BrokenReplyError,
    ContextOverflowError,
    ImageRefusedError,
    ModelError,
    OverloadedError,
    StaleThinkingError,
)

_REFUSALS = (400, 413, 422)
_PASSING_FAULTS = re.compile(
    r"(overloaded|api|timeout|rate_limit|server|service_unavailable)_error|rate_limit_exceeded"
    r"|server_is_overloaded|429|5\d\d"
)
_REFUSAL_NAME = re.compile(r"^(400|413|422)$|invalid|bad_?request|validation|too_large|image", re.IGNORECASE)
# llama.cpp calls these refusals server errors.
_MISLABELLED = re.compile(
    r"JSON schema conversion failed|image input is not supported|Unsupported content part type"
    r"|Failed to load image|Context size has been exceeded"
)
_STALE_THINKING = re.compile(r"Invalid `\w+` in `\w*thinking` block|bound to a different conversation")
_OVERFLOW = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) (is )?too long|maximum (prompt|model) length"
    r"|(input|prompt) token count|input tokens exceed|model token limit|length of the messages"
    r"|request_too_large|range of input length|prompt exceeds max|tokens \+ `max_new_tokens`",
    re.IGNORECASE,
)
_IMAGE = re.compile(r"image|too much media|\bpdf\b|content must be a string", re.IGNORECASE)
_SCHEMA = re.compile(r"schema|\.parameters|function_declarations|grammar", re.IGNORECASE)
_TOO_MANY_TOOLS = re.compile(r"tools\b.{0,100}(too long|maximum (length|number))", re.IGNORECASE)
_TOOL_AT_FAULT = re.compile(r"\btools[.\[](\d+)|for function \W{1,2}([\w-]+)")


def schemas_at_fault(error: Exception, tools: dict[str, Message]) -> set[str]:
    """The names of the tools whose schemas got a request refused."""
    words = str(error)
    if not (_is_refusal(error) and _blames_a_schema(words)):
        return set()
    if found := _TOOL_AT_FAULT.search(words):
        return {name for index, name in enumerate(tools) if str(index) == found[1] or name == found[2]}
    if "pattern" in words.lower():  # llama.cpp names no tool, but it does say when a pattern is the cause
        return {name for name, tool in tools.items() if "'pattern'" in str(tool)}
    return set(tools)


def request_error(error: Exception, tools: int) -> ModelError | None:
    """For a request that got no stream. `None` if the SDK's own `error` says it best."""
    status = getattr(error, "status_code", 0)
    words = str(error)
    if not _is_refusal(error):
        return _overloaded(f"HTTP {status}", words) if status >= 500 else None
    if _blames_a_schema(words):
        return None
    if _TOO_MANY_TOOLS.search(words):
        advice = "put them behind CodeMode, or offer fewer with an MCP server's include or a session's allow"
        return ModelError(f"{tools} tools are more than the provider takes; {advice}", words)
    if status == 413:
        return ContextOverflowError("the request is too large", words)
    return _fault_in_history(words)


def stream_error(error: Exception) -> ModelError:
    """For what an SDK raises in mid-stream."""
    kinds = getattr(error, "code", None), getattr(error, "type", None)
    return reported_error(str(error), *kinds) or BrokenReplyError("the stream broke off", error)


def reported_error(words: str, code: object, kind: object = None) -> ModelError | None:
    """For an error inside a stream, if waiting or another history may cure it."""
    if _OVERFLOW.search(str(code)) or _MISLABELLED.search(words):
        return _fault_in_history(f"{code}: {words}")
    names = [str(name) for name in (kind, code) if name]
    for name in names:
        if _PASSING_FAULTS.fullmatch(name):
            return _overloaded(name, words)
    if names and not any(map(_REFUSAL_NAME.search, names)):
        return None
    return _fault_in_history(f"{code}: {words}" if code else words)


def _overloaded(name: str, words: str) -> OverloadedError:
    return OverloadedError(f"the provider is overloaded or failing: {name}", words)


def _is_refusal(error: Exception) -> bool:
    status = getattr(error, "status_code", None)
    return status in _REFUSALS or (status == 500 and bool(_MISLABELLED.search(str(error))))


def _blames_a_schema(words: str) -> bool:
    """Other complaints may mention schemas too."""
    if _STALE_THINKING.search(words) or not _SCHEMA.search(words):
        return False
    return bool(_TOOL_AT_FAULT.search(words)) or not _OVERFLOW.search(words)


def _fault_in_history(words: str) -> ModelError | None:
    if _STALE_THINKING.search(words):
        return StaleThinkingError("the provider refused the model's earlier thinking", words)
    if _OVERFLOW.search(words):
        return ContextOverflowError("the history is too large for the model", words)
    if _IMAGE.search(words):
        return ImageRefusedError("the provider refused an image or a file", words)
    return None
