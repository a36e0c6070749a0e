"""A question for a person, and the refusal of an answer."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Question:
    """What a call asked with `Context.ask`. Pass its `id` to `Runtime.answer`."""

    id: str
    session_id: str
    """The session to resume. For a sub-agent's call, it is the topmost one."""
    call_id: str
    name: str
    arguments: Any
    """The call's validated arguments, as plain data."""
    content: Any
    expires: float
    """As a Unix time; `math.inf` for never."""


class AnswerError(Exception):
    """The question is unknown, answered already or expired. Nothing was changed."""
