"""A call through our gateway and through FastMCP's proxy; and our memory when the client stops reading."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import trio
from mcp import Client, StdioServerParameters

from tests.benchmarks.figures import Figure
from tests.benchmarks.mcp_calls import CALLS, PACES, race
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
        result["content"][0]["text"] += " " * request["params"]["arguments"].get("padding", 0)
    if "id" in request:
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
SERVERS = {"a bare server": ["-c", BARE_SERVER], "an SDK server": [SDK_SERVER, "stdio"]}
ROUNDS = 9


def connect(*arguments):
    # FastMCP speaks its client's protocol version to the server, and the bare one knows only the older.
    return Client(StdioServerParameters(command=sys.executable, args=list(arguments)), mode="legacy")


async def add(client, name, n):
    assert (await client.call_tool(name, {"a": n, "b": 1})).structured_content == {"result": n + 1}


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


async def compare(server, settings):
    async with (
        connect("-m", "trio_tools", "serve", "--mcp", settings) as gateway,
        connect("-c", PROXY, *SERVERS[server]) as proxy,
        connect(*SERVERS[server]) as direct,
    ):
        entrants = partial(add, gateway, "s_add"), partial(add, proxy, "add"), partial(add, direct, "add")
        for entrant in entrants:
            await entrant(0)
        children = psutil.Process().children()
        processes = [each for word in ("serve", PROXY) for each in children if word in each.cmdline()]
        figures = []
        for pace, work in PACES.items():
            name = f"Gateway call to {server}, {pace}"
            before = [cpu_seconds(each) for each in processes]
            ours, theirs, floor = await race([partial(work, each) for each in entrants], CALLS, ROUNDS)
            figures.append(Figure(name, ours, "ms", "FastMCP's proxy", theirs))
            figures.append(Figure(f"{name}: with no gateway", floor, "ms", "FastMCP's proxy", theirs))
            ours, theirs = (
                (cpu_seconds(each) - start) * 1000 / (CALLS * ROUNDS)
                for each, start in zip(processes, before, strict=True)
            )
            figures.append(Figure(f"{name}: its own CPU", ours, "ms", "FastMCP's proxy", theirs))
        return figures


def growth_with_unread_replies(settings, count):
    """Megabytes, once the gateway has come to rest. Each reply has 40 KB."""

    def send(id, method, **params):
        gateway.stdin.write(
            json.dumps({"jsonrpc": "2.0", "id": id, "method": method, "params": params}).encode() + b"\n"
        )
        gateway.stdin.flush()

    def send_calls():
        for id in range(count):
            send(id, "tools/call", name="s_add", arguments={"padding": 40_000})

    command = [sys.executable, "-m", "trio_tools", "serve", "--mcp", settings]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as gateway:
        send(
            0,
            "initialize",
            protocolVersion="2025-11-25",
            capabilities={},
            clientInfo={"name": "", "version": ""},
        )
        gateway.stdout.readline()
        process = psutil.Process(gateway.pid)
        before = process.memory_info().rss
        sender = threading.Thread(target=send_calls)
        sender.start()
        used = None
        while used != (used := cpu_seconds(process)):
            time.sleep(1)
        growth = process.memory_info().rss - before
        assert all(len(gateway.stdout.readline()) > 40_000 for _ in range(count))
        sender.join()
        gateway.stdin.close()
        gateway.wait()
    return growth / 1e6


def measure():
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "servers.json")
        for server, arguments in SERVERS.items():
            settings.write_text(
                json.dumps({"mcpServers": {"s": {"command": sys.executable, "args": arguments}}})
            )
            figures += trio.run(compare, server, str(settings))
            for count in (300, 3000) if server == "a bare server" else ():
                growth = growth_with_unread_replies(settings, count)
                figures.append(Figure(f"Gateway's growth with {count:,} replies unread", growth, "MB"))
    return figures
