"""A terminal agent: it asks before each shell command, shows calls live, and stops on Esc.

    python notes/examples/terminal_agent.py                    # no key: a script runs what you type
    python notes/examples/terminal_agent.py --anthropic MODEL  # or --openai MODEL

The SDKs read their keys and base URLs from the environment. Needs a POSIX terminal.
"""

import argparse
import logging
import os
import sys
import termios
import tty
from contextlib import asynccontextmanager, contextmanager

import trio
from exceptiongroup import catch
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from trio_tools import Call, Denied, Timeouts, open_runtime
from trio_tools.agent import AnthropicModel, OpenAIResponsesModel, run_agent
from trio_tools.shell import Shell
from trio_tools.testing import ScriptedModel

STDIN, ESCAPE = 0, b"\x1b"
console = Console(highlight=False)


def shown(text, style=""):
    """Text from a model or a command, with nothing left in it that a terminal would obey."""
    return Text("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text), style)


async def read_input():
    # Not a trio FdStream: that would make the terminal non-blocking for our output too.
    await trio.lowlevel.wait_readable(STDIN)
    return os.read(STDIN, 65536)


@contextmanager
def single_keys():
    settings = termios.tcgetattr(STDIN)
    try:
        tty.setcbreak(STDIN)
        yield
    finally:
        termios.tcsetattr(STDIN, termios.TCSAFLUSH, settings)


class Screen:
    """Prints what has finished, above a live view of what has not."""

    def __init__(self):
        self.streaming = ""
        self.running = {}
        self.last_line = {}
        self.asking = trio.StrictFIFOLock()
        self.answers, self.next_answer = trio.open_memory_channel(0)

    def on_text(self, text):
        self.streaming += text

    def end_text(self, *ignored):
        if self.streaming:
            console.print(shown(self.streaming))
        self.streaming = ""

    def on_event(self, event):
        if event.kind == "started":
            self.running[event.key] = event
        elif event.kind == "output" and event.text.strip():
            self.last_line[event.key] = event.text.strip().splitlines()[-1]
        elif event.kind == "finished":
            self.running.pop(event.key, None)
            self.last_line.pop(event.key, None)
            result = event.result
            console.print(shown(f"{result.name}: {result.status}", "green" if result.ok else "red"))

    def view(self):
        lines = [shown(self.streaming[-1000:])] if self.streaming else []
        for key, event in self.running.items():
            seconds = trio.current_time() - event.time
            lines.append(shown(f"{event.name} {seconds:.0f}s | {self.last_line.get(key, '')[:200]}", "cyan"))
        return Group(*lines, Text("Run it? [y/n]" if self.asking.locked() else "Esc to interrupt", "bold"))

    async def draw(self):
        with Live(console=console, auto_refresh=False, transient=True) as live:
            while True:
                live.update(self.view(), refresh=True)
                await trio.sleep(0.1)

    async def approve(self, call, ctx):
        if call.name != "shell":
            return
        with ctx.paused():  # a person's thinking time is not the command's
            async with self.asking:
                background = "  (in the background)" if call.arguments.get("background") else ""
                console.print(shown(f"$ {call.arguments['command']}{background}", "yellow"))
                if await self.next_answer.receive() != b"y":
                    raise Denied("The user said no.")

    async def read_keys(self, session):
        while key := (await read_input()).lower():
            if key == ESCAPE:  # alone: an arrow key starts with it too
                session.interrupt()
            elif key in (b"y", b"n") and self.answers.statistics().tasks_waiting_receive:
                self.answers.send_nowait(key)
        session.interrupt()  # the terminal has gone


async def take_turn(session, model, screen, prompt):
    with single_keys():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(screen.draw)
            nursery.start_soon(screen.read_keys, session)
            result = await run_agent(
                session,
                model,
                prompt,
                system="You work in the user's terminal. Be brief.",
                on_text=screen.on_text,
                on_reply=screen.end_text,
                on_retry=screen.end_text,
            )
            nursery.cancel_scope.cancel()
    screen.end_text()
    if not result.ok:
        console.print(shown(f"{result.error} {result.exception or ''}", "red"))


def run_what_was_typed(request):
    last = request.messages[-1]
    if last["role"] == "tool":
        return f"It said: {last['content']}"
    return ["I will run that.", Call("call", "shell", {"command": last["content"]})]


@asynccontextmanager
async def open_model(options):
    if options.anthropic:
        from anthropic import AsyncAnthropic

        async with AsyncAnthropic() as client:
            yield AnthropicModel(client, options.anthropic)
    elif options.openai:
        from openai import AsyncOpenAI

        async with AsyncOpenAI() as client:
            yield OpenAIResponsesModel(client, options.openai)
    else:
        console.print("No model was chosen, so a script will run what you type as a command.")
        yield ScriptedModel(run_what_was_typed)


async def main(options):
    screen = Screen()
    async with (
        open_model(options) as model,
        open_runtime([Shell()], timeouts=Timeouts(tool=120)) as runtime,
        runtime.open_session(before=screen.approve, on_event=screen.on_event) as session,
    ):
        console.print("Ctrl-D to leave.\n> ", end="")
        while line := await read_input():
            if prompt := line.decode(errors="replace").strip():
                await take_turn(session, model, screen, prompt)
            console.print("> ", end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    provider = parser.add_mutually_exclusive_group()
    provider.add_argument("--anthropic", metavar="MODEL")
    provider.add_argument("--openai", metavar="MODEL")
    arguments = parser.parse_args()
    if not os.isatty(STDIN):
        sys.exit("This example needs a terminal, to ask before it runs a command.")
    logging.getLogger("trio_tools.agent").addHandler(logging.NullHandler())  # the screen shows its errors
    with catch({KeyboardInterrupt: lambda group: sys.exit(130)}):
        trio.run(main, arguments)
