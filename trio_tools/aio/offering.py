"""A session's tools in the form that every agent framework wants."""

import base64
from dataclasses import dataclass
from typing import Any

from ..agent import openai_chat
from ..results import Image, Result
from ..tools import Tool
from .sessions import Session


@dataclass(frozen=True)
class OfferedTool:
    """One tool, under a name and a schema that providers accept."""

    session: Session
    tool: Tool
    name: str
    description: str
    schema: dict[str, Any]

    async def call(self, id: str | None, arguments: dict[str, Any] | str) -> tuple[Result, str]:
        """Its result, and the text for the model, which also tells how lingering calls have ended."""
        result = await self.session.call(self.tool.name, arguments, id=id)
        late = (
            f"\n\nThe earlier call {each.id} of {each.name} has now ended ({each.status}): {each.text}"
            for each in self.session.take_late_results()
        )
        return result, result.text + "".join(late)


def offered_tools(session: Session) -> list[OfferedTool]:
    if not isinstance(session, Session):
        raise TypeError(f"session must come from trio_tools.aio.open_runtime, not {session!r}")
    tools = session.tools
    functions = (definition["function"] for definition in openai_chat.definitions(tools))
    return [
        OfferedTool(session, tool, function["name"], function["description"], function["parameters"])
        for tool, function in zip(tools, functions, strict=True)
    ]


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"
