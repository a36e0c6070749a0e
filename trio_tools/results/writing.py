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
from collections.abc import Collection, Iterable
from itertools import chain, islice
from pathlib import PurePath
from types import NoneType
from typing import Any

import msgspec
import pydantic_core

from .conversions import BINARY, SPELLED, escape_key, from_tabular, spell
from .kinds import ITEM_SIZE, Budget, check_size, entries_of, fields_of, shape_of, unusable
from .models import dump_with_types, may_need_spelling
from .reply import Image

_AS_THEY_ARE = frozenset({NoneType, bool, datetime.date, uuid.UUID})
# msgspec may crash if another thread changes a list under it, so it must never call Python code.
_BUILT_IN_ZONES = frozenset({NoneType, datetime.timezone, zoneinfo.ZoneInfo})
_LONG_INTEGER = 2048  # bits. Past this, `str` may refuse it
_BATCH = 512


class UnreadError(Exception):
    """The value holds an iterator or a model, so a `Reader` must go through it first."""


def dump(plain: object, *, is_finite: bool = True) -> bytes:
    if is_finite:
        try:
            return msgspec.json.encode(plain)
        except (ValueError, TypeError):
            pass
    # Only the standard library writes NaN, and the lone surrogates that a file's name may hold.
    text = json.dumps(plain, default=_as_builtins, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")


def _as_builtins(value: object) -> object:
    return json.loads(msgspec.json.encode(value))


class Writer:
    """Writes one value. Each method gives plain JSON for a column, or that same list if it is plain already.

    `kinds` are the types that a `Reader` found in the value, if one has been through it.
    """

    def __init__(self, budget: Budget, kinds: Collection[type] | None = None, *, may_read: bool) -> None:
        self._budget = budget
        self._kinds = kinds
        self._may_read = may_read
        self._is_finite = True
        self.has_images = False
        self.stand_ins: dict[str, None] = {}

    def write(self, value: object) -> bytes:
        (plain,) = self._alike(type(value), [value])
        return dump(plain, is_finite=self._is_finite)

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
            self._budget.spend(sum(map(len, items)))
        elif kind is int:
            if max(map(int.bit_length, items)) > _LONG_INTEGER:
                return self._long_integers(items)
        elif kind is float:
            self._is_finite &= math.isfinite(sum(items))
        elif kind is dict:
            return self._dicts(items)
        elif kind is list or kind is tuple:
            return self._lists(items)
        elif kind not in _AS_THEY_ARE:
            self._budget.check_cancelled()
            return self._objects(kind, items)
        return items

    def _long_integers(self, integers: list[int]) -> list[Any]:
        # Digits take quadratic time to write and read, so one integer of 157,000 digits is the most.
        self._budget.spend(sum(each.bit_length() ** 2 for each in integers) // 1024)
        return [msgspec.Raw(pydantic_core.to_json(each)) for each in integers]

    def _lists(self, lists: list[Any]) -> list[Any]:
        count = sum(map(len, lists))
        self._budget.spend(ITEM_SIZE * count)
        if count > _BATCH * len(lists):
            return list(map(self._long_list, lists))
        items = _joined(lists)
        plain = self._column(items)
        if plain is items:
            return lists
        source = iter(plain)
        return [list(islice(source, len(each))) for each in lists]

    def _long_list(self, items: list[Any]) -> msgspec.Raw:
        """Each batch is written while it is in the processor's cache, and its copies are dropped at once."""
        was_finite = self._is_finite
        source = iter(items)
        written = bytearray(b"[")
        while batch := list(islice(source, _BATCH)):
            self._is_finite = True
            plain = self._column(batch)
            written += dump(plain, is_finite=self._is_finite)[1:-1] + b","
        self._is_finite = was_finite
        if written.endswith(b","):
            written.pop()
        written += b"]"
        return msgspec.Raw(written)

    def _dicts(self, dicts: list[Any]) -> list[Any]:
        count = sum(map(len, dicts))
        self._budget.spend(ITEM_SIZE * count)
        keys = set().union(*dicts)
        if set(map(type, keys)) - {str}:
            return self._dicts(list(map(self._with_text_keys, dicts)))
        values = _joined(map(dict.values, dicts))
        width = len(keys)
        if width < len(dicts) and count == width * len(dicts):  # the rows of a table
            self._budget.spend(sum(map(len, keys)) * len(dicts))
            plain = self._by_column(values, width)
        else:
            self._budget.spend(sum(map(len, chain.from_iterable(dicts))))
            plain = self._column(values)
        if "$bytes" in "".join(keys):  # a key may need escaping
            return _with_values([map(escape_key, each) for each in dicts], plain)
        return dicts if plain is values else _with_values(dicts, plain)

    def _by_column(self, cells: list[Any], width: int) -> list[Any]:
        written = cells
        for index in range(width):
            column = cells[index::width]
            plain = self._column(column)
            if plain is not column:
                if written is cells:
                    written = cells.copy()
                written[index::width] = plain
        return written

    def _with_text_keys(self, entries: dict[Any, Any]) -> dict[str, Any]:
        """Raises `ValueError` if two keys would merge, as `1` and `"1"` would."""
        names = pydantic_core.to_jsonable_python(dict.fromkeys(entries), fallback=self._simplify)
        return dict(zip(map(str.__str__, names), entries.values(), strict=True))

    def _objects(self, kind: Any, items: list[Any]) -> list[Any]:
        shape = shape_of(kind)
        if shape == "model":
            return self._column(self._dump_models(items))
        if shape == "iterator" and self._may_read:
            self._require_reader()
            raise unusable("it holds an iterator where no list can be put, such as in a table")
        if shape == "scalar" and issubclass(kind, SPELLED):
            if issubclass(kind, BINARY):
                self._budget.spend(sum(memoryview(each).nbytes for each in items))
            return list(map(spell, items))
        if kind is datetime.datetime and {type(each.tzinfo) for each in items} <= _BUILT_IN_ZONES:
            return items
        if shape == "record":
            return self._dicts(list(map(fields_of, items)))
        if shape == "scalar" and not issubclass(kind, _SIMPLIFIED):
            return self._column(self._by_pydantic(items))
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
        check_size(self._budget.size + ITEM_SIZE * count)

    def _require_reader(self) -> Collection[type]:
        """The types that a `Reader` found. If none has been through the value, give up so that one can."""
        if self._kinds is None:
            raise UnreadError
        return self._kinds

    def _dump_models(self, models: list[Any]) -> list[Any]:
        kinds = self._require_reader()
        holds_iterator = any(shape_of(kind) == "iterator" for kind in kinds)
        if holds_iterator and not self._may_read:  # pydantic would use it up
            return list(map(self._stand_in, models))
        if any(map(may_need_spelling, kinds)):
            return [dump_with_types(each, self._simplify) for each in models]
        return self._by_pydantic(models)

    def _by_pydantic(self, items: list[Any]) -> list[Any]:
        plain: list[Any] = pydantic_core.to_jsonable_python(items, fallback=self._simplify)
        return plain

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
        self._budget.check_cancelled()
        self.stand_ins[type(value).__name__] = None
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


def _with_values(keys: list[Any], values: list[Any]) -> list[Any]:
    """A dict for each run of keys, filled from `values` in order."""
    remaining = iter(values)
    # `zip` stops at the end of the keys, before it takes another value.
    return [dict(zip(run, remaining, strict=False)) for run in keys]


def _joined(lists: Iterable[Iterable[Any]]) -> list[Any]:
    return functools.reduce(operator.iadd, lists, [])
