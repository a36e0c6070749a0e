"""`python -m trio_tools serve --mcp FILE --tools module:attribute`."""

import argparse
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

import trio

from .. import Tool
from ..scopes import open_plain_nursery
from .loading import UsageError
from .options import add_options, load_options

_FAILED, _BAD_USAGE = 1, 2
_LONGEST_EXIT = 10.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--code-mode", action="store_true", help="offer one tool, `execute`, whose programs call the rest"
    )
    parser.add_argument(
        "--show-errors", action="store_true", help="let the model read exceptions and a dead server's stderr"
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
            from ..mcp.gateway import serve, take_standard_streams
        finally:
            gc.freeze()
            gc.enable()

        take_standard_streams()  # importing the user's tools may print, or start something that does
        tools, timeouts = load_options(args, code_mode=args.code_mode)
        tools.append(_bounded_exit())
        trio.run(_until_signalled, partial(serve, tools, timeouts=timeouts, show_errors=args.show_errors))
    except (UsageError, ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return _BAD_USAGE
    return 0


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
    async def stop_at_signal() -> None:
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            await anext(signals)
        nursery.cancel_scope.cancel()

    async with open_plain_nursery() as nursery:
        nursery.start_soon(stop_at_signal)
        await serve()
        nursery.cancel_scope.cancel()
