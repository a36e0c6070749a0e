"""Reads what a worker sends. It does no I/O, and takes every byte to be hostile."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, FiniteFloat, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from ..engine import Ending, Raised, Remark, Request, Returned, Stalled, Step, WorkerError, read_json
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
_Remarks = Annotated[
    list[tuple[_Line, Annotated[str, Field(max_length=2000)]]], Field(max_length=_MAX_REMARKS)
]
# Without fail_fast, a long list of bad items would make a far longer list of errors.
_Calls = Annotated[
    list[tuple[_Id, Annotated[str, Field(max_length=2000)], list[Any], dict[str, Any], _Line]],
    Field(max_length=wire.MAX_CALLS_IN_STEP, fail_fast=True),
]
_Cancelled = Annotated[list[_Id], Field(fail_fast=True)]


class _Waits(TypedDict):
    waits: _Remarks


class _Ending(TypedDict, total=False):
    returned: Returned
    raised: Raised
    stalled: _Waits


def _one_ending(fields: _Ending) -> Ending:
    if len(fields) != 1:
        raise ValueError("not exactly one ending")
    if "stalled" in fields:
        return Stalled([Remark(*wait) for wait in fields["stalled"]["waits"]])
    return fields.get("returned") or fields["raised"]


_STEP = TypeAdapter[Any](
    tuple[
        _Calls,
        _Cancelled,
        FiniteFloat | None,
        Annotated[_Ending, AfterValidator(_one_ending)] | None,
        _Remarks,
    ]
)
_NEED = TypeAdapter[tuple[str, str]](tuple[Literal["module", "zone", "zones"], str])
_READY = TypeAdapter[int | str](int | str)
_PLACE = TypeAdapter[int | None](_Line)


def parse_step(payload: bytes | bytearray) -> Step:
    size = weigh(payload)
    calls, cancelled, wake_at, ending, warnings = _parse(_STEP, payload)
    remarks = [Remark(*warning) for warning in warnings] if ending else ()
    return Step(list(map(Request._make, calls)), cancelled, wake_at, ending, remarks, size)


def parse_need(payload: bytes | bytearray) -> tuple[str, str]:
    what, name = _parse(_NEED, payload)
    return what, name


def parse_greeting(payload: bytes | bytearray) -> int | str:
    greeting: int | str = _parse(_READY, payload)
    return greeting


def parse_picture(payload: bytes | bytearray) -> bytes:
    if not payload.startswith(b"\x89PNG\r\n\x1a\n") or not payload.endswith(b"IEND\xaeB`\x82"):
        raise protocol_error("a picture that is not a PNG")
    return bytes(payload)


def parse_readings(payload: bytes | bytearray) -> bytes:
    """Only another worker will read them."""
    if not re.fullmatch(rb"\[[0-9, ]*\]", payload):
        raise protocol_error("a malformed frame")
    return bytes(payload)


def parse_place(payload: bytes | bytearray) -> int | None:
    line: int | None = _parse(_PLACE, payload)
    return line


def _parse(adapter: TypeAdapter[Any], payload: bytes | bytearray) -> Any:
    try:
        return adapter.validator.validate_python(read_json(payload))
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
