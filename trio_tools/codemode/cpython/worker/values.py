"""Values as they cross between a program and the host, in JSON."""

import dataclasses
import datetime
import decimal
import enum
import importlib.util
import inspect
import json
import numbers
import pathlib
import re
import types
import uuid
from collections import UserString
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from typing import Any

from . import wire

CONVERTERS: list[Callable[[Any], object]] = []
"""Tried first for what is not plain JSON, perhaps twice. One that passes returns `NotImplemented`."""


def load_file(name: str, path: str | pathlib.Path) -> Any:
    """A module of the host's, by its path: importing it would import all of its package."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_conversions = load_file("conversions", pathlib.Path(__file__).parents[3] / "results" / "conversions.py")


class UnusableValueError(TypeError):
    """A value that cannot leave the sandbox."""


def decode(data: bytes) -> Any:
    text = data.decode()
    try:
        parsed = _from_json(text)[0]
    except ValueError:  # `int` refuses over 4,300 digits
        parsed = json.loads(text, parse_int=lambda digits: int(decimal.Decimal(digits)))
    return _conversions.restore_bytes(parsed) if _may_hold_bytes(text) else parsed


def _may_hold_bytes(text: str) -> bool:
    return "$" in text and _conversions.BYTES_MARK in text  # one character is far quicker to find


def encode(value: object, what: str) -> bytes:
    try:
        data = _dump(value).encode()
        if _CONVERTED_KEY.search(data):
            json.loads(data, object_pairs_hook=_refuse_repeated_keys)
    except (TypeError, ValueError, RecursionError) as error:
        raise UnusableValueError(f"{what} cannot leave the sandbox: {error}") from None
    if len(data) > wire.MAX_VALUE:
        raise UnusableValueError(
            f"{what} cannot leave the sandbox: {len(data):,} bytes of JSON, "
            f"and the limit is {wire.MAX_VALUE // 2**20} MiB"
        )
    return data


def _dump(value: object) -> str:
    try:
        # The encoder never asks about keys. Walking every value for rare keys and bytes would be slow.
        if not _may_hold_bytes(text := "".join(_to_json(value, 0))):
            return text
    except TypeError:
        pass
    finally:
        _entered.clear()
    try:
        return "".join(_to_json(_mend(value), 0))
    finally:
        _entered.clear()


def _refuse_repeated_keys(pairs: list[tuple[Any, object]]) -> dict[Any, object]:
    if len(by_key := dict(pairs)) < len(pairs):
        raise ValueError("two keys of a dict, such as 1 and '1', would become the same string")
    return by_key


def _simplify(value: Any) -> object:
    for convert in CONVERTERS:
        if (converted := convert(value)) is not NotImplemented:
            return converted
    if isinstance(value, _BINARY):
        raise TypeError  # they take the slow way, where keys that look like theirs are escaped
    if _conversions.is_tabular(type(value)):
        return _conversions.from_tabular(value)
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, (decimal.Decimal, numbers.Rational, uuid.UUID, pathlib.PurePath, UserString)):
        return str(value)
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    return _simplify_container(value)


def _simplify_container(value: Any) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, types.SimpleNamespace):
        return vars(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (set, frozenset)):
        return _in_stable_order(value)
    if isinstance(value, Collection):
        return list(value)
    if inspect.isawaitable(value):
        raise ValueError(f"it holds a {type(value).__name__} instead of its result; `await` it first")
    if isinstance(value, Iterator):
        raise ValueError(f"it holds a {type(value).__name__} object; make a list of it first")
    raise ValueError(f"an object of type {type(value).__name__} is not data")


def _in_stable_order(items: Set[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _mend(value: Any) -> object:
    """`value` with plain keys, and its bytes spelled out."""
    if isinstance(value, dict):
        return _refuse_repeated_keys(
            [(_conversions.escape_key(_plain_key(key)), _mend(item)) for key, item in value.items()]
        )
    if isinstance(value, _BINARY):
        return _conversions.spell_bytes(value)
    if isinstance(value, (list, tuple)):
        return [_mend(item) for item in value]
    return value if isinstance(value, _SCALARS) else _mend(_simplify(value))


def _plain_key(key: object) -> object:
    plain = key if isinstance(key, (*_SCALARS, *_BINARY)) else _simplify(key)
    if isinstance(plain, bytes):
        plain = plain.decode()
    elif isinstance(plain, (datetime.date, datetime.timedelta)):  # as numpy's own become
        plain = _simplify(plain)
    if not isinstance(plain, _SCALARS):
        raise ValueError(f"it has a dict key of type {type(key).__name__}; make the keys strings")
    return plain


_CONVERTED_KEY = re.compile(rb'":(?:(?<=\d":)|(?<=true":)|(?<=false":)|(?<=null":))')
_from_json = json.JSONDecoder().raw_decode
_BINARY = (bytes, bytearray, memoryview)
_SCALARS = (str, int, float, type(None))
_entered: dict[int, object] = {}  # the containers being encoded, to tell a cycle
# JSONEncoder builds one of these for each value, which takes longer than encoding a call.
_to_json = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    _entered, _simplify, json.encoder.encode_basestring, None, ":", ",", False, False, True
)
