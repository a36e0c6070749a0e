"""A comparison as a picture: a small timeline in every cell."""

from collections.abc import Iterator
from html import escape

from ..results import printable
from .harness import Comparison
from .observation import Observation, Verdict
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
    picture = _Picture(comparison)
    body = "\n".join(picture.draw())
    width, height = picture.width, picture.y + _MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img">\n'
        f"<title>What happened in each scenario under each strategy</title>\n<style>{_STYLE}</style>\n"
        f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="8"/>\n'
        f"{body}\n</svg>\n"
    )


class _Picture:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        first = _MARGIN + _GAP + round(_CHARACTER * max(len(each.name) for each in comparison.scenarios))
        names = round(_CHARACTER * 1.15 * max(len(each.name) for each in comparison.strategies))
        column = max(_WORD + _TRACK, names) + _GAP
        self._columns = [first + index * column for index in range(len(comparison.strategies))]
        self.width = max(_LEAST_WIDTH, self._columns[-1] + column - _GAP + _MARGIN)
        self.y = _MARGIN + 12

    def draw(self) -> Iterator[str]:
        comparison = self._comparison
        for x, strategy in zip(self._columns, comparison.strategies, strict=True):
            yield _text(x, self.y, strategy.name, "strong")
        for group, scenarios in comparison.groups().items():
            yield from self._heading(group)
            for scenario in scenarios:
                self.y += _ROW
                yield _text(_MARGIN, self.y, scenario.name)
                for x, cell in zip(self._columns, comparison.row(scenario), strict=True):
                    yield f"<g>{''.join(_cell(x, self.y, cell))}</g>"
        yield from self._heading(f"Of {len(comparison.scenarios)}")
        for index, (label, counts) in enumerate(totals(comparison).items()):
            for x, count in zip(self._columns, counts.values(), strict=True):
                yield _text(x, self.y + _LINE * (index + 1), str(count), f"strong {_tone(label)}")
            yield _text(_MARGIN, self.y + _LINE * (index + 1), label)
        self.y += 3 * _LINE
        yield from self._legend()

    def _heading(self, title: str) -> Iterator[str]:
        self.y += _HEADING
        yield _box(_MARGIN, self.y - 17, self.width - 2 * _MARGIN, 1, "track")
        yield _text(_MARGIN, self.y, title, "strong small dim")

    def _legend(self) -> Iterator[str]:
        yield from self._heading(f"Time runs to the right. {describe_limits(self._comparison)}")
        x, verdicts = self.width // 2, self._comparison.verdicts()
        for index, verdict in enumerate(verdicts, 1):
            yield _text(_MARGIN, self.y + index * _LINE, verdict.value, f"small strong {_tone(verdict)}")
            yield _text(_MARGIN + 60, self.y + index * _LINE, verdict.meaning, "small dim")
        keys = [self.y + index * _LINE for index in range(1, 5)]
        marks = {
            "the model waits for its answer": _box(x, keys[0] - 9, 24, 10, "dim"),
            "work goes on after the answer": _box(x, keys[1] - 5, 24, 2, "dim"),
            LATE_EFFECT: _dot(x + 12, keys[2] - 4, "dim"),
            "the limit, or the user's interrupt": _box(x + 12, keys[3] - 12, 1, 16, "due"),
        }
        for y, (meaning, mark) in zip(keys, marks.items(), strict=True):
            yield mark + _text(x + 36, y, meaning, "small dim")
        self.y += _LINE * max(len(verdicts), len(marks))


def _cell(x: int, y: int, cell: Observation) -> Iterator[str]:
    tone, start = _tone(cell.verdict), x + _WORD

    def length(time: float | None) -> float:
        return _TRACK * (1 if time is None else min(time / cell.watched, 1))

    yield f"<title>{escape(f'{cell.scenario}, {cell.strategy}: {describe(cell)}')}</title>"
    yield _text(x, y, cell.verdict.value, f"small {tone}")
    yield _box(start, y - 9, _TRACK, 10, "track")
    if cell.error is not None:
        return
    if cell.left_running:
        yield _box(start, y - 5, length(cell.active_until), 2, tone)
    yield _box(start, y - 9, max(length(cell.answered_at), 2), 10, tone)
    yield _box(start + length(cell.due or cell.limit), y - 12, 1, 16, "due")
    for effect in cell.late_effects:
        yield _dot(start + length(effect.at), y - 4, tone)


def _tone(verdict: str) -> str:
    return "good" if verdict == Verdict.OK else "told" if verdict == Verdict.LINGERS else "bad"


def _text(x: float, y: float, text: str, classes: str = "") -> str:
    style = f' class="{classes}"' if classes else ""
    return f'<text x="{x}" y="{y}"{style}>{escape(printable(text))}</text>'


def _box(x: float, y: float, width: float, height: float, classes: str) -> str:
    return f'<rect x="{x:.0f}" y="{y}" width="{width:.0f}" height="{height}" class="{classes}"/>'


def _dot(x: float, y: float, classes: str) -> str:
    return f'<circle cx="{x:.0f}" cy="{y}" r="3.5" class="{classes}"/>'
