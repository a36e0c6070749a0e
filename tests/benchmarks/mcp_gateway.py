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

PROXY = """
import sys
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy

create_proxy(StdioTransport(sys.executable, sys.argv[1:])).run(show_banner=False, log_level="ERROR")
"""
# With no SDK, it leaves the time to the client and the gateway.
BARE_SERVER = """
import json, sys

about = {"name": "bare", "version": "1"}
results = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": about},
    "tools/list": {"tools": [{"name": "add", "inputSchema": {"type": "object"}}]},
}
for request in map(json.loads, sys.stdin):
    result = results.get(request["method"])
    if request["method"] == "tools/call":
        total = sum(request["params"]["arguments"].values())
        result = {"content": [{"type": "text", "text": str(total)}], "structuredContent": {"result": total}}
    if "id" in request:
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
SERVERS = {"a bare server": ["-c", BARE_SERVER], "an SDK server": [SDK_SERVER, "stdio"]}


def connect(*arguments):
    # FastMCP speaks its client's protocol version to the server, and the bare one knows only the older.
    return Client(StdioServerParameters(command=sys.executable, args=list(arguments)), mode="legacy")


async def add(client, name, n):
    assert (await client.call_tool(name, {"a": n, "b": 1})).structured_content == {"result": n + 1}


async def compare(server, settings):
    async with (
        connect("-m", "trio_tools", "serve", "--mcp", settings) as gateway,
        connect("-c", PROXY, *SERVERS[server]) as proxy,
    ):
        entrants = partial(add, gateway, "s_add"), partial(add, proxy, "add")
        figures = []
        for pace, work in {"one at a time": one_by_one, f"{CALLS} at once": all_at_once}.items():
            ours, theirs = await race(*(partial(work, each) for each in entrants), CALLS, rounds=21)
            name = f"Gateway call to {server}, {pace}"
            figures.append(Figure(name, ours, "ms", "FastMCP's proxy", theirs, at_most=0.5))
        return figures


def measure():
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "servers.json")
        for server, arguments in SERVERS.items():
            settings.write_text(
                json.dumps({"mcpServers": {"s": {"command": sys.executable, "args": arguments}}})
            )
            figures += trio.run(compare, server, str(settings))
    return figures
