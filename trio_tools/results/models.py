"""Pydantic models as data. A model's own serializer may hide or change any field, so it has the last word."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import pydantic_core

from .conversions import BINARY, SPELLED


def may_need_spelling(kind: type) -> bool:
    """Whether a model's JSON may have a string for this, or for what this computes."""
    return issubclass(kind, SPELLED) or bool(getattr(kind, "__pydantic_computed_fields__", None))


def dump_with_types(model: Any, fallback: Callable[[Any], object]) -> object:
    """The JSON form of `model`, but with its bytes and decimals as themselves."""
    kind: Any = type(model)
    # Only Python's mode tells bytes from text, and only JSON's runs a serializer that hides a secret.
    as_json = _base64_serializer(kind).to_python(
        model, mode="json", by_alias=True, warnings=False, fallback=fallback
    )
    as_python = model.__pydantic_serializer__.to_python(model, by_alias=True, warnings=False)
    bytes_are_text = "ser_json_bytes" in getattr(model, "model_config", {})

    def merge(written: Any, held: Any) -> object:
        if isinstance(held, BINARY) and bytes_are_text:
            return written
        if isinstance(held, SPELLED):
            return held if written == pydantic_core.to_jsonable_python(held, bytes_mode="base64") else written
        if isinstance(written, dict) and isinstance(held, dict):
            # Keys that are not strings are written differently, but keep their order.
            by_key = dict(zip(written, held.values(), strict=False))
            by_key.update(held)  # a key that is the same in both needs no guess
            return {key: merge(item, by_key.get(key)) for key, item in written.items()}
        is_collection = isinstance(held, (list, tuple, set, frozenset, deque))
        if isinstance(written, list) and is_collection and len(written) == len(held):
            return list(map(merge, written, held))
        return written

    return merge(as_json, as_python)


@functools.lru_cache(256)
def _base64_serializer(model: Any) -> Any:
    """The class's own would refuse bytes that are not UTF-8."""
    config: Any = {"ser_json_bytes": "base64", "ser_json_inf_nan": "constants"}

    def configured(node: Any) -> Any:
        if type(node) in (list, tuple):
            return type(node)(map(configured, node))
        if type(node) is not dict:
            return node
        node = {key: configured(item) for key, item in node.items()}
        if node.get("type") in ("model", "dataclass", "typed-dict"):
            node["config"] = config | node.get("config", {})
        return node

    schema = configured(model.__pydantic_core_schema__)
    return pydantic_core.SchemaSerializer(schema, config, _use_prebuilt=False)
