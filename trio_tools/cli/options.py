"""The options that `run` and `serve` share, and what they ask for."""

import argparse
import dataclasses
import os
import sys
from contextlib import suppress
from typing import Any

from .. import CodeMode, Timeouts, ToolSource
from ..processes import landlock
from .loading import UsageError, load_tools


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tools",
        action="append",
        default=[],
        metavar="MODULE:ATTRIBUTE",
        help="a tool, function or toolset, or a list of them; a module or file alone gives its @tools",
    )
    parser.add_argument(
        "--mcp", action="append", default=[], metavar="FILE", help="an mcpServers file, or an opencode.json"
    )
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        type=_pair,
        metavar="ID=VALUE",
        help="for a ${input:ID} in such a file",
    )
    parser.add_argument(
        "--tool-timeout", type=_seconds, metavar="SECONDS", help="for each call (default 600)"
    )
    parser.add_argument(
        "--stall-after",
        type=_seconds,
        metavar="SECONDS",
        help="end a call that is silent for this long; progress resets it",
    )
    parser.add_argument("--timeout", type=_seconds, metavar="SECONDS", help="for a whole program")
    parser.add_argument(
        "--compute-time",
        type=_seconds,
        default=30,
        metavar="SECONDS",
        help="for its own computing (default 30)",
    )
    parser.add_argument(
        "--engine",
        choices=["cpython", "monty"],
        default="cpython" if sys.platform == "linux" else "monty",
        help="by default cpython on Linux, and monty elsewhere",
    )
    parser.add_argument(
        "--package",
        action="append",
        default=[],
        type=_import_name,
        metavar="NAME",
        help="an installed package that programs may import",
    )
    parser.add_argument(
        "--workspace",
        default=False,
        type=_folder,
        metavar="FOLDER",
        help="where programs read and write; by default a scratch folder, if one is needed",
    )
    parser.add_argument(
        "--read-only",
        action="append",
        default=[],
        type=_existing_path,
        metavar="PATH",
        help="a file or folder that programs may read",
    )


def load_options(
    args: argparse.Namespace, *, code_mode: bool, **code_mode_options: Any
) -> tuple[list[ToolSource], Timeouts]:
    """What to open the runtime with."""
    if not code_mode and (flags := _file_flags(args)):
        raise UsageError(f"only the programs of --code-mode can use {flags}")
    tools = [each for spec in args.tools for each in load_tools(spec)]
    timeouts = Timeouts()
    try:
        for path in args.mcp:
            from ..mcp import load_servers, load_timeouts

            tools += load_servers(path, inputs=dict(args.input), timeout=args.tool_timeout)
            if (stated := load_timeouts(path)) != Timeouts():
                timeouts = stated
    except (ImportError, OSError, ValueError) as error:
        raise UsageError(f"--mcp: {error}") from None
    if args.tool_timeout is not None:
        timeouts = dataclasses.replace(timeouts, tool=args.tool_timeout)
    if args.stall_after is not None:
        timeouts = dataclasses.replace(timeouts, stall_after=args.stall_after)
    if code_mode:
        tools.append(_code_mode(args, code_mode_options))
    return tools, timeouts


def _code_mode(args: argparse.Namespace, options: dict[str, Any]) -> CodeMode:
    """Checks first what `CodeMode` would refuse in the words of its own arguments."""
    flags = _file_flags(args)
    if args.engine == "cpython" and sys.platform != "linux":
        raise UsageError("--engine cpython needs Linux; use --engine monty")
    if flags and args.engine == "monty":
        raise UsageError(f"--engine monty has no packages or files, so it cannot take {flags}")
    if flags and (reason := landlock.why_unavailable()):
        raise UsageError(f"cannot use {flags} here: {reason}")
    try:
        return CodeMode(
            timeout=args.timeout,
            compute_time=args.compute_time,
            engine=args.engine,
            packages=args.package,
            workspace=args.workspace,
            read_only=args.read_only,
            **options,
        )
    except ImportError as error:
        raise UsageError(str(error).replace('engine="monty"', "--engine monty")) from None
    except (OSError, ValueError) as error:
        raise UsageError(f"{flags}: {error}") from None


def _file_flags(args: argparse.Namespace) -> str:
    """Those that were given of the flags that let programs use files."""
    values = {"--package": args.package, "--workspace": args.workspace, "--read-only": args.read_only}
    return " and ".join(flag for flag, value in values.items() if value)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number of seconds, or 0 for no limit, not {text!r}")


def _import_name(text: str) -> str:
    if not all(part.isidentifier() for part in text.split(".")):
        raise argparse.ArgumentTypeError(f"give one name as a program would import it, not {text!r}")
    return text


def _folder(text: str) -> str:
    if not text or os.path.isfile(os.path.expanduser(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return text


def _existing_path(text: str) -> str:
    if not os.path.exists(os.path.expanduser(text)):
        raise argparse.ArgumentTypeError(f"{text!r} does not exist")
    return text


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write it as ID=VALUE")
    return name, value
