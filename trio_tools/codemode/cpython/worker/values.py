"""Values as they cross between a program and the host, in JSON."""

import contextlib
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


_SPELLED = (*_conversions.BINARY, decimal.Decimal, complex)
_SCALARS = (str, int, float, type(None))
# The end of a key that may not have been a string.
_CONVERTED_KEY = re.compile(r'":(?:(?<=\d":)|(?<=true":)|(?<=false":)|(?<=null":))')


class UnusableValueError(TypeError):
    """A value that cannot leave the sandbox."""


def decode(data: bytes) -> Any:
    text = data.decode()
    try:
        parsed = json.loads(text)
    except ValueError:  # `int` refuses over 4,300 digits
        parsed = json.loads(text, parse_int=lambda digits: int(decimal.Decimal(digits)))
    return _conversions.restore_bytes(parsed) if _has_mark(text) else parsed


def encode(value: object, what: str) -> bytes:
    try:
        data = _dump(value).encode()
        if len(data) > wire.MAX_VALUE:
            raise ValueError(f"{len(data):,} bytes of JSON, and the limit is {wire.MAX_VALUE // 2**20} MiB")
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UnusableValueError(f"{what} cannot leave the sandbox: {error}") from None
    return data


def encode_text(data: object) -> bytes:
    """For the worker's own messages, which are plain JSON but may quote any string."""
    return _to_json(data).encode(errors="replace")


def _dump(value: object) -> str:
    """The encoder shows us no keys, and a walk in Python is several times slower. Few values need one."""
    with contextlib.suppress(TypeError):
        text = _to_json(value)
        if not _has_mark(text) and not _CONVERTED_KEY.search(text):
            return text
    return _to_json(_walk(value))


def _has_mark(text: str) -> bool:
    return "$" in text and _conversions.BYTES_MARK in text  # one character is far quicker to find


def _walk(value: Any) -> object:
    """`value` as plain JSON, with keys that are distinct strings."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, dict):
        plain = {_conversions.escape_key(_key(key)): _walk(item) for key, item in value.items()}
        if len(plain) < len(value):
            raise ValueError("two keys of a dict, such as 1 and '1', would become the same string")
        return plain
    if isinstance(value, (list, tuple)):
        return [_walk(item) for item in value]
    if isinstance(value, _SPELLED):
        return _conversions.spell(value)
    return _walk(_simplify(value))


def _key(key: object) -> str:
    if isinstance(key, str):
        return key
    if isinstance(key, _SCALARS):
        return json.dumps(key)
    if isinstance(key, bytes):
        return key.decode()
    if isinstance(key, (decimal.Decimal, complex)):
        return str(key)
    simpler = _simplify(key)
    if isinstance(simpler, (list, tuple, dict)):
        raise ValueError(f"it has a dict key of type {type(key).__name__}; make the keys strings")
    return _key(simpler)


def _simplify(value: Any) -> object:
    """One step nearer to plain JSON."""
    if isinstance(value, _SPELLED):
        raise TypeError  # these need the walk, which escapes the keys that look like theirs
    for convert in CONVERTERS:
        if (converted := convert(value)) is not NotImplemented:
            return converted
    if _conversions.is_tabular(type(value)):
        return _conversions.from_tabular(value)
    for kind, convert in _SIMPLIFIED:
        if isinstance(value, kind):
            return convert(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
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


_SIMPLIFIED: list[tuple[Any, Callable[[Any], object]]] = [
    (enum.Enum, lambda member: member.value),
    ((datetime.date, datetime.time), lambda when: when.isoformat()),
    (datetime.timedelta, lambda duration: duration.total_seconds()),
    (numbers.Integral, int),
    (numbers.Real, float),
    (numbers.Complex, complex),
    ((uuid.UUID, pathlib.PurePath, UserString), str),
    (BaseException, lambda error: f"{type(error).__name__}: {error}"),
    (types.SimpleNamespace, vars),
    (Mapping, dict),
    ((set, frozenset), _in_stable_order),
    (Collection, list),
]
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_simplify).encode
