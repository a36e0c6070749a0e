"""`serve --check`: start what the gateway would, log in, and report."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from textwrap import indent
from typing import TextIO

from ..runtime import open_runtime
from ..scopes import open_plain_nursery
from ..tools import ToolSource
from .downstream import Downstream
from .gateway import behind_gateway
from .listing import by_alias
from .server import McpServer
from .transport import Outbox


async def check(tools: Iterable[ToolSource], report: TextIO) -> bool:
    """Whether every server is ready."""
    async with open_plain_nursery() as nursery:
        nobody = Downstream({}, Outbox(), nursery)
        sources = behind_gateway(tools, nobody, math.inf)
        servers = [each for each in sources if isinstance(each, McpServer)]
        # Failures are in the report.
        logging.getLogger("trio_tools.mcp").addFilter(
            lambda record: all(record.getMessage() != each.error for each in servers)
        )
        async with open_runtime(sources) as runtime, runtime.open_session() as session:
            for server in servers:
                await _log_in(server, report)
            for server in servers:
                names = [each.name for each in server._latest.tools] if server._latest else []
                print(f"{server.name}: {server.state}", file=report)
                print(indent(server.error or ", ".join(names) or "no tools", "  "), file=report)
            print(f"The client gets: {', '.join(by_alias(session.tools)) or 'no tools'}", file=report)
            return all(each.state == "ready" for each in servers)


async def _log_in(server: McpServer, report: TextIO) -> None:
    if server._login and server._login.refusal:
        print(f"{server.name}: logging in", file=report)
        try:
            await server._login.log_in()
        except PermissionError as error:
            print(f"  The login failed: {error}", file=report)
        else:
            if not await server.connect():  # that may have joined a retry from before the login
                await server.connect()
