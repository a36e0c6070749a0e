"""A session's tools for a pydantic-ai agent. Needs the extra `pydantic-ai`."""

from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    BinaryContent,
    ModelResponse,
    RunContext,
    ToolDefinition,
    ToolReturnPart,
    ToolsetTool,
)
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ToolFailed
from pydantic_core import SchemaValidator, core_schema

from ..results import Result, Status
from ..tools import Call
from .offering import content, offered_tools
from .pausing import answer_and_resume, call_or_resume, describe_questions, discard
from .sessions import Session

__all__ = ["as_toolset", "run_context"]

run_context: ContextVar[RunContext[Any]] = ContextVar("trio_tools pydantic-ai run context")
"""In a tool or a hook, pydantic-ai's context for the call that it has made."""

_ANYTHING = SchemaValidator(core_schema.any_schema())  # the session checks the arguments
_FIRST_QUESTIONS = "trio_tools.first_questions"


def as_toolset(session: Session) -> AbstractToolset[Any]:
    """For `toolsets=[...]`. It follows changes of the session's tools, and a failed call costs no retry.

    A waiting call requires approval, with `{"questions": [...]}` as its metadata. Approve it with
    `{"answers": {id: value}}` as the metadata. A plain approval answers `True`, but only to the questions of
    the call's first pause. A denial withdraws the questions.
    """
    offered_tools(session)
    return _SessionToolset(session)


@dataclass(kw_only=True)
class _SessionTool(ToolsetTool[Any]):
    real_name: str


@dataclass
class _SessionToolset(AbstractToolset[Any]):
    session: Session

    @property
    def id(self) -> None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        await self._discard_denied(ctx)
        return {
            each.name: _SessionTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=each.name,
                    description=each.description,
                    parameters_json_schema=each.schema,
                    strict=False,  # or a parameter that takes any object would admit only {}
                    sequential=each.tool.sequential,
                ),
                max_retries=ctx.max_retries,
                args_validator=_ANYTHING,
                real_name=each.tool.name,
            )
            for each in offered_tools(self.session)
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(tool, _SessionTool)
        run_context.set(ctx)
        if ctx.tool_call_id is None:
            result = await self.session.call(tool.real_name, tool_args)
        elif ctx.tool_call_approved:
            result = await self._approved(Call(ctx.tool_call_id, tool.real_name, tool_args), ctx)
        else:
            result = await call_or_resume(self.session, Call(ctx.tool_call_id, tool.real_name, tool_args))
        if result.status is Status.WAITING:
            raise _pause(result, ctx)
        if isinstance(result.exception, ApprovalRequired | CallDeferred):
            _note(ctx, result.id, None)
            raise result.exception
        text, images = content(self.session, result)
        if not result.ok:
            raise ToolFailed(text)
        pictures = [BinaryContent(image.data, media_type=image.media_type) for image in images]
        return [text, *pictures] if pictures else text

    async def _approved(self, call: Call, ctx: RunContext[Any]) -> Result:
        answers = (ctx.tool_call_metadata or {}).get("answers")
        noted = _first_questions(ctx)
        first = noted.get(call.id)
        was_parked = first is not None if noted else bool(answers)  # a host may have dropped the note
        if was_parked and first != []:  # what was approved is our question, and not the tool's own pause
            run_context.set(replace(ctx, tool_call_approved=False))
        if answers is None:
            answers = dict.fromkeys(first or (), True)
        result = await call_or_resume(self.session, call, was_parked=was_parked)
        return await answer_and_resume(self.session, result, answers)

    async def _discard_denied(self, ctx: RunContext[Any]) -> None:
        """pydantic-ai answers a denied call by itself. Add to its answer what the call had already done."""
        for message in reversed(ctx.messages):
            if isinstance(message, ModelResponse):
                return
            for part in message.parts:
                if isinstance(part, ToolReturnPart) and part.outcome == "denied":
                    for result in await discard(self.session, part.tool_call_id):
                        if result.started:
                            text, _ = content(self.session, result)
                            part.content = f"{part.content}\n\nIt had already begun. {text}"


def _pause(waiting: Result, ctx: RunContext[Any]) -> ApprovalRequired:
    """Note in the history that the call was parked, and which questions a plain approval may answer.

    A plain approval names no question, and may be sent twice. So it stands for the call's first pause alone,
    which may have been one of pydantic-ai's own.
    """
    asked = [question.id for question in waiting.questions]
    first = _first_questions(ctx).get(waiting.id)
    if first is None:
        first = [] if ctx.tool_call_approved else asked
        _note(ctx, waiting.id, first)
    return ApprovalRequired({**describe_questions(waiting), "needs_answers": not set(asked) <= set(first)})


def _note(ctx: RunContext[Any], id: str, first: list[str] | None) -> None:
    if response := _last_response(ctx):
        noted = {**_first_questions(ctx), id: first}
        response.metadata = {**(response.metadata or {}), _FIRST_QUESTIONS: noted}


def _first_questions(ctx: RunContext[Any]) -> dict[str, list[str] | None]:
    """By the id of each call that has paused. `None` is the tool's own pause: it runs again."""
    response = _last_response(ctx)
    if response is None or response.metadata is None:
        return {}
    return dict(response.metadata.get(_FIRST_QUESTIONS, {}))


def _last_response(ctx: RunContext[Any]) -> ModelResponse | None:
    return next((each for each in reversed(ctx.messages) if isinstance(each, ModelResponse)), None)
