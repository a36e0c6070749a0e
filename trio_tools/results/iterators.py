"""Finding the iterators in a value, and putting what was read from them in their place."""

import copy
import functools
import gc
from collections.abc import Iterator, Sized
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any

from .conversions import is_tabular
from .measuring import BINARY, SEQUENCES, field_names, fields_of

_MOST_AT_ONCE = 2000


def may_hold_iterator(value: object) -> bool:
    """Also true of what is too large to look through. On one row, `Measure` is several times as slow."""
    pending: list[Any] = [value]
    for item in pending:
        if _is_leaf(item.__class__):
            continue
        if not isinstance(item, (dict, *SEQUENCES)):
            item = fields_of(item)
        if item is None or len(pending) + len(item) > _MOST_AT_ONCE:
            return True
        pending += gc.get_referents(item)
    return False


@functools.lru_cache(1024)
def _is_leaf(kind: Any) -> bool:
    if issubclass(kind, (str, *BINARY)) or is_tabular(kind):
        return True
    return not (issubclass(kind, (Iterator, Sized, SimpleNamespace)) or field_names(kind) is not None)


def is_cursor(iterator: object) -> bool:
    return hasattr(iterator, "fetchone")


def met_again(value: object, read: object) -> object:
    """An iterator stands for what was `read` from it, unless it has been refilled, as a cursor always is."""
    if read is value or not isinstance(value, Iterator) or is_cursor(value):
        return value
    return chain(first, value) if (first := list(islice(value, 1))) else read


def put_back(changes: dict[int, object], items: list[object]) -> None:
    for position, item in changes.items():
        items[position] = item


def with_fields(value: Any, changes: dict[str, object]) -> object:
    if getattr(value, "__pydantic_root_model__", False):  # a copy would copy its iterator
        return value.model_construct(changes["root"])
    if hasattr(value, "model_copy"):
        return value.model_copy(update=changes)
    value = copy.copy(value)
    for name, new in changes.items():
        object.__setattr__(value, name, new)
    return value
