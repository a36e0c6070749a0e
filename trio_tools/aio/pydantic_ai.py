"""A session's tools for a pydantic-ai agent. Needs the extra `pydantic-ai`."""

from dataclasses import dataclass
from typing import Any

from pydantic_ai import AbstractToolset, BinaryContent, RunContext, ToolDefinition, ToolsetTool
from pydantic_ai.exceptions import ToolFailed
from pydantic_core import SchemaValidator, core_schema

from .offering import OfferedTool, offered_tools
from .sessions import Session

__all__ = ["as_toolset"]

_ANYTHING = SchemaValidator(core_schema.any_schema())  # the session checks the arguments


def as_toolset(session: Session) -> AbstractToolset[Any]:
    """For `toolsets=[...]`. It follows changes of the session's tools, and a failed call costs no retry."""
    offered_tools(session)
    return _SessionToolset(session)


@dataclass(kw_only=True)
class _SessionTool(ToolsetTool[Any]):
    offered: OfferedTool


@dataclass
class _SessionToolset(AbstractToolset[Any]):
    session: Session

    @property
    def id(self) -> None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return {
            each.name: _SessionTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=each.name,
                    description=each.description,
                    parameters_json_schema=each.schema,
                    sequential=each.tool.sequential,
                ),
                max_retries=ctx.max_retries,
                args_validator=_ANYTHING,
                offered=each,
            )
            for each in offered_tools(self.session)
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        assert isinstance(tool, _SessionTool)
        result, text = await tool.offered.call(ctx.tool_call_id, tool_args)
        if not result.ok:
            raise ToolFailed(text)
        images = [BinaryContent(image.data, media_type=image.media_type) for image in result.images]
        return [text, *images] if images else text
