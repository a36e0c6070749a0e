"""What both sides of the sandbox convert: tables into rows, and what JSON lacks into JSON and back.

A sandbox loads this file by its path, so it imports only the standard library.
"""

import base64
import datetime
import decimal
import functools
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

BYTES_MARK = '$bytes"'
"""JSON without this holds nothing that is spelled, and no key that could be taken for that."""
BINARY = (bytes, bytearray, memoryview)
SPELLED = (*BINARY, decimal.Decimal, complex, datetime.timedelta)
"""As plain strings, these would be added and compared wrongly with no error."""
_BYTES_KEY = "$bytes"
_LIKE_BYTES_KEY = re.compile(r"\$+bytes").fullmatch
_MAX_EXPONENT = 10_000
_MISSING = ("NAType", "NaTType")


def spell(value: Any) -> dict[str, str]:
    """One of the `SPELLED` types as JSON.

    All use the key `$bytes`. Journals of format 1 escape only that key, so any other might be a user's own.
    """
    if isinstance(value, decimal.Decimal):
        return {_BYTES_KEY: decimal.Decimal.__str__(value), "as": "decimal"}
    if isinstance(value, complex):
        return {_BYTES_KEY: str(value).strip("()"), "as": "complex"}
    if isinstance(value, datetime.timedelta):
        return {_BYTES_KEY: str(value // datetime.timedelta(microseconds=1)), "as": "timedelta"}
    return {_BYTES_KEY: base64.b64encode(bytes(value)).decode()}


def _read_decimal(text: str) -> decimal.Decimal:
    number = decimal.Decimal(text)
    if abs(number.adjusted()) > _MAX_EXPONENT:
        raise ValueError("whoever made an integer of it would never finish")
    return number


_READERS: dict[str, Callable[[str], object]] = {
    "bytes": base64.b64decode,
    "decimal": _read_decimal,
    "complex": complex,
    "timedelta": lambda microseconds: datetime.timedelta(microseconds=int(microseconds)),
}


def escape_key(key: Any) -> Any:
    """A dict's own key, with one more `$` if it could be taken for the key that spells bytes."""
    return "$" + key if isinstance(key, str) and _LIKE_BYTES_KEY(key) else key


def restore_bytes(parsed: Any) -> Any:
    """Undo `spell` and `escape_key` throughout parsed JSON. It may change `parsed`."""
    if type(parsed) is list:
        places: Iterable[tuple[Any, Any]] = enumerate(parsed)
    elif type(parsed) is dict:
        if _BYTES_KEY in parsed:
            with suppress(TypeError, ValueError, KeyError, ArithmeticError):  # a sandbox may send anything
                return _READERS[parsed.get("as", "bytes")](parsed[_BYTES_KEY])
        if "$$bytes" in "".join(parsed):
            parsed = {key[1:] if _LIKE_BYTES_KEY(key) else key: item for key, item in parsed.items()}
        places = parsed.items()
    else:
        return parsed
    for place, item in places:
        if type(item) is dict or type(item) is list:
            parsed[place] = restore_bytes(item)
    return parsed


def is_tabular(kind: Any) -> bool:
    """Whether `from_tabular` takes this type."""
    return _converter(kind) is not None


def from_tabular(value: Any) -> Any:
    """A database's row, a table or an array, as Python's own lists, dicts and scalars."""
    kind: Any = type(value)
    return _converter(kind)(value)


@functools.lru_cache(1024)
def _converter(kind: Any) -> Any:
    if kind.__name__ in _MISSING:
        return lambda value: None
    for module, names, convert in _TABULAR:
        # A package that nobody has imported has made no value.
        if issubclass(kind, tuple(getattr(sys.modules.get(module), name, ()) for name in names.split())):
            return convert
    return None


def _row(names: Iterable[str], cells: Iterable[object]) -> dict[str, object]:
    return dict(zip(_distinct(tuple(names)), cells, strict=True))


def _frame_rows(frame: Any, without_index: bool) -> list[dict[str, object]]:
    cells = frame.astype(object).to_numpy(copy=True)
    cells[frame.isna().to_numpy(bool)] = None
    names, columns, index = list(frame.columns), cells.T.tolist(), frame.index
    if not without_index:
        names[:0] = ["index" if name is None else name for name in index.names]
        columns[:0] = [_cells(index.get_level_values(level)) for level in range(index.nlevels)]
    rows: list[dict[str, object]] = [{} for _ in range(len(frame))]
    for key, column in zip(_distinct(tuple(map(_column_name, names))), columns, strict=True):
        for row, cell in zip(rows, column, strict=True):
            row[key] = cell
    return rows


def _series(series: Any) -> object:
    """A dict by label, unless the labels only count the rows, or repeat."""
    if _is_positions(series.index):
        return _cells(series)
    if series.index.nlevels == 1:
        by_label = dict(zip(_cells(series.index), _cells(series), strict=True))
        if len(by_label) == len(series):
            return by_label
    return _frame_rows(series.to_frame("value" if series.name is None else series.name), without_index=False)


def _is_positions(index: Any) -> bool:
    """Any other index is data, such as years or the keys of a group-by."""
    if index.name is not None or index.dtype.kind not in "iu":
        return False
    ascends = index.is_monotonic_increasing and index.is_unique
    return bool(index.empty or (ascends and index[0] == 0 and index[-1] == len(index) - 1))


def _cells(column: Any) -> list[object]:
    cells: list[object] = column.tolist()
    if getattr(column, "nlevels", 1) > 1 or not (missing := column.isna()).any():
        return cells
    return [None if absent else cell for cell, absent in zip(cells, missing.tolist(), strict=True)]


def _array(array: Any) -> object:
    dtype = array.dtype
    if dtype.names:
        return list(array) if array.ndim else {name: array[name] for name in dtype.names}
    # `tolist` would give nanoseconds as bare integers, and leave a long double as it is.
    if dtype.kind in "mM" and dtype.name.endswith(("[ns]", "[ps]", "[fs]", "[as]")):
        array = array.astype(f"{dtype.kind}8[us]")
    elif dtype.char in "gG":
        array = array.astype(float if dtype.char == "g" else complex)
    return array.tolist()


def _arrow_rows(table: Any) -> object:
    return table.rename_columns(_distinct(tuple(table.column_names))).to_pylist()


def _column_name(name: object) -> str:
    return ".".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)


@functools.lru_cache(16)
def _distinct(names: tuple[str, ...]) -> list[str]:
    """Columns' names as keys. A join may repeat a name, and the second `id` becomes `id.1`."""
    keys: dict[str, None] = {}
    for name in names:
        key, repeats = name, 0
        while key in keys:
            repeats += 1
            key = f"{name}.{repeats}"
        keys[key] = None
    return list(keys)


_TABULAR: list[tuple[str, str, Callable[[Any], object]]] = [
    ("sqlite3", "Row", lambda row: _row(row.keys(), row)),
    ("asyncpg", "Record", lambda row: _row(row.keys(), row)),
    ("sqlalchemy.engine", "Row", lambda row: _row(row._fields, row)),
    ("numpy", "generic ndarray", _array),
    ("numpy", "dtype", str),
    ("pandas", "DataFrame", lambda frame: _frame_rows(frame, _is_positions(frame.index))),
    ("pandas", "Series", _series),
    ("pandas", "Index", _cells),
    ("pandas", "Period Interval", str),
    ("pandas.api.extensions", "ExtensionArray", _cells),
    ("pandas.api.extensions", "ExtensionDtype", str),
    ("duckdb", "DuckDBPyRelation", lambda query: [_row(query.columns, row) for row in query.fetchall()]),
    ("polars", "DataFrame", lambda frame: frame.to_dicts()),
    ("polars", "Series", lambda series: series.to_list()),
    ("pyarrow", "Table RecordBatch", _arrow_rows),
    ("pyarrow", "Array ChunkedArray", lambda array: array.to_pylist()),
    ("pyarrow", "Scalar", lambda scalar: scalar.as_py()),
]
