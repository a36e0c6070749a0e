"""How calls and results are written as JSON, and read back."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import pydantic_core

from ..results import (
    BYTES_MARK,
    Data,
    ErrorInfo,
    Image,
    OutputBuffer,
    Question,
    Result,
    Status,
    TextLimit,
    clip,
    peek,
    restore_bytes,
)
from .database import Reader
from .errors import DamageError

# Far below SQLite's limit for a row: one that it refused would hold up every later commit.
MAX_FIELD = 64 * 1024 * 1024
_LEFT_OUT = json.dumps(f"<over {MAX_FIELD // 2**20} MiB: not stored>")
_MAY_SPELL = {"arguments", "content", "value"}
_ENCODER = json.JSONEncoder(separators=(",", ":"))

Place = tuple[int, int]
"""A call's identity: its session's key, and its number there."""


class MessageRow(NamedTuple):
    session: int
    number: int
    body: str


class CallRow(NamedTuple):
    """The columns of the table `calls`."""

    session: int
    number: int
    parent_session: int | None
    parent_number: int | None
    messages: int
    queued: float
    call: str
    started: float | None = None
    status: str | None = None
    progress: str | None = None
    result: str | None = None

    @property
    def place(self) -> Place:
        return self.session, self.number


@dataclass(eq=False)
class CallInFlight:
    """A call's row while it can still change. Change it only under the writer's lock."""

    session_id: str
    row: CallRow
    has_waited: bool = False
    """Whether it may have a question or a state."""
    paused: bool = False
    output: OutputBuffer | None = None
    notes: list[str] = field(default_factory=list)
    sessions: tuple[str, ...] = ()

    def snapshot(self) -> CallRow:
        if not (self.output or self.notes or self.sessions or self.paused):
            return self.row
        output = self.output.getvalue() if self.output else ""
        progress = {"output": output, "notes": self.notes, "sessions": self.sessions, "paused": self.paused}
        return self.row._replace(progress=encode(progress))


class EndingRow(NamedTuple):
    """The `progress` of a finished call whose lingering code has ended."""

    session: int
    number: int
    queued: float
    progress: str


class QuestionRow(NamedTuple):
    id: str
    session: int
    number: int
    asked: float
    expires: float
    body: str


class Withdrawal(NamedTuple):
    """A question to remove."""

    id: str


class StateRow(NamedTuple):
    """What a parked call needs to go on. `None` removes it."""

    session: int
    number: int
    state: str | None


class FinishedWaiting(NamedTuple):
    """A call has its result, so its questions and state go, and nothing below it can go on."""

    session: int
    number: int


class Release(NamedTuple):
    """A session has closed, so other processes may open it once its other rows are stored."""


Row = MessageRow | CallRow | EndingRow | QuestionRow | Withdrawal | StateRow | FinishedWaiting | Release
"""A row replaces an earlier one of its type that has the same first two fields."""


def encode_message(message: Mapping[str, Any]) -> str:
    body = _ENCODER.encode({**message})
    if len(body) > 8 * MAX_FIELD:
        raise ValueError(f"a journalled message may hold {8 * MAX_FIELD // 2**20} MiB of JSON at most")
    return body


def fetch_messages(db: Reader, session: int) -> list[str]:
    rows = db.execute("SELECT body FROM messages WHERE session = ? ORDER BY number", (session,))
    return [body for (body,) in rows.fetchall()]


def decode_messages(bodies: Sequence[str]) -> list[dict[str, Any]]:
    return [_parse(body) for body in bodies]


def encode_call(id: str, name: str, kind: str, arguments: object) -> str:
    return _join(_encode_each(id=id, name=name, kind=kind, arguments=arguments))


def encode_question(question: Question) -> str:
    fields = _encode_each(
        session_id=question.session_id,
        call_id=question.call_id,
        name=question.name,
        arguments=question.arguments,
        content=question.content,
    )
    return _join(fields)


def decode_question(id: str, expires: float, body: str) -> Question:
    fields = decode(body)
    fields.pop("bytes", None)
    return Question(id=id, expires=expires, **fields)


def encode_result(result: Result) -> str:
    """What `result` holds, but for its nested calls, which have rows of their own."""
    fields = _encode_each(text=result.text, value=result.data, elapsed=result.elapsed)
    if result.output:
        fields["output"] = encode(result.output)
    if result.images:
        fields["images"] = _encode_images(result.images)
    if error := result.error:
        fields["error"] = encode({"kind": error.kind, "message": error.message, "line": error.line})
    if result.warnings:
        fields["warnings"] = encode(result.warnings)
    if not result.started:
        fields["started"] = "false"
    if result.still_running:
        fields["still_running"] = "true"
    if result.metadata:
        fields["metadata"] = _join({encode(str(k))[1:-1]: encode(v) for k, v in result.metadata.items()})
    return _join(fields)


def decode_result(
    id: str, name: str, status: str, stored: str, calls: tuple[Result, ...], text_limit: TextLimit
) -> Result:
    fields = decode(stored)
    value = fields["value"]
    return Result(
        id,
        name,
        Status(status),
        value=value,
        data=peek(value) if "bytes" in fields else Data(value),
        text=clip(fields["text"], text_limit.bytes, text_limit.lines),
        images=tuple(Image(base64.b64decode(i["data"]), i["media_type"]) for i in fields.get("images", ())),
        output=fields.get("output", ""),
        error=ErrorInfo(**fields["error"]) if "error" in fields else None,
        calls=calls,
        warnings=tuple(fields.get("warnings", ())),
        elapsed=fields["elapsed"],
        started=fields.get("started", True),
        still_running=fields.get("still_running", False),
        metadata=fields.get("metadata", {}),
        text_limit=text_limit,
    )


def encode(value: object) -> str:
    """`value` as JSON, whatever it is."""
    written = peek(value).json
    return written.decode() if len(written) <= MAX_FIELD else _LEFT_OUT


def _encode_each(**values: object) -> dict[str, str]:
    """With a flag if they spell bytes: in a record without the flag, `$bytes` is a key like any."""
    fields = {name: encode(value) for name, value in values.items()}
    if any("$" in fields[name] and BYTES_MARK in fields[name] for name in _MAY_SPELL & fields.keys()):
        fields["bytes"] = "true"
    return fields


def _encode_images(images: tuple[Image, ...]) -> str:
    kept, room = [], MAX_FIELD
    for image in images:
        if (room := room - len(image.data)) >= 0:
            kept.append({"media_type": image.media_type, "data": base64.b64encode(image.data).decode()})
    return json.dumps(kept)


def _join(fields: Mapping[str, str]) -> str:
    return "{" + ",".join([f'"{name}":{text}' for name, text in fields.items()]) + "}"


# By way of Decimal, because int() refuses the longest numbers that a tool can return.
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(Decimal(digits)))


def _parse(text: str) -> dict[str, Any]:
    try:
        fields = pydantic_core.from_json(text)
    except ValueError:  # it is the faster, but refuses lone surrogates, deep nesting and long numbers
        fields = _DECODER.decode(text)
    if not isinstance(fields, dict):
        raise DamageError("a record is not a JSON object")
    return fields


def decode(text: str) -> dict[str, Any]:
    fields = _parse(text)
    if "bytes" in fields:
        for name in _MAY_SPELL & fields.keys():
            fields[name] = restore_bytes(fields[name])
    return fields
