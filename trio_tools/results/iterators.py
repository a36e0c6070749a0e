"""Reading the iterators in a value, and putting lists in their place."""

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from .conversions import BINARY
from .kinds import ITEM_SIZE, Pass, entries_of, fields_of, shape_of, unusable

_MAX_ITEMS = 1_000_000
_WORTH_REMEMBERING = 4096
_NUMBERS = frozenset({int, float, bool, type(None)})


class Reader(Pass):
    """Goes through a value in order, since a group or a cursor must be read before the next is asked for."""

    def __init__(self, cancelled: Callable[[], bool] | None, may_read: bool) -> None:
        super().__init__(cancelled, may_read)
        self._ancestors: set[int] = set()
        # Both are by id, and keep the object so that no other takes its id.
        self._sizes: dict[int, tuple[object, int]] = {}
        self._items: dict[int, tuple[object, list[object]]] = {}
        self.kinds: set[type] = set()
        """The types that it met, but for plain strings and numbers."""
        self.found_cycle = False
        self.has_read = False

    def read(self, value: Any) -> object:
        """`value` with lists for its iterators. Only what holds one is copied."""
        kind: Any = type(value)
        self.kinds.add(kind)
        shape = shape_of(kind)
        if shape == "iterator":
            return self._read_iterator(value) if self.may_read else value
        if shape in ("scalar", "table"):
            if isinstance(value, (str, *BINARY)):
                self.spend(len(value))
            return value
        key = id(value)
        if key in self._ancestors:
            self.found_cycle = True
            return value
        if key in self._sizes:  # shared parts would take exponential time
            self.spend(self._sizes[key][1])
            return value
        start = self.size
        self._ancestors.add(key)
        read = self._read_container(value, shape)
        self._ancestors.remove(key)
        if read is value and self.size - start > _WORTH_REMEMBERING:
            self._sizes[key] = value, self.size - start
        return read

    def _read_container(self, value: Any, shape: str) -> object:
        if shape == "collection":
            self.spend(ITEM_SIZE * len(value))
            changes = self._changes(enumerate(value))
            return _with_items(value, changes) if changes else value
        entries = entries_of(value) if shape == "mapping" else fields_of(value)
        self.spend(ITEM_SIZE * len(entries))
        changes = self._changes(entries.items())
        if not changes:
            return value
        return entries | changes if shape == "mapping" else _with_fields(value, changes)

    def _changes(self, members: Iterable[tuple[Any, Any]]) -> dict[Any, object]:
        changes = {}
        for place, item in members:
            if type(item) is str:
                self.size += len(item)
            elif type(item) not in _NUMBERS and (read := self.read(item)) is not item:
                changes[place] = read
        return changes

    def _read_iterator(self, iterator: Iterator[Any]) -> list[object]:
        self.has_read = True
        items: list[object] = []
        for item in islice(iterator, _MAX_ITEMS + 1):
            items.append(self._read_item(item))
            self.spend(ITEM_SIZE)
            self.check_cancelled()
        if len(items) > _MAX_ITEMS:
            raise unusable(f"it holds an iterator of over {_MAX_ITEMS:,} items")
        # One that is met again stands for what it gave before, unless it is a cursor with a new query.
        if not items and id(iterator) in self._items and not hasattr(iterator, "fetchone"):
            return self._items[id(iterator)][1]
        self._items[id(iterator)] = iterator, items
        return items

    def _read_item(self, item: Any) -> object:
        """A dict or a list is copied, since the iterator may refill it for its next turn."""
        if type(item) is dict:
            self.size += ITEM_SIZE * len(item)
            row = item.copy()
            row |= self._changes(row.items())
            return row
        return self.read(item.copy() if type(item) is list else item)


def _with_items(collection: Any, changes: dict[int, object]) -> object:
    items = [changes.get(position, item) for position, item in enumerate(collection)]
    if isinstance(collection, tuple):
        return getattr(collection, "_make", tuple)(items)
    return items


def _with_fields(record: Any, changes: dict[str, object]) -> object:
    if getattr(record, "__pydantic_root_model__", False):  # a copy would copy its iterator
        return record.model_construct(changes["root"])
    if hasattr(record, "model_copy"):
        return record.model_copy(update=changes)
    record = copy.copy(record)
    for name, new in changes.items():
        object.__setattr__(record, name, new)
    return record
