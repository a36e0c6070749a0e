"""A session's tools for a pydantic-ai agent. Needs the extra `pydantic-ai`."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_ai import (
    AbstractToolset,
    BinaryContent,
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
from .pausing import answer_and_resume, call_or_resume, describe_questions, discard, open_questions
from .sessions import Session

__all__ = ["as_toolset", "run_context"]

run_context: ContextVar[RunContext[Any]] = ContextVar("trio_tools pydantic-ai run context")
"""In a tool or a hook, pydantic-ai's context for the call that it has made."""

_ANYTHING = SchemaValidator(core_schema.any_schema())  # the session checks the arguments


def as_toolset(session: Session) -> AbstractToolset[Any]:
    """For `toolsets=[...]`. It follows changes of the session's tools, and a failed call costs no retry.

    A waiting call requires approval, with `{"questions": [...]}` as its metadata. An approval answers them
    with `True`, unless its own metadata is `{"answers": {id: value}}`. A denial withdraws them.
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
        if ctx.tool_call_approved and ctx.tool_call_id is not None:
            result = await self._approved(Call(ctx.tool_call_id, tool.real_name, tool_args), ctx)
        else:
            result = await self.session.call(tool.real_name, tool_args, id=ctx.tool_call_id)
        if result.status is Status.WAITING:
            raise ApprovalRequired(describe_questions(result))
        if isinstance(result.exception, ApprovalRequired | CallDeferred):
            raise result.exception
        text, images = content(self.session, result)
        if not result.ok:
            raise ToolFailed(text)
        pictures = [BinaryContent(image.data, media_type=image.media_type) for image in images]
        return [text, *pictures] if pictures else text

    async def _approved(self, call: Call, ctx: RunContext[Any]) -> Result:
        answers = (ctx.tool_call_metadata or {}).get("answers")
        if answers is None:  # listed first, since the call may go on to questions that nobody has seen
            answers = dict.fromkeys(await open_questions(self.session), True)
        result = await call_or_resume(self.session, call)
        return await answer_and_resume(self.session, result, answers)

    async def _discard_denied(self, ctx: RunContext[Any]) -> None:
        """pydantic-ai answers a denied call by itself, so only its messages tell of it."""
        for part in ctx.messages[-1].parts if ctx.messages else ():
            if isinstance(part, ToolReturnPart) and part.outcome == "denied":
                await discard(self.session, part.tool_call_id)
