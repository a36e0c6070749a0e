"""Limits on what is checked. A check runs on the event loop and cannot be interrupted."""

import gc
from typing import Any

MAX_DEPTH = 200  # as in pydantic's JSON parser. Far deeper, jsonschema-rs overflows the stack
MAX_VALUES = 1_000_000
_CONTAINERS = (dict, list, tuple, set, frozenset)
_SCALARS = frozenset({str, int, float, bool, type(None)})


class TooLarge(ValueError):
    """The message says what the value has too much of."""


def count_values(value: object) -> int:
    """How many values `value` holds, at any depth. One that it holds twice counts twice."""
    count, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        containers: list[Any] = [x for x in level if type(x) not in _SCALARS and isinstance(x, _CONTAINERS)]
        if not containers:
            return count
        count += sum(map(len, containers))
        if count > MAX_VALUES:
            raise TooLarge(f"more than {MAX_VALUES:,} values")
        level = gc.get_referents(*containers)  # the items of them all, several times faster than a loop
    raise TooLarge(f"more than {MAX_DEPTH} levels of nesting")
