"""A session's tools for LangChain and LangGraph. Needs the extra `langchain`."""

from contextvars import ContextVar
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from .offering import OfferedTool, data_url, offered_tools
from .sessions import Session

__all__ = ["as_tools"]

# LangChain gives `_arun` the call's id only through a pydantic schema, and ours are JSON Schemas.
_call_id: ContextVar[str | None] = ContextVar("trio_tools langchain call")


def as_tools(session: Session) -> list[BaseTool]:
    """For `create_agent` or `ToolNode`: the session's tools as they are now. They are async only."""
    return [
        _SessionTool(name=each.name, description=each.description, args_schema=each.schema, offered=each)
        for each in offered_tools(session)
    ]


class _SessionTool(BaseTool):
    offered: Any

    def _run(self, /, *args: Any, **arguments: Any) -> Any:
        raise NotImplementedError(f"{self.name} is async only: use ainvoke or astream")

    async def arun(self, *args: Any, tool_call_id: str | None = None, **options: Any) -> Any:
        _call_id.set(tool_call_id)
        return await super().arun(*args, tool_call_id=tool_call_id, **options)

    async def _arun(self, /, *args: Any, **arguments: Any) -> ToolMessage | str:
        offered: OfferedTool = self.offered
        result, text = await offered.call(id := _call_id.get(), arguments)
        if id is None:
            return text
        images = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in result.images]
        return ToolMessage(
            [{"type": "text", "text": text}, *images] if images else text,
            tool_call_id=id,
            name=self.name,
            status="success" if result.ok else "error",
        )
