"""Parked calls, for a framework that pauses its run and later makes the same call again."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ..results import AnswerError, ErrorInfo, Result, Status
from ..runtime import Runtime
from ..tools import Call
from .sessions import Session


async def call_or_resume(session: Session, call: Call, *, was_parked: bool = False) -> Result:
    """Go on with `call` if it is parked, and else make it, unless it is known to have been parked."""
    for parked in session.parked:
        if parked.id == call.id and (parked.name, parked.arguments) != (call.name, call.arguments):
            await discard(session, call.id)
            was_parked = False
    resumed = await session.resume(call.id)
    if resumed:
        return resumed[0]
    if was_parked:
        return _no_longer_parked(call.id, call.name)
    return await session.call(call.name, call.arguments, id=call.id)


async def discard(session: Session, id: str) -> list[Result]:
    """End a parked call that the framework will not make again."""
    session.withdraw(id)
    return await session.resume(id)


def describe_questions(waiting: Result) -> dict[str, Any]:
    """As JSON data, since a framework stores its pause."""
    questions = [asdict(question) for question in waiting.questions]
    for question in questions:
        if question["expires"] == math.inf:
            question["expires"] = None
    return {"questions": questions}


async def answer_and_resume(session: Session, waiting: Result, answers: Mapping[str, Any]) -> Result:
    """`answers` are by question id, since a framework may give old ones again."""
    ids = [question.id for question in waiting.questions if question.id in answers]
    if not ids:
        return waiting

    async def answer() -> None:
        for id in ids:
            with suppress(AnswerError):  # it has expired, or another answer came first
                await _runtime_of(session).answer(id, answers[id])

    await session._bridge.to_trio(answer)
    resumed = await session.resume(waiting.id)
    return resumed[0] if resumed else _no_longer_parked(waiting.id, waiting.name)


def _no_longer_parked(id: str, name: str) -> Result:
    message = (
        f"This call to {name} no longer waits, so it was not run again. Another run may have gone on with "
        "it. Its outcome is unknown: check before you repeat it."
    )
    return Result(id, name, Status.FAILED, error=ErrorInfo("not_parked", message))


def _runtime_of(session: Session) -> Runtime:
    if session._owner is None:
        raise TypeError("to answer questions, an adapter needs the session that open_session gave")
    return session._owner
