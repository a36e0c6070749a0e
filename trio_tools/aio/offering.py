"""A session's tools in the form that every agent framework wants."""

from dataclasses import dataclass
from typing import Any

from ..agent.formats.common import labelled
from ..agent.formats.images import result_content
from ..agent.formats.offering import describe
from ..agent.steps import late_note
from ..results import Image, Result
from ..tools import Tool
from .sessions import Session

_MAX_IMAGE_SIDE = 8000  # Anthropic's limit, since we do not know the provider


@dataclass(frozen=True)
class OfferedTool:
    """One tool, under a name and a schema that providers accept."""

    tool: Tool
    name: str
    description: str
    schema: dict[str, Any]


def offered_tools(session: Session) -> list[OfferedTool]:
    if not isinstance(session, Session):
        raise TypeError(f"session must come from trio_tools.aio.open_runtime, not {session!r}")
    tools = session.tools
    return [
        OfferedTool(tool, **fields) for tool, fields in zip(tools, describe(tools, "schema"), strict=True)
    ]


def content(session: Session, result: Result) -> tuple[str, list[Image]]:
    """What the model is shown of a result. The text also tells how lingering calls have ended."""
    text, images = result_content(result, _MAX_IMAGE_SIDE)
    late_notes = map(late_note, session.take_late_results())
    return "\n\n".join([labelled(text, result), *late_notes]), images
