"""Converting a value a piece at a time, so that no size of value holds the event loop, or the GIL, for long.

Nearly every value is one piece. One that is too large or too slow, or that holds an iterator, is split into
its members, which are then written in batches.
"""

import array
import base64
import codecs
import io
import math
import time
from collections import UserString
from collections.abc import Callable, Generator, Iterator, Mapping, MappingView, Sequence, Set
from itertools import chain, islice
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias, TypeVar

from .conversions import from_tabular, is_tabular
from .iterators import is_cursor, may_hold_iterator, met_again, put_back, with_fields
from .measuring import (
    BINARY,
    ITEM_SIZE,
    SEQUENCES,
    Measure,
    NotOnePieceError,
    check_size,
    entries_of,
    fields_of,
    keys_may_merge,
    size_of_int,
    unusable,
)
from .reply import Image
from .writing import describe_binary, dump, key_as_text, write, writes_itself

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]
"""Work that may be paused at each `yield`."""

_PIECE = 3 * 2**18  # a few milliseconds of work. A multiple of 3, for base64
_STRETCH = 0.025
_MAX_ITERATED = 1_000_000
_MAX_KEYS = 2_000_000  # they are listed in one step
_FEWEST_ROWS = 32  # each slice of a frame has a price for every column
_COLLECTIONS = (Sequence, Set, MappingView, array.array)
_WHOLE, _MEMBERS, _KEY = slice(None), slice(1, -1), slice(1, -len("null}"))


class _Split(NamedTuple):
    original: object  # kept, so that no other object takes its id
    value: object
    size: int
    chunks: slice | None
    batch: object


class Conversion:
    """Makes the JSON of one value. Whoever runs its `steps` calls `begin_stretch` before each run of them."""

    due = 0.0
    """When the present stretch of work should end."""
    _is_data = True
    _only_measures = _is_indivisible = _has_iterators = _may_have_changed = False
    _failure: Exception | None = None
    _batch: object = None
    """Marks an iterator's present batch. Each is read afresh: it may hold an old cursor with new rows."""

    def __init__(self, cancelled: Callable[[], bool] | None, reads_iterators: bool) -> None:
        self._cancelled = cancelled
        self._splits: dict[int, _Split | None] = {}  # by id; `None` until all its members are written
        self._converted: dict[int, tuple[object, object]] = {}  # by id: an object, and what stands for it
        self._chunks: list[tuple[bytes, bytes]] = []  # for a program, and for a model
        self.measure = Measure(self._splits, reads_iterators)
        self.stand_ins: dict[str, None] = {}

    def begin_stretch(self) -> None:
        if self.due and self._cancelled is not None and self._cancelled():
            raise unusable("the call ended while it was being read")
        self.due = time.monotonic() + _STRETCH

    def steps(self, value: object) -> Steps[tuple[object, bytes, bytes]]:
        """Gives `value` with lists for its iterators, its JSON for a program, and its text for a model."""
        try:
            if isinstance(value, str):
                self._grow(len(value))
                yield from self._write_text(value)
            elif not self._try_piece(value, _WHOLE):
                value = yield from self._split_once(value)
            if self._may_have_changed and self._is_data:  # as when a generator fills a list of errors
                self.measure.size, self._batch = 0, object()
                self._discard_output()
                value = yield from self._read(value)
        except RecursionError:
            self._is_data = False
        if not self._is_data:  # it holds itself, say, or two keys that would merge
            if self._has_iterators:
                raise unusable("it holds both an iterator and something that is not data")
            self._discard_output()
            yield from self._write_text(self._repr(value))
        if len(self._chunks) == 1:
            return value, *self._chunks[0]
        spelled = yield from _join([chunk for chunk, _ in self._chunks])
        if all(first is second for first, second in self._chunks):
            return value, spelled, spelled
        return value, spelled, (yield from _join([chunk for _, chunk in self._chunks]))

    def _discard_output(self) -> None:
        self.stand_ins.clear()
        self._chunks.clear()

    def _write_text(self, text: str, *, is_whole: bool = True) -> Steps[None]:
        """A model reads a whole value as it is, with no quotes."""
        self._put(b'"', b"" if is_whole else None)
        for part in _slices(text):
            self._put(dump(part)[_MEMBERS], part.encode(errors="replace") if is_whole else None)
            yield
        self._put(b'"', b"" if is_whole else None)

    def _try_piece(self, value: object, keep: slice) -> bool:
        measure, before = self.measure, self.measure.size
        measure.most = before + _PIECE
        measure.unopened.clear()
        try:
            measure.add(value)
            for each in measure.unopened:
                if not self._only_measures:  # pydantic's first look at a Series would hash all its labels
                    self._make_room(_least_size(each))
                elif not is_tabular(each.__class__):
                    raise NotOnePieceError  # it may hold an iterator, which only a split puts back
            self._write(value, keep)
        except (NotOnePieceError, RecursionError):
            measure.size = before
            return False
        check_size(measure.size)
        return True

    def _write(self, value: object, keep: slice) -> None:
        if self._only_measures or not self._is_data:
            return
        try:
            spelled, shown = write(value, self.measure, self._convert)
        except Exception:
            if self._failure is not None:
                try:
                    raise self._failure from None
                finally:
                    self._failure = None
            self._is_data = False
        else:
            self._put(spelled[keep], None if shown is spelled else shown[keep])

    def _write_indivisible(self, value: object, keep: slice) -> None:
        was, self._is_indivisible = self._is_indivisible, True
        self._write(value, keep)
        self._is_indivisible = was

    def _put(self, json: bytes, shown: bytes | None = None) -> None:
        if not self._only_measures:
            self._chunks.append((json, json if shown is None else shown))

    def _grow(self, size: int) -> None:
        self.measure.size += size
        check_size(self.measure.size)

    # Splitting. Each of these gives the value with lists for its iterators, and copies only what holds one.

    def _split_once(self, value: object) -> Steps[object]:
        """Look into each object once, however many places hold it."""
        known = self._splits.get(id(value))
        if id(value) not in self._splits or (known and known.batch is not self._batch):
            self._splits[id(value)], size, start = None, self.measure.size, len(self._chunks)
            read = yield from self._split(met_again(value, known.value) if known else value)
            chunks = None if self._only_measures else slice(start, len(self._chunks))
            self._splits[id(value)] = _Split(value, read, self.measure.size - size, chunks, self._batch)
            return read
        if known is None:
            self._is_data &= self._only_measures  # a model's serializer may leave the cycle out
            return value
        if self._only_measures:
            self._grow(known.size)
        elif known.chunks is None:
            yield from self._split(known.value)
        else:
            self._grow(known.size)
            self._chunks += self._chunks[known.chunks]
        return known.value

    def _split(self, value: Any) -> Steps[object]:
        kind: Any = type(value)
        if isinstance(value, str):
            self._grow(len(value))
            yield from self._write_text(value, is_whole=False)
        elif isinstance(value, BINARY):
            yield from self._split_bytes(bytes(value))
        elif isinstance(value, dict):
            if changes := (yield from self._split_dict(value)):
                return dict(zip(*entries_of(value), strict=True)) | changes
        elif isinstance(value, SEQUENCES):
            return (yield from self._split_sequence(value))
        elif isinstance(value, Iterator) and not self.measure.is_misread(kind):
            return (yield from self._split_iterator(value))
        elif (fields := fields_of(value)) is not None:
            return (yield from self._split_record(value, fields))
        elif is_tabular(kind) and hasattr(kind, "__array__") and value.shape:
            if (yield from self._split_table(value)):
                raise unusable("it holds a table that holds an iterator")
        elif isinstance(value, Mapping):
            if changes := (yield from self._split_dict(entries := dict(value))):
                return entries | changes
        elif isinstance(value, _COLLECTIONS) and not (isinstance(value, UserString) or is_tabular(kind)):
            return (yield from self._split_sequence(value))
        else:
            self._grow(size_of_int(value) if isinstance(value, int) else 0)
            self._write_indivisible(value, _WHOLE)
        return value

    def _split_bytes(self, data: bytes) -> Steps[None]:
        self._grow(len(data))
        self.measure.has_bytes = self.measure.is_awkward = True
        if self._only_measures:
            return
        self._chunks.append((b'{"$bytes":"', b'"'))
        for part in _slices(data):
            self._chunks.append((base64.b64encode(part), b""))
            yield
        start = len(self._chunks)
        try:
            for text in codecs.iterdecode(_slices(data), "utf-8"):
                self._chunks.append((b"", dump(text)[_MEMBERS]))
                yield
        except UnicodeDecodeError:
            self._chunks[start:] = [(b"", describe_binary(data).encode())]
        self._chunks.append((b'"}', b'"'))

    def _split_sequence(self, value: Any) -> Steps[object]:
        check_size(ITEM_SIZE * len(value))
        # Other code may change the original between two steps. Two kinds would be slow to list.
        items: Any = value[:] if isinstance(value, (range, array.array)) else list(value)
        if not (changes := (yield from self._write_members(_taker(iter(items))))):
            return value
        put_back(changes, items)
        return getattr(value, "_make", tuple)(items) if isinstance(value, tuple) else items

    def _split_iterator(self, iterator: Iterator[Any]) -> Steps[object]:
        self._has_iterators = True
        self._may_have_changed |= not is_cursor(iterator)
        source, items, outer = chain(iterator), list[object](), self._batch

        def take(count: int) -> list[object]:
            start, self._batch = len(items), object()
            for item in islice(source, count):
                items.append(item.copy() if type(item) in (dict, list) else item)  # it may be refilled
                # A group of `itertools.groupby`, or a cursor, must be read before the next is asked for.
                if may_hold_iterator(item) or time.monotonic() > self.due:
                    break
            if len(items) > _MAX_ITERATED:
                raise unusable(f"it holds an iterator of over {_MAX_ITERATED:,} items")
            return items[start:]

        put_back((yield from self._write_members(take)), items)
        self._batch = outer
        return items

    def _split_dict(self, value: dict[Any, Any]) -> Steps[dict[Any, object]]:
        """Gives only the entries that change."""
        if len(value) > _MAX_KEYS:
            raise unusable(f"it holds a dict of over {_MAX_KEYS:,} keys")
        keys, items = entries_of(value)
        kinds: set[type] = set()
        for part in _slices(keys, _PIECE // ITEM_SIZE):
            kinds.update(map(type, part))
            yield
        changes = yield from self._write_members(_taker(zip(keys, items, strict=True)), keyed=True)
        if keys_may_merge(kinds) and self._is_data and not self._only_measures:
            texts: set[str] = set()
            for key in keys:
                texts.add(key_as_text(key, self._plain))
                yield
            self._is_data = len(texts) == len(keys)
        return {keys[position]: item for position, item in changes.items()}

    def _split_record(self, value: Any, fields: dict[str, Any]) -> Steps[object]:
        steps = self._split_dict(fields)
        changes = yield from (self._measure_only(steps) if writes_itself(value) else steps)
        read = with_fields(value, changes) if changes else value
        if writes_itself(value):
            self._write_indivisible(read, _WHOLE)
        return read

    def _split_table(self, table: Any) -> Steps[bool]:
        """Gives whether a cell holds an iterator, whose items could not be put back."""
        check_size(size := _least_size(table))
        length = table.shape[0]
        count = _PIECE // 2 * length // size
        if hasattr(type(table), "columns"):
            count = max(count, _FEWEST_ROWS)
        elif not count:  # each row of this array must be split too
            table = getattr(table, "A", table)  # a matrix's rows are matrices
            return (yield from self._split_sequence(table)) is not table
        rows = [slice(start, start + count) for start in range(0, length or 1, count)]
        if isinstance(first := from_tabular(table, rows[0]), dict):
            for part in rows[1:]:
                first.update(from_tabular(table, part))
                yield
            if len(first) == length:
                return bool((yield from self._split_dict(first)))
            first = from_tabular(table, rows[0], keyed=False)
        rest = (from_tabular(table, part, keyed=False) for part in rows[1:])
        return bool((yield from self._write_members(_taker(chain(first, chain.from_iterable(rest))))))

    def _write_members(
        self, take: Callable[[int], list[Any]], keyed: bool = False
    ) -> Steps[dict[int, object]]:
        """Write the items or the pairs that `take(count)` gives. Gives those that change, by position."""
        changes: dict[int, object] = {}
        position, count = 0, 1
        self._put(b"{" if keyed else b"[")
        while batch := take(count):
            size, changed, parts = self.measure.size, len(changes), [batch]
            while parts:
                yield
                part = parts.pop()
                if not self._try_piece(dict(part) if keyed else part, _MEMBERS):
                    if half := len(part) // 2:
                        parts += part[half:], part[:half]
                        continue
                    item = part[0][1] if keyed else part[0]
                    self._grow(ITEM_SIZE)
                    if keyed:
                        yield from self._write_key(part[0][0])
                    if (read := (yield from self._split_once(item))) is not item:
                        changes[position] = read
                position += len(part)
                self._put(b",")
            self._converted.clear()
            fitting = len(batch) * _PIECE // 2 // (self.measure.size - size)
            # After an item that held an iterator, the next would most likely need a split too.
            count = 1 if len(changes) > changed else max(1, min(8 * len(batch), fitting))
        if position and not self._only_measures:
            self._chunks.pop()
        self._put(b"}" if keyed else b"]")
        return changes

    def _write_key(self, key: object) -> Steps[None]:
        yield from self._measure_only(self._read(key))
        self.measure.is_awkward |= keys_may_merge({type(key)})
        self._write_indivisible({key: None}, _KEY)

    def _read(self, value: object) -> Steps[object]:
        return value if self._try_piece(value, _WHOLE) else (yield from self._split_once(value))

    def _measure_only(self, steps: Steps[T]) -> Steps[T]:
        was, self._only_measures = self._only_measures, True
        outcome = yield from steps
        self._only_measures = was
        return outcome

    # Objects that pydantic does not know

    def _convert(self, value: object) -> object:
        """What stands for `value`. Its own code, such as its `repr`, runs once for a batch."""
        try:
            if id(value) not in self._converted:
                self._make_room(_least_size(value))
                self._converted[id(value)] = value, self._plain(value)
            plain = self._converted[id(value)][1]
            if not self._is_indivisible:
                self.measure.add(plain)
                return plain
            return finish(self._measure_only(self._read(plain)), self)
        except Exception as error:
            self._failure = error  # pydantic would pass on only its message
            raise

    def _make_room(self, size: int) -> None:
        if self._is_indivisible:
            check_size(size)
            if time.monotonic() > self.due:
                self.begin_stretch()
        elif self.measure.size + size > self.measure.most or time.monotonic() > self.due:
            raise NotOnePieceError

    def _plain(self, value: Any) -> object:
        kind: Any = type(value)
        if is_tabular(kind):
            return from_tabular(value)
        if isinstance(value, (PurePath, UserString)):
            return str(value)
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, _COLLECTIONS):
            return list(value)  # type: ignore[arg-type]
        if (fields := fields_of(value)) is not None:
            return fields
        return repr(value) if isinstance(value, Image) else self._repr(value)

    def _repr(self, value: object) -> str:
        self.stand_ins[type(value).__name__] = None
        try:
            return repr(value)
        except Exception:
            return f"<{type(value).__name__} that cannot be shown>"


def finish(steps: Steps[T], conversion: Conversion) -> T:
    """Run `steps` to their end, with no pause."""
    while True:
        if time.monotonic() > conversion.due:
            conversion.begin_stretch()
        try:
            next(steps)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]


def _least_size(value: Any) -> int:
    kind: Any = type(value)
    if is_tabular(kind):
        return ITEM_SIZE * math.prod(length or 1 for length in getattr(value, "shape", ()))
    return ITEM_SIZE * len(value) if isinstance(value, (Mapping, *_COLLECTIONS)) else 0


def _slices(whole: Any, length: int = _PIECE) -> Iterator[Any]:
    return (whole[start : start + length] for start in range(0, len(whole), length))


def _taker(source: Iterator[T]) -> Callable[[int], list[T]]:
    return lambda count: list(islice(source, count))


def _join(chunks: list[bytes]) -> Steps[bytes]:
    joined = io.BytesIO()  # whose `getvalue` makes no copy
    for chunk in chunks:
        joined.write(chunk)
        yield
    return joined.getvalue()
