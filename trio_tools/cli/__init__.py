"""`trio-tools`, or `python -m trio_tools`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

__all__ = ["main"]

_COMMANDS = {
    "demo": "show a success, a timeout, a stall and an interrupt, and that nothing is left",
    "run": "run a program in the sandbox, over your own tools",
    "serve": "serve your tools and MCP servers to any MCP client, with a deadline on each call",
    "compare": "run the same hangs under timers and under scopes",
    "journal": "show a journal's sessions and call trees",
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # any text can be shown, whatever the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="trio-tools")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in argv[:1]:  # only the chosen command is imported
            module = importlib.import_module(f".{name}", __name__)
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    args = parser.parse_args(argv or ["--help"])
    try:
        status: int = args.main(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
