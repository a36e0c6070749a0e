"""Turning what a tool returns into data, once, for the text, the journal and programs to read."""

import base64
import dataclasses
import datetime
import re
from collections.abc import Callable
from contextlib import suppress
from types import NoneType
from typing import Any

import pydantic_core

from .conversions import BYTES_MARK
from .iterators import Reader
from .kinds import MAX_SIZE
from .reply import Image, Reply, ToolError, images_in
from .text import TextLimit, clip
from .writing import UnreadError, Writer, dump, safe_repr

# Two keys would merge, say, or a model's serializer failed.
_NOT_DATA = (ValueError, TypeError, OverflowError, RecursionError, pydantic_core.PydanticSerializationError)
# A quote inside a string is escaped, so these match nothing there.
_BYTES = re.compile(rb'{"\$bytes":"([^"]*)"}')
_COMPLEX = re.compile(rb'{"\$bytes":("[^"]*"),"as":"complex"}')
_DURATION = re.compile(rb'{"\$bytes":"([^"]*)","as":"timedelta"}')
_ESCAPED_KEY = re.compile(rb'"\$(?<=[{,]"\$)(?=\$+bytes":)')


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Data:
    """A value, and the one copy of it that every reader gets. `as_data` makes it."""

    value: Any
    """What the tool returned, or its `Reply` held, with iterators read into lists."""
    size: int = 0
    """As the size limit counts it: about the bytes of memory that the value takes."""
    _json: bytes | None = None  # a string cannot change, so its copy can wait until somebody reads it
    _repr: str | None = None  # the text of a value that has no JSON at all
    stand_ins: tuple[str, ...] = ()
    """The types in it that are not data. Each object's `repr` stands in for it."""
    images: tuple[Image, ...] = ()
    """The images that the value is, or holds as direct items."""
    reply: Reply | None = None
    """The `Reply` that held the value."""

    @property
    def json(self) -> bytes:
        """The value as JSON, which may hold `NaN` and `Infinity`. `restore_bytes` reads what is spelled."""
        return self._written().replace(b"\1", b'{"$bytes":').replace(b"\2", b',"as":"decimal"}')

    @property
    def plain_json(self) -> bytes:
        """`json` for other software to read: decimals, complex numbers and durations are strings."""
        json = self._written().replace(b"\1", b"").replace(b"\2", b"")
        if not _has_mark(json):
            return json
        return _DURATION.sub(_show_duration, _COMPLEX.sub(rb"\1", json))

    def _written(self) -> bytes:
        """As a `Writer` gives it, with each decimal between two control bytes."""
        if self._json is not None:
            return self._json
        if type(self.value) is str:
            return dump(self.value)
        return _convert(self.value, None, may_read=False)._written()

    @property
    def warnings(self) -> tuple[str, ...]:
        """What a model must know to read `text`."""
        if not self.stand_ins or (self.reply is not None and self.reply.text is not None):
            return ()
        kinds = ", ".join(self.stand_ins[:10])
        return (f"A repr, which may leave things out, stands in for what is not data: {kinds}.",)

    def text(self, limit: TextLimit | None = None) -> str:
        """A string as it is, `None` as nothing, and anything else as JSON, which is cut to `limit`."""
        if isinstance(self.value, (str, NoneType)):
            text = str.__str__(self.value or "")
            return clip(text, limit.bytes, limit.lines) if limit and len(text) > limit.bytes else text
        if self._repr is not None:
            shown = self._repr.encode(errors="replace")
        else:
            shown = self.plain_json
            if _has_mark(shown):
                shown = _ESCAPED_KEY.sub(b'"', _BYTES.sub(_show_bytes, shown))
        return shown.decode() if limit is None else clip(shown, limit.bytes, limit.lines)


def as_data(returned: object, cancelled: Callable[[], bool] | None = None) -> Data:
    """Turn what a tool returned into data. It runs the value's own code, so call it where the tool ran.

    Raises `ToolError` for a value past the size limit, or if a slow one is still being read when
    `cancelled()` is true; and whatever an iterator in the value raises. A `Data` is returned as it is.
    """
    if not isinstance(returned, Reply):
        return _convert(returned, cancelled, may_read=True)
    data = as_data(returned.value, cancelled)
    data.reply = returned
    if data.value is not returned.value:
        data.reply = dataclasses.replace(returned, value=data.value)
    return data


def peek(value: object) -> Data:
    """`as_data` for a value that is somebody else's to use, such as arguments: it reads no iterator."""
    try:
        return _convert(value, None, may_read=False)
    except Exception:
        return Data(f"<{type(value).__name__} that cannot be shown>")


def render_value(value: object) -> str:
    """The text for any value. It never raises, and leaves the value as it was."""
    return peek(value).text()


def _convert(value: object, cancelled: Callable[[], bool] | None, *, may_read: bool) -> Data:
    """Most values can be written as they are. The rest are first read, and are then data or a `repr`."""
    if type(value) is Data:
        return value
    if type(value) is str and len(value) <= MAX_SIZE:
        return Data(value, len(value))
    # Any failure leads to the second try, even the size limit: a value that holds itself looks too large.
    with suppress(UnreadError, ToolError, *_NOT_DATA):
        return _write(value, Writer(cancelled, may_read))
    return _read_and_write(value, cancelled, may_read)


def _read_and_write(value: object, cancelled: Callable[[], bool] | None, may_read: bool) -> Data:
    reader = Reader(cancelled, may_read)
    try:
        value = reader.read(value)
    except RecursionError:
        if reader.has_read:
            raise  # its repr would lack what was read
        return _by_repr(value)
    try:
        return _write(value, Writer(cancelled, may_read, reader.kinds))
    except _NOT_DATA:
        return _by_repr(value)
    except ToolError:
        if reader.found_cycle:
            return _by_repr(value)
        raise


def _write(value: object, writer: Writer) -> Data:
    json = writer.write(value)
    images = images_in(value) if writer.has_images else ()
    return Data(value, writer.size, json, None, tuple(sorted(writer.stand_ins)), images)


def _by_repr(value: object) -> Data:
    text = safe_repr(value)
    return Data(value, len(text), dump(text), text, (type(value).__name__,))


def _has_mark(json: bytes) -> bool:
    return b"$" in json and BYTES_MARK.encode() in json  # one character is far quicker to find


def _show_duration(spelled: re.Match[bytes]) -> bytes:
    return pydantic_core.to_json(datetime.timedelta(microseconds=int(spelled[1])))


def _show_bytes(spelled: re.Match[bytes]) -> bytes:
    data = base64.b64decode(spelled[1])
    try:
        return dump(data.decode())
    except UnicodeDecodeError:
        return dump(f"<{len(data):,} bytes of binary data>")
