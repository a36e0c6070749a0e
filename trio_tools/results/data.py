"""Turning what a tool returns into data, once, for the text, the journal and programs to read."""

import array
import base64
import dataclasses
import functools
import json
import math
from collections import UserString
from collections.abc import Callable, Mapping, MappingView, Sequence, Set
from pathlib import PurePath
from typing import Any

import pydantic_core

from .conversions import BYTES_MARK, escape_key, from_tabular, is_tabular, spell_bytes
from .measuring import BINARY, ITEM_SIZE, SEQUENCES, Measure, check_size, fields_of, size_of_int, unusable
from .reply import Image, Reply, images_in
from .text import TextLimit, clip

_MARK = BYTES_MARK.encode()


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Data:
    """A value, and the one copy of it that every reader gets. `as_data` makes it."""

    value: Any
    """What the tool returned, or its `Reply` held, with iterators read into lists."""
    size: int = 0
    """As the size limit counts it: about the bytes of memory that the value takes."""
    _json: bytes | None = None  # a string cannot change, so its copy can wait until somebody reads it
    _shown: bytes | None = None  # the JSON for the text, where bytes make that differ
    stand_ins: tuple[str, ...] = ()
    """The types in it that are not data. Each object's `repr` stands in for it."""
    images: tuple[Image, ...] = ()
    """The images that the value is, or holds as direct items."""
    reply: Reply | None = None
    """The `Reply` that held the value."""

    @property
    def json(self) -> bytes:
        """The value as JSON, which may hold `NaN` and `Infinity`. Bytes are `{"$bytes": base64}`."""
        return self._json or _dump(self.value)

    @property
    def warnings(self) -> tuple[str, ...]:
        """What a model must know to read `text`."""
        if not self.stand_ins or (self.reply is not None and self.reply.text is not None):
            return ()
        kinds = ", ".join(self.stand_ins[:10])
        return (f"A repr, which may leave things out, stands in for what is not data: {kinds}.",)

    def text(self, limit: TextLimit | None = None) -> str:
        """A string as it is, `None` as nothing, and anything else as JSON, cut to `limit`."""
        if self.value is None or isinstance(self.value, str):
            return str.__str__(self.value or "")
        shown = self._shown or self.json
        return shown.decode() if limit is None else clip(shown, limit.bytes, limit.lines)


def as_data(returned: object, cancelled: Callable[[], bool] | None = None) -> Data:
    """Turn what a tool returned into data. It runs the value's own code, so call it where the tool ran.

    Raises `ToolError` for a value past the size limit, or if a slow one is still being read when
    `cancelled()` is true; and whatever an iterator in the value raises. A `Data` is returned as it is.
    """
    if returned is None or type(returned) in (bool, float):
        return Data(returned)
    if isinstance(returned, Data):
        return returned
    if isinstance(returned, Reply):
        data = as_data(returned.value, cancelled)
        data.reply = (
            returned if data.value is returned.value else dataclasses.replace(returned, value=data.value)
        )
        return data
    if isinstance(returned, (str, int)) and type(returned) in (str, int):
        size = len(returned) if isinstance(returned, str) else size_of_int(returned)
        check_size(size)
        return Data(returned, size)
    return _Conversion(cancelled, reads_iterators=True).run(returned)


def peek(value: object) -> Data:
    """`as_data` for a value that is somebody else's to use, such as arguments: it reads no iterator."""
    if value is None or type(value) in (str, bool, float):
        return Data(value)
    try:
        return _Conversion(None, reads_iterators=False).run(value)
    except Exception:
        return Data(f"<{type(value).__name__} that cannot be shown>")


def render_value(value: object) -> str:
    """The text for any value. It never raises, and leaves the value as it was."""
    return peek(value).text()


class _NotDataError(Exception):
    """The value as a whole cannot be written: it holds itself, say, or two keys that would merge."""


class _Conversion:
    def __init__(self, cancelled: Callable[[], bool] | None, *, reads_iterators: bool) -> None:
        self._measure = Measure(cancelled, reads_iterators=reads_iterators)
        self._converted: dict[int, tuple[object, object, int]] = {}  # by id: an object, its data, its size
        self._stand_ins: dict[str, None] = {}
        self._failure: Exception | None = None

    def run(self, value: object) -> Data:
        try:
            value = self._measure.read(value)
            size = self._measure.size
            spelled = self._write(value, size, spell=True)
            shown = (
                self._write(value, size, spell=False)
                if self._measure.is_awkward and _MARK in spelled
                else None
            )
        except (_NotDataError, RecursionError):
            if self._measure.lists:
                raise unusable("it holds both an iterator and something that is not data") from None
            self._stand_ins.clear()
            text = self._repr(value)
            spelled, shown = _dump(text), text.encode(errors="replace")
        images = images_in(value) if self._measure.has_images else ()
        return Data(value, self._measure.size, spelled, shown, tuple(self._stand_ins), images)

    def _write(self, value: object, size: int, *, spell: bool) -> bytes:
        """With `spell`, bytes are written for a program to restore; without, for a model to read."""
        measure = self._measure
        try:
            if not measure.is_awkward:
                # The first `$` is far quicker to find than the whole mark.
                written = _dump(value, self._convert_unless_awkward)
                if not (measure.is_awkward or (b"$" in written and _MARK in written)):
                    return written
            measure.is_awkward, measure.size = True, size  # `_convert` will count its objects again
            return _dump(self._mend(value, spell), lambda item: self._mend(self._convert(item), spell))
        except Exception:
            raise self._failure or _NotDataError from None

    def _convert_unless_awkward(self, value: object) -> object:
        plain = self._convert(value)
        return None if self._measure.is_awkward else plain  # it will all be written again

    def _mend(self, value: Any, spell: bool) -> object:
        """`value` without what pydantic would write wrongly."""
        if type(value) in (str, int, float) or value is None:
            return value
        if isinstance(value, BINARY):
            return spell_bytes(value) if spell else _bytes_as_text(bytes(value))
        if isinstance(value, SEQUENCES):
            return [self._mend(item, spell) for item in value]
        if isinstance(value, dict):
            keys = [key if isinstance(key, str) else self._key(key) for key in value]
            if len(set(keys)) < len(keys):
                raise _NotDataError
            items = [self._mend(item, spell) for item in value.values()]
            return dict(zip(map(escape_key, keys) if spell else keys, items, strict=True))
        if (fields := fields_of(value)) is None:
            return self._convert(value) if self._measure.is_misread(type(value)) else value
        if not hasattr(value, "__pydantic_serializer__"):
            return self._mend(fields, spell)
        kind: Any = type(value)
        own = value.__pydantic_serializer__
        options = {"by_alias": True, "warnings": False, "fallback": self._convert}
        config = getattr(value, "model_config", {})
        if kind not in self._measure.types_with_bytes or "ser_json_bytes" in config:
            return self._mend(own.to_python(value, mode="json", **options), spell)
        # Only Python's mode tells bytes from text, and only JSON's runs a serializer that hides a secret.
        as_json = _base64_serializer(kind).to_python(value, mode="json", **options)
        return self._mend(_with_bytes(as_json, own.to_python(value, **options)), spell)

    def _key(self, key: object) -> str:
        (text,) = pydantic_core.to_jsonable_python({key: None}, fallback=self._convert)
        return str(text)

    def _convert(self, value: object) -> object:
        """What stands for an object that pydantic does not know. The object's own code runs only once."""
        measure, before = self._measure, self._measure.size
        try:
            if known := self._converted.get(id(value)):
                measure.grow(known[2])
                return known[1]
            measure.check_cancelled()
            plain = measure.read(self._plain(value))
        except Exception as error:
            self._failure = error  # pydantic would pass on only its message
            raise
        self._converted[id(value)] = value, plain, measure.size - before
        return plain

    def _plain(self, value: Any) -> object:
        kind: Any = type(value)
        if is_tabular(kind):
            check_size(ITEM_SIZE * math.prod(length or 1 for length in getattr(value, "shape", ())))
            return from_tabular(value)
        if isinstance(value, (PurePath, UserString)):
            return str(value)
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, (Sequence, Set, MappingView, array.array)):
            check_size(ITEM_SIZE * len(value))
            return list(value)  # type: ignore[arg-type]
        if (fields := fields_of(value)) is not None:
            return fields
        return repr(value) if isinstance(value, Image) else self._repr(value)

    def _repr(self, value: object) -> str:
        self._stand_ins[type(value).__name__] = None
        try:
            return repr(value)
        except Exception:
            return f"<{type(value).__name__} that cannot be shown>"


@functools.lru_cache(256)
def _base64_serializer(model: Any) -> Any:
    """The class's own would refuse bytes that are not UTF-8."""
    config: Any = {"ser_json_bytes": "base64", "ser_json_inf_nan": "constants"}

    def configured(node: Any) -> Any:
        if type(node) is not dict:
            return type(node)(map(configured, node)) if type(node) in (list, tuple) else node
        node = {key: configured(item) for key, item in node.items()}
        if node.get("type") in ("model", "dataclass", "typed-dict"):
            node["config"] = config | node.get("config", {})
        return node

    schema = configured(model.__pydantic_core_schema__)
    return pydantic_core.SchemaSerializer(schema, config, _use_prebuilt=False)


def _with_bytes(as_json: Any, as_python: Any) -> object:
    """A model's JSON form, with bytes wherever it has only their base64."""
    if isinstance(as_python, BINARY):
        return as_python if as_json == base64.urlsafe_b64encode(as_python).decode() else as_json
    if isinstance(as_json, dict) and isinstance(as_python, dict):
        # Keys that are not strings are spelled differently, but keep their order.
        by_key = dict(zip(as_json, as_python.values(), strict=False)) | as_python
        return {key: _with_bytes(item, by_key.get(key)) for key, item in as_json.items()}
    if isinstance(as_json, list) and isinstance(as_python, SEQUENCES) and len(as_json) == len(as_python):
        return list(map(_with_bytes, as_json, as_python))
    return as_json


def _bytes_as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"<{len(data):,} bytes of binary data>"


def _dump(value: object, fallback: Callable[[Any], object] | None = None) -> bytes:
    try:
        return pydantic_core.to_json(value, fallback=fallback)
    except (pydantic_core.PydanticSerializationError, UnicodeEncodeError) as error:
        if "surrogates" not in str(error):
            raise
    # A file's name may hold lone surrogates, which only the standard library will write.
    default = functools.partial(pydantic_core.to_jsonable_python, fallback=fallback)
    return json.dumps(value, default=default, separators=(",", ":")).encode()
