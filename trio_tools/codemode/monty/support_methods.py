"""Methods that act as CPython's do. Monty runs this file, so it keeps to Monty's subset."""

import datetime
import itertools
import json
import re
from typing import Any

from _trio_tools_builtins import compiled, formattable, show, text_of  # type: ignore[import-not-found]

_JSON_TOKENS = (
    r'(?:[ \t\r\n\[\]{}:,]|"(?:[^"\\]|\\.)*"|true|false|null|NaN|-?Infinity'
    r"|-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)*"
)
_FIELD = r"\{\{|\{(\w*)([^{}!:]*)(!.)?(?::((?:[^{}]|\{\w*\})*))?\}"
_ISO = (
    r"([0-9]{4})(-?)([0-9]{2})\2([0-9]{2})"
    r"(?:.(\d\d)(?:(:?)(\d\d)(?:\6(\d\d)(?:[.,](\d{1,6})\d*)?)?)?"
    r"(?:[^-+Z]?(?:(Z)|([-+]\d\d)(?::?(\d\d))?))?)?"
)
_RARE_ISO = r"\d{4}-?W\d|.{11,}[-+]\d\d:\d\d:\d\d|\d[-\d]{7,9}\D(\d{8}|(\d\d:){3}\d)"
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
_formats: dict[str, Any] = {}


def corrected(owner: Any) -> Any:
    """What a method that needs correcting is called on, in place of `owner`."""
    is_known = owner is datetime.date or owner is datetime.datetime or hasattr(owner, "JSONDecodeError")
    return _Corrected(owner) if is_known or isinstance(owner, (str, list, dict, set)) else owner


class _Shown:
    def __init__(self, value: Any) -> None:
        self.__shown__ = value

    def __repr__(self) -> str:
        return show(self.__shown__)  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return text_of(self.__shown__)  # type: ignore[no-any-return]


def _shown(value: Any) -> Any:
    """What to give a template in place of `value`."""
    try:
        differs = isinstance(value, (list, tuple, dict, set, type, OSError)) and show(value) != repr(value)
    except NotImplementedError:  # the template may not use it
        differs = True
    return _Shown(value) if differs else value


class _Corrected:
    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def extend(self, items: Any) -> None:
        """Monty would read all the items before it adds the first."""
        for item in items:
            self.owner.extend([item])

    def update(self, items: Any) -> None:
        for item in items:
            self.owner.update([item])

    def format(*arguments: Any, **named: Any) -> Any:
        template, values = arguments[0].owner, arguments[1:]
        unnumbered = itertools.count()
        for field in compiled(_FIELD).finditer(template):
            name, path, conversion, spec = field.groups()
            key = next(unnumbered) if name == "" else int(name) if name and name.isdigit() else name
            if spec and not path and not conversion:
                given: Any = dict(enumerate(values)) | named
                formattable(given.get(key, ""), "%" in spec or spec.startswith("{"))
            for _ in range((spec or "").count("{}")):
                next(unnumbered)
        return template.format(*map(_shown, values), **{key: _shown(each) for key, each in named.items()})

    def __mod__(self, values: Any) -> Any:
        if type(values) is dict and "%(" in self.owner:
            return self.owner % {key: _shown(each) for key, each in values.items()}
        return self.owner % (tuple(map(_shown, values)) if isinstance(values, tuple) else _shown(values))

    def loads(self, *arguments: Any, **options: Any) -> Any:
        """Monty words an error as CPython does if the first bad character can start no token."""
        try:
            return self.owner.loads(*arguments, **options)
        except json.JSONDecodeError as error:
            text, message = arguments[0], str(error)
            if message.startswith("control character"):
                raise json.JSONDecodeError(
                    f"Invalid control character at:{message.partition('string:')[2]}"
                ) from None  # type: ignore[call-arg]
            if message.startswith("Unterminated") and compiled(r"\\u\w{0,4}$").search(str(text)):
                raise json.JSONDecodeError("unfinished escape") from None  # type: ignore[call-arg]
            if not isinstance(text, str) or not message.startswith(
                ("Expecting", "expected", "invalid number")
            ):
                raise
        tokens: Any = compiled(_JSON_TOKENS).match(text)
        return json.loads(text[: min(tokens.end(), int(message.rpartition(" ")[2][:-1]))] + "?")

    def strptime(self, text: Any, format: Any) -> Any:
        """Monty divides the text otherwise than CPython does, so it gets the fields ready divided."""
        shape, directives = _shape_of(format)
        if not isinstance(text, str) or not shape:
            return self.owner.strptime(text, format)
        found = shape.match(text)
        if not found:
            raise ValueError(f"time data {text!r} does not match format {format!r}")
        if found.end() < len(text):
            raise ValueError(f"unconverted data remains: {text[found.end() :]}")
        return self.owner.strptime("|".join(found.groups()), directives)

    def fromisoformat(self, text: Any) -> Any:
        """Monty reads only some of the forms, and takes a number for a timestamp."""
        if not isinstance(text, str):
            return self.owner.fromisoformat(text)
        found = compiled(_ISO).fullmatch(text)
        if not found and compiled(_RARE_ISO).match(text):
            raise NotImplementedError("week dates and other rare ISO forms are not supported")
        if not found or (found[5] and self.owner is datetime.date):
            raise ValueError(f"Invalid isoformat string: {text!r}")
        day = [int(found[index]) for index in (1, 3, 4)]
        if not found[5]:
            return self.owner(*day)
        time = [int(found[5]), int(found[7] or 0), int(found[8] or 0), int((found[9] or "").ljust(6, "0"))]
        zone = datetime.timezone.utc if found[10] else None
        if found[11]:
            minutes = int(found[11]) * 60 + int(found[11][0] + (found[12] or "0"))
            zone = datetime.timezone(datetime.timedelta(minutes=minutes))
        return self.owner(*day, *time, tzinfo=zone)


def _shape_of(format: str) -> Any:
    """A pattern with a group for each directive, unless one is rare, and a format for those groups."""
    if format not in _formats:
        shape, directives = "(?i)", []
        for part in compiled(r"%.|\s+|.").findall(format):
            if part[0] == "%" and part != "%%":
                directives.append(part)
                shape += f"({_SHAPES.get(part)})"
            else:
                shape += r"\s+" if part.isspace() else re.escape(part[0])
        _formats[format] = set(directives).issubset(_SHAPES) and re.compile(shape), "|".join(directives)
    return _formats[format]
