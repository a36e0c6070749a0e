"""pydantic's validation, in time proportional to the size of the arguments.

Left to itself, pydantic tries every member of a union at every level, which is exponential in a recursive
one, and takes quadratic time for a set whose hashes collide. It holds the GIL, so a thread is no cure.
"""

import json
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from .sizes import TooLarge, count_values, parse_json

BRANCH = "\0"
"""Starts each step in an error's path that is one of our branches, and no part of the arguments."""

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "dict", "deque")
_HASHED = {"set": "items_schema", "frozenset": "items_schema", "dict": "keys_schema"}
_NEVER_COLLIDE = ("str", "bytes", "bool", "literal", "enum")
_NOT_VALIDATORS = ("default", "expected", "members", "metadata", "serialization")
# Work is counted, not timed, so that the same arguments always get the same answer. A unit is one value.
_FREE_WORK, _WORK_PER_VALUE, _WORK_PER_VISIT = 20_000, 8, 10


class _Meter:
    """Counts the work that one validation repeats."""

    def __init__(self, arguments: object, *, as_json: bool) -> None:
        self._left = _FREE_WORK + _WORK_PER_VALUE * count_values(arguments)
        self._as_json = as_json
        self._visited: dict[int, object] = {}
        self._by_hash: dict[int, list[object]] = {}

    def visit(self, value: object) -> None:
        # From JSON, pydantic makes a new object for each visit, so a first one cannot be told from the rest.
        if self._as_json or id(value) in self._visited:
            self._left -= _WORK_PER_VISIT + count_values(value)
            if self._left < 0:
                raise TooLarge("they could be read in too many ways; nest them less deeply")
        else:
            self._visited[id(value)] = value

    def hash(self, value: object) -> None:
        alike = self._by_hash.setdefault(hash(value), [])
        if value not in alike:
            alike.append(value)
        self._left -= len(alike) - 1
        if self._left < 0:
            raise TooLarge("too many members of a set, or keys, have the same hash")


_meter: ContextVar[_Meter] = ContextVar("meter")


class BoundedValidator:
    """Validates as the core schema does, but raises `TooLarge` where that would take too long."""

    def __init__(self, schema: Any) -> None:
        self._definitions = {each["ref"]: each for each in schema.get("definitions", ())}
        self._metered = False
        self.is_strict = False
        """Whether some part takes a value from JSON that it would refuse in a dict."""
        # Otherwise each model would keep the validator that its class already has.
        self._validator = SchemaValidator(self._rewrite(schema), _use_prebuilt=False)

    def validate(self, arguments: dict[str, Any] | str) -> dict[str, Any]:
        """Validate a dict or JSON text. Raises `ValueError`."""
        if self._metered:
            parsed = parse_json(arguments) if isinstance(arguments, str) else arguments
            return _run(self._validator.validate_python, parsed, _Meter(parsed, as_json=False))
        if isinstance(arguments, str):
            return self._validator.validate_json(arguments)  # type: ignore[no-any-return]
        return self._validator.validate_python(arguments)  # type: ignore[no-any-return]

    def validate_as_json(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return _run(self._validator.validate_json, json.dumps(arguments), _Meter(arguments, as_json=True))

    def _rewrite(self, schema: Any) -> Any:
        if type(schema) in (list, tuple):
            return type(schema)(map(self._rewrite, schema))
        if type(schema) is not dict:
            return schema
        kind = schema.get("type")
        if not isinstance(kind, str):  # a table of fields, which may have any names
            return {name: self._rewrite(item) for name, item in schema.items()}
        node = {key: item if key in _NOT_VALIDATORS else self._rewrite(item) for key, item in schema.items()}
        self.is_strict |= kind == "json-or-python" or any(
            each.get("strict") for each in (schema, schema.get("config", {}))
        )
        if kind in _COLLECTIONS:
            node["fail_fast"] = True
        if kind in _HASHED:
            members = node.get(_HASHED[kind], core_schema.any_schema())
            # A key that no schema converts was a key already.
            if members["type"] not in _NEVER_COLLIDE and (kind, members["type"]) != ("dict", "any"):
                node[_HASHED[kind]] = core_schema.no_info_after_validator_function(_hashed, members)
                self._metered = True
        if kind == "union" and sum(map(_refers, node["choices"])) > 1:
            self._metered = True
            return self._branch(node)
        return node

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

        def choose(value: Any) -> str:
            if not isinstance(value, (dict, list)):
                return BRANCH
            _meter.get().visit(value)
            given = value.get(tag) if isinstance(value, dict) else None
            return (
                BRANCH if type(given) is not str or (given not in tags and untagged) else f"{BRANCH}={given}"
            )

        untagged = among(None)
        branches: dict[Any, Any] = {f"{BRANCH}={value}": {**union, "choices": among(value)} for value in tags}
        return core_schema.tagged_union_schema(
            {BRANCH: union, **branches},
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


def _run(validate: Callable[[Any], dict[str, Any]], arguments: object, meter: _Meter) -> dict[str, Any]:
    token = _meter.set(meter)
    try:
        return validate(arguments)
    finally:
        _meter.reset(token)


def _hashed(value: object) -> object:
    try:
        _meter.get().hash(value)
    except TypeError:
        return value  # pydantic reports that it cannot be hashed
    return value


def _refers(schema: Any) -> bool:
    """Whether it leads to a definition, as every recursive type does."""
    if isinstance(schema, dict):
        return schema.get("type") == "definition-ref" or any(map(_refers, schema.values()))
    return isinstance(schema, (list, tuple)) and any(map(_refers, schema))
