import json
import os
import re
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from subprocess import PIPE

import httpx2
import pytest
import trio

from tests.support.processes import CAN_CONFINE

EXAMPLES = Path(__file__).parents[2] / "notes" / "examples"


class Terminal:
    def __init__(self, stream, pid):
        self.stream, self.pid = stream, pid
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

    async def ask(self, command, keys):
        await self.expect("> ")
        await self.type(f"{command}\n")
        await self.expect("$ ")
        shown = await self.expect("Run it?")
        await self.type(keys)
        return shown


@asynccontextmanager
async def open_terminal_agent(folder):
    ours, theirs = os.openpty()
    command = [sys.executable, EXAMPLES / "terminal_agent.py", *([] if CAN_CONFINE else ["--unconfined"])]
    env = {**os.environ, "TERM": "xterm", "PYTHONPATH": str(EXAMPLES.parents[1])}
    async with trio.lowlevel.FdStream(ours) as stream, trio.open_nursery() as nursery:
        with open(theirs, "wb") as tty:  # noqa: ASYNC230
            options = {"stdin": tty, "stdout": tty, "stderr": tty, "cwd": folder, "env": env}
            process = await nursery.start(partial(trio.run_process, command, **options))
            yield Terminal(stream, process.pid)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX terminal")
async def test_terminal_agent(tmp_path):
    async with open_terminal_agent(tmp_path) as terminal:
        await terminal.ask("touch allowed; echo $((6 * 7))", "y\n")
        await terminal.expect("It said: 42")
        assert rb"\x1b[8m" in await terminal.ask("touch denied # \x1b[8m", "n\n")
        await terminal.expect("shell: denied")
        await terminal.ask("touch unanswered", "\x1b")
        await terminal.expect("The run was interrupted.")
        await terminal.ask("echo working; sleep 100; touch late", "y\n")
        await terminal.expect("| working")
        await terminal.type("\x1b")
        await terminal.expect("shell: interrupted")
        await terminal.expect("> ")
        await terminal.type("\x04")
    assert os.listdir(tmp_path) == ["allowed"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX terminal")
async def test_only_a_deliberate_answer_approves_and_other_words_steer(tmp_path):
    async with open_terminal_agent(tmp_path) as terminal:
        await terminal.ask("touch first", "")
        for length in range(1, 14):
            await terminal.type("actually stop"[length - 1])
            await terminal.expect("Enter] " + "actually stop"[:length])
        await terminal.type("\n")
        await terminal.expect("shell: denied")
        await terminal.expect("$ actually stop")  # the script runs the last thing that it was told
        await terminal.type("y")
        await terminal.expect("Enter] y")
        await terminal.type("\x1b")
        await terminal.expect("shell: interrupted")

        await terminal.ask("echo waiting; until [ -e go ]; do sleep 0.1; done", "yes\n")
        await terminal.expect("| waiting")
        await terminal.type("touch second\n")
        await terminal.expect("You: touch second")
        await terminal.type("y")
        await terminal.expect("interrupt: y")
        (tmp_path / "go").touch()
        await terminal.expect("$ touch second")
        await terminal.type("\n")  # this line was begun before the question
        await terminal.expect("You: y")
        await terminal.type("\x1b")
        await terminal.expect("shell: interrupted")
        await terminal.expect("> ")
        await terminal.type("\x04")
    assert os.listdir(tmp_path) == ["go"]


@pytest.mark.skipif(not CAN_CONFINE, reason="needs Landlock")
async def test_the_terminal_agents_shell_is_confined(tmp_path):
    async with open_terminal_agent(tmp_path) as terminal:
        await terminal.ask(f"wc -c /proc/{terminal.pid}/environ", "y\n")
        await terminal.expect("Permission denied")
        await terminal.expect("> ")
        await terminal.type("\x04")


@asynccontextmanager
async def open_service(folder):
    command = [sys.executable, EXAMPLES / "service.py", "--port", "0"]
    env = {**os.environ, "PYTHONPATH": str(EXAMPLES.parents[1])}
    async with trio.open_nursery() as nursery:
        process = await nursery.start(partial(trio.run_process, command, cwd=folder, env=env, stderr=PIPE))
        log = b""
        while not (url := re.search(rb"(http://127.0.0.1:\d+) ", log)):
            more = await process.stderr.receive_some()
            assert more, log
            log += more
        async with httpx2.AsyncClient(base_url=url[1].decode(), timeout=60, trust_env=False) as client:
            yield client
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def prompting(client, conversation, prompt):
    """Yields a function that reads up to the next event of a kind, and returns its data."""
    async with client.stream("POST", f"/conversations/{conversation}", json={"prompt": prompt}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        lines = response.aiter_lines()

        async def until(kind):
            while await anext(lines) != f"event: {kind}":
                pass
            return json.loads((await anext(lines)).removeprefix("data: "))

        yield until


@pytest.mark.filterwarnings("ignore:Async generator 'http:ResourceWarning")
async def test_service(tmp_path):
    async def decide(approval, approve):
        return (await client.post(f"/approvals/{approval['id']}", json={"approve": approve})).status_code

    async def last_said(conversation):
        with trio.fail_after(60):
            while (response := await client.get(f"/conversations/{conversation}")).status_code == 409:  # noqa: ASYNC110
                await trio.sleep(0.05)
        return response.json()[-1]["content"]

    async with open_service(tmp_path) as client:
        async with prompting(client, "ann", "unicorn") as ann:
            assert await decide(await ann("approval"), True) == 200
            assert await ann("call") == {"name": "order", "status": "started"}
            assert (await client.post("/conversations/ann", json={"prompt": "more"})).status_code == 409
            for approve, answer in [(True, "Ordered one pear."), (False, "The user said no.")]:
                async with prompting(client, "bob", "pear") as bob:
                    approval = await bob("approval")
                    assert approval["arguments"] == {"item": "pear"}
                    assert [await decide(approval, each) for each in ("no", approve, True)] == [422, 200, 404]
                    assert answer in (await bob("ending"))["answer"]
        assert (await last_said("ann")).startswith("[interrupted]")
        async with prompting(client, "ann", "apple") as ann:
            abandoned = await ann("approval")
        assert "never started" in await last_said("ann")
        assert await decide(abandoned, True) == 404
        assert (await client.post("/conversations/ann", json={"prompt": " "})).status_code == 422
