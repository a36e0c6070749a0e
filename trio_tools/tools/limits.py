"""Limits on arguments. Their check runs on the event loop and cannot be interrupted, so it must be linear."""

import json
from contextlib import suppress
from contextvars import ContextVar
from decimal import Decimal
from typing import Any

import msgspec
import pydantic_core

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 200  # as in pydantic's JSON parser. Far deeper, jsonschema-rs overflows the stack

_TOO_DEEP = f"more than {MAX_DEPTH} levels of nesting"
_MOST_DIGITS = 4300  # as in Python's `int`, and that parser
_TOO_LONG = f"a number of more than {_MOST_DIGITS:,} digits"
_PLAIN = frozenset({int, float, bool, type(None)})
_ARRAYS = (list, tuple, set, frozenset)
_MOST_BYTES_PER_UNIT = 32  # of `weigh`: the longest float, with an empty key and their punctuation
_FREE_STEPS = 1_000_000
_STEPS_PER_UNIT = 4


class InvalidArguments(Exception):
    """The arguments do not fit the tool. The message is for the model.

    It is no `ValueError`, so that pydantic lets it out of a validator.
    """


class TooLarge(InvalidArguments):
    def __init__(self, what: str) -> None:
        super().__init__(f"too much to check: {what}")


def check_size(value: Any, max_bytes: int) -> int:
    """Refuse JSON text that is too long, or a dict whose compact JSON would be. Returns its rough size."""
    size = weigh(value, max_bytes) if isinstance(value, dict) else len(value)
    if size * _MOST_BYTES_PER_UNIT <= max_bytes:
        return size  # so far below the limit that the exact length does not matter
    # The rough size is never more than the length, so what is far too large is not encoded.
    if size > max_bytes or _is_longer(value, max_bytes):
        raise TooLarge(f"more than {max_bytes:,} bytes of JSON; send less in each call")
    return size


def weigh(value: object, most: int) -> int:
    """How many members and characters `value` holds, counted until they pass `most`. Refuses deep nesting."""
    size = 0
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for each in level:
            if type(each) in _PLAIN:
                continue
            if isinstance(each, (str, bytes)):
                size += len(each)
            elif isinstance(each, dict):
                size += len(each)
                below += each
                below += each.values()
            elif isinstance(each, _ARRAYS):
                size += len(each)
                below += each
            elif isinstance(each, Decimal) and len(str(each)) + abs(each.adjusted()) > _MOST_DIGITS:
                raise TooLarge(_TOO_LONG)  # making an integer of it takes quadratic time
            if size > most:  # a list that holds another many times over may have no end in sight
                return size
        if not below:
            return size
        level = below
    raise TooLarge(_TOO_DEEP)


def _is_longer(value: Any, max_bytes: int) -> bool:
    if isinstance(value, dict):
        # msgspec is ten times as fast, but it refuses more, and writes bytes a third longer than they are.
        with suppress(TypeError, ValueError, RecursionError):
            if len(msgspec.json.encode(value)) <= max_bytes:
                return False
        try:
            value = json.dumps(
                value, ensure_ascii=False, separators=(",", ":"), skipkeys=True, default=_stand_in
            )
        except ValueError:
            raise TooLarge(_TOO_LONG) from None
    if isinstance(value, str):
        value = value.encode(errors="replace")
    return len(value) > max_bytes


def _stand_in(value: object) -> object:
    """Something of the same size that JSON can hold."""
    if isinstance(value, bytes):
        return " " * len(value)
    return list(value) if isinstance(value, _ARRAYS) else None


def contents(value: object) -> list[Any]:
    """`value`, and every item and field's value in it at any depth."""
    found = [value]
    for each in found:
        if type(each) in _PLAIN or type(each) is str:
            continue
        if isinstance(each, dict):
            found += each.values()
        elif isinstance(each, (list, tuple)):
            found += each
    return found


def objects_in(value: object) -> list[dict[Any, Any]]:
    return [each for each in contents(value) if isinstance(each, dict)]


def parse_json(text: str) -> object:
    """Raises `ValueError` or `TooLarge`. A raw line break or tab inside a string is forgiven."""
    try:
        return pydantic_core.from_json(text)
    except TypeError:
        raise ValueError("it holds half of a surrogate pair") from None
    except ValueError as error:
        if str(error).startswith("recursion limit"):
            raise TooLarge(_TOO_DEEP) from None
        if not str(error).startswith("control character"):
            raise
    try:
        value = json.loads(text, strict=False)
    except RecursionError:
        raise TooLarge(_TOO_DEEP) from None
    weigh(value, len(text))  # this parser goes deeper than the limit
    return value


class Budget:
    """What one check may spend where its cost can grow faster than its input, in steps of about 0.1 µs.

    Inside its `with` block, a validator's callbacks find it in `current_budget`.
    """

    def __init__(self, size: int) -> None:
        self.seen: dict[object, Any] = {}
        """What the callbacks remember."""
        self.left: float = _FREE_STEPS + _STEPS_PER_UNIT * size
        self._refusal: str | None = None

    def spend(self, steps: float, why: str) -> None:
        self.left -= steps
        if self.left < 0:
            self._refusal = self._refusal or why
            raise TooLarge(self._refusal)

    def __enter__(self) -> "Budget":
        self._token = current_budget.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        current_budget.reset(self._token)
        # jsonschema-rs swallows a callback's exception and calls it a mismatch, so raise it again.
        if self._refusal:
            raise TooLarge(self._refusal)


current_budget: ContextVar[Budget] = ContextVar("budget")
