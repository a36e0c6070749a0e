"""`python -m trio_tools compare`: the same scenarios under timers and under scopes."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from ..compare import (
    SCENARIOS,
    STRATEGIES,
    Comparison,
    Scenario,
    Strategy,
    compare,
    render_details,
    render_svg,
    render_table,
)
from ..results import printable
from ..tools import nearest
from .loading import UsageError, import_module
from .printing import Printer

T = TypeVar("T", Scenario, Strategy)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for kind in ("scenario", "strategy"):
        parser.add_argument(
            f"--{kind}", action="append", metavar="NAME", help=f"run only this {kind}; may be repeated"
        )
    parser.add_argument(
        "--load",
        metavar="FILE",
        help="a Python file or module: its scenarios replace the built-in ones, and its strategies join them",
    )
    parser.add_argument("--svg", type=Path, metavar="FILE", help="also draw the timelines")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--details", action="store_true", help="also say what was seen in each cell")
    shown.add_argument("--json", action="store_true", help="print the observations in place of the table")
    shown.add_argument("--list", action="store_true", help="describe the scenarios and strategies, and stop")
    parser.add_argument(
        "--real-limit",
        type=_seconds,
        default=1.0,
        metavar="SECONDS",
        help="the limit in real-time scenarios (default: 1); raise it on a slow machine",
    )


def main(args: argparse.Namespace) -> int:
    console, errors = Console(), Console(stderr=True)
    try:
        scenarios, strategies = _choose(args)
        if args.list:
            console.print(_listing(scenarios, strategies))
            return 0
        if args.svg and (args.svg.is_dir() or not args.svg.parent.is_dir()):
            raise UsageError(f"cannot write {args.svg}: name a file in a folder that exists")
        comparison = _run(scenarios, strategies, args.real_limit, errors)
        _show(comparison, args, console)
        if args.svg:
            _draw(comparison, args.svg)
    except (UsageError, NotImplementedError, PermissionError) as error:
        errors.print(Text(f"error: {error}"), soft_wrap=True)
        return 2
    broken = {cell.error: cell for cell in reversed(comparison.cells.values()) if cell.error}
    for text, cell in broken.items():
        errors.print(Text(f"\n{cell.scenario}, {cell.strategy}: {printable(text)}"), soft_wrap=True)
    return 1 if broken else 0


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")


def _choose(args: argparse.Namespace) -> tuple[list[Scenario], list[Strategy]]:
    with redirect_stdout(sys.stderr):  # what the file prints would spoil the JSON
        loaded = list(vars(import_module(args.load)).values()) if args.load else []
    scenarios, strategies = _own(loaded, Scenario, SCENARIOS), _own(loaded, Strategy, STRATEGIES)
    if args.load and not (scenarios or strategies):
        raise UsageError(f"{args.load} defines no Scenario and no Strategy")
    return (
        _named(args.scenario, [*SCENARIOS, *scenarios], "scenario") or scenarios or [*SCENARIOS],
        _named(args.strategy, [*STRATEGIES, *strategies], "strategy") or [*STRATEGIES, *strategies],
    )


def _own(values: Sequence[object], kind: type[T], built_in: Sequence[T]) -> list[T]:
    """The module's own objects of this kind, by themselves or in lists."""
    found = {each.name: each for each in built_in}
    for value in values:
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, kind) and found.setdefault(each.name, each) is not each:
                raise UsageError(f"there is already a {kind.__name__} named {each.name!r}")
    return list(found.values())[len(built_in) :]


def _named(names: Sequence[str] | None, choices: Sequence[T], kind: str) -> list[T]:
    by_name = {each.name: each for each in choices}
    for name in names or ():
        if name not in by_name:
            meant = nearest(name, by_name)
            hint = f"did you mean {meant!r}?" if meant else "--list shows them."
            raise UsageError(f"there is no {kind} named {name!r}; {hint}")
    return [by_name[name] for name in dict.fromkeys(names or ())]


def _listing(scenarios: Sequence[Scenario], strategies: Sequence[Strategy]) -> Table:
    grid = Table.grid(padding=(0, 2))
    for title, items in (("Scenarios", scenarios), ("Strategies", strategies)):
        grid.add_row(title, "", style="bold")
        for each in items:
            grid.add_row(Text(f" {each.name}"), Text(printable(each.about)))
    return grid


def _run(scenarios: list[Scenario], strategies: list[Strategy], limit: float, console: Console) -> Comparison:
    # No refresh thread and no redirection: the harness forks.
    with Progress(
        console=console,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        bar = progress.add_task("Comparing", total=len(scenarios) * len(strategies))
        return compare(
            scenarios,
            strategies,
            real_limit=limit,
            on_cell=lambda cell: progress.update(bar, advance=1, refresh=True),
        )


def _show(comparison: Comparison, args: argparse.Namespace, console: Console) -> None:
    if args.json:
        Printer(sys.stdout, as_json=True).write(json.dumps(comparison.to_json(), indent=2) + "\n")
        return
    if args.details:
        console.print(render_details(comparison))
    console.print(render_table(comparison, console.width))


def _draw(comparison: Comparison, path: Path) -> None:
    try:
        path.write_text(render_svg(comparison), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
