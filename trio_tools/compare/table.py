"""A comparison, for the terminal."""

import re
from collections.abc import Iterable, Iterator

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ..results import printable
from .harness import Comparison
from .observation import Observation, Verdict

LATE_EFFECT = "a side effect happened after the answer"

_STYLES = {Verdict.OK: "green", Verdict.LINGERS: "yellow", Verdict.ERROR: "bold magenta"}
_WIDEST_WORD = len("lingers*")
_WIDEST_CELL = len("lingers* 180s")


def render_table(comparison: Comparison, width: int = 80) -> RenderableType:
    """A row for each scenario. Cells have the time of the answer too, if `width` has room for it.

    Strategies that do not fit in `width` go into a further table below.
    """
    names = min(max(_WIDEST_WORD, *(cell_len(each.name) + 1 for each in comparison.scenarios)), width // 3)
    strategies = [each.name for each in comparison.strategies]
    timed = names + sum(_column_width(each, True) + 2 for each in strategies) <= width
    pages: list[list[str]] = [[]]
    for strategy in strategies:
        if pages[-1] and names + sum(_column_width(x, timed) + 1 for x in (*pages[-1], strategy)) > width:
            pages.append([])
        pages[-1].append(strategy)
    lines = [line for page in pages for line in _page(comparison, page, names, timed)]
    return Group(*lines, *_legend(comparison, timed))


def _page(comparison: Comparison, strategies: list[str], names: int, timed: bool) -> Iterator[RenderableType]:
    def line(name: str, cells: Iterable[Text], style: str = "") -> Table:
        grid = Table.grid(padding=(0, 2 if timed else 1))
        for column in (names, *(_column_width(each, timed) for each in strategies)):
            grid.add_column(width=column, overflow="fold", vertical="bottom")
        grid.add_row(Padding(Text(name), (0, 0, 0, 1)), *cells, style=style)
        return grid

    yield line("", [Text(_heading(each, timed)) for each in strategies], "bold")
    for group, scenarios in comparison.groups().items():
        yield Text(printable(group), "bold")
        for scenario in scenarios:
            yield line(scenario.name, [_cell(comparison[scenario.name, each], timed) for each in strategies])
    yield Text(f"Of {len(comparison.scenarios)}", "bold")
    for label, counts in totals(comparison, strategies).items():
        yield line(label, [Text(str(count)) for count in counts])
    yield Text()


def _heading(name: str, timed: bool) -> str:
    """In a narrow table, a long identifier breaks after its last underscore."""
    return name if timed or len(name) <= _WIDEST_WORD + 2 else re.sub(r"_(?=[^_]+$)", "_\n", name)


def _column_width(name: str, timed: bool) -> int:
    return max(_WIDEST_CELL if timed else _WIDEST_WORD, *map(cell_len, _heading(name, timed).split()))


def totals(comparison: Comparison, strategies: list[str]) -> dict[str, list[int]]:
    """How many scenarios went well, lingered and failed, for each strategy."""
    tallies = [comparison.tally(each) for each in strategies]
    return {
        "ok": [tally[Verdict.OK] for tally in tallies],
        "lingers": [tally[Verdict.LINGERS] for tally in tallies],
        "failed": [tally.total() - tally[Verdict.OK] - tally[Verdict.LINGERS] for tally in tallies],
    }


def describe_limits(comparison: Comparison) -> str:
    clocks = {
        f"{comparison.row(each)[0].limit:g} s of {'real' if each.real_time else 'virtual'} time": None
        for each in comparison.scenarios
    }
    return f"The limit is {' or '.join(clocks)}."


def seconds(value: float) -> str:
    return f"{value:.0f}s" if value >= 10 or value == int(value) else f"{value:.1f}s"


def render_details(comparison: Comparison) -> RenderableType:
    """Every observation, in words."""
    lines: list[RenderableType] = []
    for scenario in comparison.scenarios:
        grid = Table.grid(padding=(0, 2))
        for _ in range(3):
            grid.add_column(overflow="fold")
        for cell in comparison.row(scenario):
            grid.add_row(Text(f" {cell.strategy}"), _word(cell.verdict), Text(describe(cell)))
        title = Text.assemble((scenario.name, "bold"), "  ", (printable(scenario.about), "dim"))
        lines += [title, grid, Text()]
    return Group(*lines)


def describe(cell: Observation) -> str:
    return printable(cell.error.strip().splitlines()[-1] if cell.error else "; ".join(_facts(cell)))


def _facts(cell: Observation) -> Iterator[str]:
    for call in cell.calls:
        name = f"{call.name}: " if len(cell.calls) > 1 else ""
        if call.at is None:
            yield f"{name}no answer" + ("" if cell.frozen else f" in {seconds(cell.watched)}")
        else:
            remarks = " (still running)" * call.still_running + " (untrue)" * (not call.true)
            remarks += " (leaked)" * call.leaked
            yield f"{name}{call.status} at {seconds(call.at)}{remarks}"
    if cell.late_by:
        yield f"{seconds(cell.late_by)} late"
    if cell.frozen:
        yield "the event loop or its clock stopped"
    if cell.left_running and cell.answered_at is not None:
        left = ", ".join(
            f"{kind} x{count}" if count > 1 else kind for kind, count in cell.left_running.items()
        )
        yield f"left {left} " + (
            "to the end" if cell.active_until is None else f"until {seconds(cell.active_until)}"
        )
    for effect in cell.late_effects:
        yield f"{effect.label} at {seconds(effect.at)}"
    for label in cell.missing_effects:
        yield f"{label} never happened"


def _word(verdict: Verdict) -> Text:
    return Text(verdict.value, _STYLES.get(verdict, "red"))


def _cell(cell: Observation, timed: bool) -> Text:
    text = Text.assemble(_word(cell.verdict), "*" if cell.late_effects else "")
    if timed and cell.answered_at is not None:
        text.append(seconds(cell.answered_at).rjust(_WIDEST_CELL - len(text)), "dim")
    return text


def _legend(comparison: Comparison, timed: bool) -> Iterator[Text]:
    for verdict in comparison.verdicts():
        yield Text.assemble(" ", _word(verdict), " " * (_WIDEST_WORD + 1 - len(verdict)), verdict.meaning)
    if any(cell.late_effects for cell in comparison.cells.values()):
        yield Text(f" {'*':{_WIDEST_WORD}} {LATE_EFFECT}")
    yield Text(f" {describe_limits(comparison)}" + " Times are when the answer came." * timed, "dim")
