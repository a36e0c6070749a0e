"""Starting the test servers, and seeing what reached them."""

import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import trio

from trio_tools.mcp import McpServer
from trio_tools.scopes import real_time
from trio_tools.testing import assert_no_leaks, open_test_session

UNRULY_SERVER = str(Path(__file__).with_name("unruly_server.py"))
SDK_SERVER = str(Path(__file__).with_name("sdk_server.py"))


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


@asynccontextmanager
async def open_checked_session(*tools, **options):
    async with assert_no_leaks(), open_test_session(*tools, **options) as session:
        yield session


async def until(condition):
    with real_time(), trio.fail_after(60):
        while not condition():  # noqa: ASYNC110 (the change happens in another process)
            await trio.sleep(0.01)


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def names(session):
    return [tool.name for tool in session.tools]
