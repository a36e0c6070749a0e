"""The rules for settings that are a length of time, or a count."""

import math
from typing import overload


@overload
def check_seconds(setting: str, value: float, *, zero: float = ...) -> float: ...
@overload
def check_seconds(setting: str, value: float | None, *, zero: float = ...) -> float | None: ...
def check_seconds(setting: str, value: object, *, zero: float = math.inf) -> float | None:
    """Return `value` as a float, or raise an error that names `setting`.

    `None` (inherit) passes through. `0` becomes `zero`, by default `math.inf`: no limit.
    """
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{setting} must be a number, not {type(value).__name__} {value!r}")
    if not value >= 0:
        raise ValueError(f"{setting} must be zero or more, not {value!r}")
    return float(value) or zero


def check_count(setting: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{setting} must be an integer, not {type(value).__name__} {value!r}")
    if value < least:
        raise ValueError(f"{setting} must be at least {least:,}, not {value:,}")
    return value
