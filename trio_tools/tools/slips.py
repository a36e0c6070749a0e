"""Forgiving the slips that models make, alike for typed tools and raw schemas.

A value is changed only where no alternative of the schema takes its type, so what was right stays as it was.
"""

import base64
import functools
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from .dialects import Schema, flatten, item_schema, tags_of, types_of
from .limits import parse_json

_MOST_OPTIONS = 256
_to_integer = SchemaValidator(core_schema.int_schema()).validate_python
# pydantic's own rules, so that a raw schema takes what a typed tool would.
_CONVERSIONS = (
    ("integer", _to_integer),
    ("number", _to_integer),
    ("number", SchemaValidator(core_schema.float_schema(allow_inf_nan=False)).validate_python),
    ("boolean", SchemaValidator(core_schema.bool_schema()).validate_python),
)
_JSON_TYPES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}


def forgive(arguments: dict[str, Any], root: Schema, *, convert_scalars: bool) -> Any:
    """A copy with the slips put right. pydantic needs no `convert_scalars`: it misses only literals."""
    places: dict[tuple[int, ...], _Place] = {}

    def place_of(parts: Iterable[object]) -> _Place:
        distinct = {id(part): part for part in parts}  # in a recursive union they would multiply
        key = tuple(distinct)
        if key not in places:
            places[key] = _Place(_options(distinct.values(), root), root)
        return places[key]

    @functools.cache
    def place_of_field(place: _Place, name: object) -> _Place:
        named = [each["properties"][name] for each in place.objects if name in each.get("properties", ())]
        return place_of(named or map(_other_field, place.objects))

    def mend(value: Any, place: _Place) -> Any:
        if type(value) in place.settled:
            return value
        if isinstance(value, str) and str not in place.settled and (place.objects or place.arrays):
            value = _unwrap(value)
        if isinstance(value, dict) and place.objects:
            return mend_object(value, place)
        if isinstance(value, (list, tuple)) and place.arrays:
            return mend_array(value, place)
        if isinstance(value, (Decimal, complex)) and "string" in place.types:
            pydantic_takes_it = "number" in place.types and not convert_scalars
            return value if pydantic_takes_it else str(value)
        if convert_scalars or place.has_literal:
            return _convert(value, place)
        return value

    def mend_object(value: dict[Any, Any], place: _Place) -> dict[Any, Any]:
        if len(place.objects) > 1:
            place = place_of(place.objects_tagged_like(value) or place.objects)
        mended = {}
        for name, item in value.items():
            field = place_of_field(place, name)
            is_left_out = item is None and name in place.optional and "null" not in field.types
            if not is_left_out:
                mended[name] = mend(item, field)
        return mended

    def mend_array(value: Any, place: _Place) -> Any:
        mended = []
        for index, item in enumerate(value):
            if index <= place.longest_prefix:  # past that, all items have the same place
                item_place = place_of(item_schema(option, index) for option in place.arrays)
            mended.append(mend(item, item_place))
        return tuple(mended) if isinstance(value, tuple) else mended

    return mend(arguments, place_of([root]))


class _Place:
    """What may stand at one place in the arguments: a value that fits any of `options`."""

    def __init__(self, options: list[Schema], root: Schema) -> None:
        self.options = options
        self.types = {name for option in options for name in _types(option)}
        self.objects = [option for option in options if "object" in _types(option)]
        self.arrays = [option for option in options if "array" in _types(option)]
        self.longest_prefix = max((len(each.get("prefixItems", ())) for each in self.arrays), default=0)
        self.has_literal = any("const" in option or "enum" in option for option in options)
        self.optional: set[str] = set()
        for option in self.objects:
            self.optional |= option.get("properties", {}).keys() - option.get("required", ())
        self.settled = _settled_classes(options, self.types)
        self._tags = [tags_of(option, root) for option in self.objects]

    def objects_tagged_like(self, value: dict[Any, Any]) -> list[Schema]:
        return [
            option
            for option, tags in zip(self.objects, self._tags, strict=True)
            if all(value.get(name) is None or value[name] in allowed for name, allowed in tags.items())
        ]


def _settled_classes(options: list[Schema], types: set[str]) -> set[type]:
    """The classes whose instances need no closer look."""
    allowed = {cls for cls, names in _JSON_TYPES.items() if types.intersection(names)}
    if any(option.keys().isdisjoint(("type", "const", "enum")) for option in options):
        allowed.add(bytes)
    return allowed - {list, dict}  # there may be slips inside those


def _other_field(option: Schema) -> object:
    """The schema of a field that `option` does not name."""
    if "patternProperties" in option:
        return True  # no pattern is matched here, so take any value as right
    return option.get("additionalProperties", True)


def _unwrap(text: str) -> object:
    """The object or array that `text` spells, or else `text`."""
    with suppress(ValueError):
        parsed = parse_json(text)
        if isinstance(parsed, (dict, list)):
            return parsed
    return text


def _convert(value: object, place: _Place) -> object:
    if isinstance(value, bytes) and "string" in place.types:
        if any(map(_wants_base64, place.options)):
            return base64.b64encode(value).decode()
        with suppress(UnicodeDecodeError):
            return value.decode()
    elif isinstance(value, str) and "string" in place.types:
        return str.__str__(value)  # jsonschema-rs takes no subclass
    elif isinstance(value, (str, int, float, Decimal)):
        for name, convert in _CONVERSIONS:
            if name in place.types:
                with suppress(ValueError):
                    return convert(value)
    return value


def _wants_base64(option: Schema) -> bool:
    return option.get("contentEncoding") == "base64" or option.get("format") in ("byte", "base64")


def _options(parts: Iterable[object], root: Schema) -> list[Schema]:
    """`parts` as flat schemas, each union replaced by its alternatives. If those are too many: anything."""
    options = []
    pending = list(parts)
    for count, part in enumerate(pending):
        if count > _MOST_OPTIONS:
            return [{}]
        flat = flatten(part, root)
        if choices := flat.get("anyOf") or flat.get("oneOf"):
            shared = {key: value for key, value in flat.items() if key not in ("anyOf", "oneOf")}
            pending += [{"allOf": [choice, shared]} for choice in choices if choice is not False]
        elif part is not False and flat.get("not") != {}:
            options.append(flat)
    return [{}] if {} in options else options  # what takes anything leaves no slip to mend


def _types(option: Schema) -> list[str]:
    values = [option["const"]] if "const" in option else option.get("enum")
    if values:
        return [_JSON_TYPES[type(value)][0] for value in values]
    return types_of(option)
