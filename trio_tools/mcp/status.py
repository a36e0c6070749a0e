"""What the gateway tells a model of its servers: which have failed, and their instructions."""

from __future__ import annotations

from collections.abc import Sequence

import trio

from ..scopes import open_plain_nursery
from .relay import WAIT_FOR_SERVERS
from .server import McpServer
from .transport import Json

TOOL_NAME = "gateway_status"
MAX_TEXT = 4_000  # characters; Claude Code cuts instructions and descriptions at 4,096
_CUT = f"... (call {TOOL_NAME} for the rest)"


class Status:
    def __init__(self, servers: Sequence[McpServer], *, show_errors: bool) -> None:
        self._servers = servers
        self._show_errors = show_errors
        self.instructions = _fit(self._sections())

    def tools(self) -> list[Json]:
        """A tool, while there is something to tell. Not every client shows its model the instructions."""
        problems = [self._problem(each) for each in self._servers if not _has_started(each)]
        if not problems and all(
            each in self.instructions for each in self._sections() if each.startswith("#")
        ):
            return []
        purpose = "Try again to start any failed MCP servers, and read each server's whole instructions."
        description = _fit([purpose, *problems])
        return [
            {
                "name": TOOL_NAME,
                "description": description,
                "inputSchema": {"type": "object", "properties": {}},
            }
        ]

    async def retry(self) -> str:
        with trio.move_on_after(WAIT_FOR_SERVERS):
            async with open_plain_nursery() as nursery:
                for server in self._servers:
                    nursery.start_soon(server.connect)
        ready = ", ".join(each.name for each in self._servers if each.state == "ready")
        return "\n\n".join([f"Ready: {ready or 'none'}.", *self._sections()])

    def _sections(self) -> list[str]:
        problems = [self._problem(each) for each in self._servers if each.state != "ready"]
        advised = [each for each in self._servers if each.instructions]
        return problems + [f"# The tools of {each.name}\n\n{each.instructions}" for each in advised]

    def _problem(self, server: McpServer) -> str:
        # A server with no supervisor is misconfigured, and that error quotes no value.
        failure = server._latest.explain(show_errors=self._show_errors) if server._latest else server.error
        return f"Unavailable: {failure or f'MCP server {server.name!r} is still starting.'}"


def _has_started(server: McpServer) -> bool:
    return server._latest is not None and server._latest.has_started


def _fit(sections: list[str]) -> str:
    """Join them. Each has an equal share of the room, and the long ones get what the short ones leave."""
    room = MAX_TEXT
    fitted: dict[str, str] = {}
    for section in sorted(sections, key=len):
        share = room // (len(sections) - len(fitted)) - len("\n\n")
        fitted[section] = section if len(section) <= share else section[: max(share - len(_CUT), 0)] + _CUT
        room -= len(fitted[section]) + len("\n\n")
    return "\n\n".join(fitted[section] for section in sections)
