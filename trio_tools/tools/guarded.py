"""pydantic's validation, with a guard wherever it is worse than linear.

Left to itself, pydantic tries every member of a union at every level, which is exponential in a recursive
one, and takes quadratic time for a set whose hashes collide. It holds the GIL, so a thread is no cure.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from pydantic_core import SchemaValidator, ValidationError, core_schema

from ..results import rewrite_schema
from .limits import Budget, current_budget, parse_json

_BRANCH = "\0"  # starts each step in an error's path that is one of our branches
_WRAPPED = re.compile(r"[\[,]function-after\[_\w+\(\), .*")
_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict", "deque")
_HASHED = {"set": "items_schema", "frozenset": "items_schema", "dict": "keys_schema"}
_NEVER_COLLIDE = ("str", "bytes", "bool", "literal", "enum")
_TRANSPARENT = ("definition-ref", "model", "dataclass", "function-after")
_STEPS_PER_VISIT = 150
_STEPS_PER_CONTAINER = 72
_STEPS_PER_SCALAR = 24
_FROM_JSON = "from JSON"


def path_of(location: Iterable[object]) -> list[object]:
    """The location of one of pydantic's errors, without what `GuardedValidator` has added to it."""
    return [_WRAPPED.sub("", step) for step in map(str, location) if not step.startswith(_BRANCH)]


class GuardedValidator:
    """Validates as the core schema does, but raises `TooLarge` where that would take too long."""

    def __init__(self, schema: Any) -> None:
        self._definitions = {each["ref"]: each for each in schema.get("definitions", ())}
        self._has_guards = False
        self._has_branches = False
        self._is_strict = False  # whether some part takes a value from JSON that it would refuse in a dict
        # Otherwise each model would keep the validator that its class already has.
        self._validator = SchemaValidator(rewrite_schema(schema, self._guard), _use_prebuilt=False)

    def validate(self, arguments: Any, size: int) -> dict[str, Any]:
        """Validate a dict or JSON text. Raises `ValueError`."""
        if isinstance(arguments, str):
            if not self._has_branches:
                return self._run(self._validator.validate_json, arguments, size)
            arguments = parse_json(arguments)  # `_visit` knows a value by its identity
        try:
            return self._run(self._validator.validate_python, arguments, size)
        except ValidationError as error:
            if not self._is_strict:
                raise
            # A strict model takes a date or an enum's value from JSON, but not from the same data in a dict.
            try:
                text = json.dumps(arguments)
            except (TypeError, ValueError):  # they hold more than JSON can
                raise error from None
        return self._run(self._validator.validate_json, text, size)

    def _run(self, validate: Callable[[Any], dict[str, Any]], arguments: object, size: int) -> dict[str, Any]:
        if not self._has_guards:
            return validate(arguments)
        with Budget(size) as budget:
            budget.seen[_FROM_JSON] = isinstance(arguments, str)
            return validate(arguments)

    def _guard(self, node: dict[str, Any]) -> object:
        kind = node["type"]
        if kind == "json-or-python" or node.get("strict") or node.get("config", {}).get("strict"):
            self._is_strict = True
        if kind in _COLLECTIONS:
            node["fail_fast"] = True
        if kind in _HASHED:
            members = node.get(_HASHED[kind], core_schema.any_schema())
            were_keys_already = kind == "dict" and members["type"] == "any"
            if members["type"] not in _NEVER_COLLIDE and not were_keys_already:
                node[_HASHED[kind]] = core_schema.no_info_after_validator_function(_count_collisions, members)
                self._has_guards = True
        if kind == "union" and sum(map(_refers, node["choices"])) > 1:
            self._has_guards = self._has_branches = True
            return self._branch(node)
        return node

    def _branch(self, union: dict[str, Any]) -> Any:
        """A union that counts its visits, and tries only the members whose literal tag the value has."""
        reference = union.pop("ref", None)
        literals = [self._literal_fields(choice) for choice in union["choices"]]

        tag = _best_tag(literals)
        values = dict.fromkeys(value for fields in literals for value in fields.get(tag, ()))
        all_are_tagged = all(tag in fields for fields in literals)
        branches = {}
        for value in values:
            pairs = zip(union["choices"], literals, strict=True)
            choices = [choice for choice, fields in pairs if tag not in fields or value in fields[tag]]
            branches[f"{_BRANCH}={value}"] = {**union, "choices": choices}
        branches[_BRANCH] = union
        ambiguous = {name for name, branch in branches.items() if len(branch["choices"]) > 1}

        def choose(value: Any) -> str:
            branch = _BRANCH
            given = value.get(tag) if isinstance(value, dict) else None
            if type(given) is str and (given in values or all_are_tagged):
                branch = f"{_BRANCH}={given}"
            if branch in ambiguous and isinstance(value, (dict, list)):
                _visit(value)
            return branch

        return core_schema.tagged_union_schema(
            {**branches},
            choose,
            custom_error_type="unknown_tag",
            custom_error_message=f"{tag} should be one of {list(values)}",
            ref=reference,
        )

    def _literal_fields(self, choice: Any) -> dict[str, tuple[str, ...]]:
        """Those of a model, dataclass or typed dict, unless a validator could change them first."""
        node = choice[0] if isinstance(choice, tuple) else choice
        while node["type"] in _TRANSPARENT and not node.get("custom_init"):
            node = node.get("schema") or self._definitions[node["schema_ref"]]
        fields = node.get("fields", {})
        if isinstance(fields, list):  # a dataclass's
            fields = {field["name"]: field for field in fields}
        found = {}
        for name, field in fields.items():
            key = field.get("validation_alias", name)
            inner = field["schema"]
            if inner["type"] == "default":
                inner = inner["schema"]
            if inner["type"] == "literal" and all(isinstance(x, str) for x in (key, *inner["expected"])):
                found[key] = tuple(map(str.__str__, inner["expected"]))  # an enum's values
        return found


def _best_tag(literals: list[dict[str, tuple[str, ...]]]) -> str:
    """Of the literal fields of a union's members, the one that tells most of them apart."""

    def variety(name: str) -> int:
        return len({fields[name] for fields in literals if name in fields})

    return max((name for fields in literals for name in fields), key=variety, default="")


def _visit(value: object) -> None:
    """A union is about to try several members on `value`. Only the first time is free."""
    budget = current_budget.get()
    # From JSON, pydantic makes a new object for each visit, so a first one cannot be told from the rest.
    if id(value) in budget.seen or budget.seen[_FROM_JSON]:
        steps = _STEPS_PER_VISIT + _steps_to_validate(value)
        budget.spend(steps, "they could be read in too many ways; nest them less deeply")
    budget.seen[id(value)] = value


def _steps_to_validate(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return _STEPS_PER_CONTAINER + sum(map(_steps_to_validate, value))
    return _STEPS_PER_SCALAR


def _count_collisions(value: object) -> object:
    if type(value) is int and hash(value) == value:  # no two such integers collide
        return value
    budget = current_budget.get()
    try:
        alike = budget.seen.setdefault(("hash", hash(value)), [])
    except TypeError:
        return value  # pydantic reports that it cannot be hashed
    budget.spend(len(alike), "too many members of a set, or keys, have the same hash")
    if value not in alike:
        alike.append(value)
    return value


def _refers(schema: Any) -> bool:
    """Whether it leads to a definition, as every recursive type does."""
    if isinstance(schema, dict):
        return schema.get("type") == "definition-ref" or any(map(_refers, schema.values()))
    return isinstance(schema, (list, tuple)) and any(map(_refers, schema))
