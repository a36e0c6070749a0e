"""The words in which a model learns what happened to its call."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .clipping import clip
from .rendering import Section, fit, render_value

if TYPE_CHECKING:
    from .result import Result

_FIRST_CALLS, _LAST_CALLS = 20, 30
_BRIEF = 160
_ADVICE = {
    "timeout": "Do not repeat the same call: try a different way, such as a smaller piece of work.",
    "stalled": "Repeating the same call would stall again: try a different way.",
    "interrupted": "Do not repeat it unless it is still wanted.",
    "denied": "Do not repeat it: try a different way, or ask the user.",
    "unanswered": "Ask the user before you try it again, or try a different way.",
}


def compose_text(
    result: "Result",
    *,
    body: str | None = None,
    notes: Sequence[str] = (),
    calls: str | None = None,
    show_output: bool = True,
) -> str:
    """The text for `result`. `body` stands in for its value, `calls` for the list of its nested calls."""
    if body is None:
        body = render_value(result.value)
    output = result.output if show_output else ""
    if result.ok and body.strip() and not (output or notes or result.warnings or result.still_running):
        return clip(body, result.text_limit.bytes, result.text_limit.lines)  # the usual case, made quick
    remarks = "\n".join([*notes, *(f"Warning: {warning}" for warning in result.warnings), *_state(result)])
    if result.ok:
        sections = [
            Section(output),
            Section(body, "Result:" if output else ""),
            Section(remarks),
        ]
        text = fit(sections, result.text_limit)
        return text if text.strip() else _nothing(result)
    sections = [
        Section((result.error and result.error.message.strip()) or f"{result.name}: {result.status}."),
        Section(output, "Output:"),
        Section(body),
        Section(describe_calls(result.calls) if calls is None else calls, "Calls that it made:"),
        Section(remarks),
    ]
    return fit(sections, result.text_limit)


def _nothing(result: "Result") -> str:
    if result.images:
        return f"{result.name} returned {len(result.images)} image(s) and no text."
    return f"{result.name} finished with no output."


def _state(result: "Result") -> list[str]:
    lines = []
    if not result.started and not result.ok:
        lines.append("The call never started: the tool did not run.")
    elif result.status in ("timeout", "stalled", "interrupted") and not result.still_running:
        lines.append("The call had started, so part of its work may be done.")
    if result.still_running:
        what = "The call had started, and some of its work" if result.started else "A hook"
        lines.append(f"{what} is still running and may yet take effect.")
    unanswered = result.error is not None and result.error.kind == "unanswered"
    if advice := _ADVICE.get("unanswered" if unanswered else result.status):
        lines.append(advice)
    return lines


def describe_calls(results: Sequence["Result"], arguments: Sequence[object] | None = None) -> str:
    """A line for each call's outcome; with `arguments`, also what each was given and what it gave."""
    left_out = range(_FIRST_CALLS, len(results) - _LAST_CALLS)
    lines = []
    for index, result in enumerate(results):
        if index not in left_out:
            line = _describe_call(result, None if arguments is None else render_value(arguments[index]))
            lines.append(f"{index + 1}. {line}")
        elif index == left_out.start:
            counts = Counter(f"{results[each].name} {results[each].status}" for each in left_out)
            summary = ", ".join(f"{count} x {outcome}" for outcome, count in counts.most_common())
            lines.append(f"{left_out.start + 1} to {left_out.stop}: {summary}")
    return "\n".join(lines)


def _describe_call(result: "Result", arguments: str | None) -> str:
    state = "" if result.started else ", never started"
    state += ", still running" if result.still_running else ""
    if arguments is None:
        return f"{result.name}: {result.status}{state}"
    detail = _brief(result.error.message if result.error else result.text)
    return f"{result.name}({_brief(arguments)}): {result.status}{state}: {detail}"


def _brief(text: str) -> str:
    return " ".join(text[:_BRIEF].split()) + ("..." if len(text) > _BRIEF else "")
