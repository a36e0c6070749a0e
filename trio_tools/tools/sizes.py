"""Limits on the work of a check, which runs on the event loop and cannot be interrupted.

Work is counted, not timed, so that the same arguments always get the same answer. A unit is about
0.06 µs, and each weight was measured; `tests/benchmarks/arguments.py` times the worst cases.
"""

import functools
import gc
import json
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import pydantic_core

T = TypeVar("T")

MAX_WORK = 1_000_000
MAX_DEPTH = 200  # as in pydantic's JSON parser. Far deeper, jsonschema-rs overflows the stack
SHORT_TEXT = 10_000  # not worth weighing
WIDE = 1000
"""Each field of a wider object costs more: it misses the cache, and pydantic may make an error of it."""
_PER_ITEM, _PER_CONTAINER, _PER_FIELD, _PER_FIELD_IF_WIDE = 2, 4, 3, 12
_PER_VALUE_IN_TEXT, _CHARACTERS_PER_UNIT = 10, 7
_MAX_VALUES_IN_TEXT = MAX_WORK // _PER_VALUE_IN_TEXT
_MAX_LENGTH = MAX_WORK * _CHARACTERS_PER_UNIT
_CONTAINERS = (dict, list, tuple, set, frozenset)
_SCALARS = frozenset({str, int, float, bool, type(None)})
_TOO_MANY = "too many values for one call, which takes 500,000 numbers and fewer rows; send them in parts"


class TooLarge(Exception):
    """The message says what there is too much of. No `ValueError`, so that pydantic lets it through."""


class Budget:
    """The work that one check has done."""

    spent = 0
    pattern_seconds = 0.0
    refusal: str | None = None

    @functools.cached_property
    def seen(self) -> dict[object, Any]:
        """What the callbacks remember."""
        return {}

    def spend(self, work: int, why: str = _TOO_MANY) -> None:
        self.spent += work
        if self.spent > MAX_WORK or self.refusal:
            self.refuse(why)

    def refuse(self, why: str) -> None:
        self.refusal = self.refusal or why
        raise TooLarge(self.refusal)

    def run(self, check: Callable[[Any], T], value: object) -> T:
        """Call `check(value)`, whose callbacks find this budget in `running`."""
        token = running.set(self)
        try:
            outcome = check(value)
        finally:
            running.reset(token)
        if self.refusal:  # jsonschema-rs takes an exception for a mismatch, which `not` turns round
            raise TooLarge(self.refusal)
        return outcome


running: ContextVar[Budget] = ContextVar("budget")


def weigh(value: Any, more_if_wide: int = 0) -> int:
    """The work of checking what `value` holds, at any depth. What it holds twice counts twice."""
    if type(value) is dict and len(value) <= WIDE and _SCALARS.issuperset(map(type, value.values())):
        return _PER_FIELD * len(value)  # the usual arguments, five times as fast
    work, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        kinds, containers = set(map(type, level)), list[object]()
        for kind in kinds - _SCALARS:
            if issubclass(kind, _CONTAINERS):
                containers += (alike := level if len(kinds) == 1 else [x for x in level if type(x) is kind])
                if (work := work + _weigh_alike(alike, _PER_FIELD_IF_WIDE + more_if_wide)) > MAX_WORK:
                    raise TooLarge(_TOO_MANY)
        if not containers:
            return work
        level = gc.get_referents(*containers)  # the items of them all, several times faster than a loop
    raise TooLarge(f"more than {MAX_DEPTH} levels of nesting")


def _weigh_alike(containers: list[Any], per_wide_field: int) -> int:
    count = sum(map(len, containers))
    if not isinstance(containers[0], dict):
        return _PER_CONTAINER * len(containers) + _PER_ITEM * count
    in_wide = sum(filter(WIDE.__lt__, map(len, containers))) if count > WIDE else 0
    return _PER_CONTAINER * len(containers) + _PER_FIELD * (count - in_wide) + per_wide_field * in_wide


def weigh_text(text: str) -> int:
    """The work of parsing and checking JSON `text`, found without parsing it."""
    if (length := len(text)) > _MAX_LENGTH:
        raise TooLarge(f"JSON text longer than {_MAX_LENGTH:,} characters")
    allowed = (MAX_WORK - length // _CHARACTERS_PER_UNIT) // _PER_VALUE_IN_TEXT
    count = 0 if text.startswith('"') else _count_punctuation(text)  # encoded twice, it is one string
    # Much of it may be inside strings. Leaving those out is slow if there are many, so then only at need.
    if count > allowed or text.count('"') < count:
        if "\\" in text:
            text = text.replace("\\\\", "").replace('\\"', "")
        # A value has at most four quotes, two of them its name's. Past that many, the rest counts whole.
        count = _count_punctuation("".join(text.split('"', 4 * allowed)[::2]))
    if count > _MAX_VALUES_IN_TEXT:
        raise TooLarge(f"more than {_MAX_VALUES_IN_TEXT:,} values in JSON text")
    return _PER_VALUE_IN_TEXT * count + length // _CHARACTERS_PER_UNIT


def _count_punctuation(text: str) -> int:
    return text.count(",") + text.count("[") + text.count("{")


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
    weigh(value)  # this parser does not limit the depth
    return value
