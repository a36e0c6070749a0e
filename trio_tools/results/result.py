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

_FIRST_CALLS = 20
_LAST_CALLS = 30
_BRIEF = 160
_NOTHING = as_data(None)
_ERROR_TYPES = {Status.TIMEOUT: ToolTimeoutError, Status.DENIED: Denied}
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
        error_type = _ERROR_TYPES.get(self.status, ToolError)
        kind = self.status if self.error is None else self.error.kind
        raise error_type(self.text, kind=kind) from self.exception


def has_text(result: Result) -> bool:
    """Whether its text was given, or has been composed."""
    return "text" in vars(result)


def plain_result(id: str, name: str, data: Data, elapsed: float, text_limit: TextLimit) -> Result:
    """An `ok` result with nothing but a value. Most are, and a frozen dataclass is slow to make."""
    result = object.__new__(Result)
    vars(result).update(
        id=id,
        name=name,
        status=Status.OK,
        value=data.value,
        data=data,
        elapsed=elapsed,
        metadata={},
        text_limit=text_limit,
    )
    return result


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
    remarks = [*notes, *(f"Warning: {warning}" for warning in result.warnings), *_state(result)]
    if result.ok:
        return _success_text(result, output, body, remarks)
    advice = _advice(result)
    if advice:
        remarks.append(advice)
    message = "" if result.error is None else result.error.message.strip()
    if calls is None:
        calls = describe_calls(result.calls)
    sections = [
        Section(message or f"{result.name}: {result.status}."),
        Section(output, "Output:"),
        Section(body),
        Section(calls, "Calls that it made:"),
        Section("\n".join(remarks)),
    ]
    return fit(sections, result.text_limit)


def _success_text(result: Result, output: str, body: str, remarks: list[str]) -> str:
    limit = result.text_limit
    if output or remarks:
        heading = "Result:" if output else ""
        text = fit([Section(output), Section(body, heading), Section("\n".join(remarks))], limit)
    else:
        text = clip(body, limit.bytes, limit.lines)
    if text.strip():
        return text
    if result.images:
        return f"{result.name} returned {len(result.images)} image(s) and no text."
    return f"{result.name} finished with no output."


def _state(result: Result) -> list[str]:
    """What may have been done, and what may still be."""
    lines = []
    was_cancelled = result.status in (Status.TIMEOUT, Status.STALLED, Status.INTERRUPTED)
    if not result.started and not result.ok:
        lines.append("The call never started: the tool did not run.")
    elif was_cancelled and not result.still_running:
        lines.append("The call had started, so part of its work may be done.")
    if result.still_running:
        what = "The call had started, and some of its work" if result.started else "A hook"
        lines.append(f"{what} is still running and may yet take effect.")
    return lines


def _advice(result: Result) -> str:
    """What the model should do next."""
    if result.error is not None and result.error.kind == "unanswered":
        return _ADVICE["unanswered"]
    if result.status is not Status.TIMEOUT:
        return _ADVICE.get(result.status, "")
    if not result.started:
        return "You may try the same call again later."
    return str(result.metadata.get("timeout_advice", _ADVICE["timeout"]) or "")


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
    state = str(result.status)
    if not result.started:
        state += ", never started"
    if result.still_running:
        state += ", still running"
    if arguments is None:
        return f"{result.name}: {state}"
    detail = result.text if result.error is None else result.error.message
    return f"{result.name}({_brief(arguments)}): {state}: {_brief(detail)}"


def _brief(text: str) -> str:
    """The start of `text` on one line. Spaces are kept: in an argument they may be the whole point."""
    return " ".join(text[:_BRIEF].splitlines()) + ("..." if len(text) > _BRIEF else "")
