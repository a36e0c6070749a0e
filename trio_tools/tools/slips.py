"""Forgiving the slips that models make, alike for typed tools and raw schemas.

A value is changed only where no alternative of the schema takes its type, so what was right stays as it was.
"""

import base64
import functools
import operator
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from .dialects import Schema, flatten, tags_of, types_of
from .sizes import MAX_WORK, WIDE, Budget, TooLarge, parse_json, weigh_text

_LEFT_OUT = object()
_MOST_OPTIONS = 256
_PER_TEXT, _PER_CONTAINER, _PER_MEMBER, _PER_SCALAR, _PER_ALTERNATIVE = 30, 14, 3, 16, 12
# pydantic's own rules, so that a raw schema takes what a typed tool would.
_SCALARS = {
    "integer": SchemaValidator(core_schema.int_schema()).validate_python,
    "number": SchemaValidator(core_schema.float_schema(allow_inf_nan=False)).validate_python,
    "boolean": SchemaValidator(core_schema.bool_schema()).validate_python,
}
_JSON_TYPES: dict[type, tuple[str, ...]] = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    str: ("string",),
    list: ("array",),
    dict: ("object",),
}


def forgive(
    arguments: dict[str, Any], schema: Schema, budget: Budget, reserved: int, convert_scalars: bool
) -> dict[str, Any]:
    """With the slips put right, in copies, as far as `budget` goes with `reserved` left for a check.

    pydantic converts scalars by itself, except for a literal.
    """
    walk = _Walk(schema, budget, MAX_WORK - max(reserved, MAX_WORK // 4), convert_scalars)
    forgiven: dict[str, Any] = walk.shape([schema]).forgive(arguments)
    return forgiven


class _Walk:
    def __init__(self, root: Schema, budget: Budget, most: int, convert_scalars: bool) -> None:
        self.root, self.budget, self.convert_scalars = root, budget, convert_scalars
        self._most = max(most, budget.spent + WIDE)  # always enough for the parameters themselves
        self._shapes: dict[tuple[int, ...], _Shape] = {}

    def affords(self, work: int) -> bool:
        """What is too large to walk is left as it is, so that slips beside it are still forgiven."""
        if fits := self.budget.spent + work < self._most:
            self.budget.spent += work
        return fits

    def shape(self, parts: Iterable[object]) -> "_Shape":
        # Each part once: in a recursive union they would multiply at every level.
        distinct = {id(part): part for part in parts}
        if (key := tuple(distinct)) not in self._shapes:
            self._shapes[key] = _Shape(self, list(distinct.values()))
        return self._shapes[key]


class _Shape:
    """What may stand at one place in the arguments: a value that fits any of `parts`."""

    def __init__(self, walk: _Walk, parts: list[object]) -> None:
        self._walk = walk
        self._options = _options(parts, walk.root)
        self._types = {name for option in self._options for name in _types(option)}
        self._objects = [option for option in self._options if "object" in _types(option)]
        self._tags = [tags_of(option, walk.root) for option in self._objects] if self._objects[1:] else []
        self._tag_names = {name for tags in self._tags for name in tags}
        self._by_tags: dict[object, _Shape] = {}
        self._arrays = [option for option in self._options if "array" in _types(option)]
        self._longest_prefix = max((len(each.get("prefixItems", ())) for each in self._arrays), default=0)
        self._converts = walk.convert_scalars or any(
            each.keys() & {"const", "enum"} for each in self._options
        )
        # The classes whose instances need no closer look.
        self.settled = {cls for cls, names in _JSON_TYPES.items() if self._types.intersection(names)}
        if any(option.keys().isdisjoint(("type", "const", "enum")) for option in self._options):
            self.settled.add(bytes)
        if {} not in self._options:
            self.settled -= {list, dict}

    def forgive(self, value: Any) -> Any:
        if isinstance(value, dict):
            return self._object(value) if self._objects else value
        if isinstance(value, (list, tuple)):
            return self._array(value) if self._arrays else value
        if isinstance(value, str) and str not in self.settled and (self._objects or self._arrays):
            parsed = self._parse(value)
            if isinstance(parsed, (dict, list)):
                return self.forgive(parsed)
        return self._scalar(value) if self._converts and self._walk.affords(_PER_SCALAR) else value

    def _parse(self, text: str) -> object:
        self._walk.budget.spend(weigh_text(text) + _PER_TEXT)
        try:
            return parse_json(text)
        except ValueError:
            return text

    def _narrowed(self, value: dict[Any, Any]) -> "_Shape":
        """The alternatives whose tags `value` has."""
        if not self._walk.affords(2 * _PER_CONTAINER):
            return self
        tagged = [(name, value[name]) for name in self._tag_names & value.keys()]
        key = tuple([(name, tag if type(tag) is str else id(tag)) for name, tag in tagged])
        if key not in self._by_tags and self._walk.affords(_PER_ALTERNATIVE * len(self._tags)):
            likely = [
                option
                for option, tags in zip(self._objects, self._tags, strict=True)
                if all(value.get(name) is None or value[name] in allowed for name, allowed in tags.items())
            ]
            self._by_tags[key] = self._walk.shape(likely) if 0 < len(likely) < len(self._objects) else self
        return self._by_tags.get(key, self)

    def _object(self, value: dict[Any, Any]) -> dict[Any, Any]:
        if self._tags and (shape := self._narrowed(value)) is not self:
            return shape._object(value)
        (fields, other), forgiven = self._fields, value
        if not other._options and len(value) > len(fields) + WIDE:
            raise TooLarge(f"an object has {len(value):,} fields, where the schema has {len(fields)}")
        if not self._walk.affords(_PER_CONTAINER + _PER_MEMBER * len(value)):
            return value
        for name, item in value.items():
            if type(item) in (shape := fields.get(name, other)).settled:
                continue
            new = _LEFT_OUT if item is None and name in self._optional else shape.forgive(item)
            if new is not item:
                forgiven = dict(value) if forgiven is value else forgiven
                forgiven[name] = new
                if new is _LEFT_OUT:
                    del forgiven[name]
        return forgiven

    @functools.cached_property
    def _fields(self) -> tuple[Mapping[str, "_Shape"], "_Shape"]:
        """The shape of each named field, and of any other."""
        named: dict[str, list[object]] = {}
        for option in self._objects:
            for name, part in option.get("properties", {}).items():
                named.setdefault(name, []).append(part)
        others = (
            "patternProperties" in each or each.get("additionalProperties", True) for each in self._objects
        )
        return {name: self._walk.shape(parts) for name, parts in named.items()}, self._walk.shape(others)

    @functools.cached_property
    def _optional(self) -> set[str]:
        return {
            name
            for option in self._objects
            for name in option.get("properties", {}).keys() - option.get("required", ())
        }

    def _array(self, value: Any) -> Any:
        is_settled = not self._longest_prefix and self._items[0].settled.issuperset(map(type, value))
        if is_settled or not self._walk.affords(_PER_CONTAINER + _PER_MEMBER * len(value)):
            return value
        *prefix, rest = self._items
        items = [
            shape.forgive(x) if type(x) not in shape.settled else x
            for shape, x in zip(prefix, value, strict=False)
        ]
        items += [rest.forgive(x) if type(x) not in rest.settled else x for x in value[len(prefix) :]]
        if all(map(operator.is_, items, value)):
            return value
        return tuple(items) if isinstance(value, tuple) else items

    @functools.cached_property
    def _items(self) -> list["_Shape"]:
        """The shape of each leading item, and last that of the rest."""
        return [
            self._walk.shape(
                (each.get("prefixItems", [])[index:] or [each.get("items", True)])[0] for each in self._arrays
            )
            for index in range(self._longest_prefix + 1)
        ]

    def _scalar(self, value: object) -> object:
        if isinstance(value, bytes) and "string" in self._types:
            if any(
                each.get("contentEncoding") == "base64" or each.get("format") in ("byte", "base64")
                for each in self._options
            ):
                return base64.b64encode(value).decode()
            with suppress(UnicodeDecodeError):
                return value.decode()
        elif isinstance(value, str) and "string" in self._types:
            return str.__str__(value)  # jsonschema-rs takes no subclass
        elif isinstance(value, (str, int, float)):
            for name, convert in _SCALARS.items():
                if name in self._types or (name == "integer" and "number" in self._types):
                    with suppress(ValueError):
                        return convert(value)
        return value


def _options(parts: list[object], root: Schema) -> list[Schema]:
    """`parts` as flat schemas, each union replaced by its alternatives. If those are too many: anything."""
    options, pending = [], list(parts)
    for count, part in enumerate(pending):
        if count > _MOST_OPTIONS:
            return [{}]
        flat = flatten(part, root)
        if choices := flat.get("anyOf") or flat.get("oneOf"):
            shared = {key: value for key, value in flat.items() if key not in ("anyOf", "oneOf")}
            pending += [{"allOf": [choice, shared]} for choice in choices if choice is not False]
        elif part is not False and flat.get("not") != {}:
            options.append(flat)
    return options


def _types(option: Schema) -> list[str]:
    values = [option["const"]] if "const" in option else option.get("enum")
    return [_JSON_TYPES[type(value)][0] for value in values] if values else types_of(option)
