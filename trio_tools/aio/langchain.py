"""A session's tools for LangChain and LangGraph. Needs the extra `langchain`."""

from contextvars import ContextVar
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp
from langgraph.types import interrupt
from pydantic import BaseModel

from ..agent.formats.images import as_url
from ..results import Result, Status
from ..tools import Call
from .offering import content, offered_tools
from .pausing import answer_and_resume, call_or_resume, describe_questions
from .sessions import Session

__all__ = ["as_tools"]

# LangChain gives `_arun` the call's id only through a pydantic schema, and ours are JSON Schemas.
_call_id: ContextVar[str | None] = ContextVar("trio_tools langchain call")


def as_tools(session: Session) -> list[BaseTool]:
    """For `create_agent` or `ToolNode`: the session's tools as they are now. They are async only.

    A waiting call interrupts the graph with `{"questions": [...]}`. Resume with `{"answers": {id: value}}`.
    """
    return [
        _SessionTool(
            name=each.name,
            description=each.description,
            args_schema=each.schema,
            session=session,
            real_name=each.tool.name,
        )
        for each in offered_tools(session)
    ]


class Answers(BaseModel):
    """What resumes a graph that a waiting call has interrupted: the answers, by the ids of its questions."""

    answers: dict[str, Any]


class _SessionTool(BaseTool):
    session: Session
    real_name: str

    def _run(self, /, *args: Any, **arguments: Any) -> Any:
        raise NotImplementedError(f"{self.name} is async only: use ainvoke or astream")

    async def arun(self, *args: Any, tool_call_id: str | None = None, **options: Any) -> Any:
        _call_id.set(tool_call_id)
        return await super().arun(*args, tool_call_id=tool_call_id, **options)

    async def _arun(self, /, *args: Any, **arguments: Any) -> ToolMessage | str:
        id = _call_id.get()
        result = await self._call(id, arguments)
        if isinstance(result.exception, GraphBubbleUp):
            raise result.exception
        text, images = content(self.session, result)
        if id is None:
            return text
        pictures = [{"type": "image_url", "image_url": {"url": as_url(image)}} for image in images]
        return ToolMessage(
            [{"type": "text", "text": text}, *pictures] if pictures else text,
            tool_call_id=id,
            name=self.name,
            status="success" if result.ok else "error",
        )

    async def _call(self, id: str | None, arguments: dict[str, Any]) -> Result:
        if id is None:
            result = await self.session.call(self.real_name, arguments)
        else:
            result = await call_or_resume(self.session, Call(id, self.real_name, arguments))
        while result.status is Status.WAITING:
            reply = interrupt(describe_questions(result), response_schema=Answers)
            result = await answer_and_resume(self.session, result, reply.answers)
        return result
