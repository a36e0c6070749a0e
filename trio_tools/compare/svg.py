"""A comparison as a picture: a small timeline in every cell."""

from collections.abc import Iterable, Iterator
from html import escape

from ..results import printable
from .harness import Comparison
from .observation import Observation
from .table import LATE_EFFECT, describe, describe_limits, totals

_MARGIN, _ROW, _HEADING, _LINE = 20, 25, 28, 19
_WORD, _TRACK, _GAP = 46, 68, 16
_CHARACTER = 7.2  # a generous width for one, since the viewer chooses the font
_LEAST_WIDTH = 900

# The picture brings its own background, so it can be read even where the viewer ignores the dark theme.
_STYLE = """
text { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.strong { font-weight: 600 } .small { font-size: 11.5px } .dim { fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 } .track { fill: #e6eaef } .due { fill: #1f2328 }
.good { fill: #1a7f37 } .told { fill: #9a6700 } .bad { fill: #cf222e }
@media (prefers-color-scheme: dark) {
  text, .due { fill: #e6edf3 } .dim { fill: #9198a1 }
  .card { fill: #0d1117; stroke: #3d444d } .track { fill: #262c36 }
  .good { fill: #3fb950 } .told { fill: #d29922 } .bad { fill: #f85149 }
}
"""


def render_svg(comparison: Comparison) -> str:
    """A stand-alone SVG document."""
    first = _GAP + round(_CHARACTER * max(len(each.name) for each in comparison.scenarios))
    names = round(_CHARACTER * 1.15 * max(len(each.name) for each in comparison.strategies))
    step = max(_WORD + _TRACK, names) + _GAP
    width = max(_LEAST_WIDTH, first + step * len(comparison.strategies) - _GAP + 2 * _MARGIN)
    body = ""
    y = _MARGIN - 7
    for advance, label, cells in _rows(comparison, rule=_box(0, -17, width - 2 * _MARGIN, 1, "track")):
        y += advance
        placed = [_at(first + index * step, 0, cell) for index, cell in enumerate(cells)]
        body += _at(_MARGIN, y, "\n".join([label, *placed])) + "\n"
    height = y + _MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img">\n'
        f"<title>What happened in each scenario under each strategy</title>\n<style>{_STYLE}</style>\n"
        f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8"/>\n'
        f"{body}</svg>\n"
    )


def _rows(comparison: Comparison, rule: str) -> Iterator[tuple[int, str, Iterable[str]]]:
    """Each row's distance from the one above, its label and its cells. All are drawn about the origin."""

    def heading(title: str) -> tuple[int, str, Iterable[str]]:
        return _HEADING, rule + _text(title, "strong small dim"), ()

    yield _LINE, "", [_text(each.name, "strong") for each in comparison.strategies]
    for group, scenarios in comparison.groups().items():
        yield heading(group)
        for scenario in scenarios:
            yield _ROW, _text(scenario.name), map(_cell, comparison.row(scenario))
    yield heading(f"Of {len(comparison.scenarios)}")
    for label, counts in totals(comparison, [each.name for each in comparison.strategies]).items():
        yield _LINE, _text(label), [_text(str(count), f"strong {_tone(label)}") for count in counts]
    yield heading(f"Time runs to the right. {describe_limits(comparison)}")
    legend = {
        each.meaning: _text(each.value, f"small strong {_tone(each)}") for each in comparison.verdicts()
    }
    legend["the model waits for its answer"] = _box(0, -9, 24, 10, "dim")
    legend["work goes on after the answer"] = _box(0, -5, 24, 2, "dim")
    legend[LATE_EFFECT] = _dot(12, "dim")
    legend["the limit, or the user's interrupt"] = _box(12, -12, 1, 16, "due")
    for meaning, mark in legend.items():
        yield _LINE, mark + _at(60, 0, _text(meaning, "small dim")), ()


def _cell(cell: Observation) -> str:
    title = escape(f"{cell.scenario}, {cell.strategy}: {describe(cell)}")
    word = _text(cell.verdict.value, f"small {_tone(cell.verdict)}")
    return f"<title>{title}</title>{word}{_at(_WORD, 0, ''.join(_timeline(cell)))}"


def _timeline(cell: Observation) -> Iterator[str]:
    def length(time: float | None) -> float:
        return _TRACK * (1 if time is None else min(time / cell.watched, 1))

    tone = _tone(cell.verdict)
    yield _box(0, -9, _TRACK, 10, "track")
    if cell.error is not None:
        return
    if cell.left_running:
        yield _box(0, -5, length(cell.active_until), 2, tone)
    yield _box(0, -9, max(length(cell.answered_at), 2), 10, tone)
    yield _box(length(cell.due or cell.limit), -12, 1, 16, "due")
    for effect in cell.late_effects:
        yield _dot(length(effect.at), tone)


def _tone(verdict: str) -> str:
    return {"ok": "good", "lingers": "told"}.get(verdict, "bad")


def _at(x: int, y: int, markup: str) -> str:
    return f'<g transform="translate({x} {y})">{markup}</g>'


def _text(text: str, classes: str = "") -> str:
    return f'<text class="{classes}">{escape(printable(text))}</text>'


def _box(x: float, y: float, width: float, height: float, classes: str) -> str:
    return f'<rect x="{x:.0f}" y="{y}" width="{width:.0f}" height="{height}" class="{classes}"/>'


def _dot(x: float, classes: str) -> str:
    return f'<circle cx="{x:.0f}" cy="-4" r="3.5" class="{classes}"/>'
