"""`python -m trio_tools run PROGRAM.py --tools module:attribute`."""

import argparse
import dataclasses
import logging
import sys
from contextlib import AsyncExitStack, redirect_stdout, suppress
from typing import Any

import trio

from .. import AnswerError, Context, Event, Result, Session, Status, Timeouts, ToolSource, open_runtime
from .loading import UsageError, read_program
from .options import add_options, load_options
from .printing import Printer
from .signals import INTERRUPTED, stop_on_signal

_EXIT_CODES = {Status.OK: 0, Status.INTERRUPTED: INTERRUPTED}
_FAILED = 1
_BAD_USAGE = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM.py", help="the program, or - for standard input")
    parser.add_argument("--json", action="store_true", help="print the whole result as one JSON object")
    add_options(parser)


def main(args: argparse.Namespace) -> int:
    logging.basicConfig(format="%(message)s")
    printer = Printer(sys.stdout, as_json=args.json)
    try:
        with redirect_stdout(sys.stderr):  # what the user's tools print must not mix with the result
            source = read_program(args.program)
            tools, timeouts = load_options(args, code_mode=True)
            result = trio.run(_run, source, tools, timeouts, printer)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return _BAD_USAGE
    if result.metadata.get("files") and not args.workspace:
        print("warning: its files went with the scratch folder; --workspace keeps them", file=sys.stderr)
    if result.images and not args.json:
        print("warning: its pictures cannot be shown here; --json includes them", file=sys.stderr)
    return _EXIT_CODES.get(result.status, _FAILED)


async def _run(source: str, tools: list[ToolSource], timeouts: Timeouts, printer: Printer) -> Result:
    starting = trio.CancelScope()
    session: Session | None = None

    def stop() -> None:
        if session is None:
            starting.cancel()
        else:
            session.interrupt()

    def stream(event: Event) -> None:
        if event.kind == "output" and event.parent_id is None and not printer.write(event.text or ""):
            stop()

    def decline(event: Event) -> None:
        """Nobody is there to answer, and the call would wait for an hour."""
        if event.question is not None:
            print(f"warning: answering false to {event.name}: {event.question.content}", file=sys.stderr)
            nursery.start_soon(answer_false, event.question.id)

    async def answer_false(id: str) -> None:
        with suppress(AnswerError, trio.ClosedResourceError):  # its call may have ended
            await runtime.answer(id, False)

    live: dict[str, Any] = {} if printer.as_json else {"on_event": stream, "after": _without_streamed_output}
    async with stop_on_signal(stop) as nursery, AsyncExitStack() as exits:
        exits.enter_context(starting)
        try:
            opening = open_runtime(tools, timeouts=timeouts, show_errors=True, **live)
            runtime = await exits.enter_async_context(opening)
        except Exception as error:
            raise UsageError(f"cannot start: {str(error) or type(error).__name__}") from error
        session = await runtime.start_session(on_event=decline)
        result = await session.call("execute", {"code": source})
        printer.show(result)  # now, because closing waits for any tool that lingers
        return result
    raise KeyboardInterrupt


async def _without_streamed_output(result: Result, ctx: Context) -> Result | None:
    return dataclasses.replace(result, output="") if ctx.parent_id is None else None
