"""One question, from its storing to its answer."""

import json
import uuid
from typing import Any

import trio

from ..results import Question, ToolError, peek, restore_bytes
from ..scopes import never_stalls, wall_time
from . import parking
from .call import LiveCall
from .cause import unanswered
from .stage import Stage
from .state import RuntimeState


@never_stalls
async def ask(call: LiveCall, stage: Stage, content: object) -> Any:
    """`Context.ask`, within its pause."""
    questions = call.questions
    approval = call.session.runtime.timeouts.approval
    data = peek(content)
    if data.stand_ins:
        raise TypeError(f"a question must be data, and a {data.stand_ins[0]} is not")
    digest = parking.digest(call.name, call.validated, content)
    earlier = questions.repeat(digest)
    if earlier is None:
        _check_journal_is_out_of_reach(call.session.runtime)
        question = _question(call, uuid.uuid4().hex, content, wall_time() + approval)
        seconds = approval
        parking.drop_snapshots(call)
        questions.add(call.key, question, digest)
    else:
        question = _question(call, earlier.id, content, earlier.expires)
        seconds = earlier.expires - wall_time()
    questions.open[question.id] = question
    answer = None
    wait = trio.CancelScope()
    questions.waits.add(wait)
    try:
        with wait:
            answer = await _wait_for_answer(call, question, seconds, is_new=earlier is None)
    finally:
        questions.waits.remove(wait)
        if not parking.is_parked(call):
            del questions.open[question.id]
            if answer is None:
                parking.drop_snapshots(call)
                questions.withdraw(question.id)
            parking.snapshot_or_park(call)  # its hook may have other questions open
    if answer is None:
        stage.cancel(unanswered(approval, trio.current_time()))
        await trio.lowlevel.checkpoint()  # raises `Cancelled`, unless the asker is under a shield
        raise ToolError("The question went unanswered.", kind="unanswered")
    return json.loads(answer)


async def _wait_for_answer(call: LiveCall, question: Question, seconds: float, is_new: bool) -> str | None:
    """The answer as JSON, or `None` once it is too late for one."""
    questions = call.questions
    deadline = trio.current_time() + seconds
    questions.storing += 1
    try:
        if is_new:
            # While `storing`, this cannot park it. It puts the snapshot in one commit with the question.
            parking.snapshot_or_park(call)
            for each in call.lineage():
                await each.session.questions.flush()
            call.announce("asked", question=question)
        else:
            answer = await questions.store.read_answer(question.id)
            if answer is not None or seconds <= 0:
                return answer
    finally:
        questions.storing -= 1
    parking.snapshot_or_park(call)
    with trio.move_on_at(deadline):
        return await questions.store.wait_for_answer(question.id)
    return await questions.store.read_answer(question.id)  # it may have come in time, and not been heard yet


def _question(call: LiveCall, id: str, content: object, expires: float) -> Question:
    *_, top = call.lineage()
    return Question(id, top.session.id, call.id, call.name, _copy(call.validated), _copy(content), expires)


def _copy(value: object) -> Any:
    """As it would come back from a journal."""
    return restore_bytes(json.loads(peek(value).json))


def _check_journal_is_out_of_reach(runtime: RuntimeState) -> None:
    """A model that could write the journal could answer for itself."""
    if runtime.journal is None or runtime.journal.path is None:
        return
    for tools in runtime.tool_lists:
        for tool in tools:
            if tool.can_write is not None and tool.can_write(runtime.journal.path):
                raise ToolError(
                    f"No question can be asked, because {tool.name} could write the journal's file and so "
                    f"answer it. The host must keep the journal in a folder that {tool.name} cannot write, "
                    "or on PostgreSQL.",
                    kind="journal",
                )
