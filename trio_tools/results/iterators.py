"""A value has several readers (the text, the journal, a program), and an iterator serves only the first."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from .errors import ToolError

_MOST_ITEMS = 1_000_000
_MOST_PROBES = 200
_SCALARS = frozenset({str, int, float, bool, type(None)})


def read_iterators(value: Any) -> Any:
    """`value`, with generators, `map`s and the like read into lists.

    Large values are only sampled for them, since their rows are alike; one that has none is not copied.
    """
    if type(value) in _SCALARS:
        return value
    pending = [value]
    for each in islice(pending, _MOST_PROBES):
        if type(each) is dict:
            pending += [item for item in islice(each.values(), _MOST_PROBES) if type(item) not in _SCALARS]
        elif type(each) in (list, tuple):
            pending += [item for item in each[:4] if type(item) not in _SCALARS]
        elif _is_lazy(each):
            return _read(value)
    return value


def _is_lazy(value: object) -> bool:
    # Files and cursors are iterators too, but a tool that returns one means the object.
    return type(value).__module__ in ("builtins", "itertools") and isinstance(value, Iterator)


def _read(value: Any) -> Any:
    if _is_lazy(value):
        value = list(islice(value, _MOST_ITEMS + 1))
        if len(value) > _MOST_ITEMS:
            raise ToolError(
                f"The tool ran, but returned an iterator of over {_MOST_ITEMS:,} items.",
                kind="invalid_output",
            )
    if type(value) is dict:
        return {key: _read(item) for key, item in value.items()}
    return type(value)(map(_read, value)) if type(value) in (list, tuple) else value
