"""`python -m trio_tools serve --mcp FILE --tools module:attribute`."""

import argparse
import gc
import logging
import os
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import trio

from .. import Tool
from .loading import UsageError
from .options import add_options, load_options
from .signals import stop_on_signal

_FAILED = 1
_BAD_USAGE = 2
_LONGEST_EXIT = 10.0
_DESCRIPTION_TOKENS = 1_000  # Claude Code cuts a description at 4,096 characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--code-mode", action="store_true", help="offer one tool, `execute`, whose programs call the rest"
    )
    parser.add_argument(
        "--show-errors", action="store_true", help="let the model read exceptions and a dead server's stderr"
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="start each server, log in where needed, print its tools, and exit",
    )
    add_options(parser)


def main(args: argparse.Namespace) -> int:
    logging.basicConfig(format="%(message)s")
    try:
        if not (args.mcp or args.tools or args.code_mode):
            raise UsageError("there is nothing to serve: give --mcp, --tools or --code-mode")
        if args.timeout is not None and not args.code_mode:
            raise UsageError(
                "--timeout is for the programs of --code-mode; for each call, use --tool-timeout"
            )
        # Collecting among the SDK's many classes would take a third of the time to start and exit.
        gc.disable()
        try:
            from ..mcp.check import check
            from ..mcp.gateway import serve
        finally:
            gc.freeze()
            gc.enable()

        stdin, stdout = _take_standard_streams()  # importing the user's tools may print
        tools, timeouts = load_options(args, code_mode=args.code_mode, description_tokens=_DESCRIPTION_TOKENS)
        tools.append(_bounded_exit())
        if args.check:
            with open(stdout, "w", errors="backslashreplace", buffering=1) as report:
                return 0 if trio.run(check, tools, report) else _FAILED
        options = {"timeouts": timeouts, "show_errors": args.show_errors}
        trio.run(_until_signalled, partial(serve, tools, stdin=stdin, stdout=stdout, **options))
    except (UsageError, ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return _BAD_USAGE
    return 0


def _take_standard_streams() -> tuple[int, int]:
    """Move the client's two streams to descriptors that no other code, and no child, will use."""
    taken = os.dup(0), os.dup(1)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return taken


@asynccontextmanager
async def _bounded_exit() -> AsyncIterator[list[Tool]]:
    """A toolset, so as to learn when the runtime closes. Nobody is there to press Ctrl-C if that hangs."""
    try:
        yield []
    finally:
        timer = threading.Timer(_LONGEST_EXIT, os._exit, [_FAILED])
        timer.daemon = True
        timer.start()


async def _until_signalled(serve: Callable[[], Awaitable[None]]) -> None:
    serving = trio.CancelScope()
    async with stop_on_signal(serving.cancel):
        with serving:
            await serve()
