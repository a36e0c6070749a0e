import json
import os
import runpy
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from trio_tools import open_runtime
from trio_tools.testing import ScriptedModel

EXAMPLES = Path(__file__).parents[2] / "notes" / "examples"


class Terminal:
    def __init__(self, stream):
        self.stream = stream
        self.unseen = b""

    async def type(self, keys):
        await self.stream.send_all(keys.encode())

    async def expect(self, text):
        """Read up to `text`, and return what came before it."""
        with trio.move_on_after(60):
            while text.encode() not in self.unseen:
                self.unseen += await self.stream.receive_some()
        before, found, after = self.unseen.partition(text.encode())
        assert found, self.unseen
        self.unseen = after
        return before

    async def ask(self, command, key):
        await self.expect("> ")
        await self.type(f"{command}\n")
        await self.expect("$ ")
        shown = await self.expect("Run it? [y/n]")
        await self.type(key)
        return shown


@asynccontextmanager
async def open_terminal_agent(folder):
    ours, theirs = os.openpty()
    command = [sys.executable, EXAMPLES / "terminal_agent.py"]
    env = {**os.environ, "TERM": "xterm", "PYTHONPATH": str(EXAMPLES.parents[1])}
    async with trio.lowlevel.FdStream(ours) as stream, trio.open_nursery() as nursery:
        with open(theirs, "wb") as tty:  # noqa: ASYNC230
            options = {"stdin": tty, "stdout": tty, "stderr": tty, "cwd": folder, "env": env}
            await nursery.start(partial(trio.run_process, command, **options))
            yield Terminal(stream)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX terminal")
async def test_terminal_agent(tmp_path):
    async with open_terminal_agent(tmp_path) as terminal:
        await terminal.ask("touch allowed; echo $((6 * 7))", "y")
        await terminal.expect("It said: 42")
        assert rb"\x1b[8m" in await terminal.ask("touch denied # \x1b[8m", "n")
        await terminal.expect("shell: denied")
        await terminal.ask("touch unanswered", "\x1b")
        await terminal.expect("The run was interrupted.")
        await terminal.ask("echo working; sleep 100; touch late", "y")
        await terminal.expect("| working")
        await terminal.type("\x1b")
        await terminal.expect("shell: interrupted")
        await terminal.expect("> ")
        await terminal.type("\x04")
    assert os.listdir(tmp_path) == ["allowed"]


def test_service_demo():
    output = subprocess.check_output([sys.executable, EXAMPLES / "service.py"], text=True, timeout=100)
    assert "'runs ok': 100" in output
    assert "'calls timeout'" in output


async def test_service_keeps_clients_apart():
    service = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "service.py")))
    service.add_to_basket = service.add_to_basket.replace(timeout=0)
    unread = {}

    async def ask(stream, prompt, until):
        await stream.send_all(prompt)
        while True:
            message = json.loads(await service.read_line(stream, unread.setdefault(stream, bytearray())))
            if until.items() <= message.items():
                return message

    async with open_runtime([service.add_to_basket]) as runtime, trio.open_nursery() as nursery:
        (listener,) = await nursery.start(service.serve, runtime, ScriptedModel(service.shop_assistant), 0)
        connect = partial(trio.open_tcp_stream, *listener.socket.getsockname())
        async with await connect() as first, await connect() as second:
            await ask(first, b"unicorn\n", {"state": "started"})
            assert json.loads((await ask(second, b"pear\n", {"ending": "ok"}))["answer"]) == ["pear"]
            await ask(first, b"apple\n", {"ending": "interrupted"})
            assert json.loads((await ask(first, b"", {"ending": "ok"}))["answer"]) == ["apple"]
            await ask(second, b"unicorn\n", {"state": "started"})
        with trio.fail_after(60):
            while runtime.statistics().sessions:  # noqa: ASYNC110
                await trio.sleep(0.01)
        assert not runtime.statistics().running
        nursery.cancel_scope.cancel()
