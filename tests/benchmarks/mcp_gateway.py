"""A call from the SDK's client to one server, through our gateway and through FastMCP's proxy."""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import trio
from mcp import Client, StdioServerParameters

from tests.benchmarks.figures import Figure
from tests.benchmarks.mcp_calls import CALLS, all_at_once, one_by_one, race
from tests.mcp.servers import SDK_SERVER

# One connected client serves every call, which is FastMCP's fastest arrangement.
PROXY = """
import asyncio, sys
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

async def main():
    async with Client(StdioTransport(sys.executable, sys.argv[1:])) as backend:
        await create_proxy(backend).run_async(show_banner=False, log_level="ERROR")

asyncio.run(main())
"""


def connect(*arguments):
    return Client(StdioServerParameters(command=sys.executable, args=list(arguments)))


async def add(client, name, n):
    assert (await client.call_tool(name, {"a": n, "b": 1})).structured_content == {"result": n + 1}


async def compare(settings):
    async with (
        connect("-m", "trio_tools", "serve", "--mcp", settings) as gateway,
        connect("-c", PROXY, SDK_SERVER, "stdio") as proxy,
    ):
        figures = []
        for name, work in {"one at a time": one_by_one, f"{CALLS} at once": all_at_once}.items():
            ours, theirs = await race(
                partial(work, partial(add, gateway, "s_add")),
                partial(work, partial(add, proxy, "add")),
                CALLS,
            )
            figures.append(
                Figure(
                    f"Call through the gateway, {name}", ours, "ms", "FastMCP's proxy", theirs, at_most=0.5
                )
            )
        return figures


def measure():
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "servers.json")
        server = {"command": sys.executable, "args": [SDK_SERVER, "stdio"]}
        settings.write_text(json.dumps({"mcpServers": {"s": server}}))
        return trio.run(compare, str(settings))
