"""Checking a value against a JSON Schema.

jsonschema-rs decides what fits. Its own errors list every way in which every alternative fails, which is
exponential in a recursive union, and each copies the value. So we find out what is wrong by descending from
the root, into the likeliest alternative only.
"""

import functools
import json
import re
import reprlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

from .dialects import Schema, flatten, item_schema, resolve, tags_of, types_of
from .limits import MAX_BYTES, Budget, TooLarge, check_size
from .names import nearest
from .patterns import TimedPattern, compile_schema, read_pattern, slow_patterns

Path: TypeAlias = tuple[object, ...]
Problem: TypeAlias = tuple[Sequence[object], str]

_MOST_PROBLEMS = 10
_LONGEST_PROBLEM = 400
# Each level of the descent checks all that is below it again, so it is given only so long. That decides
# how exactly a fault is placed, never whether there is one.
_SECONDS_OF_DESCENT = 0.5
_FEW_ITEMS = 8
_LONG_INTEGER = re.compile(r"[\[ ]-?\d{17}")
_UNEXPLAINED = "something in it does not fit the schema"
_RULES = {
    "type": "is not of type {}",
    "const": "is not {}",
    "enum": "is not one of {}",
    "minimum": "is less than the minimum of {}",
    "maximum": "is greater than the maximum of {}",
    "exclusiveMinimum": "is not greater than {}",
    "exclusiveMaximum": "is not less than {}",
    "multipleOf": "is not a multiple of {}",
    "minLength": "is shorter than {} characters",
    "maxLength": "is longer than {} characters",
    "pattern": "does not match {}",
    "minItems": "has fewer than {} items",
    "maxItems": "has more than {} items",
    "uniqueItems": "has non-unique elements",
    "minProperties": "has fewer than {} fields",
    "maxProperties": "has more than {} fields",
    "dependentRequired": "lacks a field that another one needs: {}",
    "propertyNames": "has a field whose name does not fit {}",
    "not": "must not fit {}",
}
_LAST_RESORTS = {
    "contains": "has too few or too many items that fit {}",
    "unevaluatedProperties": "has a field that the schema does not allow",
    "unevaluatedItems": "has an item that the schema does not allow",
}
_brief = reprlib.Repr()
_brief.maxlevel = 2
_brief.maxstring = 80


def summarize(problems: Iterable[Problem]) -> str:
    """The first few pairs of a path into a value and what is wrong there, as one line."""
    lines = []
    for path, problem in islice(problems, _MOST_PROBLEMS):
        line = f"{'.'.join(map(str, path))}: {problem}" if path else problem
        if len(line) > _LONGEST_PROBLEM:
            line = f"{line[: _LONGEST_PROBLEM // 2]}...{line[-_LONGEST_PROBLEM // 2 :]}"
        lines.append(line)
    return "; ".join(dict.fromkeys(lines))


def unknown_field(name: object, schema: Mapping[str, Any]) -> str:
    known = schema.get("properties", {})
    if meant := nearest(str(name), known):
        return f"unknown field; did you mean {meant!r}?"
    return f"unknown field; the fields are: {', '.join(known) or 'none'}"


class SchemaChecker:
    """Checks values against a schema that `read_schema` gave. It is compiled at the first check."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema
        self._compiled: dict[tuple[int, str | None], Callable[[Any], bool]] = {}

    def explain(self, value: object) -> str | None:
        """What is wrong with `value`, in a line for a model, or `None` if it is valid."""
        try:
            size = check_size({"": value}, MAX_BYTES)
            return None if self.fits(value, size) else self.describe(value, size)
        except TooLarge as error:
            return str(error)

    def fits(self, value: object, size: int) -> bool:
        """Whether `value`, of the `size` that `check_size` gave, is valid. May raise `TooLarge`."""
        if not self._is_timed:
            return self._passes(self._root, value)
        with Budget(size):
            for pattern in self._name_patterns:
                pattern.try_names(value)
            return self._passes(self._root, value)

    def describe(self, value: object, size: int) -> str:
        """What is wrong with a `value` that does not fit. May raise `TooLarge`."""
        with Budget(size):
            return summarize(_Descent(self._root, self._passes).find(value)) or _UNEXPLAINED

    @functools.cached_property
    def _is_timed(self) -> bool:
        return bool(self._name_patterns or slow_patterns(self._root, "pattern"))

    @functools.cached_property
    def _name_patterns(self) -> list[TimedPattern]:
        # What only looks like a schema, as in a `default`, may hold anything.
        patterns = filter(None, map(read_pattern, slow_patterns(self._root, "patternProperties")))
        return [TimedPattern(None, each, None) for each in patterns]

    @functools.cached_property
    def _registry(self) -> Any:
        import jsonschema_rs

        return jsonschema_rs.Registry([("urn:root", self._root)])

    def _compile(self, part: Schema) -> Callable[[Any], bool]:
        registry = None
        if part is not self._root and "'$ref'" in repr(part):  # its references lead into the root
            part = json.loads(json.dumps(part).replace('"$ref": "#', '"$ref": "urn:root#'))
            registry = self._registry
        keywords: dict[str, Any] = {"uniqueItems": _UniqueItems}
        if self._is_timed:
            keywords["pattern"] = TimedPattern
        return compile_schema(part, keywords=keywords, registry=registry)

    def _passes(self, schema: Schema | bool, value: object, keyword: str | None = None) -> bool:
        """Whether `value` fits a part of the schema, or one keyword of it."""
        if isinstance(schema, bool):
            return schema
        if keyword and keyword not in schema:
            return True
        key = (id(schema[keyword] if keyword else schema), keyword)  # the root keeps either alive
        if key not in self._compiled:
            self._compiled[key] = self._compile({keyword: schema[keyword]} if keyword else schema)
        try:
            return self._compiled[key](value)
        except ValueError:  # a rule applies to something that JSON cannot hold
            return False


class _UniqueItems:
    """jsonschema-rs hashes a number as a float, so long ids that are close would take quadratic time."""

    def __init__(self, parent_schema: object, value: bool, schema_path: object) -> None:
        self._is_asked = value
        self._is_unique = compile_schema({"uniqueItems": True})

    def validate(self, instance: object) -> None:
        if self._is_asked and isinstance(instance, (list, tuple)):
            if len(instance) > _FEW_ITEMS:
                instance = _with_long_integers_as_text(instance)
            if not self._is_unique(instance):
                raise ValueError("not unique")


def _with_long_integers_as_text(value: object) -> object:
    text = json.dumps(value, default=repr)
    if not _LONG_INTEGER.search(text):
        return value
    return json.loads(text, parse_int=lambda each: int(each) if len(each) < 17 else f"\0{each}")


class _Descent:
    """Finds out why a value is invalid."""

    def __init__(self, root: Schema, passes: Callable[..., bool]) -> None:
        self._root = root
        self._passes = passes
        self._deadline = time.thread_time() + _SECONDS_OF_DESCENT
        self._reached: Path = ()

    def find(self, value: object) -> Iterator[Problem]:
        try:
            yield from self.problems(self._root, value, (), set())
        except (RecursionError, TimeoutError):
            yield self._reached, _UNEXPLAINED

    def problems(self, schema: Any, value: Any, path: Path, seen: set[int]) -> Iterator[Problem]:
        """`seen` holds the parts already applied to this value: references may loop, or meet again."""
        if schema is False:
            yield path, "no value is allowed here"
        if isinstance(schema, bool) or id(schema) in seen:
            return
        seen.add(id(schema))
        self._reached = path
        if isinstance(value, (dict, list, tuple)) and time.thread_time() > self._deadline:
            raise TimeoutError
        found = False
        for problem in self._own_problems(schema, value, path, seen):
            found = True
            yield problem
        keyword = next((each for each in _LAST_RESORTS if each in schema), None)
        if keyword and not found and not self._passes(schema, value):
            yield path, f"{_brief.repr(value)} {_LAST_RESORTS[keyword].format(schema[keyword])}"

    def _own_problems(self, schema: Schema, value: Any, path: Path, seen: set[int]) -> Iterator[Problem]:
        for keyword in _RULES:
            if not self._passes(schema, value, keyword):
                yield path, _broken_rule(keyword, schema[keyword], value)
                if keyword == "type":
                    return
        if isinstance(value, dict):
            yield from self._field_problems(schema, value, path)
        elif isinstance(value, (list, tuple)):
            yield from self._item_problems(schema, value, path)
        for part in self._also(schema, value):
            yield from self.problems(part, value, path, seen)
        for keyword in ("anyOf", "oneOf"):
            if self._passes(schema, value, keyword):
                continue
            if keyword == "oneOf" and any(self._passes(choice, value) for choice in schema[keyword]):
                yield path, f"{_brief.repr(value)} fits more than one alternative, and must fit exactly one"
            else:
                yield from self._union_problems(schema[keyword], value, path, seen)

    def _item_problems(self, schema: Schema, value: Sequence[object], path: Path) -> Iterator[Problem]:
        for index, item in enumerate(value):
            part = item_schema(schema, index)
            if not self._passes(part, item):
                yield from self.problems(part, item, (*path, index), set())

    def _field_problems(self, schema: Schema, value: dict[Any, Any], path: Path) -> Iterator[Problem]:
        for name in schema.get("required", ()):
            if name not in value:
                yield path, f"{name!r} is a required property"
        named = schema.get("properties", {})
        other = schema.get("additionalProperties", True)
        for name, item in value.items():
            parts = [named[name]] if name in named else []
            for pattern, part in schema.get("patternProperties", {}).items():
                if self._passes({"pattern": pattern}, name, "pattern"):
                    parts.append(part)
            if not parts and other is False:
                yield (*path, name), unknown_field(name, schema)
                continue
            for part in parts or [other]:
                if not self._passes(part, item):
                    yield from self.problems(part, item, (*path, name), set())

    def _also(self, schema: Schema, value: object) -> Iterator[object]:
        """The other parts that `value` must fit."""
        if "$ref" in schema:
            yield resolve(schema["$ref"], self._root)
        yield from schema.get("allOf", ())
        if "if" in schema:
            yield schema.get("then" if self._passes(schema["if"], value) else "else", True)
        if isinstance(value, dict):
            yield from (part for name, part in schema.get("dependentSchemas", {}).items() if name in value)

    def _union_problems(
        self, choices: list[Any], value: Any, path: Path, seen: set[int]
    ) -> Iterator[Problem]:
        outlines = [(choice, flatten(choice, self._root)) for choice in choices if choice is not False]
        typed = [(choice, each) for choice, each in outlines if self._passes(each, value, "type")]
        if not typed:
            types = [*dict.fromkeys(name for _, each in outlines for name in types_of(each))]
            yield path, f"{_brief.repr(value)} is not of type {types}"
        elif isinstance(value, dict):
            yield from self._likeliest_object_problems(typed, value, path, seen)
        elif isinstance(value, (list, tuple)) or len(typed) == 1:
            yield from self.problems(typed[0][0], value, path, seen)
        else:
            reasons = (why for choice, _ in typed for _, why in self.problems(choice, value, path, seen))
            yield path, ", and ".join(islice(reasons, _MOST_PROBLEMS))

    def _likeliest_object_problems(
        self, choices: list[tuple[Any, Schema]], value: dict[str, Any], path: Path, seen: set[int]
    ) -> Iterator[Problem]:
        wrong_tags = []
        ranks = []
        for _, outline in choices:
            tags = tags_of(outline, self._root)
            wrong = {name: tags[name] for name in tags if name in value and value[name] not in tags[name]}
            missing = sum(name not in value for name in outline.get("required", ()))
            known = sum(name in value for name in outline.get("properties", ()))
            wrong_tags.append(wrong)
            ranks.append((len(wrong), missing - 2 * known))
        for name in wrong_tags[0]:
            if len(choices) > 1 and all(name in wrong for wrong in wrong_tags):
                allowed = [tag for wrong in wrong_tags for tag in wrong[name]]
                yield (*path, name), f"{_brief.repr(value[name])} is not one of {allowed}"
                return
        likeliest, _ = choices[ranks.index(min(ranks))]
        yield from self.problems(likeliest, value, path, seen)


def _broken_rule(keyword: str, rule: Any, value: object) -> str:
    if keyword == "not" and isinstance(rule, dict) and rule.get("$comment"):
        return str(rule["$comment"])
    return f"{_brief.repr(value)} {_RULES[keyword].format(repr(rule))}"
