"""Writing one piece of a value as JSON: by pydantic, with whatever it would get wrong put right first."""

import base64
import functools
import json
from collections.abc import Callable
from typing import Any, TypeAlias

import pydantic_core

from .conversions import BYTES_MARK, escape_key, spell_bytes
from .measuring import BINARY, SEQUENCES, Measure, entries_of, fields_of

Convert: TypeAlias = Callable[[Any], object]
"""Gives what stands for an object that pydantic does not know, and adds that to the measure."""

_MARK = BYTES_MARK.encode()


def write(value: object, measure: Measure, convert: Convert) -> tuple[bytes, bytes]:
    """The JSON that a program reads, and the JSON that a model reads. Only bytes make them differ."""
    size = measure.size

    def convert_unless_awkward(item: object) -> object:
        plain = convert(item)
        return None if measure.is_awkward else plain  # it will all be written again

    if not measure.is_awkward:
        written = dump(value, convert_unless_awkward)
        if not (measure.is_awkward or may_spell_bytes(written)):
            return written, written
    measure.size = size  # `convert` counts its objects again
    spelled = _Mender(measure, convert, spell=True).write(value)
    if not may_spell_bytes(spelled):
        return spelled, spelled
    measure.size = size
    return spelled, _Mender(measure, convert, spell=False).write(value)


def may_spell_bytes(written: bytes) -> bool:
    return b"$" in written and _MARK in written  # one character is far quicker to find


def key_as_text(key: object, convert: Convert) -> str:
    if isinstance(key, str):
        return key
    (text,) = pydantic_core.to_jsonable_python({key: None}, fallback=convert)
    return str(text)


class _Mender:
    """With `spell`, bytes are written for a program to restore; without, for a model to read."""

    def __init__(self, measure: Measure, convert: Convert, *, spell: bool) -> None:
        self._measure, self._convert, self._spell = measure, convert, spell

    def write(self, value: object) -> bytes:
        return dump(self._mend(value), lambda item: self._mend(self._convert(item)))

    def _mend(self, value: Any) -> object:
        if type(value) in (str, int, float) or value is None:
            return value
        if isinstance(value, BINARY):
            return spell_bytes(value) if self._spell else _bytes_as_text(bytes(value))
        if isinstance(value, SEQUENCES):
            return list(map(self._mend, value))
        if isinstance(value, dict):
            keys, items = entries_of(value)
            keys = [key_as_text(key, self._convert) for key in keys]
            if len(set(keys)) < len(keys):
                raise ValueError("two keys would merge")
            names = map(escape_key, keys) if self._spell else keys
            return dict(zip(names, map(self._mend, items), strict=True))
        if (fields := fields_of(value)) is None:
            return self._convert(value) if self._measure.is_misread(type(value)) else value
        return self._mend(self._by_its_serializer(value) if writes_itself(value) else fields)

    def _by_its_serializer(self, model: Any) -> object:
        kind: Any = type(model)
        own = model.__pydantic_serializer__
        options = {"by_alias": True, "warnings": False, "fallback": self._convert}
        if not self._measure.has_bytes or "ser_json_bytes" in getattr(model, "model_config", {}):
            return own.to_python(model, mode="json", **options)
        # Only Python's mode tells bytes from text, and only JSON's runs a serializer that hides a secret.
        as_json = _base64_serializer(kind).to_python(model, mode="json", **options)
        return _with_bytes(as_json, own.to_python(model, **options))


def writes_itself(value: object) -> bool:
    """Whether it has a serializer of its own, which may hide or change any of its fields."""
    return hasattr(value, "__pydantic_serializer__")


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


def describe_binary(data: bytes) -> str:
    return f"<{len(data):,} bytes of binary data>"


def _bytes_as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return describe_binary(data)


def dump(value: object, fallback: Convert | None = None) -> bytes:
    try:
        return pydantic_core.to_json(value, fallback=fallback)
    except (pydantic_core.PydanticSerializationError, UnicodeEncodeError) as error:
        if "surrogates" not in str(error):
            raise
    # A file's name may hold lone surrogates, which only the standard library will write.
    default = functools.partial(pydantic_core.to_jsonable_python, fallback=fallback)
    return json.dumps(value, default=default, separators=(",", ":")).encode()
