"""The one rule for every setting that is a length of time."""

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
