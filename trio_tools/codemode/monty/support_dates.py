"""Reading dates as CPython does. Monty runs this file, so it keeps to Monty's subset."""

import datetime
import functools
import re
from typing import Any

_ISO = re.compile(
    r"([0-9]{4})(-?)([0-9]{2})\2([0-9]{2})"
    r"(?:.(\d\d)(?:(:?)(\d\d)(?:\6(\d\d)(?:[.,](\d{1,6})\d*)?)?)?"
    r"(?:[^-+Z]?(?:(Z)|([-+]\d\d)(?::?(\d\d))?))?)?"
)
_SHAPES = {
    "%Y": r"\d{4}",
    "%y": r"\d\d",
    "%m": "1[0-2]|0?[1-9]",
    "%d": r"3[01]|[12]\d|[0 ]?[1-9]",
    "%j": r"36[0-6]|3[0-5]\d|[12]\d\d|0?[1-9]\d|0?0?[1-9]",
    "%H": r"2[0-3]|[01]?\d",
    "%I": "1[0-2]|0?[1-9]",
    "%M": r"[0-5]?\d",
    "%S": r"6[01]|[0-5]?\d",
    "%f": "[0-9]{1,6}",
    "%p": "am|pm",
    "%z": r"[-+]\d\d:?[0-5]\d(?::?[0-5]\d)?|(?-i:Z)",
    "%Z": "utc|gmt",
    "%b": "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec",
    "%B": "january|february|march|april|may|june|july|august|september|october|november|december",
    "%a": "mon|tue|wed|thu|fri|sat|sun",
    "%A": "(?:mon|tues|wednes|thurs|fri|satur|sun)day",
}


def strptime(owner: Any, text: Any, format: Any) -> Any:
    """Monty would take `24` for a year of four digits, so it gets the fields ready divided."""
    if owner is not datetime.datetime or not isinstance(text, str):
        return owner.strptime(text, format)
    shape, directives = _shape_of(format)
    if not shape:
        return owner.strptime(text, format)
    found = shape.match(text)
    if not found:
        raise ValueError(f"time data {text!r} does not match format {format!r}")
    if found.end() < len(text):
        raise ValueError(f"unconverted data remains: {text[found.end() :]}")
    return owner.strptime("|".join(found.groups()), directives)


def fromisoformat(owner: Any, text: Any) -> Any:
    """Monty reads only some of the forms, and takes a number for a timestamp."""
    if owner not in (datetime.date, datetime.datetime) or not isinstance(text, str):
        return owner.fromisoformat(text)
    found = _ISO.fullmatch(text)
    if not found and "W" in text[4:6] and text[:4].isdigit():
        raise NotImplementedError("week dates are not supported")
    if not found or (found[5] and owner is datetime.date):
        raise ValueError(f"Invalid isoformat string: {text!r}")
    day = [int(found[index]) for index in (1, 3, 4)]
    if not found[5]:
        return owner(*day)
    time = [int(found[5]), int(found[7] or 0), int(found[8] or 0), int((found[9] or "").ljust(6, "0"))]
    zone = datetime.timezone.utc if found[10] else None
    if found[11]:
        minutes = int(found[11]) * 60 + int(found[11][0] + (found[12] or "0"))
        zone = datetime.timezone(datetime.timedelta(minutes=minutes))
    return owner(*day, *time, tzinfo=zone)


@functools.cache
def _shape_of(format: str) -> Any:
    """A pattern with a group for each directive, unless one is rare, and a format for those groups."""
    shape = "(?i)"
    directives = []
    for part in re.findall(r"%.|\s+|.", format):
        if part in _SHAPES:
            directives.append(part)
            shape += f"({_SHAPES[part]})"
        elif part[0] == "%" and part != "%%":
            return None, None
        else:
            shape += r"\s+" if part.isspace() else re.escape(part[0])
    return re.compile(shape), "|".join(directives)
