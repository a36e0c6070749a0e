"""The one result that every call gets, and the words in which a model reads it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from ..scopes import StalledError
from .data import Data, as_data, render_value
from .questions import Question
from .reply import Denied, ErrorInfo, Image, Status, ToolError, ToolTimeoutError
from .text import Section, TextLimit, clip, fit

_FIRST_CALLS, _LAST_CALLS = 20, 30
_BRIEF = 160
_NOTHING = as_data(None)
_ADVICE = {
    "timeout": "Do not repeat the same call: try a different way, such as a smaller piece of work.",
    "stalled": "Check what it was waiting for before you repeat it, or try a different way.",
    "interrupted": "Do not repeat it unless it is still wanted.",
    "denied": "Do not repeat it: try a different way, or ask the user.",
    "unanswered": "Ask the user before you try it again, or try a different way.",
}


class _Text:
    """A result's text. Unless it was given, it is composed at first use: a program never needs it."""

    def __get__(self, result: "Result | None", owner: object = None) -> str:
        if result is None:
            return None  # type: ignore[return-value]  # the field's default
        if "text" not in vars(result):
            vars(result)["text"] = compose_text(result)
        return vars(result)["text"]  # type: ignore[no-any-return]

    def __set__(self, result: "Result", text: str | None) -> None:
        if text is not None:
            vars(result)["text"] = text or "(no text)"


@dataclass(frozen=True)
class Result:
    """What happened to one call. Derive a changed copy with `dataclasses.replace`."""

    id: str
    name: str
    status: Status
    value: Any = None
    """What the tool returned, whole, with its iterators read."""
    text: _Text = _Text()
    """What the model reads: never empty, valid UTF-8, within `text_limit`."""
    images: tuple[Image, ...] = ()
    output: str = ""
    """What the call wrote. Past 1 MiB, its head and tail."""
    error: ErrorInfo | None = None
    calls: tuple["Result", ...] = ()
    """The results of its nested calls, in the order in which they were made."""
    warnings: tuple[str, ...] = ()
    elapsed: float = 0.0
    """Seconds on Trio's clock since it left the queue, `before` hooks and pauses included."""
    started: bool = True
    """Whether the tool's own code began to run."""
    still_running: bool = False
    """Whether the call, or something that it started, had not ended when this result was made."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    exception: BaseException | None = field(default=None, compare=False)
    text_limit: TextLimit = field(default=TextLimit(), repr=False, compare=False)
    questions: tuple[Question, ...] = ()
    """What a `waiting` call waits for, in it or below it."""
    if TYPE_CHECKING:
        data: Data = _NOTHING
        """`value` as the text, the journal and programs read it. It follows `value` when that is replaced."""
    else:
        data: InitVar[Data] = _NOTHING  # no field, so that `asdict` and serializers do not repeat the value

    def __post_init__(self, data: Data) -> None:  # type: ignore[override]
        if type(self.status) is not Status:
            object.__setattr__(self, "status", Status(self.status))
        if self.metadata is None:
            object.__setattr__(self, "metadata", {})
        if data.value is not self.value:
            data = as_data(self.value)
            object.__setattr__(self, "value", data.value)
        object.__setattr__(self, "data", data)

    @property
    def ok(self) -> bool:
        """Whether the status is `ok`."""
        return self.status is Status.OK

    def unwrap(self) -> Any:
        """The value if `ok`; else raise `ToolTimeoutError`, `StalledError`, `Denied` or `ToolError`."""
        if self.ok:
            return self.value
        if self.status is Status.STALLED:
            raise StalledError(self.text) from self.exception
        error_type = {Status.TIMEOUT: ToolTimeoutError, Status.DENIED: Denied}.get(self.status, ToolError)
        raise error_type(self.text, kind=self.error.kind if self.error else self.status) from self.exception


def compose_text(
    result: Result,
    *,
    body: str | None = None,
    notes: Sequence[str] = (),
    calls: str | None = None,
    show_output: bool = True,
) -> str:
    """The text for `result`. `body` stands in for its value, `calls` for the list of its nested calls."""
    if body is None:
        body = result.data.text(result.text_limit)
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


def _nothing(result: Result) -> str:
    if result.images:
        return f"{result.name} returned {len(result.images)} image(s) and no text."
    return f"{result.name} finished with no output."


def _state(result: Result) -> list[str]:
    lines = []
    if not result.started and not result.ok:
        lines.append("The call never started: the tool did not run.")
    elif result.status in ("timeout", "stalled", "interrupted") and not result.still_running:
        lines.append("The call had started, so part of its work may be done.")
    if result.still_running:
        what = "The call had started, and some of its work" if result.started else "A hook"
        lines.append(f"{what} is still running and may yet take effect.")
    unanswered = result.error is not None and result.error.kind == "unanswered"
    advice = _ADVICE.get("unanswered" if unanswered else result.status)
    if result.status is Status.TIMEOUT and not (result.started or unanswered):
        advice = "You may try the same call again later."
    elif result.status is Status.TIMEOUT:
        advice = result.metadata.get("timeout_advice", advice)
    if advice:
        lines.append(str(advice))
    return lines


def describe_calls(results: Sequence[Result], arguments: Sequence[object] | None = None) -> str:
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


def _describe_call(result: Result, arguments: str | None) -> str:
    state = "" if result.started else ", never started"
    state += ", still running" if result.still_running else ""
    if arguments is None:
        return f"{result.name}: {result.status}{state}"
    detail = _brief(result.error.message if result.error else result.text)
    return f"{result.name}({_brief(arguments)}): {result.status}{state}: {detail}"


def _brief(text: str) -> str:
    """The start of `text` on one line. Spaces are kept: in an argument they may be the whole point."""
    return " ".join(text[:_BRIEF].splitlines()) + ("..." if len(text) > _BRIEF else "")
