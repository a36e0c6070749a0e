"""Starting the test servers, and seeing what reached them."""

import json
import math
import os
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import trio
from mcp import Client
from mcp.shared.message import SessionMessage
from mcp.types import jsonrpc_message_adapter

from trio_tools.mcp import McpServer, serve
from trio_tools.scopes import open_plain_nursery
from trio_tools.testing import assert_no_leaks, open_test_session

UNRULY_SERVER = str(Path(__file__).with_name("unruly_server.py"))
SDK_SERVER = str(Path(__file__).with_name("sdk_server.py"))
HEADERS = {"Authorization": "Bearer sesame"}
PATHS = {"current": "/mcp", "sessions": "/old/mcp", "sse": "/sse"}
# The SDK stops reading an event stream without closing its iterators, and Trio closes them instead.
over_http = pytest.mark.filterwarnings(r"ignore:Async generator 'http(x|core)2\.:ResourceWarning")


class Unruly:
    def __init__(self, directory):
        self.log = directory / "received.jsonl"

    def arguments(self, mode="plain"):
        return ["-S", UNRULY_SERVER, str(self.log), mode]

    def server(self, mode="plain", *, name="u", **options):
        return McpServer.stdio(name, sys.executable, self.arguments(mode), **options)

    def entries(self):
        complete_lines = self.log.read_text().split("\n")[:-1] if self.log.exists() else []
        return [json.loads(line) for line in complete_lines]

    def received(self, method):
        return [entry for entry in self.entries() if entry.get("method") == method]

    def calls(self):
        return [entry["params"]["name"] for entry in self.received("tools/call")]

    def refuse_to_start(self):
        self.log.with_suffix(".broken").touch()

    def repair(self):
        self.log.with_suffix(".broken").unlink()


class Site:
    """The SDK server on loopback. It owns the port, so that a restarted server has the same address."""

    def __init__(self, listener):
        self.listener = listener
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.start()

    def start(self):
        descriptor = self.listener.fileno()
        command = [sys.executable, SDK_SERVER, "http", str(descriptor)]
        self.process = subprocess.Popen(command, pass_fds=[descriptor])

    def stop(self):
        self.process.kill()
        self.process.wait()

    def server(self, dialect="current", *, name=None, headers=HEADERS, **options):
        url = self.url + PATHS[dialect]
        return McpServer.http(name or dialect, url, headers=headers, sse=dialect == "sse", **options)


@asynccontextmanager
async def open_checked_session(*tools, **options):
    async with assert_no_leaks(), open_test_session(*tools, **options) as session:
        yield session


@asynccontextmanager
async def open_gateway(tools, *, mode, serving=None, **options):
    """The SDK's client, and `serve` in this process. `serving` has the options of `serve`."""

    @asynccontextmanager
    async def streams():
        async def write():
            async for item in written:
                await requests.send_all(
                    item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"
                )

        async def read():
            unread = b""
            async for chunk in replies:
                *lines, unread = (unread + chunk).split(b"\n")
                for line in lines:
                    with suppress(trio.BrokenResourceError):
                        await inbox.send(SessionMessage(jsonrpc_message_adapter.validate_json(line)))

        inbox, incoming = trio.open_memory_channel(math.inf)
        outgoing, written = trio.open_memory_channel(math.inf)
        async with open_plain_nursery() as nursery:
            nursery.start_soon(write)
            nursery.start_soon(read)
            yield incoming, outgoing
            nursery.cancel_scope.cancel()

    async with (
        open_pipes_to_gateway(tools, **serving or {}) as (requests, replies),
        Client(streams(), mode=mode, cache=None, **options) as client,
    ):
        yield client


@asynccontextmanager
async def open_pipes_to_gateway(tools, **options):
    (stdin, requests), (replies, stdout) = os.pipe(), os.pipe()
    try:
        async with (
            trio.lowlevel.FdStream(replies) as replies,
            open_plain_nursery() as nursery,
            trio.lowlevel.FdStream(requests) as requests,
        ):
            nursery.start_soon(partial(serve, tools, stdin=stdin, stdout=stdout, **options))
            yield requests, replies
    finally:
        os.close(stdin)
        os.close(stdout)


def text_of(result):
    return "\n".join(block.text for block in result.content if block.type == "text")


def plain(model):
    return model.model_dump(by_alias=True, mode="json", exclude_unset=True)


async def list_tools(client):
    return {tool.name: tool for tool in (await client.list_tools()).tools}


class Reports(list):
    """A callback that keeps what it is given."""

    def __bool__(self):
        return True

    async def __call__(self, *report):
        self.append(report)


def names(session):
    return [tool.name for tool in session.tools]
