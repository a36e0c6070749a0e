"""A terminal agent: it asks before each call, shows calls live, and can be steered.

    python notes/examples/terminal_agent.py                    # no key: a script runs what you type
    python notes/examples/terminal_agent.py --anthropic MODEL  # or --openai MODEL, or --chat MODEL

--openai uses the Responses API, and --chat uses Chat Completions, which most other servers speak. The SDKs
read their keys and base URLs from the environment.

While it works, a line that you type reaches the model at its next step, and Esc or Ctrl-C interrupts it.
Commands are confined: they may write only here and in temporary and cache folders. Where that is not
possible, pass --unconfined. Needs a POSIX terminal.
"""

import argparse
import logging
import os
import signal
import sys
import termios
import tty
from contextlib import asynccontextmanager, contextmanager, suppress

import trio
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from trio_tools import AnswerError, Call, Denied, Timeouts, open_runtime
from trio_tools.agent import AnthropicModel, OpenAIChatModel, OpenAIResponsesModel, run_agent
from trio_tools.shell import Shell
from trio_tools.testing import ScriptedModel

STDIN, ESCAPE, BACKSPACE = 0, "\x1b", "\x7f"
LINES_OF_A_FAILURE = 20
console = Console(highlight=False)


def shown(text, style=""):
    """Text from a model or a command, with nothing left in it that a terminal would obey."""
    return Text("".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text), style)


async def read_input():
    # Not a trio FdStream: that would make the terminal non-blocking for our output too.
    await trio.lowlevel.wait_readable(STDIN)
    return os.read(STDIN, 65536).decode(errors="replace")


@contextmanager
def single_keys():
    settings = termios.tcgetattr(STDIN)
    try:
        tty.setcbreak(STDIN)
        yield
    finally:
        termios.tcsetattr(STDIN, termios.TCSAFLUSH, settings)


async def approve(call, ctx):
    """Every call needs a yes, so that a tool that you add is covered too, unless it is let through here."""
    if call.name == "shell_job" and call.arguments.get("input") is None:  # input can run anything
        return
    question = f"{call.name} {call.arguments}"
    if call.name == "shell":
        hidden = {"command", "check"}  # `check` only decides how an exit code is reported
        details = {key: value for key, value in call.arguments.items() if value and key not in hidden}
        question = f"$ {call.arguments['command']}  {details or ''}"
    if not await ctx.ask(question):
        raise Denied("The user said no.")


class Screen:
    """Prints what has finished, above a live view of what has not."""

    def __init__(self, runtime):
        self.runtime = runtime
        self.streaming = ""
        self.running = {}
        self.last_line = {}
        self.questions = {}  # by call; the first is on the screen
        self.typed = ""
        self.typed_for = None
        self.steering = []

    @property
    def question(self):
        return next(iter(self.questions.values()), None)

    def drop_question(self, key):
        was_shown = self.question
        self.questions.pop(key, None)
        if self.question not in (None, was_shown):
            console.print(shown(self.question.content, "yellow"))

    def on_text(self, text):
        self.streaming += text

    def end_text(self, *ignored):
        if self.streaming:
            console.print(shown(self.streaming))
        self.streaming = ""

    def on_event(self, event):
        if event.kind == "started":
            self.running[event.key] = event
        elif event.kind == "asked":
            self.questions[event.key] = event.question
            if event.question is self.question:
                console.print(shown(self.question.content, "yellow"))
        elif event.kind == "output" and event.text.strip():
            self.last_line[event.key] = event.text.strip().splitlines()[-1]
        elif event.kind == "finished":
            self.running.pop(event.key, None)
            self.last_line.pop(event.key, None)
            result = event.result
            console.print(shown(f"{result.name}: {result.status}", "green" if result.ok else "red"))
            if result.started and not result.ok:
                lines = result.text.splitlines()
                console.print(shown("\n".join(lines[-LINES_OF_A_FAILURE:]), "dim"))
            self.drop_question(event.key)

    def view(self):
        lines = [shown(self.streaming[-1000:])] if self.streaming else []
        for key, event in self.running.items():
            seconds = trio.current_time() - event.time
            lines.append(shown(f"{event.name} {seconds:.0f}s | {self.last_line.get(key, '')[:200]}", "cyan"))
        hint = "Run it? [y/n, then Enter]" if self.question else "Type to steer, or Esc to interrupt:"
        return Group(*lines, shown(f"{hint} {self.typed}", "bold"))

    async def draw(self):
        with Live(console=console, auto_refresh=False, transient=True) as live:
            while True:
                live.update(self.view(), refresh=True)
                await trio.sleep(0.1)

    async def steer(self, step):
        while self.steering:
            step.add(self.steering.pop(0))

    async def read_keys(self, session):
        while keys := await read_input():
            if keys == ESCAPE:
                session.interrupt()
            elif not keys.startswith(ESCAPE):  # as an arrow key does
                await self.take_keys(keys)
        session.interrupt()  # the terminal has gone

    async def take_keys(self, keys):
        if not self.typed:
            self.typed_for = self.question
        for key in keys:
            self.typed = self.typed[:-1] if key == BACKSPACE else self.typed + key
        if keys.endswith("\n"):  # pasted lines stay one message
            line, self.typed = self.typed.strip(), ""
            if line:
                await self.take_line(line)

    async def take_line(self, line):
        """Only a whole "y" or "yes", begun after the question appeared, approves. Other words also steer."""
        is_answer = self.question is not None and self.question is self.typed_for
        if not (is_answer and line.lower() in ("y", "yes", "n", "no")):
            console.print(shown(f"You: {line}", "blue"))
            self.steering.append(line)
        if is_answer:
            key, question = next(iter(self.questions.items()))
            self.drop_question(key)
            with suppress(AnswerError):  # it has just expired
                await self.runtime.answer(question.id, line.lower() in ("y", "yes"))


async def interrupt_on_ctrl_c(signals, session):
    async for _ in signals:
        session.interrupt()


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
                between_steps=screen.steer,
                on_text=screen.on_text,
                on_reply=screen.end_text,
                on_retry=screen.end_text,
            )
            nursery.cancel_scope.cancel()
    screen.end_text()
    if not result.ok:
        console.print(shown(f"{result.error} {result.exception or ''}", "red"))
        screen.steering.clear()
    screen.typed = ""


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
    elif options.openai or options.chat:
        from openai import AsyncOpenAI

        async with AsyncOpenAI() as client:
            adapter = OpenAIChatModel if options.chat else OpenAIResponsesModel
            yield adapter(client, options.chat or options.openai)
    else:
        console.print("No model was chosen, so a script will run what you type as a command.")
        yield ScriptedModel(run_what_was_typed)


async def converse(session, model, screen):
    console.print("Ctrl-D to leave.\n> ", end="")
    while line := await read_input():
        if prompt := line.strip():
            await take_turn(session, model, screen, prompt)
        while screen.steering:  # typed during the last reply, after which there was no step
            await take_turn(session, model, screen, screen.steering.pop(0))
        console.print("> ", end="")


async def main(options):
    tools = [Shell(confine=not options.unconfined)]
    async with open_model(options) as model, open_runtime(tools, timeouts=Timeouts(tool=120)) as runtime:
        screen = Screen(runtime)
        async with runtime.open_session(before=approve, on_event=screen.on_event) as session:
            with trio.open_signal_receiver(signal.SIGINT) as signals:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(interrupt_on_ctrl_c, signals, session)
                    await converse(session, model, screen)
                    nursery.cancel_scope.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    provider = parser.add_mutually_exclusive_group()
    provider.add_argument("--anthropic", metavar="MODEL")
    provider.add_argument("--openai", metavar="MODEL")
    provider.add_argument("--chat", metavar="MODEL")
    parser.add_argument("--unconfined", action="store_true")
    arguments = parser.parse_args()
    if not os.isatty(STDIN):
        sys.exit("This example needs a terminal, to ask before it runs a command.")
    logging.getLogger("trio_tools.agent").addHandler(logging.NullHandler())  # the screen shows its errors
    trio.run(main, arguments)
