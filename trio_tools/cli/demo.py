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
_DEADLOCK = """\
import asyncio
print("tea costs", await tools.price(item="tea"))
async def after(n): await tasks[n]
tasks = [asyncio.create_task(after(1)), asyncio.create_task(after(0))]
await tasks[0]"""
_STUBBORN = "(trap '' TERM; sleep 600) & echo building; wait"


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
    demo = _Demo(console)
    try:
        trio.run(demo.play, args.engine)
    except (AssertionError, RuntimeError) as error:
        console.print(Text(f"\nerror: {error}", "red"))
        return 1
    console.print("\n[bold green]Nothing is left:[/] no task, thread, process or descriptor.")
    return 0 if demo.went_as_planned else 1


class _Demo:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._start = 0.0
        self._missing: dict[str, str] = {}  # for each tool that cannot run here, why
        self.went_as_planned = True

    async def play(self, engine: Literal["cpython", "monty"]) -> None:
        tools = await self._available_tools(engine)
        async with (
            assert_no_leaks(),
            open_runtime(tools, on_event=self._show_event) as runtime,
            runtime.open_session() as session,
        ):
            if self._announce("1. A program calls two tools at once", _SUM_PRICES, "execute"):
                self._show(await session.call("execute", {"code": _SUM_PRICES}), "ok")
            if self._announce(
                "2. A tool hangs, with a timeout of 1 s", "await trio.sleep_forever()", "fetch"
            ):
                self._show(await session.call("fetch"), "timeout")
            if self._announce("3. A program's tasks wait for each other", _DEADLOCK, "execute"):
                self._show(await session.call("execute", {"code": _DEADLOCK}), "stalled")
            if self._announce(
                "4. The user interrupts a command whose child ignores TERM", _STUBBORN, "shell"
            ):
                self._show(await self._interrupted_command(session), "interrupted")

    async def _available_tools(self, engine: Literal["cpython", "monty"]) -> list[ToolSource]:
        tools: list[ToolSource] = [price, fetch]
        if sys.platform == "win32":
            self._missing["shell"] = "the shell needs a POSIX system"
        else:
            tools.append(Shell(confine=False))  # Its one command is ours, and not every kernel can confine.
        try:
            tools.append(CodeMode(engine=engine))
        except (ImportError, RuntimeError) as error:
            self._missing["execute"] = str(error).replace('engine="monty"', "--engine monty")
            return tools
        if engine == "monty":
            self._console.print("Monty's own event loop lasts as long as the process, and is not counted.")
            async with open_runtime([CodeMode(engine=engine)]) as runtime, runtime.open_session() as session:
                await session.call("execute", {"code": ""})
        return tools

    async def _interrupted_command(self, session: Session) -> Result:
        async with session.turn() as turn:
            turn.start(Call("build", "shell", {"command": _STUBBORN}))
            await trio.sleep(0.7)
            self._line("session.interrupt()", "bold")
            session.interrupt()
            await turn.wait()
        return turn.results[0]

    def _announce(self, title: str, code: str, needs: str) -> bool:
        """Whether the scene can run here."""
        self._console.print(Text(f"\n{title}", "bold"))
        if needs in self._missing:
            self._console.print(Text(f"   Skipped: {self._missing[needs]}", "yellow"))
            return False
        self._console.print(Text(textwrap.indent(code, "   "), "blue"))
        self._start = trio.current_time()
        return True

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

    def _show(self, result: Result, planned: str) -> None:
        self.went_as_planned &= result.status == planned
        self._console.print(Text("   The model reads:", "dim"))
        for line in filter(None, result.text.splitlines()):
            for part in textwrap.wrap(line, self._console.width - 5):
                self._console.print(Text.assemble(("   | ", "dim"), part))
