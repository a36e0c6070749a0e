"""`python -m trio_tools run PROGRAM.py --tools module:attribute`."""

import argparse
import dataclasses
import logging
import signal
import sys
from contextlib import AsyncExitStack, redirect_stdout
from typing import Any

import trio

from .. import CodeMode, Context, Event, Result, Session, Status, Timeouts, open_runtime
from ..scopes import open_plain_nursery
from ..tools import ToolSource
from .loading import UsageError, load_mcp_servers, load_tools, read_program
from .printing import Printer

_EXIT_CODES = {Status.OK: 0, Status.INTERRUPTED: 130}
_FAILED, _BAD_USAGE = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM.py", help="the program, or - for standard input")
    parser.add_argument(
        "--tools",
        action="append",
        default=[],
        metavar="MODULE:ATTRIBUTE",
        help="a tool, function or toolset, or a list of them; a module or file alone gives its @tools",
    )
    parser.add_argument("--mcp", action="append", default=[], metavar="FILE", help="an mcpServers JSON file")
    parser.add_argument("--json", action="store_true", help="print the whole result as one JSON object")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for the whole program")
    parser.add_argument("--tool-timeout", type=float, metavar="SECONDS", help="for each call (default 600)")
    parser.add_argument(
        "--compute-time", type=float, default=30, metavar="SECONDS", help="for its own computing (default 30)"
    )
    parser.add_argument(
        "--engine", choices=["cpython", "monty"], default="cpython", help="monty runs off Linux"
    )


def main(args: argparse.Namespace) -> int:
    logging.basicConfig(format="%(message)s")
    printer = Printer(sys.stdout, as_json=args.json)
    try:
        with redirect_stdout(sys.stderr):  # what the user's tools print must not mix with the result
            source = read_program(args.program)
            tools = [each for spec in args.tools for each in load_tools(spec)]
            tools += [each for path in args.mcp for each in load_mcp_servers(path)]
            result = trio.run(_run, source, tools, args, printer)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return _BAD_USAGE
    return _EXIT_CODES.get(result.status, _FAILED)


async def _run(source: str, tools: list[ToolSource], args: argparse.Namespace, printer: Printer) -> Result:
    def stream(event: Event) -> None:
        if event.kind == "output" and event.parent_id is None and not printer.write(event.text or ""):
            session.interrupt()

    live: dict[str, Any] = {} if args.json else {"on_event": stream, "after": _without_streamed_output}
    async with AsyncExitStack() as exits:
        try:
            code_mode = CodeMode(timeout=args.timeout, compute_time=args.compute_time, engine=args.engine)
            timeouts = Timeouts(tool=args.tool_timeout)
            runtime = await exits.enter_async_context(
                open_runtime([*tools, code_mode], timeouts=timeouts, show_errors=True, **live)
            )
        except Exception as error:
            raise UsageError(f"cannot start: {type(error).__name__}: {error}") from error
        session = await runtime.start_session()
        result = await _execute(session, source)
        printer.show(result)  # now, because closing waits for any tool that lingers
        return result


async def _without_streamed_output(result: Result, ctx: Context) -> Result | None:
    return dataclasses.replace(result, output="") if ctx.parent_id is None else None


async def _execute(session: Session, source: str) -> Result:
    async with open_plain_nursery() as nursery:
        await nursery.start(_interrupt_on_ctrl_c, session)
        result = await session.call("execute", {"code": source})
        nursery.cancel_scope.cancel()
    return result


async def _interrupt_on_ctrl_c(session: Session, task_status: trio.TaskStatus[None]) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        task_status.started()
        async for _ in signals:
            session.interrupt()
