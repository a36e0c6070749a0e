"""Limits on what is checked. A check runs on the event loop and cannot be interrupted."""

import gc
import json
from typing import Any

import pydantic_core

MAX_DEPTH = 200  # as in pydantic's JSON parser. Far deeper, jsonschema-rs overflows the stack
MAX_VALUES = 1_000_000
MAX_VALUES_IN_TEXT = 250_000  # several times what a model can write in one reply
MAX_LENGTH = 32 * 1024 * 1024
_CONTAINERS = (dict, list, tuple, set, frozenset)
_SCALARS = frozenset({str, int, float, bool, type(None)})


class TooLarge(Exception):
    """The message says what there is too much of. No `ValueError`, so that pydantic lets it through."""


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


def count_in_text(text: str, counted: int = 0) -> int:
    """`counted`, plus about how many values JSON `text` holds, without parsing it."""
    if len(text) > MAX_LENGTH:
        raise TooLarge(f"JSON text longer than {MAX_LENGTH:,} characters")
    allowed = MAX_VALUES_IN_TEXT - counted
    count = _count_punctuation(text, allowed)
    if count > allowed:  # much of it may be inside strings
        if "\\" in text:
            text = text.replace("\\\\", "").replace('\\"', "")
        # A value has at most four quotes, two of them its name's. Past that many, the rest counts whole.
        count = _count_punctuation("".join(text.split('"', 4 * allowed)[::2]), allowed)
    if count > allowed:
        raise TooLarge(f"more than {MAX_VALUES_IN_TEXT:,} values in JSON text")
    return counted + count


def _count_punctuation(text: str, enough: int) -> int:
    count = text.count(",")
    return count if count > enough else count + text.count("[") + text.count("{")


def parse_json(text: str) -> object:
    """Raises `ValueError`. A raw line break or tab inside a string is forgiven."""
    try:
        return pydantic_core.from_json(text)
    except TypeError:
        raise ValueError("it holds half of a surrogate pair") from None
    except ValueError as error:
        if not str(error).startswith("control character"):
            raise
    value = json.loads(text, strict=False)
    count_values(value)  # this parser does not limit the depth
    return value
