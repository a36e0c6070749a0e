"""A session's tools for an openai-agents agent. Needs the extra `openai-agents`."""

from typing import Any

import agents
from agents.tool_context import ToolContext

from ..agent.formats.images import as_url
from ..results import Status
from .offering import OfferedTool, content, offered_tools
from .sessions import Session

__all__ = ["as_tools"]


def as_tools(session: Session) -> list[agents.Tool]:
    """For `Agent(tools=...)`: the session's tools as they are now."""
    return [_function_tool(session, each) for each in offered_tools(session)]


def _function_tool(session: Session, offered: OfferedTool) -> agents.FunctionTool:
    async def invoke(ctx: ToolContext[Any], arguments: str) -> object:
        result = await session.call(offered.tool.name, arguments, id=ctx.tool_call_id)
        if result.status is Status.WAITING:
            raise RuntimeError("openai-agents cannot pause for a question: open the session with wait=True")
        text, images = content(session, result)
        pictures = [agents.ToolOutputImage(image_url=as_url(image)) for image in images]
        return [agents.ToolOutputText(text=text), *pictures] if pictures else text

    # Strict mode would make every optional parameter required.
    return agents.FunctionTool(
        offered.name, offered.description, offered.schema, invoke, strict_json_schema=False
    )
