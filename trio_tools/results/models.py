"""Pydantic models as data. A model's own serializer may hide or change any field, so it has the last word."""

import datetime
import functools
from collections.abc import Callable, Collection
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from typing import Any

import pydantic
from pydantic_core import (
    PydanticSerializationUnexpectedValue,
    SchemaSerializer,
    core_schema,
    to_jsonable_python,
)

from .conversions import SPELLED, from_tabular, is_tabular
from .kinds import fields_of, shape_of

_NOT_SCHEMAS = ("default", "expected", "members", "metadata")
_CONFIG: Any = {"ser_json_bytes": "base64", "ser_json_inf_nan": "constants"}


def rewrite_schema(schema: Any, change: Callable[[dict[str, Any]], object]) -> Any:
    """A copy of one of pydantic's core schemas, with `change` applied to each node from the leaves up."""
    if type(schema) in (list, tuple):
        return type(schema)(rewrite_schema(each, change) for each in schema)
    if type(schema) is not dict:
        return schema
    if not isinstance(schema.get("type"), str):  # a table of fields, which may have any names
        return {name: rewrite_schema(item, change) for name, item in schema.items()}
    parts = {key: rewrite_schema(item, change) for key, item in schema.items() if key not in _NOT_SCHEMAS}
    return change(schema | parts)


def dump_models(models: list[Any], kinds: Collection[type], fallback: Callable[[Any], object]) -> Any:
    """The JSON form of models of one class, which hold `kinds`, but with bytes and numbers as themselves."""
    kind: Any = type(models[0])
    serializer = _Serializer(kind)
    as_json = functools.partial(serializer.dump, models, mode="json", fallback=fallback)
    # Only Python's mode tells bytes from text, and only JSON's runs a serializer that hides a secret.
    has_fractions = serializer.has_fractions or any(issubclass(each, Fraction) for each in kinds)
    if not has_fractions and not any(map(_may_need_spelling, kinds)):
        return as_json()
    try:
        as_python = serializer.dump(models)
    except TypeError:  # in a field of any type, a set of models would become a set of dicts
        return _restore(as_json(), models, (*serializer.spelled, Fraction))
    if has_fractions:
        written = _restore(as_json(), as_python, serializer.spelled)
        return _restore(written, models, Fraction)  # both modes write one as text
    if serializer.is_plain and all(map(_needs_no_json_mode, kinds)):
        return as_python
    written = as_json()
    # If no serializer has told the modes apart, this is twice as fast as `_restore`.
    with suppress(TypeError, ValueError):  # it holds what only its own serializer can write
        inferred = to_jsonable_python(as_python, bytes_mode="base64", fallback=from_tabular)
        if inferred == written and serializer.spelled is SPELLED:
            return as_python
    return _restore(written, as_python, serializer.spelled)


def _may_need_spelling(kind: type) -> bool:
    """Whether a model's JSON may have a string for this, or for what this holds or computes."""
    computes = bool(getattr(kind, "__pydantic_computed_fields__", None))
    return computes or issubclass(kind, SPELLED) or is_tabular(kind)


def _needs_no_json_mode(kind: type) -> bool:
    if shape_of(kind) == "model":
        return _Serializer(kind).is_plain
    return not (is_tabular(kind) or hasattr(kind, "__pydantic_serializer__"))


def _restore(written: Any, held: Any, restored: Any) -> object:
    """`written`, but with each object of the `restored` types in `held` in place of its usual text."""
    if isinstance(held, restored):
        return held if written == to_jsonable_python(held, bytes_mode="base64", fallback=str) else written
    kind: Any = type(held)
    shape = shape_of(kind)
    if shape == "table" and isinstance(written, (list, dict)):
        return _restore(written, from_tabular(held), restored)
    if shape == "model" and issubclass(kind, pydantic.RootModel):
        return _restore(written, held.root, restored)
    if shape == "collection" and isinstance(written, list) and len(written) == len(held):
        return [_restore(item, own, restored) for item, own in zip(written, held, strict=True)]
    if shape not in ("mapping", "model", "record") or not isinstance(written, dict):
        return written
    if shape != "mapping":
        computed = getattr(kind, "__pydantic_computed_fields__", ())
        held = fields_of(held) | {name: getattr(held, name) for name in computed}
    # Aliases, and keys that are not strings, are written differently but keep their order.
    by_key = dict(zip(written, held.values(), strict=False))
    by_key.update(held)  # a key that is the same in both needs no guess
    return {key: _restore(item, by_key.get(key), restored) for key, item in written.items()}


@functools.lru_cache(256)
class _Serializer:
    """For a list of models. Their own would refuse bytes that are not UTF-8, and a set of models."""

    def __init__(self, model: Any) -> None:
        self.is_plain = True
        """Whether nothing in the class chooses how a value is written."""
        self.has_fractions = False
        config = getattr(model, "model_config", {})
        self.spelled = (Decimal, complex, datetime.timedelta) if "ser_json_bytes" in config else SPELLED
        schema = rewrite_schema(pydantic.TypeAdapter(list[model]).core_schema, self._adapt)
        # Otherwise each model would keep the serializer that its class already has.
        serializer = SchemaSerializer(schema, _CONFIG | config, _use_prebuilt=False)
        self.dump = functools.partial(serializer.to_python, by_alias=True, warnings=False)

    def _adapt(self, node: dict[str, Any]) -> object:
        kind = node["type"]
        config = node.get("config", {})
        has_format = any(key.startswith("ser_json") for key in config)
        if has_format or "serialization" in node or kind in ("computed-field", "generator"):
            self.is_plain = False
        if kind == "fraction":
            self.has_fractions = True
        if kind in ("model", "dataclass", "typed-dict"):
            node["config"] = _CONFIG | config
        if kind in ("set", "frozenset") and "serialization" not in node:
            as_list = core_schema.list_schema(node.get("items_schema"))
            node["serialization"] = {"type": "function-plain", "function": _listed, "return_schema": as_list}
        return node


def _listed(members: object) -> list[object]:
    if not isinstance(members, (set, frozenset)):
        raise PydanticSerializationUnexpectedValue("not a set")  # so a union tries its next member
    return list(members)
