"""Sizing up a value, and reading its iterators, before pydantic writes it in one unstoppable call.

Items are measured a column at a time, by type, which is three times as fast as a visit to each.
"""

import copy
import dataclasses
import functools
import gc
import io
import operator
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from types import NoneType, SimpleNamespace
from typing import Any

from .reply import Image, ToolError

MAX_SIZE = 256 * 2**20
"""A value's size is the length of its text and bytes, and `ITEM_SIZE` more for each item."""
ITEM_SIZE = 32
BINARY = (bytes, bytearray, memoryview)
SEQUENCES = (list, tuple, set, frozenset, deque)
_SIZELESS = (float, bool, NoneType)
_MAX_ITERATED = 1_000_000
_MAX_UNMEASURED = 256
_QUICK = 0.05  # seconds: a value that is read sooner is kept, even if its call was cancelled
_SHALLOW = 3  # sharing multiplies with depth, so only below this is it worth the time to look for it


def unusable(reason: str) -> ToolError:
    return ToolError(f"The tool ran, but its result cannot be used: {reason}.", kind="invalid_output")


def check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise unusable(f"it is over the limit of {MAX_SIZE // 2**20} MiB. Ask for less at once")


def size_of_int(number: int) -> int:
    """Writing and reading digits takes quadratic time, so one integer of 157,000 digits is the most."""
    return number.bit_length() ** 2 // 1024


def _size_of_record(record: dict[Any, Any]) -> int | None:
    """The size of a dict of plain scalars, or `None`. Columns are slow for a single row."""
    size = ITEM_SIZE * len(record)
    for key, item in record.items():
        kind = type(item)
        if type(key) is not str or not (
            kind is str or kind in _SIZELESS or (kind is int and item.bit_length() <= 64)
        ):
            return None
        size += len(key) + (len(item) if kind is str else 0)
    return size


class Measure:
    """The running size of one value, and what was found in it."""

    def __init__(self, cancelled: Callable[[], bool] | None, *, reads_iterators: bool) -> None:
        self._cancelled = cancelled
        self._began = time.monotonic()
        self._reads_iterators = reads_iterators
        self._sizes: dict[int, tuple[object, int]] = {}  # keeps each object, so that no other takes its id
        self._bytes_seen = 0
        self.size = 0
        self.lists: dict[int, list[object]] = {}
        """The items of each iterator, by its id."""
        self.types_with_bytes: set[type] = set()
        self.has_images = False
        self.is_awkward = False
        """Whether pydantic might write it wrongly: it has bytes, keys that may merge, or a misread type."""

    def read(self, value: object) -> Any:
        """Count `value` towards the limit, and return it with lists in place of its iterators."""
        if type(value) is dict and (size := _size_of_record(value)) is not None:
            self.grow(size)
            return value
        self._add_alike(type(value), [value], 0)
        return self._with_lists(value) if self.lists else value

    def grow(self, size: int) -> None:
        self.size += size
        check_size(self.size)

    def check_cancelled(self) -> None:
        if self._cancelled is not None and time.monotonic() - self._began > _QUICK and self._cancelled():
            raise unusable("the call ended while it was being read")

    def is_misread(self, kind: type) -> bool:
        """A file is an iterator, but a tool that returns one means the object. pandas' NaT is a datetime."""
        if issubclass(kind, Iterator):
            return issubclass(kind, io.IOBase) or not self._reads_iterators
        return kind.__name__ == "NaTType"

    def _add(self, items: list[Any], depth: int) -> None:
        kinds = set(map(type, items))
        for kind in kinds:
            if kind not in _SIZELESS:
                alike = items if len(kinds) == 1 else [item for item in items if type(item) is kind]
                self._add_alike(kind, alike, depth)

    def _add_alike(self, kind: type, items: list[Any], depth: int) -> None:
        if issubclass(kind, str):
            self.grow(sum(map(len, items)))
        elif issubclass(kind, int):
            if max(map(int.bit_length, items)) > 64:
                self.grow(sum(map(size_of_int, items)))
        elif issubclass(kind, (dict, *SEQUENCES)):
            if depth < _SHALLOW:
                self._add_contents(kind, items, depth)
            else:
                self._add_shared(kind, items, depth)
        elif issubclass(kind, BINARY):
            self._bytes_seen += 1
            self.is_awkward = True
            self.grow(sum(memoryview(item).nbytes for item in items))
        elif self.is_misread(kind):
            self.is_awkward = True
        elif issubclass(kind, Iterator):
            for iterator in items:
                self._add_shared(kind, [iterator], depth)
        elif fields_of(items[0]) is not None:
            self._add_shared(kind, items, depth)
        self.has_images |= kind is Image

    def _add_shared(self, kind: type, items: list[Any], depth: int) -> None:
        """Look into each object once, however many places hold it. pydantic is left to judge a cycle."""
        ids = set(map(id, items))
        if 1 < len(items) == len(ids) and self._sizes.keys().isdisjoint(ids):
            self._add_contents(kind, items, depth)
            return
        for item in items:
            if known := self._sizes.get(id(item)):
                self.grow(known[1])
            else:
                self._sizes[id(item)], before = (item, 0), self.size
                self._add_contents(kind, [item], depth)
                self._sizes[id(item)] = item, self.size - before

    def _add_contents(self, kind: type, holders: list[Any], depth: int) -> None:
        if issubclass(kind, dict):
            self._add_dicts(holders if kind is dict else list(map(dict, holders)), depth)
        elif issubclass(kind, SEQUENCES):
            self.grow(ITEM_SIZE * sum(map(len, holders)))
            self._add(functools.reduce(operator.iadd, holders, []), depth + 1)
        elif issubclass(kind, Iterator):
            self._drain(holders[0], depth)
        else:
            before = self._bytes_seen
            self._add_dicts(list(map(fields_of, holders)), depth)
            if self._bytes_seen > before:
                self.types_with_bytes.add(kind)

    def _add_dicts(self, dicts: list[Any], depth: int) -> None:
        count, width = sum(map(len, dicts)), len(dicts[0])
        self.grow(ITEM_SIZE * count)
        # The quickest way to all the values. It gives just those only if every key is a string.
        items = gc.get_referents(*dicts)
        if len(items) != count:
            keys = list(chain.from_iterable(dicts))
            self.is_awkward |= set(map(type, keys)) not in ({int}, {str})
            items = [*keys, *chain.from_iterable(map(dict.values, dicts))]
        elif width < len(dicts) and count == width * len(dicts):
            self.grow(len("".join(dicts[0])) * len(dicts))
            for column in range(width):
                self._add(items[column::width], depth + 1)
            return
        else:
            self.grow(sum(map(len, chain.from_iterable(dicts))))
        self._add(items, depth + 1)

    def _drain(self, iterator: Iterator[object], depth: int) -> None:
        items = self.lists[id(iterator)] = []
        measured, due = 0, 1
        for item in iterator:
            self.check_cancelled()
            items.append(item)
            if len(items) > _MAX_ITERATED:
                raise unusable(f"it holds an iterator of over {_MAX_ITERATED:,} items")
            if len(items) == due:
                iterators = len(self.lists)
                self._add_contents(list, [items[measured:]], depth)
                # The groups of `itertools.groupby` must each be read before the next is asked for.
                measured, due = due, due + (1 if len(self.lists) > iterators else min(due, _MAX_UNMEASURED))
        self._add_contents(list, [items[measured:]], depth)

    def _with_lists(self, value: Any) -> Any:
        """Only what holds an iterator is copied."""
        if type(value) in (str, int, float, NoneType):
            return value
        if id(value) in self.lists:
            items = self.lists[id(value)]
            return list(map(self._with_lists, items)) if len(self.lists) > 1 else items
        if isinstance(value, SEQUENCES):
            items = list(map(self._with_lists, value))
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", tuple)(items) if isinstance(value, tuple) else items
        parts = value if isinstance(value, dict) else fields_of(value) or {}
        changed = {key: new for key, old in parts.items() if (new := self._with_lists(old)) is not old}
        if not changed:
            return value
        if isinstance(value, dict):
            return {**value, **changed}
        if getattr(value, "__pydantic_root_model__", False):  # a copy would copy its iterator
            return value.model_construct(changed["root"])
        if hasattr(value, "model_copy"):
            return value.model_copy(update=changed)
        value = copy.copy(value)
        for name, new in changed.items():
            object.__setattr__(value, name, new)
        return value


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, a pydantic model or a namespace."""
    kind: Any = type(value)
    if kind is SimpleNamespace:
        return dict(vars(value))
    if (names := _field_names(kind)) is None:
        return None
    fields = {name: getattr(value, name, None) for name in names}
    return fields | (getattr(value, "__pydantic_extra__", None) or {})


@functools.lru_cache(1024)
def _field_names(kind: Any) -> list[str] | None:
    if hasattr(kind, "__pydantic_fields__"):
        return [name for name, field in kind.__pydantic_fields__.items() if not field.exclude]
    return [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None
