"""Parked calls, for a framework that pauses its run and later makes the same call again."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ..results import AnswerError, Result
from ..runtime import Runtime
from ..tools import Call
from .sessions import Session


async def call_or_resume(session: Session, call: Call) -> Result:
    """Go on with `call` if it is parked, and else make it."""
    for parked in session.parked:
        if parked.id == call.id and (parked.name, parked.arguments) != (call.name, call.arguments):
            await discard(session, call.id)
    resumed = await session.resume(call.id)
    if resumed:
        return resumed[0]
    return await session.call(call.name, call.arguments, id=call.id)


async def discard(session: Session, id: str) -> None:
    """End a parked call that the framework will not make again."""
    session.withdraw(id)
    await session.resume(id)


def describe_questions(waiting: Result) -> dict[str, Any]:
    """As JSON data, since a framework stores its pause."""
    questions = [asdict(question) for question in waiting.questions]
    for question in questions:
        if question["expires"] == math.inf:
            question["expires"] = None
    return {"questions": questions}


async def open_questions(session: Session) -> list[str]:
    """The ids of the session's questions that have no answer yet."""
    questions = await session._bridge.to_trio(_runtime_of(session).questions)
    return [question.id for question in questions if question.session_id == session.id]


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
    [result] = await session.resume(waiting.id)
    return result


def _runtime_of(session: Session) -> Runtime:
    if session._owner is None:
        raise TypeError("to answer questions, an adapter needs the session that open_session gave")
    return session._owner
