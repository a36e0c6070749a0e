"""What counts as a collection, a record or an iterator, and how much of them a value may hold."""

import array
import dataclasses
import functools
import io
import time
from collections import OrderedDict, UserString
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence, Set
from types import SimpleNamespace
from typing import Any

from .conversions import BINARY, is_tabular
from .reply import ToolError

MAX_SIZE = 256 * 2**20
"""A value's size is the length of its text and bytes, and `ITEM_SIZE` more for each item."""
ITEM_SIZE = 32
_GRACE = 0.025  # a value that is read within this time is kept, even if its call has ended


def unusable(reason: str) -> ToolError:
    return ToolError(f"The tool ran, but its result cannot be used: {reason}.", kind="invalid_output")


def check_size(size: int) -> None:
    if size > MAX_SIZE:
        raise unusable(f"it is over the limit of {MAX_SIZE // 2**20} MiB. Ask for less at once")


class Pass:
    """One pass over a value, and the size and the time that it has taken."""

    def __init__(self, cancelled: Callable[[], bool] | None, may_read: bool) -> None:
        self.size = 0
        self.may_read = may_read
        """Whether the value's iterators may be used up."""
        self._cancelled = cancelled
        self._next_check = time.monotonic() + _GRACE

    def spend(self, size: int) -> None:
        self.size += size
        check_size(self.size)

    def check_cancelled(self) -> None:
        if self._cancelled is not None and time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + _GRACE
            if self._cancelled():
                raise unusable("the call ended while it was being read")


@functools.lru_cache(1024)
def shape_of(kind: Any) -> str:
    """One of `table`, `iterator`, `model`, `record`, `mapping`, `collection` and `scalar`."""
    if is_tabular(kind):
        return "table"
    if issubclass(kind, (str, UserString, io.IOBase, *BINARY)):  # a tool that returns a file means the object
        return "scalar"
    if issubclass(kind, Iterator):
        return "iterator"
    if hasattr(kind, "__pydantic_fields__"):
        return "model"
    if dataclasses.is_dataclass(kind) or kind is SimpleNamespace:
        return "record"
    if issubclass(kind, Mapping):
        return "mapping"
    if issubclass(kind, (Sequence, Set, MappingView, array.array)):
        return "collection"
    return "scalar"


def entries_of(mapping: Any) -> dict[Any, Any]:
    """All that `mapping` holds. A subclass of dict may show less: a multi-dict, one value for each key."""
    if isinstance(mapping, dict) and not isinstance(mapping, OrderedDict):
        return dict(dict.items(mapping))
    return dict(mapping)


def fields_of(record: Any) -> dict[str, Any]:
    """The fields of a record or a model."""
    kind: Any = type(record)
    if kind is SimpleNamespace:
        return dict(vars(record))
    fields = {}
    for name in _field_names(kind):
        fields[name] = getattr(record, name, None)
    if extra := getattr(record, "__pydantic_extra__", None):
        fields.update(extra)
    return fields


@functools.lru_cache(1024)
def _field_names(kind: Any) -> list[str]:
    if shape_of(kind) == "model":
        return [name for name, field in kind.__pydantic_fields__.items() if not field.exclude]
    return [field.name for field in dataclasses.fields(kind)]
