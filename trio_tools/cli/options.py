"""The options that `run` and `serve` share, and what they ask for."""

import argparse
import dataclasses

from .. import CodeMode, Timeouts, ToolSource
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
    parser.add_argument("--tool-timeout", type=float, metavar="SECONDS", help="for each call (default 600)")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for a whole program")
    parser.add_argument(
        "--compute-time", type=float, default=30, metavar="SECONDS", help="for its own computing (default 30)"
    )
    parser.add_argument(
        "--engine", choices=["cpython", "monty"], default="cpython", help="monty runs off Linux"
    )
    parser.add_argument(
        "--package",
        action="append",
        default=[],
        metavar="NAME",
        help="an installed package that programs may import",
    )
    parser.add_argument(
        "--workspace",
        default=False,
        metavar="FOLDER",
        help="where programs read and write; by default a scratch folder, if one is needed",
    )
    parser.add_argument(
        "--read-only",
        action="append",
        default=[],
        metavar="PATH",
        help="a file or folder that programs may read",
    )


def _code_mode(args: argparse.Namespace) -> CodeMode:
    return CodeMode(
        timeout=args.timeout,
        compute_time=args.compute_time,
        engine=args.engine,
        packages=args.package,
        workspace=args.workspace,
        read_only=args.read_only,
    )


def load_options(args: argparse.Namespace, *, code_mode: bool) -> tuple[list[ToolSource], Timeouts]:
    """What to open the runtime with."""
    tools = [each for spec in args.tools for each in load_tools(spec)]
    timeouts = Timeouts()
    try:
        for path in args.mcp:
            from ..mcp import load_servers, load_timeouts

            tools += load_servers(path, inputs=dict(args.input), timeout=args.tool_timeout)
            if (stated := load_timeouts(path)) != Timeouts():
                timeouts = stated
        if args.tool_timeout is not None:
            timeouts = dataclasses.replace(timeouts, tool=args.tool_timeout)
        return [*tools, _code_mode(args)] if code_mode else tools, timeouts
    except (ImportError, OSError, ValueError) as error:
        raise UsageError(str(error)) from None


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write it as ID=VALUE")
    return name, value
