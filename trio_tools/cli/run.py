"""`python -m trio_tools run PROGRAM.py --tools module:attribute`."""

import argparse
import base64
import dataclasses
import json
import logging
import signal
import sys
from contextlib import AsyncExitStack, redirect_stdout
from typing import Any, TextIO

import pydantic_core
import trio

from .. import CodeMode, Context, Event, Result, Session, Status, Timeouts, open_runtime
from ..results import render_value
from ..scopes import open_plain_nursery
from ..tools import ToolSource
from .loading import UsageError, load_mcp_servers, load_tools, read_program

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
    stdout = sys.stdout
    try:
        with redirect_stdout(sys.stderr):  # what the user's tools print must not mix with the result
            source = read_program(args.program)
            tools = [each for spec in args.tools for each in load_tools(spec)]
            tools += [each for path in args.mcp for each in load_mcp_servers(path)]
            result = trio.run(_run, source, tools, args, stdout)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return _BAD_USAGE
    if args.json:
        print(json.dumps(_as_json(result)))
    elif not result.ok:
        print(result.text, file=sys.stderr)
    else:
        if result.value is not None:
            print(render_value(result.value))
        for warning in result.warnings:
            print(f"warning: {warning}", file=sys.stderr)
    return _EXIT_CODES.get(result.status, _FAILED)


async def _run(source: str, tools: list[ToolSource], args: argparse.Namespace, stdout: TextIO) -> Result:
    def stream(event: Event) -> None:
        if event.kind == "output" and event.parent_id is None:
            print(event.text, end="", file=stdout, flush=True)

    live: dict[str, Any] = {} if args.json else {"on_event": stream, "after": _without_streamed_output}
    async with AsyncExitStack() as exits:
        try:
            code_mode = CodeMode(timeout=args.timeout, compute_time=args.compute_time, engine=args.engine)
            timeouts = Timeouts(tool=args.tool_timeout)
            runtime = await exits.enter_async_context(
                open_runtime([*tools, code_mode], timeouts=timeouts, show_errors=True, **live)
            )
        except (TypeError, ValueError, RuntimeError, ImportError) as error:
            raise UsageError(str(error)) from error
        return await _execute(await runtime.start_session(), source)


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


def _as_json(result: Result) -> dict[str, Any]:
    return {
        "id": result.id,
        "name": result.name,
        "status": result.status,
        "ok": result.ok,
        "value": _jsonable(result.value),
        "text": result.text,
        "output": result.output,
        "error": result.error and dataclasses.asdict(result.error),
        "warnings": result.warnings,
        "images": [
            {"media_type": image.media_type, "data": base64.b64encode(image.data).decode()}
            for image in result.images
        ],
        "elapsed": result.elapsed,
        "started": result.started,
        "still_running": result.still_running,
        "metadata": _jsonable(dict(result.metadata)),
        "calls": [_as_json(call) for call in result.calls],
    }


def _jsonable(value: object) -> object:
    try:
        return json.loads(
            pydantic_core.to_json(value, fallback=repr, bytes_mode="base64", inf_nan_mode="strings")
        )
    except ValueError:
        return render_value(value)
