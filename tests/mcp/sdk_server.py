"""A well-behaved server on the official SDK: `sdk_server.py stdio`, or `sdk_server.py http FD`.

Over HTTP it serves the listening socket FD: /mcp, /sse, and /old/mcp, which refuses the
2026-07-28 protocol as an older server would. All three want a bearer token.
"""

import os
import socket
import sys

import anyio
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ElicitRequest, InputRequiredResult, ListRootsRequest, ToolAnnotations
from pydantic import BaseModel

server = MCPServer("sample", log_level="CRITICAL")
waits = {}


class Point(BaseModel):
    x: int
    y: int


@server.tool(title="Addition", annotations=ToolAnnotations(read_only_hint=True))
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
async def diagonal(length: int) -> list[Point]:
    return [Point(x=n, y=n) for n in range(length)]


@server.tool()
async def origin() -> Point:
    return Point(x=0, y=0)


@server.tool()
async def picture(size: int, ctx: Context) -> Image:
    await ctx.report_progress(0)  # so that the reply comes as an event stream
    return Image(data=b"\x89" * size, format="png")


@server.tool()
async def refuse() -> str:
    raise ToolError("no such city")


@server.tool()
async def count(to: int, ctx: Context) -> str:
    for step in range(1, to + 1):
        await ctx.report_progress(step, to)
    return "counted"


@server.tool()
async def wait(key: str, ctx: Context) -> str:
    waits[key] = "waiting"
    try:
        await ctx.report_progress(0)
        await anyio.sleep_forever()
    finally:
        waits[key] = "cancelled"


@server.tool()
async def state_of(key: str) -> str:
    return waits.get(key, "unknown")


@server.tool()
async def learn(name: str, ctx: Context) -> str:
    server.add_tool(add, name=name)
    await ctx.notify_tools_changed()
    await ctx.session.send_tool_list_changed()
    return "learnt"


@server.tool()
async def die() -> str:
    os._exit(3)


@server.tool()
async def book(ctx: Context) -> str | InputRequiredResult:
    """Needs input in the style of protocol 2026-07-28."""
    if ctx.request_state is None:
        form = {"message": "Which seat?", "requestedSchema": {"type": "object", "properties": {}}}
        return InputRequiredResult(input_requests={"seat": ElicitRequest(params=form)}, request_state="asked")
    return ctx.input_responses["seat"].model_dump_json(exclude_none=True)


@server.tool()
async def first_root(ctx: Context) -> str | InputRequiredResult:
    if ctx.input_responses is None:
        return InputRequiredResult(input_requests={"roots": ListRootsRequest()})
    return str(ctx.input_responses["roots"].roots[0].uri)


@server.resource("note://today")
async def note() -> str:
    return "rain"


@server.tool()
async def touch(ctx: Context) -> str:
    await ctx.notify_resource_updated("note://today")
    return "touched"


def serve_http(listener):
    import uvicorn
    from starlette.requests import Request
    from starlette.responses import JSONResponse, Response

    streamable, sse = server.streamable_http_app(), server.sse_app()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        path = scope.get("path", "/mcp")
        if os.path.exists(headers.get(b"x-forgets-at", b"")):  # noqa: ASYNC240
            await Response(status_code=404)(scope, receive, send)
        elif b"x-forgets-at" in headers:  # it needs no token, and forgets its sessions once that file exists
            await sse(scope, receive, send)
        elif scope["type"] == "http" and headers.get(b"authorization") != b"Bearer sesame":
            await Response(status_code=401)(scope, receive, send)
        elif headers.get(b"mcp-session-id") == b"forgotten-by-express":
            await Response("Bad Request: No valid session ID provided", 400)(scope, receive, send)
        elif (session := headers.get(b"mcp-session-id", b"").decode()).startswith("answer "):
            _, status, message = session.split(" ", 2)
            error = {"code": -32603, "message": message}
            answer = {
                "jsonrpc": "2.0",
                "id": (await Request(scope, receive).json()).get("id"),
                "error": error,
            }
            await JSONResponse(answer, int(status))(scope, receive, send)
        elif path == "/old/mcp" and headers.get(b"mcp-method") == b"server/discover":
            await Response(status_code=400)(scope, receive, send)
        elif path.endswith("/mcp"):
            await streamable({**scope, "path": "/mcp"}, receive, send)
        else:
            await sse(scope, receive, send)

    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run(sockets=[listener])


if sys.argv[1] == "http":
    serve_http(socket.socket(fileno=int(sys.argv[2])))
else:
    server.run()
