"""Sizing up a piece of a value, before pydantic writes it in one unstoppable call.

Items are measured a column at a time, by type, which is three times as fast as a visit to each.
"""

import dataclasses
import functools
import gc
import io
import operator
from collections import OrderedDict, deque
from collections.abc import Container, Iterator
from itertools import chain
from types import NoneType, SimpleNamespace
from typing import Any

from .reply import Image, ToolError

MAX_SIZE = 256 * 2**20
"""A value's size is the length of its text and bytes, and `ITEM_SIZE` more for each item."""
ITEM_SIZE = 32
BINARY = (bytes, bytearray, memoryview)
SEQUENCES = (list, tuple, set, frozenset, deque)
_SIZELESS = frozenset({float, bool, NoneType})
_FEW = 32


def unusable(reason: str) -> ToolError:
    return ToolError(f"The tool ran, but its result cannot be used: {reason}.", kind="invalid_output")


def check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise unusable(f"it is over the limit of {MAX_SIZE // 2**20} MiB. Ask for less at once")


def size_of_int(number: int) -> int:
    """Writing and reading digits takes quadratic time, so one integer of 157,000 digits is the most."""
    return number.bit_length() ** 2 // 1024


def size_of_record(record: dict[Any, Any]) -> int | None:
    """The size of a small dict of plain scalars, or `None`. Columns are slow for a single row."""
    if len(record) > _FEW:
        return None
    size = ITEM_SIZE * len(record)
    for key, item in record.items():
        kind = type(item)
        if type(key) is not str or not (
            kind is str or kind in _SIZELESS or (kind is int and item.bit_length() <= 64)
        ):
            return None
        size += len(key) + (len(item) if kind is str else 0)
    return size


class NotOnePieceError(Exception):
    """It is too large or too slow to write at once, or it holds an iterator."""


class Measure:
    """The running size of one value, and what was found in it."""

    size = 0
    most = 0
    """The size at which the present piece is too large."""
    has_bytes = has_images = False
    is_awkward = False
    """Whether pydantic might write it wrongly: it has bytes, keys that may merge, or a misread type."""

    def __init__(self, split: Container[int], reads_iterators: bool) -> None:
        self._split = split  # the ids of objects that are known not to be one piece
        self._reads_iterators = reads_iterators
        self.unopened: list[Any] = []
        """One table or collection of each kind. What they hold is counted only as they are written."""

    def add(self, value: object) -> None:
        """Count `value`, or raise `NotOnePieceError` as soon as it is found to be more than a piece."""
        if type(value) is dict and (size := size_of_record(value)) is not None:
            self.grow(size)
        else:
            self._add_alike(type(value), [value])

    def grow(self, size: int) -> None:
        self.size += size
        if self.size > self.most:
            raise NotOnePieceError

    def is_misread(self, kind: type) -> bool:
        """A file is an iterator, but a tool that returns one means the object. pandas' NaT is a datetime."""
        if issubclass(kind, Iterator):
            return issubclass(kind, io.IOBase) or not self._reads_iterators
        return kind.__name__ == "NaTType"

    def _add_column(self, items: list[Any]) -> None:
        kinds = set(map(type, items))
        for kind in kinds - _SIZELESS:
            self._add_alike(kind, items if len(kinds) == 1 else [x for x in items if type(x) is kind])

    def _add_alike(self, kind: type, items: list[Any]) -> None:
        if issubclass(kind, str):
            self.grow(sum(map(len, items)))
        elif issubclass(kind, int):
            if max(map(int.bit_length, items)) > 64:
                self.grow(sum(map(size_of_int, items)))
        elif id(items[0]) in self._split:
            raise NotOnePieceError
        elif issubclass(kind, dict):
            self.grow(ITEM_SIZE * (count := sum(map(len, items))))
            self._add_dicts(items if kind is dict else list(map(dict, items)), count)
        elif issubclass(kind, SEQUENCES):
            self.grow(ITEM_SIZE * sum(map(len, items)))
            self._add_column(functools.reduce(operator.iadd, items, []))
        elif issubclass(kind, BINARY):
            self.has_bytes = self.is_awkward = True
            self.grow(sum(memoryview(item).nbytes for item in items))
        elif self.is_misread(kind):
            self.is_awkward = True
        elif issubclass(kind, Iterator):
            raise NotOnePieceError
        elif fields_of(items[0]) is not None:
            self._add_alike(dict, list(map(fields_of, items)))
        elif kind is Image:
            self.has_images = True
        elif hasattr(kind, "__len__"):
            self.unopened.append(items[0])

    def _add_dicts(self, dicts: list[Any], count: int) -> None:
        # The quickest way to all the values. It gives just those only if every key is a string.
        items, width = gc.get_referents(*dicts), len(dicts[0])
        if len(items) != count:
            keys = list(chain.from_iterable(dicts))
            self.is_awkward |= keys_may_merge(set(map(type, keys)))
            self._add_column([*keys, *chain.from_iterable(map(dict.values, dicts))])
        elif width < len(dicts) and count == width * len(dicts):
            self.grow(sum(map(len, dicts[0])) * len(dicts))
            for column in range(width):
                self._add_column(items[column::width])
        else:
            self.grow(sum(map(len, chain.from_iterable(dicts))))
            self._add_column(items)


def keys_may_merge(kinds: set[type]) -> bool:
    """Whether two keys of these types could be written alike, as `1` and `"1"` are."""
    return kinds not in ({int}, {str})


def entries_of(value: dict[Any, Any]) -> tuple[list[Any], list[Any]]:
    """The keys and values that pydantic writes. A subclass may show fewer: a multi-dict, only the first."""
    kind: Any = OrderedDict if isinstance(value, OrderedDict) else dict
    return list(kind.keys(value)), list(kind.values(value))


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, a pydantic model or a namespace."""
    kind: Any = type(value)
    if kind is SimpleNamespace:
        return dict(vars(value))
    if (names := field_names(kind)) is None:
        return None
    fields = {name: getattr(value, name, None) for name in names}
    return fields | (getattr(value, "__pydantic_extra__", None) or {})


@functools.lru_cache(1024)
def field_names(kind: Any) -> list[str] | None:
    if hasattr(kind, "__pydantic_fields__"):
        return [name for name, field in kind.__pydantic_fields__.items() if not field.exclude]
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None
