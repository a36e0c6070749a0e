"""Turns a program's values into JSON for the host."""

import dataclasses
import datetime
import decimal
import enum
import inspect
import json
import numbers
import pathlib
import re
import types
import uuid
from collections import UserString
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any

from . import wire


class UnusableValueError(TypeError):
    """A value that cannot leave the sandbox."""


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
        return "".join(_to_json(value, 0))
    except TypeError:
        # The encoder never asks about keys. Walking every value for the rare date or enum key would be slow.
        _entered.clear()
        return "".join(_to_json(_with_plain_keys(value), 0))
    finally:
        _entered.clear()


def _refuse_repeated_keys(pairs: list[tuple[Any, object]]) -> dict[Any, object]:
    if len(by_key := dict(pairs)) < len(pairs):
        raise ValueError("two keys of a dict, such as 1 and '1', would become the same string")
    return by_key


def _simplify(value: Any) -> object:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, (decimal.Decimal, numbers.Rational, uuid.UUID, pathlib.PurePath, UserString)):
        return str(value)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return _as_text(bytes(value))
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


def _as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise ValueError("it holds bytes that are not UTF-8 text; encode them with base64") from None


def _with_plain_keys(value: Any) -> object:
    if isinstance(value, dict):
        return _refuse_repeated_keys(
            [(_plain_key(key), _with_plain_keys(item)) for key, item in value.items()]
        )
    if isinstance(value, (list, tuple)):
        return [_with_plain_keys(item) for item in value]
    return value if isinstance(value, _SCALARS) else _with_plain_keys(_simplify(value))


def _plain_key(key: object) -> object:
    plain = key if isinstance(key, _SCALARS) else _simplify(key)
    if not isinstance(plain, _SCALARS):
        raise ValueError(f"it has a dict key of type {type(key).__name__}; make the keys strings")
    return plain


_CONVERTED_KEY = re.compile(rb'":(?:(?<=\d":)|(?<=true":)|(?<=false":)|(?<=null":))')
_SCALARS = (str, int, float, type(None))
_entered: dict[int, object] = {}  # the containers being encoded, to tell a cycle
# JSONEncoder builds one of these for each value, which takes longer than encoding a call.
_to_json = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    _entered, _simplify, json.encoder.encode_basestring, None, ":", ",", False, False, True
)
