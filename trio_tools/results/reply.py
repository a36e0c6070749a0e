"""What a tool may return or raise to say more than a plain value."""

import enum
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from types import NoneType
from typing import Any

import trio


class Status(str, enum.Enum):
    """How a call ended. Each member equals its lower-case name."""

    OK = "ok"
    FAILED = "failed"
    TIMEOUT = "timeout"
    STALLED = "stalled"
    INTERRUPTED = "interrupted"
    DENIED = "denied"
    WAITING = "waiting"
    """Not an ending: the call is parked until its questions are answered."""

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class ErrorInfo:
    """Why a call was not `ok`. The model may read `message`; `line` is a program's own line."""

    kind: str
    message: str
    line: int | None = None


class Image:
    """An encoded image. Return it from a tool, alone or as an item of a list, tuple or dict."""

    # Not a dataclass: a serializer would then write the bytes into the model's text.
    __slots__ = ("_data", "_media_type")

    def __init__(self, data: bytes, media_type: str) -> None:
        if not isinstance(data, bytes):
            raise TypeError(f"Image data must be bytes, not {type(data).__name__}")
        if not (isinstance(media_type, str) and media_type.startswith("image/")):
            raise ValueError(f"Image media_type must be like 'image/png', not {media_type!r}")
        self._data = data
        self._media_type = media_type

    @property
    def data(self) -> bytes:
        """The encoded bytes."""
        return self._data

    @property
    def media_type(self) -> str:
        """Such as `image/png`."""
        return self._media_type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Image) and (self.data, self.media_type) == (other.data, other.media_type)

    def __hash__(self) -> int:
        return hash((self.data, self.media_type))

    def __repr__(self) -> str:
        return f"<{self.media_type} image, {len(self.data):,} bytes>"


def images_in(value: object) -> tuple[Image, ...]:
    """The images that `value` is, or holds as direct items."""
    if isinstance(value, Image):
        return (value,)
    if not isinstance(value, (list, tuple, dict)):
        return ()
    items = value.values() if isinstance(value, dict) else value
    return tuple([item for item in items if isinstance(item, Image)])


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
        if self.status is Status.WAITING:
            raise ValueError("a tool cannot reply with the status 'waiting': use ctx.ask")
        if not isinstance(self.text, (str, NoneType)):
            raise TypeError(f"Reply text must be a string, not {type(self.text).__name__}")
        if not (
            isinstance(self.images, (tuple, list)) and all(isinstance(each, Image) for each in self.images)
        ):
            raise TypeError("Reply images must be a list of Image objects")
        if not isinstance(self.error, (ErrorInfo, NoneType)):
            raise TypeError(f"Reply error must be an ErrorInfo, not {type(self.error).__name__}")


class ToolError(Exception):
    """Raise it from a tool or hook to fail the call with a message that the model may read."""

    def __init__(self, message: str = "", *, kind: str = "tool_error") -> None:
        super().__init__(message)
        self.kind = kind


class Denied(ToolError):
    """Raise it from a `before` hook to refuse the call."""

    def __init__(self, message: str = "", *, kind: str = "denied") -> None:
        super().__init__(message, kind=kind)


class ToolTimeoutError(ToolError, trio.TooSlowError):
    """`Result.unwrap` raises it for a call that timed out."""
