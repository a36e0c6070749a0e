"""Writing a value as JSON, with msgspec's encoder.

No fast encoder can be given a value unseen. Each writes bytes, decimals or NaN as something else without
asking, and none stops at a size. So `Writer` first looks at the types, and replaces what is not plain JSON.
It takes a whole column of like items at a time, which leaves the loops to C.
"""

import datetime
import enum
import functools
import io
import json
import math
import numbers
import operator
import uuid
import zoneinfo
from collections import UserString
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal
from itertools import chain, islice
from pathlib import PurePath
from types import NoneType
from typing import Any

import msgspec
import pydantic_core

from .conversions import BINARY, SPELLED, escape_key, from_tabular, spell
from .kinds import ITEM_SIZE, Pass, check_size, entries_of, fields_of, shape_of, unusable
from .models import dump_models
from .reply import Image

_AS_THEY_ARE = frozenset({NoneType, bool, datetime.date, uuid.UUID})
# msgspec may crash if another thread changes a list under it, so it must never call Python code.
_BUILT_IN_ZONES = frozenset({NoneType, datetime.timezone, zoneinfo.ZoneInfo})
_LONG_INTEGER = 2048  # bits. Past this, `str` may refuse it
_BATCH = 512
_DEEPEST_MODEL = 32  # a deeper one may hold itself, which only a `Reader` can tell


class UnreadError(Exception):
    """The value may hold an iterator, so a `Reader` must go through it first."""


def dump(plain: Any) -> bytes:
    try:
        return msgspec.json.encode(plain)
    except (UnicodeEncodeError, TypeError):
        # Only the standard library writes the lone surrogates that a file's name may hold.
        if isinstance(plain, dict):
            return b"{%b}" % b",".join(dump(key) + b":" + dump(item) for key, item in plain.items())
        if isinstance(plain, (list, tuple)):
            return b"[%b]" % b",".join(map(dump, plain))
        return json.dumps(plain, ensure_ascii=False).encode(errors="backslashreplace")


class Writer(Pass):
    r"""Writes one value. Each method gives plain JSON for a column, or that same list if it is plain already.

    A decimal is written as a string between the bytes `\1` and `\2`, which JSON holds nowhere else. Tables
    are full of decimals, and `Data` makes either of its forms from that with no search.

    `kinds` are the types that a `Reader` found in the value, if one has been through it.
    """

    def __init__(
        self, cancelled: Callable[[], bool] | None, may_read: bool, kinds: Collection[type] | None = None
    ) -> None:
        super().__init__(cancelled, may_read)
        self._kinds = kinds
        self.has_images = False
        self.stand_ins: set[str] = set()

    def write(self, value: object) -> bytes:
        return dump(self._alike(type(value), [value])[0])

    def _column(self, items: list[Any]) -> list[Any]:
        kinds = set(map(type, items))
        if len(kinds) == 1:
            return self._alike(kinds.pop(), items)
        replacements = {}
        for kind in kinds - _AS_THEY_ARE:
            alike = [item for item in items if type(item) is kind]
            plain = self._alike(kind, alike)
            if plain is not alike:
                replacements[kind] = iter(plain)
        if not replacements:
            return items
        return [next(replacements[type(item)]) if type(item) in replacements else item for item in items]

    def _alike(self, kind: Any, items: list[Any]) -> list[Any]:
        if kind is str:
            self.spend(sum(map(len, items)))
        elif kind is int:
            if max(map(int.bit_length, items)) > _LONG_INTEGER:
                return self._long_integers(items)
        elif kind is float:
            if not math.isfinite(sum(items)):  # msgspec would write `null`
                return [each if math.isfinite(each) else msgspec.Raw(json.dumps(each)) for each in items]
        elif kind is dict:
            return self._dicts(items)
        elif kind is list or kind is tuple:
            return self._lists(items)
        elif kind not in _AS_THEY_ARE:
            self.check_cancelled()
            return self._objects(kind, items)
        return items

    def _long_integers(self, integers: list[int]) -> list[Any]:
        # Digits take quadratic time to write and read, so one integer of 157,000 digits is the most.
        self.spend(sum(each.bit_length() ** 2 for each in integers) // 1024)
        return [msgspec.Raw(pydantic_core.to_json(each)) for each in integers]

    def _lists(self, lists: list[Any]) -> list[Any]:
        count = sum(map(len, lists))
        self.spend(ITEM_SIZE * count)
        if count > _BATCH * len(lists):
            return list(map(self._long_list, lists))
        items = _joined(lists)
        plain = self._column(items)
        if plain is items:
            return lists
        source = iter(plain)
        return [list(islice(source, len(each))) for each in lists]

    def _long_list(self, items: list[Any]) -> list[msgspec.Raw]:
        """Each batch is written while it is in the processor's cache, and its copies are dropped at once."""
        source = iter(items)
        written = []
        while batch := list(islice(source, _BATCH)):
            written.append(msgspec.Raw(dump(self._column(batch))[1:-1]))
        return written

    def _dicts(self, dicts: list[Any]) -> list[Any]:
        count = sum(map(len, dicts))
        self.spend(ITEM_SIZE * count)
        keys = set().union(*dicts)
        if set(map(type, keys)) - {str}:
            return self._dicts(list(map(self._with_text_keys, dicts)))
        if "$bytes" in "".join(keys):
            dicts = [{escape_key(key): item for key, item in each.items()} for each in dicts]
        if len(keys) < len(dicts) and count == len(keys) * len(dicts):
            return self._table(dicts)
        self.spend(sum(map(len, chain.from_iterable(dicts))))
        values = _joined(map(dict.values, dicts))
        plain = self._column(values)
        if plain is values:
            return dicts
        source = iter(plain)
        return [{key: next(source) for key in each} for each in dicts]

    def _table(self, rows: list[Any]) -> list[Any]:
        """Dicts that all have the same keys."""
        written = rows
        for key in rows[0]:
            self.spend(len(key) * len(rows))
            column = list(map(operator.itemgetter(key), rows))
            plain = self._column(column)
            if plain is not column:
                if written is rows:
                    written = list(map(dict.copy, rows))
                for row, cell in zip(written, plain, strict=True):
                    row[key] = cell
        return written

    def _with_text_keys(self, entries: dict[Any, Any]) -> dict[str, Any]:
        """Raises `ValueError` if two keys would merge, as `1` and `"1"` would."""
        names = pydantic_core.to_jsonable_python(dict.fromkeys(entries), fallback=self._simplify)
        return dict(zip(map(str.__str__, names), entries.values(), strict=True))

    def _objects(self, kind: Any, items: list[Any]) -> list[Any]:
        shape = shape_of(kind)
        if shape == "model":
            return self._column(self._dump_models(items))
        if shape == "iterator" and self.may_read:
            if self._kinds is None:
                raise UnreadError
            raise unusable("it holds an iterator where no list can be put, such as in a table")
        if issubclass(kind, Decimal):
            return _decimals(items)
        if shape == "scalar" and issubclass(kind, SPELLED):
            if issubclass(kind, BINARY):
                self.spend(sum(memoryview(each).nbytes for each in items))
            return list(map(spell, items))
        if kind is datetime.datetime and {type(each.tzinfo) for each in items} <= _BUILT_IN_ZONES:
            return items
        if shape == "record":
            return self._dicts(list(map(fields_of, items)))
        if shape == "scalar" and not issubclass(kind, _SIMPLIFIED):
            return self._column(pydantic_core.to_jsonable_python(items, fallback=self._simplify))
        self._check_room(items, shape)
        return self._column(list(map(from_tabular if shape == "table" else self._simplify, items)))

    def _check_room(self, items: list[Any], shape: str) -> None:
        """A range or a broadcast array takes no memory until it is listed."""
        if shape == "table" and hasattr(type(items[0]), "shape"):
            count = sum(math.prod(length or 1 for length in each.shape) for each in items)
        elif shape in ("mapping", "collection"):
            count = sum(map(len, items))
        else:
            return
        check_size(self.size + ITEM_SIZE * count)

    def _dump_models(self, models: list[Any]) -> Any:
        kinds = self._kinds or _kinds_in(models)
        holds_iterator = any(shape_of(kind) == "iterator" for kind in kinds)
        if holds_iterator and not self.may_read:  # pydantic would use it up
            return list(map(self._stand_in, models))
        return dump_models(models, kinds, self._simplify)

    def _simplify(self, value: Any) -> object:
        """One step nearer to plain JSON, for what pydantic does not know or would write wrongly."""
        kind: Any = type(value)
        shape = shape_of(kind)
        if shape == "table":
            return from_tabular(value)
        if isinstance(value, enum.Enum):
            return value.value
        if shape == "mapping":
            return entries_of(value)
        if shape == "collection":
            return list(value)
        if shape == "record":
            return fields_of(value)
        for base, convert in _SCALARS.items():
            if isinstance(value, base):
                return convert(value)
        if isinstance(value, Image):
            self.has_images = True
            return repr(value)
        return self._stand_in(value)

    def _stand_in(self, value: object) -> str:
        self.check_cancelled()
        self.stand_ins.add(type(value).__name__)
        return safe_repr(value)


_SCALARS: dict[Any, Any] = {
    str: str.__str__,
    UserString: str,
    PurePath: str,
    numbers.Integral: int,
    numbers.Real: float,
    numbers.Complex: complex,
}
_SIMPLIFIED = (*_SCALARS, enum.Enum, io.IOBase)  # pydantic would use up a file


def safe_repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return f"<{type(value).__name__} that cannot be shown>"


def _decimals(decimals: list[Decimal]) -> list[msgspec.Raw]:
    # A subclass's own `str` may give a currency, or an enum's name.
    text = '"\2,\1"'.join(map(Decimal.__str__, decimals))
    return list(map(msgspec.Raw, f'\1"{text}"\2'.encode().split(b",")))


def _kinds_in(models: list[Any]) -> set[type]:
    """The types in plain models, found far sooner than by a `Reader`. Gives up on any that need one."""
    kinds: set[type] = set()
    level = models
    for _ in range(_DEEPEST_MODEL):
        found = set(map(type, level))
        kinds |= found
        groups: list[Any] = []
        for kind in found:
            shape = shape_of(kind)
            if shape in ("scalar", "table"):
                continue
            alike: list[Any] = [each for each in level if type(each) is kind]
            if shape == "collection":
                groups += alike
            elif kind is dict:
                groups += map(dict.values, alike)
            elif shape == "model" and not any(getattr(each, "__pydantic_extra__", None) for each in alike):
                groups += [vars(each).values() for each in alike]
            else:
                raise UnreadError
        if not groups:
            return kinds
        check_size(ITEM_SIZE * sum(map(len, groups)))
        level = _joined(groups)
    raise UnreadError


def _joined(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return functools.reduce(operator.iadd, lists, [])
