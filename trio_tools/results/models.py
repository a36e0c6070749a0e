"""Pydantic models as data. A model's own serializer may hide or change any field, so it has the last word."""

import functools
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import pydantic
from pydantic_core import (
    PydanticSerializationUnexpectedValue,
    SchemaSerializer,
    core_schema,
    to_jsonable_python,
)

from .conversions import BINARY, SPELLED, from_tabular, is_tabular


def dump_models(models: list[Any], kinds: Iterable[type], fallback: Callable[[Any], object]) -> Any:
    """The JSON form of models of one class, which hold `kinds`, but with bytes and decimals as themselves."""
    kind: Any = type(models[0])
    dump = functools.partial(_list_serializer(kind).to_python, models, by_alias=True, warnings=False)
    # Only Python's mode tells bytes from text, and only JSON's runs a serializer that hides a secret.
    as_json = dump(mode="json", fallback=fallback)
    if not any(map(_may_need_spelling, kinds)):
        return as_json
    as_python = dump()
    bytes_are_text = "ser_json_bytes" in getattr(kind, "model_config", {})

    def merge(written: Any, held: Any) -> object:
        if isinstance(held, BINARY) and bytes_are_text:
            return written
        if isinstance(held, SPELLED):
            return held if written == to_jsonable_python(held, bytes_mode="base64") else written
        if isinstance(written, dict) and isinstance(held, dict):
            # Keys that are not strings are written differently, but keep their order.
            by_key = dict(zip(written, held.values(), strict=False))
            by_key.update(held)  # a key that is the same in both needs no guess
            return {key: merge(item, by_key.get(key)) for key, item in written.items()}
        is_collection = isinstance(held, (list, tuple, set, frozenset, deque))
        if isinstance(written, list) and is_collection and len(written) == len(held):
            return list(map(merge, written, held))
        return written

    with suppress(TypeError, ValueError):  # it holds what only its own serializer can write
        inferred = to_jsonable_python(as_python, bytes_mode="base64", fallback=from_tabular)
        if inferred == as_json and not bytes_are_text:
            return as_python
    return merge(as_json, as_python)


def _may_need_spelling(kind: type) -> bool:
    """Whether a model's JSON may have a string for this, or for what this holds or computes."""
    computes = bool(getattr(kind, "__pydantic_computed_fields__", None))
    return computes or issubclass(kind, SPELLED) or is_tabular(kind)


@functools.lru_cache(256)
def _list_serializer(model: Any) -> Any:
    """The class's own would refuse bytes that are not UTF-8 and, in Python's mode, a set of models."""
    config: Any = {"ser_json_bytes": "base64", "ser_json_inf_nan": "constants"}

    def configured(node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(configured, node))
        if type(node) is not dict:
            return node
        node = {key: configured(item) for key, item in node.items()}
        if node.get("type") in ("model", "dataclass", "typed-dict"):
            node["config"] = config | node.get("config", {})
        if node.get("type") in ("set", "frozenset") and "serialization" not in node:
            as_list = core_schema.list_schema(node.get("items_schema"))
            node["serialization"] = {"type": "function-plain", "function": _listed, "return_schema": as_list}
        return node

    schema = configured(pydantic.TypeAdapter(list[model]).core_schema)
    return SchemaSerializer(schema, config | getattr(model, "model_config", {}), _use_prebuilt=False)


def _listed(members: object) -> list[object]:
    if not isinstance(members, (set, frozenset)):
        raise PydanticSerializationUnexpectedValue("not a set")  # so a union tries its next member
    return list(members)
