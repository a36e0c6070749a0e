"""Methods that act as CPython's do. Monty runs this file, so it keeps to Monty's subset."""

import datetime
import itertools
import json
import re
from typing import Any

from _trio_tools_builtins import compiled, formattable  # type: ignore[import-not-found]

_JSON_TOKENS = (
    r'(?:[ \t\r\n\[\]{}:,]|"(?:[^"\\]|\\.)*"|true|false|null|NaN|-?Infinity'
    r"|-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)*"
)
_FIELD = r"\{\{|\{(\w*)([^{}!:]*)(!.)?(?::((?:[^{}]|\{\w*\})*))?\}"
_ISO = (
    r"([0-9]{4})(-?)([0-9]{2})\2([0-9]{2})"
    r"(?:.(\d\d)(?:(:?)(\d\d)(?:\6(\d\d)(?:[.,](\d{1,6})\d*)?)?)? ?(?:(Z)|([-+]\d\d)(?::?(\d\d))?)?)?"
)
_RARE_ISO = r"\d{4}-?W\d|.{11,}[-+]\d\d:\d\d:\d\d"
_SHAPES = {"%Y": r"\d{4}", "%y": r"\d\d", "%d": r" ?\d+", "%m": r"\d+", "%H": r"\d+", "%%": "%"}


def corrected(owner: Any) -> Any:
    """What a method that needs correcting is called on, in place of `owner`."""
    is_known = owner is datetime.date or owner is datetime.datetime or hasattr(owner, "JSONDecodeError")
    return _Corrected(owner) if is_known or isinstance(owner, (str, list, dict, set)) else owner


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
        return template.format(*values, **named)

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
            if not isinstance(text, str) or not message.startswith(
                ("Expecting", "expected", "invalid number")
            ):
                raise
        tokens: Any = compiled(_JSON_TOKENS).match(text)
        return json.loads(text[: min(tokens.end(), int(message.rpartition(" ")[2][:-1]))] + "?")

    def strptime(self, text: Any, format: Any) -> Any:
        """Monty takes a year of any length, and spaces where the format has none."""
        if isinstance(text, str) and not compiled(_shape_of(format)).match(text):
            raise ValueError(f"time data {text!r} does not match format {format!r}")
        return self.owner.strptime(text, format)

    def fromisoformat(self, text: Any) -> Any:
        """Monty reads only some of the forms, and takes a number for a timestamp."""
        if not isinstance(text, str):
            return self.owner.fromisoformat(text)
        found = compiled(_ISO).fullmatch(text)
        if not found and compiled(_RARE_ISO).match(text):
            raise NotImplementedError("week dates and offsets with seconds are not supported")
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


def _shape_of(format: str) -> str:
    shape = "(?i)"
    for part in compiled(r"%.|\s+|.").findall(format):
        shape += (
            _SHAPES.get(part, r"\S.*?") if part[0] == "%" else r"\s+" if part.isspace() else re.escape(part)
        )
    return shape
