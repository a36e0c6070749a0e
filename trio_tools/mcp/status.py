"""What the gateway tells a model of its servers: which have failed, and their instructions."""

from __future__ import annotations

from collections.abc import Sequence

import trio

from ..scopes import open_plain_nursery
from .listing import NO_FIELDS
from .relay import WAIT_FOR_SERVERS
from .server import McpServer
from .transport import Json

TOOL_NAME = "gateway_status"
_MAX_TEXT = 4_000  # characters; Claude Code cuts instructions and descriptions at 4,096
_CUT = f"... (call {TOOL_NAME} for the rest)"


class Status:
    def __init__(self, servers: Sequence[McpServer], *, show_errors: bool) -> None:
        self._servers = servers
        self._show_errors = show_errors
        self.instructions = _fit(self._problems() + self._advice())

    def tools(self) -> list[Json]:
        """A tool, while there is something to tell. Not every client shows its model the instructions."""
        problems = self._problems()
        if not problems and all(each in self.instructions for each in self._advice()):
            return []
        purpose = "Try again to start any failed MCP servers, and read each server's whole instructions."
        return [{"name": TOOL_NAME, "description": _fit([purpose, *problems]), "inputSchema": NO_FIELDS}]

    async def retry(self) -> str:
        with trio.move_on_after(WAIT_FOR_SERVERS):
            async with open_plain_nursery() as nursery:
                for server in self._servers:
                    nursery.start_soon(server.connect)
        ready = ", ".join(each.name for each in self._servers if each.state == "ready")
        return "\n\n".join([f"Ready: {ready or 'none'}.", *self._problems(), *self._advice()])

    def _advice(self) -> list[str]:
        advising = [each for each in self._servers if each.instructions]
        return [f"# The tools of {each.name}\n\n{each.instructions}" for each in advising]

    def _problems(self) -> list[str]:
        """Those of servers that never started. Any other has tools, whose calls say what is wrong."""
        problems = []
        for server in self._servers:
            if server._latest is None:
                problems.append(server.error)  # it is misconfigured, and that error quotes no value
            elif not server._latest.has_started:
                failure = server._latest.explain(show_errors=self._show_errors)
                problems.append(failure or f"MCP server {server.name!r} is still starting.")
        return [f"Unavailable: {each}" for each in problems]


def _fit(sections: list[str]) -> str:
    """Join them. Each has an equal share of the room, and the long ones get what the short ones leave."""
    room = _MAX_TEXT
    fitted: dict[str, str] = {}
    for section in sorted(sections, key=len):
        share = room // (len(sections) - len(fitted)) - len("\n\n")
        fitted[section] = section if len(section) <= share else section[: max(share - len(_CUT), 0)] + _CUT
        room -= len(fitted[section]) + len("\n\n")
    return "\n\n".join(fitted[section] for section in sections)
