"""A session's tools for an openai-agents agent. Needs the extra `openai-agents`."""

from typing import Any

import agents
from agents.tool_context import ToolContext

from .offering import OfferedTool, data_url, offered_tools
from .sessions import Session

__all__ = ["as_tools"]


def as_tools(session: Session) -> list[agents.Tool]:
    """For `Agent(tools=...)`: the session's tools as they are now."""
    return [_function_tool(each) for each in offered_tools(session)]


def _function_tool(offered: OfferedTool) -> agents.FunctionTool:
    async def invoke(ctx: ToolContext[Any], arguments: str) -> object:
        result, text = await offered.call(ctx.tool_call_id, arguments)
        images = [agents.ToolOutputImage(image_url=data_url(image)) for image in result.images]
        return [agents.ToolOutputText(text=text), *images] if images else text

    # Strict mode would make every optional parameter required.
    return agents.FunctionTool(
        offered.name, offered.description, offered.schema, invoke, strict_json_schema=False
    )
