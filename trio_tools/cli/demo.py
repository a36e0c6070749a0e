"""`python -m trio_tools demo`: each way that a call can end, for real."""

import argparse
import sys
import textwrap
from typing import Literal

import trio
from rich.console import Console
from rich.text import Text

from .. import Call, CodeMode, Context, Event, Result, Session, Shell, open_runtime, tool
from ..testing import assert_no_leaks
from ..tools import ToolSource

_COLORS = {"ok": "green", "timeout": "yellow", "stalled": "magenta", "interrupted": "cyan"}
_SUM_PRICES = """\
import asyncio
sum(await asyncio.gather(tools.price("tea"), tools.price("cake")))"""
_AWAIT_NOTHING = """\
import asyncio
print("tea costs", await tools.price(item="tea"))
await asyncio.Event().wait()"""
_STUBBORN_COMMAND = "(trap '' TERM; sleep 600) & echo building; wait"


@tool
async def price(item: str) -> int:
    """Look up a price."""
    await trio.sleep(0.2)
    return len(item)


@tool(timeout=1)
async def fetch(ctx: Context) -> str:
    """Wait for a server that never answers."""
    ctx.write("connected, waiting for a reply\n")
    await trio.sleep_forever()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "cpython" if sys.platform == "linux" else "monty"
    parser.add_argument("--engine", choices=["cpython", "monty"], default=default)


def main(args: argparse.Namespace) -> int:
    console = Console(highlight=False)
    try:
        statuses = trio.run(_Demo(console).play, args.engine)
    except (AssertionError, RuntimeError, ImportError) as error:
        console.print(Text(f"\nerror: {error}", "red"))
        return 1
    console.print("\n[bold green]Nothing is left:[/] no task, thread, process or descriptor.")
    return 0 if statuses == list(_COLORS) else 1


class _Demo:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._start = 0.0

    async def play(self, engine: Literal["cpython", "monty"]) -> list[str]:
        shell = Shell(confine=False)  # Its one command is ours, and not every kernel can confine.
        tools: list[ToolSource] = [price, fetch, shell, CodeMode(engine=engine)]
        async with (
            assert_no_leaks(),
            open_runtime(tools, on_event=self._show_event) as runtime,
            runtime.open_session() as session,
        ):
            self._announce("1. A program calls two tools at once", _SUM_PRICES)
            success = self._show(await session.call("execute", {"code": _SUM_PRICES}))
            self._announce("2. A tool hangs, with a timeout of 1 s", "await trio.sleep_forever()")
            timeout = self._show(await session.call("fetch"))
            self._announce("3. A program awaits what nothing can settle", _AWAIT_NOTHING)
            stall = self._show(await session.call("execute", {"code": _AWAIT_NOTHING}))
            self._announce("4. The user interrupts a command whose child ignores TERM", _STUBBORN_COMMAND)
            interrupt = self._show(await self._interrupted_command(session))
        return [result.status for result in (success, timeout, stall, interrupt)]

    async def _interrupted_command(self, session: Session) -> Result:
        async with session.turn() as turn:
            turn.start(Call("build", "shell", {"command": _STUBBORN_COMMAND}))
            await trio.sleep(0.7)
            self._line("session.interrupt()", "bold")
            session.interrupt()
            await turn.wait()
        return turn.results[0]

    def _announce(self, title: str, code: str) -> None:
        self._console.print(Text(f"\n{title}", "bold"))
        self._console.print(Text(textwrap.indent(code, "   "), "blue"))
        self._start = trio.current_time()

    def _show_event(self, event: Event) -> None:
        name = event.name if event.parent_id is None else f"  {event.name}"
        if event.kind == "started":
            self._line(f"{name} started")
        elif event.kind == "output" and event.text and event.text.strip():
            self._line(f"{name} wrote {event.text.strip()!r}")
        elif event.result is not None:
            self._line(f"{name} {event.result.status}", _COLORS.get(event.result.status, "red"))

    def _line(self, text: str, style: str = "") -> None:
        self._console.print(
            Text.assemble((f"   {trio.current_time() - self._start:4.2f} s  ", "dim"), (text, style))
        )

    def _show(self, result: Result) -> Result:
        self._console.print(Text("   The model reads:", "dim"))
        for line in filter(None, result.text.splitlines()):
            for part in textwrap.wrap(line, self._console.width - 5):
                self._console.print(Text.assemble(("   | ", "dim"), part))
        return result
