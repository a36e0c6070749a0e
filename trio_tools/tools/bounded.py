"""pydantic's validation, within a budget.

Left to itself, pydantic tries every member of a union at every level, which is exponential in a recursive
one. It takes quadratic time for a set whose hashes collide, and forty times as long over a model as over a
number. It holds the GIL, so a thread is no cure.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, core_schema

from .sizes import Budget, parse_json, running, weigh

_BRANCH = "\0"  # starts each step in an error's path that is one of our branches
_WRAPPED = re.compile(r"[\[,]function-after\[_\w+\(\), .*")
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict", "deque")
_HASHED = {"set": "items_schema", "frozenset": "items_schema", "dict": "keys_schema"}
_NEVER_COLLIDE = ("str", "bytes", "bool", "literal", "enum")
_NOT_VALIDATORS = ("default", "expected", "members", "metadata", "serialization")
# The work of each kind of schema, beyond the weight of the value that it is given.
_WORK = {
    **dict.fromkeys(("date", "time", "datetime", "timedelta", "tagged-union"), 3),
    **dict.fromkeys(("function-before", "function-after", "function-wrap", "function-plain"), 6),
    **dict.fromkeys(("decimal", "uuid"), 6),
    **dict.fromkeys(("model", "dataclass", "call", "url", "multi-host-url"), 17),
    "default": 1,
}
_PER_CALLBACK, _PER_COPIED_DEFAULT, _PER_HASH, _PER_COLLISION = 2, 12, 15, 4
_PER_CHOICE, _PER_REVISIT, _TIMES_REVISITED, _TIMES_AS_JSON = 15, 150, 12, 3
_PER_MISMATCH = 8
_FEW = 4
_BY_HASH, _FROM_JSON = "by hash", "from JSON"


def path_of(location: Iterable[object]) -> list[object]:
    """The location of one of pydantic's errors, without what `BoundedValidator` has added to it."""
    return [_WRAPPED.sub("", step) for step in map(str, location) if not step.startswith(_BRANCH)]


class BoundedValidator:
    """Validates as the core schema does, but raises `TooLarge` where that would take too long."""

    def __init__(self, schema: Any) -> None:
        self._definitions = {each["ref"]: each for each in schema.get("definitions", ())}
        self._work_of_definitions: dict[str, int] = {}
        self._spends = self._counts_visits = False
        self._is_strict = False  # whether some part takes a value from JSON that it would refuse in a dict
        # Otherwise each model would keep the validator that its class already has.
        self._validator = SchemaValidator(self._rewrite(schema), _use_prebuilt=False)

    def validate(self, arguments: dict[str, Any] | str, budget: Budget) -> dict[str, Any]:
        """Validate a dict or JSON text. Raises `ValueError`."""
        validate: Callable[[Any], dict[str, Any]] = self._validator.validate_python
        given: object = arguments
        if isinstance(arguments, str):
            if self._counts_visits:
                given = parse_json(arguments)
            else:
                validate = self._validator.validate_json
        try:
            if not self._spends:
                return validate(given)
            budget.seen = {_BY_HASH: {}}  # afresh for each pass
            return budget.run(validate, given)
        except ValidationError as error:
            if self._is_strict and isinstance(given, dict):
                return self._validate_as_json(given, budget, error)
            raise

    def _validate_as_json(
        self, arguments: dict[str, Any], budget: Budget, error: Exception
    ) -> dict[str, Any]:
        """A strict model takes a date or an enum's value from JSON, but not from the same data in a dict."""
        budget.spend(_TIMES_AS_JSON * weigh(arguments))
        try:
            text = json.dumps(arguments)
        except (TypeError, ValueError):  # they hold more than JSON can
            raise error from None
        budget.seen[_FROM_JSON] = True
        return budget.run(self._validator.validate_json, text)  # type: ignore[no-any-return]

    def _rewrite(self, schema: Any) -> Any:
        if type(schema) in (list, tuple):
            return type(schema)(map(self._rewrite, schema))
        if type(schema) is not dict:
            return schema
        kind = schema.get("type")
        if not isinstance(kind, str):  # a table of fields, which may have any names
            return {name: self._rewrite(item) for name, item in schema.items()}
        node = {key: item if key in _NOT_VALIDATORS else self._rewrite(item) for key, item in schema.items()}
        self._is_strict |= kind == "json-or-python" or any(
            each.get("strict") for each in (schema, schema.get("config", {}))
        )
        if kind in _COLLECTIONS:
            node["fail_fast"] = True
            for key in schema.keys() & {"items_schema", "keys_schema", "values_schema"}:
                node[key] = self._charged(node[key], schema[key])
        if kind in _HASHED:
            members = node.get(_HASHED[kind], core_schema.any_schema())
            # A key that no schema converts was a key already.
            if members["type"] not in _NEVER_COLLIDE and (kind, members["type"]) != ("dict", "any"):
                node[_HASHED[kind]] = core_schema.no_info_after_validator_function(_hashed, members)
                self._spends = True
        if _may_branch(schema):
            self._spends = self._counts_visits = True
            return self._branch(node)
        return node

    def _charged(self, member: Any, original: Any) -> Any:
        """The schema of a collection's members, made to spend its work each time that it is used."""
        if isinstance(member, list):
            return list(map(self._charged, member, original))
        if (work := self._work_of(original)) < _PER_CALLBACK:
            return member

        def _spend(value: object) -> object:
            running.get().spend(work + _PER_CALLBACK)
            return value

        self._spends = True
        return core_schema.no_info_after_validator_function(_spend, member)

    def _work_of(self, schema: Any) -> int:
        """For one value, apart from the members of collections inside it."""
        if type(schema) in (list, tuple):
            return sum(map(self._work_of, schema))
        if type(schema) is not dict or (kind := schema.get("type")) in _COLLECTIONS:
            return 0
        if not isinstance(kind, str):
            return self._work_of(list(schema.values()))
        if kind == "definition-ref":
            if (name := schema["schema_ref"]) not in self._work_of_definitions:
                self._work_of_definitions[name] = 0  # it may lead back here
                self._work_of_definitions[name] = self._work_of(self._definitions[name])
            return self._work_of_definitions[name]
        work = _WORK.get(kind, 0)
        if kind == "tagged-union":
            return work + max(map(self._work_of, schema["choices"].values()))
        if _may_branch(schema):  # `_branch` charges for trying more than one
            return work + _PER_CHOICE + max(map(self._work_of, schema["choices"]))
        if kind == "union":
            work += _PER_MISMATCH * (len(schema["choices"]) - 1)
        if "default_factory" in schema or isinstance(schema.get("default"), (list, dict, set)):
            work += _PER_COPIED_DEFAULT
        return work + self._work_of([item for key, item in schema.items() if key not in _NOT_VALIDATORS])

    def _branch(self, union: dict[str, Any]) -> Any:
        """A union that counts its visits, and tries only the members whose literal tag the value has."""
        reference, choices = union.pop("ref", None), union["choices"]
        literals = [self._literal_fields(choice) for choice in choices]
        names = [name for fields in literals for name in fields]
        tag = max(
            names, key=lambda name: len({fields[name] for fields in literals if name in fields}), default=None
        )
        tags = dict.fromkeys(value for fields in literals for value in fields.get(tag, ()))

        def among(value: str | None) -> list[Any]:
            pairs = zip(choices, literals, strict=True)
            return [choice for choice, fields in pairs if tag not in fields or value in fields[tag]]

        branches = {f"{_BRANCH}={value}": {**union, "choices": among(value)} for value in tags}
        branches[_BRANCH] = union
        untagged = among(None)

        def choose(value: Any) -> str:
            if not isinstance(value, (dict, list)):
                return _BRANCH
            given = value.get(tag) if isinstance(value, dict) else None
            is_tag = type(given) is str and (given in tags or not untagged)
            branch = f"{_BRANCH}={given}" if is_tag else _BRANCH
            if branch in branches and (tried := len(branches[branch]["choices"])) > 1:
                _visit(value, tried)
            return branch

        return core_schema.tagged_union_schema(
            {**branches},
            choose,
            custom_error_type="unknown_tag",
            custom_error_message=f"{tag} should be one of {list(tags)}",
            ref=reference,
        )

    def _literal_fields(self, choice: Any) -> dict[str | None, tuple[str, ...]]:
        """Those of a model, dataclass or typed dict, unless a validator could change them first."""
        node = choice[0] if isinstance(choice, tuple) else choice
        while node["type"] in ("definition-ref", "model", "dataclass", "function-after") and not node.get(
            "custom_init"
        ):
            node = node["schema"] if "schema" in node else self._definitions[node["schema_ref"]]
        fields = node.get("fields", {})
        found: dict[str | None, tuple[str, ...]] = {}
        for name, field in fields.items() if isinstance(fields, dict) else ((x["name"], x) for x in fields):
            inner = field["schema"]["schema"] if field["schema"]["type"] == "default" else field["schema"]
            key = field.get("validation_alias", name)
            if inner["type"] == "literal" and all(
                isinstance(each, str) for each in (key, *inner["expected"])
            ):
                found[key] = tuple(map(str.__str__, inner["expected"]))  # an enum's values
        return found


def _visit(value: object, tried: int) -> None:
    """Spend the work of trying several members of a union, and more if it is being repeated."""
    budget = running.get()
    # From JSON, pydantic makes a new object for each visit, so a first one cannot be told from the rest.
    if id(value) in budget.seen or _FROM_JSON in budget.seen:
        why = "they could be read in too many ways; nest them less deeply"
        budget.spend(_PER_REVISIT + _TIMES_REVISITED * weigh(value), why)
    else:
        budget.seen[id(value)] = value
        budget.spend(_PER_CHOICE * tried)


def _hashed(value: object) -> object:
    budget = running.get()
    try:
        alike = budget.seen[_BY_HASH].setdefault(hash(value), [])
    except TypeError:
        return value  # pydantic reports that it cannot be hashed
    if value not in alike:
        alike.append(value)
    if len(alike) > _FEW:
        budget.spend(_PER_COLLISION * len(alike), "too many members of a set, or keys, have the same hash")
    else:
        budget.spend(_PER_HASH)
    return value


def _may_branch(schema: dict[str, Any]) -> bool:
    return schema["type"] == "union" and sum(map(_refers, schema["choices"])) > 1


def _refers(schema: Any) -> bool:
    """Whether it leads to a definition, as every recursive type does."""
    if isinstance(schema, dict):
        return schema.get("type") == "definition-ref" or any(map(_refers, schema.values()))
    return isinstance(schema, (list, tuple)) and any(map(_refers, schema))
