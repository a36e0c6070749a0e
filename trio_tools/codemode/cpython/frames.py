"""Reads what a worker sends. It does no I/O, and takes every byte to be hostile."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, FiniteFloat, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from ..engine import Raised, Remark, Request, Returned, Stalled, Step, WorkerError, read_json
from ..limits import too_much, weigh
from .worker import wire

_HEADER_SIZE = wire.HEADER.size
_MAX_REMARKS = 50
_MAX_SHORT_FRAME = 4096
_MAX_SIZES = dict.fromkeys((wire.STEP, wire.PICTURE, wire.CLOCK), wire.MAX_FRAME) | dict.fromkeys(
    (wire.READY, wire.NEED, wire.PLACE), _MAX_SHORT_FRAME
)


def protocol_error(fault: str) -> WorkerError:
    return WorkerError(f"The sandbox broke its protocol: it sent {fault}.")


class FrameReader:
    """Holds at most one frame, and the chunk that ended it, if `next_frame` is called after each `feed`."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_frame(self) -> tuple[bytes, bytearray] | None:
        buffer = self._buffer
        if len(buffer) < _HEADER_SIZE:
            return None
        kind, size = wire.HEADER.unpack_from(buffer)
        if size > _MAX_SIZES.get(kind, -1):
            raise protocol_error("a frame that is too long, or of no known kind")
        end = _HEADER_SIZE + size
        if len(buffer) < end:
            return None
        payload = buffer[_HEADER_SIZE:end]
        del buffer[:end]
        return kind, payload


_Id = Annotated[int, Field(ge=0, lt=2**63)]
_Line = Annotated[int, Field(ge=0, lt=2**31)] | None
_Text = Annotated[str, Field(max_length=2000)]
_Remarks = Annotated[
    list[Annotated[tuple[_Line, _Text], AfterValidator(Remark._make)]], Field(max_length=_MAX_REMARKS)
]
# Without fail_fast, a long list of bad items would make a far longer list of errors.
_Calls = Annotated[
    list[tuple[_Id, _Text, list[Any], dict[str, Any], _Line]],
    Field(max_length=wire.MAX_CALLS_IN_STEP, fail_fast=True),
]


class _Ending(TypedDict, total=False):
    returned: Returned
    raised: Raised
    stalled: Annotated[_Remarks, AfterValidator(Stalled)]


def _parser(shape: Any) -> Callable[[bytes | bytearray], Any]:
    validate = TypeAdapter(shape).validator.validate_python

    def parse(payload: bytes | bytearray) -> Any:
        try:
            return validate(read_json(payload))
        except ValidationError:
            pass
        except ValueError as error:
            if "recursion limit" in str(error):
                raise too_much("it is nested about 200 levels deep, or more") from None
            if "number out of range" in str(error):
                raise too_much(
                    "it holds an integer of more than 4,300 digits, which must go as a string"
                ) from None
        raise protocol_error("a malformed frame")

    return parse


parse_need = _parser(tuple[Literal["module", "zone", "zones"], str])
parse_greeting = _parser(int | str)
parse_place = _parser(_Line)
_parse_step = _parser(
    tuple[
        _Calls,
        Annotated[list[_Id], Field(fail_fast=True)],
        FiniteFloat | None,
        Annotated[_Ending, Field(min_length=1, max_length=1)] | None,
        _Remarks,
    ]
)


def parse_step(payload: bytes | bytearray) -> Step:
    size = weigh(payload)
    calls, cancelled, wake_at, endings, warnings = _parse_step(payload)
    step = Step(list(map(Request._make, calls)), cancelled, wake_at, size=size)
    if endings is not None:
        (step.ending,) = endings.values()
        step.warnings = warnings
    return step


def parse_picture(payload: bytearray) -> bytes:
    if not payload.startswith(b"\x89PNG\r\n\x1a\n") or not payload.endswith(b"IEND\xaeB`\x82"):
        raise protocol_error("a picture that is not a PNG")
    return bytes(payload)


def parse_readings(payload: bytearray) -> bytes:
    """Only another worker will read them."""
    if not re.fullmatch(rb"\[[0-9, ]*\]", payload):
        raise protocol_error("a malformed frame")
    return bytes(payload)
