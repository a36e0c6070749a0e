import json
import os
import signal
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
import trio

from tests.agent.provider import Say, open_model
from tests.support.processes import CAN_CONFINE
from trio_tools.agent import openai_chat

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
async def open_terminal_agent(folder, *flags, **variables):
    ours, theirs = os.openpty()
    command = [
        sys.executable,
        EXAMPLES / "terminal_agent.py",
        *flags,
        *([] if CAN_CONFINE else ["--unconfined"]),
    ]
    env = {**os.environ, **variables, "TERM": "xterm", "PYTHONPATH": str(EXAMPLES.parents[1])}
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
@pytest.mark.slow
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


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX terminal")
@pytest.mark.slow
async def test_a_chat_model_two_questions_a_failure_and_ctrl_c(tmp_path):
    commands = "echo $((6 * 7)) apples; exit 3", "echo working; sleep 100"
    calls = [(f"c{n}", "shell", json.dumps({"command": each})) for n, each in enumerate(commands)]
    script = Say(calls=[calls[0], calls[0]]), Say(calls=calls[1:]), Say("Still here.")
    async with open_model(openai_chat, *script) as (model, _):
        variables = {"OPENAI_BASE_URL": str(model.client.base_url), "OPENAI_API_KEY": "test", "NO_PROXY": "*"}
        async with open_terminal_agent(tmp_path, "--chat", "m", **variables) as terminal:
            await terminal.ask("Go.", "n\n")
            await terminal.expect("$ echo $((6")
            await terminal.type("y\n")
            await terminal.expect("42 apples")
            await terminal.expect("$ echo working")
            await terminal.type("y\n")
            await terminal.expect("| working")
            os.kill(terminal.pid, signal.SIGINT)
            await terminal.expect("shell: interrupted")
            await terminal.expect("> ")
            await terminal.type("Hello?\n")
            await terminal.expect("Still here.")
            await terminal.expect("> ")
            await terminal.type("\x04")


@pytest.mark.skipif(not CAN_CONFINE, reason="needs Landlock")
@pytest.mark.slow
async def test_the_terminal_agents_shell_is_confined(tmp_path):
    async with open_terminal_agent(tmp_path) as terminal:
        await terminal.ask(f"wc -c /proc/{terminal.pid}/environ", "y\n")
        await terminal.expect("Permission denied")
        await terminal.expect("> ")
        await terminal.type("\x04")
