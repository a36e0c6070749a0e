"""`python -m trio_tools journal FILE`: a journal's sessions, call trees and questions."""

import argparse
import json
import math
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import chain

import trio
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from ..journal import Journal, JournalError, JournalView, StoredCall, StoredSession, read_journal
from ..results import AnswerError, Question, printable, render_value

_OVERVIEW_SESSIONS, _OVERVIEW_CALLS = 5, 10
_BRIEF = 200
_STYLES = {"ok": "green", "running": "cyan", "queued": "cyan", "waiting": "cyan", "interrupted": "yellow"}
_COLUMNS = ("session", "agent", "created", "open in", "messages", "calls", "children")

Line = list[Segment]
"""Not Rich's `Text` or `Table`, which take many seconds over a large journal."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="the journal's file or postgresql:// URL; it may be in use, and only --answer changes it",
    )
    parser.add_argument("session", metavar="SESSION", nargs="?", help="show all of this session's calls")
    parser.add_argument(
        "--last", type=_count, metavar="N", help="show only a session's last N top-level calls"
    )
    parser.add_argument("--full", action="store_true", help="show whole arguments and results")
    parser.add_argument("--questions", action="store_true", help="show only the open questions")
    parser.add_argument("--answer", nargs=2, metavar=("ID", "JSON"), help="answer a question")


def main(args: argparse.Namespace) -> int:
    try:
        if args.answer:
            _answer(args.file, *args.answer)
        else:
            _show(args)
    except (JournalError, AnswerError, ValueError) as error:
        _print(Console(stderr=True), [_text(f"error: {error}")])
        return 1
    return 0


def _answer(location: str, id: str, value: str) -> None:
    async def store() -> None:
        async with Journal(location) as journal:
            await journal.answer(id, value)

    try:
        json.loads(value)
    except ValueError:
        raise ValueError(
            f"""--answer takes JSON, such as true, false or '"some text"', not {value!r}"""
        ) from None
    with read_journal(location) as view:  # First, so that a mistake neither makes nor upgrades a journal.
        question = view.question(id)
    trio.run(store)
    _print(Console(), [_text(f"Answered {question.name} in session {question.session_id}.")])


def _show(args: argparse.Namespace) -> None:
    # Read first and print afterwards: a pager would otherwise keep the writer's log from being reused.
    with read_journal(args.file) as view:
        questions = [each for each in view.questions() if args.session in (None, each.session_id)]
        sessions = [] if args.questions or args.session else view.sessions()
        trees = {} if args.questions else _read_trees(view, sessions, args.session, args.last)
    console = Console()
    width = console.width if console.is_terminal and not args.full else sys.maxsize
    if args.session is None and not args.questions:
        _print(console, _table(sessions) if sessions else [_text("The journal has no sessions.")])
    for heading, calls in trees.items():
        _print(console, [[], _text(heading, "bold")])
        _print(console, (_cut(line, width) for line in _tree(calls, "", full=args.full)))
    _print(console, chain(*map(_question, questions)))
    if args.questions and not questions:
        console.print("There are no open questions.")


def _question(question: Question) -> list[Line]:
    """Never shortened, since a person approves what they read here."""
    heading = f"question {question.id} in session {question.session_id}"
    if question.expires != math.inf:
        heading += f", open for {timedelta(seconds=round(question.expires - time.time()))}"
    return [
        [],
        _text(heading, "bold"),
        _text(f"  call: {question.name} {render_value(question.arguments)}"),
        _text(f"  asks: {render_value(question.content)}"),
    ]


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _read_trees(
    view: JournalView, sessions: list[StoredSession], only: str | None, last: int | None
) -> dict[str, list[StoredCall]]:
    if only is not None:
        ids = [only]
    else:
        ids = [each.id for each in sessions if each.parent_id is None and each.calls][-_OVERVIEW_SESSIONS:]
        last = last or _OVERVIEW_CALLS
    trees = {}
    for id in ids:
        calls = view.calls(id, last=last and last + 1)
        if last and len(calls) > last:
            trees[f"{id} (its last {last} calls)"] = calls[1:]
        else:
            trees[id if calls else f"{id} (no calls)"] = calls
    return trees


def _table(sessions: Sequence[StoredSession]) -> Iterator[Line]:
    """Child sessions are only counted: each is named in the tree, by the call that opened it."""
    rows: list[Sequence[str]] = [_COLUMNS]
    children = Counter(each.parent_id for each in sessions)
    for each in sessions:
        if each.parent_id is None:
            holder = f"process {each.held_by}" if each.held_by else ""
            if each.host:
                holder += f" on {each.host}"
            created = f"{datetime.fromtimestamp(each.created):%Y-%m-%d %H:%M}"
            cells = (each.id, each.agent or "", created, holder, each.messages, each.calls, children[each.id])
            rows.append([printable(str(cell), keep="") for cell in cells])
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        words = map(set_cell_size, row[:4], widths)
        numbers = map(str.rjust, row[4:], widths[4:])
        yield _text("  ".join([*words, *numbers]), "bold" if row is _COLUMNS else "none")


def _tree(calls: Sequence[StoredCall], indent: str, *, full: bool) -> Iterator[Line]:
    for call in calls:
        branch, below = ("`- ", "   ") if call is calls[-1] else ("|- ", "|  ")
        line = _text(indent + branch) + _summary(call)
        arguments, text = render_value(call.arguments), call.result.text if call.result else ""
        if full:
            yield line + _text(f" {arguments}")
            for each in text.splitlines():
                yield _text(f"{indent}{below}  ") + _text(each.expandtabs(), "dim")
        else:
            yield line + _text(f" {_brief(arguments)}") + _text(text and f" -> {_brief(text)}", "dim")
        yield from _tree(call.calls, indent + below, full=full)


def _summary(call: StoredCall) -> Line:
    result = call.result
    if result is None:
        status, detail = "waiting" if call.paused else "queued" if call.started is None else "running", ""
    elif not result.started:
        status, detail = result.status, " (never started)"
    elif result.metadata.get("recovered"):
        status, detail = result.status, " (outcome unknown)"
    else:
        status, detail = result.status, f" {result.elapsed:.2f}s"
    if call.late_result is not None and call.ended is not None:
        detail += (
            f" (ran on, and ended {call.late_result.status} at {datetime.fromtimestamp(call.ended):%H:%M:%S})"
        )
    elif result is not None and result.still_running:
        detail += " (left running)"
    detail += "".join(f" [session {session}]" for session in call.sessions)
    return (
        _text(f"{datetime.fromtimestamp(call.queued):%H:%M:%S} ", "dim")
        + _text(f"{_brief(call.name)} ", "bold")
        + _text(status, _STYLES.get(status, "red"))
        + _text(detail)
    )


def _brief(text: str) -> str:
    return " ".join(text[:_BRIEF].splitlines()) + ("..." if len(text) > _BRIEF else "")


def _text(stored: str, style: str = "none") -> Line:
    """With whatever could steer a terminal spelled out."""
    return [Segment(printable(stored, keep=""), Style.parse(style))]


def _cut(line: Line, width: int) -> Line:
    if Segment.get_line_length(line) <= width:
        return line
    return Segment.adjust_line_length(line, width - 1) + _text("…", "dim")


def _print(console: Console, lines: Iterable[Line]) -> None:
    console.print(Segments(each for line in lines for each in (*line, Segment.line())), crop=False)
