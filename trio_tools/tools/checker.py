"""Checking a value against a JSON Schema, within a budget.

jsonschema-rs decides what fits. Its own errors list every way in which every alternative fails, which is
exponential in a recursive union, and each copies the value. So we find out what is wrong by descending from
the root, into the likeliest alternative only.
"""

import copy
import functools
import json
import re
import reprlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, TypeAlias

from .dialects import Schema, flatten, resolve, tags_of, types_of
from .names import nearest
from .patterns import TimedPattern, objects_in, read_pattern, slow_patterns
from .sizes import MAX_WORK, Budget, TooLarge, running, weigh

Path: TypeAlias = tuple[object, ...]
Problem: TypeAlias = tuple[Sequence[object], str]

_MOST_PROBLEMS = 10
_LONGEST_PROBLEM = 400
# Each level of the descent checks all that is below it again. A large value gets few levels, and more only
# while they are quick. This decides how exactly a fault is placed, never whether there is one.
_WORK_OF_DESCENT, _SECONDS_OF_DESCENT = MAX_WORK // 2, 0.02
_MOST_SECONDS_OF_DESCENT = 0.05  # at any level: a large schema has many parts to compile and to try
_BATCH = 256
_FEW_ITEMS, _PER_UNIQUE_ITEM = 8, 6
_LITTLE_WORK, _ALTERNATIVES_PER_UNIT, _PER_FRACTION, _PER_CALLBACK = 4, 4, 20, 16
_WORK = "x-work"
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
_brief.maxlevel, _brief.maxstring = 2, 80


def summarize(problems: Iterable[Problem]) -> str:
    """The first few pairs of a path into a value and what is wrong there, as one line."""
    lines = dict.fromkeys(
        f"{'.'.join(map(str, path))}: {problem}" if path else problem
        for path, problem in islice(problems, _MOST_PROBLEMS)
    )
    half = _LONGEST_PROBLEM // 2
    return "; ".join(x if len(x) <= _LONGEST_PROBLEM else f"{x[:half]}...{x[-half:]}" for x in lines)


def unknown_field(name: object, schema: Mapping[str, Any]) -> str:
    known = schema.get("properties", {})
    if meant := nearest(str(name), known):
        return f"unknown field; did you mean {meant!r}?"
    return f"unknown field; the fields are: {', '.join(known) or 'none'}"


class SchemaChecker:
    """Checks values against a schema that `read_schema` gave. It is compiled at the first check."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._compiled: dict[tuple[int, str | None, str | None], Callable[[Any], bool]] = {}

    def explain(self, value: object) -> str | None:
        """What is wrong with `value`, in a line for a model, or `None` if it is valid."""
        budget = Budget()
        try:
            budget.spend(weigh(value))
            return None if self.fits(value, budget) else self.describe(value, budget)
        except TooLarge as error:
            return f"too much to check: {error}"

    def fits(self, value: object, budget: Budget) -> bool:
        """Whether `value`, whose size is charged to `budget` already, is valid. May raise `TooLarge`."""
        if not self._spends:
            return self._passes(self._root, value)
        if self._most_patterns > _LITTLE_WORK:  # `_Work` runs after the patterns: too late for a wide object
            weigh(value, more_if_wide=self._most_patterns)
        for pattern in self._name_patterns:
            budget.run(pattern.try_names, value)
        return budget.run(functools.partial(self._passes, self._root), value)

    def describe(self, value: object, budget: Budget) -> str:
        """What is wrong with a `value` that does not fit. May raise `TooLarge`."""
        deepest = _WORK_OF_DESCENT // (budget.spent + 1)
        problems = _Descent(self._root, self._passes, deepest).find(value)
        return budget.run(summarize, problems) or _UNEXPLAINED

    @functools.cached_property
    def _root(self) -> Schema:
        """The schema, with each costly part, such as a wide union, marked by its work."""
        if not any(map(_work_of, objects_in(self._schema))):
            return self._schema
        root = copy.deepcopy(self._schema)
        for part in filter(_work_of, objects_in(root)):
            part[_WORK] = _work_of(part)
        return root

    @functools.cached_property
    def _most_patterns(self) -> int:
        return max(map(_count_patterns, objects_in(self._schema)))

    @functools.cached_property
    def _is_timed(self) -> bool:
        return bool(self._name_patterns or slow_patterns(self._root, "pattern"))

    @functools.cached_property
    def _spends(self) -> bool:
        return self._is_timed or self._root is not self._schema or "'uniqueItems'" in repr(self._root)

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
        import jsonschema_rs  # here, since it adds a quarter to the time that `import trio_tools` takes

        registry = None
        if part is not self._root and "'$ref'" in repr(part):  # its references lead into the root
            part = json.loads(json.dumps(part).replace('"$ref": "#', '"$ref": "urn:root#'))
            registry = self._registry
        keywords: dict[str, Any] = {"uniqueItems": _UniqueItems}
        if self._root is not self._schema:
            keywords[_WORK] = _Work
        if self._is_timed:
            keywords["pattern"] = TimedPattern
        return jsonschema_rs.Draft202012Validator(
            part, offline=True, keywords=keywords, registry=registry
        ).is_valid

    def _passes(
        self, schema: Schema | bool, value: object, keyword: str | None = None, read_as: str | None = None
    ) -> bool:
        """Whether `value` fits a part of the schema, or one keyword of it, perhaps `read_as` another."""
        if isinstance(schema, bool):
            return schema
        if (key := (id(schema), keyword, read_as)) not in self._compiled:
            part = schema if keyword is None else {read_as or keyword: schema[keyword]}
            self._compiled[key] = self._compile(part)
        try:
            return self._compiled[key](value)
        except ValueError:  # a rule applies to something that JSON cannot hold
            return False


def _work_of(part: Schema) -> int:
    """For one value, or 0 if that is no more than its size pays for."""
    lists = {key: each for key, each in part.items() if isinstance(each, list)}
    work = (len(lists.get("anyOf", ())) + len(lists.get("oneOf", ()))) // _ALTERNATIVES_PER_UNIT
    work += len(lists.get("allOf", ())) + sum(isinstance(x, dict | list) for x in lists.get("enum", ()))
    work += _count_patterns(part)
    work += _PER_FRACTION if isinstance(part.get("multipleOf"), float) else 0
    return 0 if work <= _LITTLE_WORK else work + _PER_CALLBACK


def _count_patterns(part: Schema) -> int:
    patterns = part.get("patternProperties")
    return len(patterns) if isinstance(patterns, dict) else 0


class _Work:
    """A keyword that only spends: its value, and a unit for each pattern that each name is tried on."""

    def __init__(self, parent_schema: Schema, value: int, schema_path: object) -> None:
        self._work, self._per_field = value, _count_patterns(parent_schema)

    def validate(self, instance: object) -> None:
        work = self._work + (self._per_field * len(instance) if isinstance(instance, dict) else 0)
        running.get().spend(work, "too many values for so costly a schema; send them in parts")


class _UniqueItems:
    """jsonschema-rs hashes a number as a float, so long ids that are close would take quadratic time."""

    def __init__(self, parent_schema: object, value: bool, schema_path: object) -> None:
        import jsonschema_rs

        self._is_asked = value
        self._passes = jsonschema_rs.Draft202012Validator({"uniqueItems": True}).is_valid

    def validate(self, instance: object) -> None:
        budget = running.get()
        if not (self._is_asked and isinstance(instance, (list, tuple))):
            budget.spend(_PER_CALLBACK)
            return
        if len(instance) <= _FEW_ITEMS:
            budget.spend(_PER_UNIQUE_ITEM * (1 + len(instance)))
            is_unique = self._passes(instance)
        else:
            if id(instance) not in budget.seen:
                budget.spend(_PER_UNIQUE_ITEM * len(instance) + weigh(instance) // 2)
                budget.seen[id(instance)] = instance, self._passes(_with_long_integers_as_text(instance))
            is_unique = budget.seen[id(instance)][1]
        if not is_unique:
            raise ValueError("not unique")


def _with_long_integers_as_text(value: object) -> object:
    if not _LONG_INTEGER.search(text := json.dumps(value, default=repr)):
        return value
    return json.loads(text, parse_int=lambda each: int(each) if len(each) < 17 else f"\0{each}")


class _Descent:
    """Finds out why a value is invalid."""

    def __init__(self, root: Schema, passes: Callable[..., bool], deepest: int) -> None:
        self._root, self._check, self._deepest = root, passes, deepest
        self._due = (start := time.thread_time()) + _SECONDS_OF_DESCENT
        self._end = start + _MOST_SECONDS_OF_DESCENT
        self._reached: Path = ()

    def find(self, value: object) -> Iterator[Problem]:
        try:
            yield from self.problems(self._root, value, (), set())
        except (RecursionError, TimeoutError):
            yield self._reached, _UNEXPLAINED

    def _passes(self, *args: Any) -> bool:
        if time.thread_time() > self._end:
            raise TimeoutError
        return self._check(*args)

    def problems(self, schema: Any, value: Any, path: Path, seen: set[int]) -> Iterator[Problem]:
        """`seen` holds the parts already applied to this value: references may loop, or meet again."""
        if schema is False:
            yield path, "no value is allowed here"
        elif len(path) > self._deepest and isinstance(value, (dict, list)) and time.thread_time() > self._due:
            yield path, _UNEXPLAINED
        elif schema is not True and id(schema) not in seen:
            seen.add(id(schema))
            found, self._reached = False, path
            for problem in self._own_problems(schema, value, path, seen):
                found = True
                yield problem
            keyword = next((each for each in _LAST_RESORTS if each in schema), None)
            if keyword and not found and not self._passes(schema, value):
                yield path, f"{_brief.repr(value)} {_LAST_RESORTS[keyword].format(schema[keyword])}"

    def _own_problems(self, schema: Schema, value: Any, path: Path, seen: set[int]) -> Iterator[Problem]:
        for keyword, rule in _RULES.items():
            if keyword in schema and not self._passes(schema, value, keyword):
                why = keyword == "not" and isinstance(schema["not"], dict) and schema["not"].get("$comment")
                yield path, why or f"{_brief.repr(value)} {rule.format(repr(schema[keyword]))}"
                if keyword == "type":
                    return
        if isinstance(value, dict):
            yield from self._field_problems(schema, value, path)
        elif isinstance(value, (list, tuple)):
            yield from self._item_problems(schema, value, path)
        for part in self._also(schema, value):
            yield from self.problems(part, value, path, seen)
        for keyword in ("anyOf", "oneOf"):
            if keyword not in schema or self._passes(schema, value, keyword):
                continue
            if keyword == "oneOf" and self._passes(schema, value, keyword, "anyOf"):
                yield path, f"{_brief.repr(value)} fits more than one alternative, and must fit exactly one"
            else:
                yield from self._union_problems(schema[keyword], value, path, seen)

    def _item_problems(self, schema: Schema, value: Sequence[object], path: Path) -> Iterator[Problem]:
        prefix = schema.get("prefixItems", ())
        batches = (
            range(start, min(start + _BATCH, len(value)))
            for start in (range(len(prefix), len(value), _BATCH) if "items" in schema else ())
            if len(value) <= _BATCH or not self._passes(schema, value[start : start + _BATCH], "items")
        )
        for index in chain(range(min(len(prefix), len(value))), chain.from_iterable(batches)):
            part = prefix[index] if index < len(prefix) else schema["items"]
            if not self._passes(part, value[index]):
                yield from self.problems(part, value[index], (*path, index), set())

    def _field_problems(self, schema: Schema, value: dict[Any, Any], path: Path) -> Iterator[Problem]:
        for name in schema.get("required", ()):
            if name not in value:
                yield path, f"{name!r} is a required property"
        named, patterned = schema.get("properties", {}), schema.get("patternProperties", {})
        other = schema.get("additionalProperties", True)
        for name in self._suspect_names(schema, value):
            parts = [named[name]] if name in named else []
            for pattern in patterned:
                if self._passes(_matching(pattern), name):
                    parts.append(patterned[pattern])
            if not parts and other is False:
                yield (*path, name), unknown_field(name, schema)
                continue
            for part in parts or [other]:
                if not self._passes(part, value[name]):
                    yield from self.problems(part, value[name], (*path, name), set())

    def _suspect_names(self, schema: Schema, value: dict[Any, Any]) -> Iterator[Any]:
        keywords = schema.keys() & {"properties", "patternProperties", "additionalProperties"}
        fields = iter(value.items())
        while keywords and (batch := dict(islice(fields, _BATCH))):
            if len(value) <= _BATCH or not all(self._passes(schema, batch, each) for each in keywords):
                yield from batch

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
        typed = [(choice, each) for choice, each in outlines if self._passes(_typed(*types_of(each)), value)]
        if not typed:
            types = [*dict.fromkeys(name for _, each in outlines for name in types_of(each))]
            yield path, f"{_brief.repr(value)} is not of type {types}"
        elif isinstance(value, dict):
            wrong = [self._wrong_tags(outline, value) for _, outline in typed]
            if len(wrong) > 1 and (name := next((n for n in wrong[0] if all(n in w for w in wrong)), None)):
                tags = [tag for each in wrong for tag in each[name]]
                yield (*path, name), f"{_brief.repr(value[name])} is not one of {tags}"
            else:
                ranks = [
                    (len(w), _distance(outline, value)) for w, (_, outline) in zip(wrong, typed, strict=True)
                ]
                yield from self.problems(typed[ranks.index(min(ranks))][0], value, path, seen)
        elif isinstance(value, (list, tuple)) or len(typed) == 1:
            yield from self.problems(typed[0][0], value, path, seen)
        else:
            each = (why for choice, _ in typed for _, why in self.problems(choice, value, path, seen))
            yield path, ", and ".join(islice(each, _MOST_PROBLEMS))

    def _wrong_tags(self, outline: Schema, value: dict[str, Any]) -> dict[str, list[object]]:
        tags = tags_of(outline, self._root)
        return {
            name: allowed for name, allowed in tags.items() if name in value and value[name] not in allowed
        }


def _distance(outline: Schema, value: dict[str, Any]) -> int:
    missing = sum(name not in value for name in outline.get("required", ()))
    return missing - 2 * sum(name in value for name in outline.get("properties", ()))


# Cached because the checker knows a part by its identity.
@functools.cache
def _matching(pattern: str) -> Schema:
    return {"pattern": pattern}


@functools.cache
def _typed(*names: str) -> Schema:
    return {"type": list(names)}
