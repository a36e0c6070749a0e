"""The one result that every call gets."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import NoneType
from typing import Any

from ..scopes import StalledError
from .clipping import TextLimit
from .errors import Denied, ToolError, ToolTimeoutError
from .image import Image, images_in
from .text import compose_text


class Status(str, enum.Enum):
    """How a call ended. Each member equals its lower-case name."""

    OK = "ok"
    FAILED = "failed"
    TIMEOUT = "timeout"
    STALLED = "stalled"
    INTERRUPTED = "interrupted"
    DENIED = "denied"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class ErrorInfo:
    """Why a call was not `ok`. The model may read `message`; `line` is a program's own line."""

    kind: str
    message: str
    line: int | None = None


@dataclass(frozen=True)
class Reply:
    """What a tool returns to say more than a value.

    `text` replaces the value in the model's text. `status` and `error` report a failure that still has
    a value, such as a command's non-zero exit. `show_output=False` keeps what the call wrote out of the text.
    """

    value: Any = None
    _: KW_ONLY
    text: str | None = None
    images: Sequence[Image] = ()
    status: Status | str = Status.OK
    error: ErrorInfo | None = None
    show_output: bool = True

    def __post_init__(self) -> None:
        if type(self.status) is not Status:
            object.__setattr__(self, "status", Status(self.status))
        if not isinstance(self.text, (str, NoneType)):
            raise TypeError(f"Reply text must be a string, not {type(self.text).__name__}")
        if not (
            isinstance(self.images, (tuple, list)) and all(isinstance(each, Image) for each in self.images)
        ):
            raise TypeError("Reply images must be a list of Image objects")
        if not isinstance(self.error, (ErrorInfo, NoneType)):
            raise TypeError(f"Reply error must be an ErrorInfo, not {type(self.error).__name__}")


class _TextOnDemand:
    """Composes a result's text at first use: a program that gets a large value never needs it."""

    def __get__(self, result: "Result | None", owner: object = None) -> str:
        if result is None:
            return ""
        text = vars(result)["text"] = compose_text(result)
        return text


@dataclass(frozen=True, init=False)
class Result:
    """What happened to one call. Derive a changed copy with `dataclasses.replace`."""

    id: str
    name: str
    status: Status
    value: Any = None
    """What the tool returned, whole."""
    text: str = _TextOnDemand()  # type: ignore[assignment]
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

    # Written out because a frozen dataclass's own __init__ costs a tenth of a whole call.
    def __init__(
        self,
        id: str,
        name: str,
        status: Status | str,
        value: Any = None,
        text: str | None = None,
        images: tuple[Image, ...] = (),
        output: str = "",
        error: ErrorInfo | None = None,
        calls: tuple["Result", ...] = (),
        warnings: tuple[str, ...] = (),
        elapsed: float = 0.0,
        started: bool = True,
        still_running: bool = False,
        metadata: Mapping[str, Any] | None = None,
        exception: BaseException | None = None,
        text_limit: TextLimit = TextLimit(),  # noqa: B008
    ) -> None:
        fields = self.__dict__
        fields["id"] = id
        fields["name"] = name
        fields["status"] = status if type(status) is Status else Status(status)
        fields["value"] = value
        fields["images"] = images
        fields["output"] = output
        fields["error"] = error
        fields["calls"] = calls
        fields["warnings"] = warnings
        fields["elapsed"] = elapsed
        fields["started"] = started
        fields["still_running"] = still_running
        fields["metadata"] = {} if metadata is None else metadata
        fields["exception"] = exception
        fields["text_limit"] = text_limit
        if text is not None:
            fields["text"] = text or "(no text)"

    @property
    def ok(self) -> bool:
        return self.status is Status.OK

    def unwrap(self) -> Any:
        """The value if `ok`; else raise `ToolTimeoutError`, `StalledError`, `Denied` or `ToolError`."""
        if self.ok:
            return self.value
        if self.status is Status.STALLED:
            raise StalledError(self.text) from self.exception
        error_type = {Status.TIMEOUT: ToolTimeoutError, Status.DENIED: Denied}.get(self.status, ToolError)
        raise error_type(self.text, kind=self.error.kind if self.error else self.status) from self.exception


def plain_result(id: str, name: str, value: Any, elapsed: float, text_limit: TextLimit) -> Result:
    """The result of a call that only returned a value. Its other fields are the class's defaults."""
    result = Result.__new__(Result)
    fields = result.__dict__
    fields["id"], fields["name"], fields["status"], fields["value"] = id, name, Status.OK, value
    fields["images"], fields["elapsed"], fields["metadata"] = images_in(value), elapsed, {}
    fields["text_limit"] = text_limit
    return result
