"""How calls and results are written as JSON, and read back."""

import base64
import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

import pydantic_core

from ..results import (
    BYTES_MARK,
    Data,
    ErrorInfo,
    Image,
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
_BATCH_SIZE = 512 * 1024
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


def encode_message(message: Mapping[str, Any]) -> str:
    body = _ENCODER.encode({**message})
    if len(body) > 8 * MAX_FIELD:
        raise ValueError(f"a journalled message may hold {8 * MAX_FIELD // 2**20} MiB of JSON at most")
    return body


def fetch_messages(db: Reader, session: int) -> list[str]:
    rows = db.execute("SELECT body FROM messages WHERE session = ? ORDER BY number", (session,))
    return [body for (body,) in rows.fetchall()]


def decode_messages(bodies: list[str]) -> list[dict[str, Any]]:
    """In batches: three times as fast as one by one, and none holds the GIL for long."""
    messages: list[Any] = []
    start = size = 0
    for end, body in enumerate(bodies, 1):
        size += len(body)
        if size > _BATCH_SIZE or end == len(bodies):
            batch = f"[{','.join(bodies[start:end])}]"
            try:
                messages += pydantic_core.from_json(batch)
            except ValueError:  # it is the faster, but refuses lone surrogates and deep nesting
                messages += json.loads(batch)
            start, size = end, 0
    if len(messages) != len(bodies) or not all(type(message) is dict for message in messages):
        raise DamageError("a message is not a JSON object")
    return messages


def encode_call(id: str, name: str, kind: str, arguments: object) -> str:
    return _join(
        {
            "id": encode(id),
            "name": encode(name),
            "kind": f'"{kind}"',
            **_spelled("arguments", peek(arguments)),
        }
    )


def decode_call(stored: str) -> dict[str, Any]:
    call = decode(stored)
    return {**call, "arguments": _restored(call, "arguments")}


def encode_question(question: Question) -> str:
    return _join(
        {
            "session_id": encode(question.session_id),
            "call_id": encode(question.call_id),
            "name": encode(question.name),
            **_spelled("arguments", peek(question.arguments)),
            **_spelled("content", peek(question.content)),
        }
    )


def decode_question(id: str, expires: float, body: str) -> Question:
    fields = decode(body)
    return Question(
        id,
        fields["session_id"],
        fields["call_id"],
        fields["name"],
        _restored(fields, "arguments"),
        _restored(fields, "content"),
        expires,
    )


def encode_result(result: Result) -> str:
    """What `result` holds, but for its nested calls, which have rows of their own."""
    fields = {
        "text": encode(result.text),
        **_spelled("value", result.data),
        "elapsed": encode(result.elapsed),
    }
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
    value = _restored(fields, "value")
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
    return _bounded(peek(value).json)


def _bounded(json: bytes) -> str:
    return json.decode() if len(json) <= MAX_FIELD else _LEFT_OUT


def _spelled(name: str, data: Data) -> dict[str, str]:
    """A field, and a flag if it spells bytes: in a record without the flag, `$bytes` is a key like any."""
    text = _bounded(data.json)
    return {name: text, "bytes": "true"} if "$" in text and BYTES_MARK in text else {name: text}


def _restored(record: dict[str, Any], name: str) -> Any:
    return restore_bytes(record[name]) if "bytes" in record else record[name]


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


def decode(text: str) -> dict[str, Any]:
    fields = _DECODER.decode(text)
    if not isinstance(fields, dict):
        raise DamageError("a record is not a JSON object")
    return fields
