"""Reading JSON Schemas that may be malformed, cyclic or enormous."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_MAX_MERGED = 32


def mapping(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}


def sequence(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def string(value: object) -> str:
    return value if isinstance(value, str) else ""


def alternatives(schema: Schema) -> list[Any]:
    """Those that some value can match: Zod writes an absent value as `{"not": {}}`."""
    choices = sequence(schema.get("anyOf")) + sequence(schema.get("oneOf"))
    return [choice for choice in choices if choice not in (False, {"not": {}})]


def follow(reference: str, root: Schema) -> Schema:
    """What a local `$ref` points at. A remote one is never fetched: it allows anything."""
    start, *steps = unquote(reference).split("/")
    node: object = root if start == "#" else None
    for step in steps:
        if isinstance(node, list):
            node = {str(index): item for index, item in enumerate(node)}
        node = mapping(node).get(step.replace("~1", "/").replace("~0", "~"))
    return mapping(node)


def flatten(schema: object, root: Schema) -> Schema:
    """`schema` with its `$ref` and `allOf` merged into it; what it says itself wins."""
    own = mapping(schema)
    if "$ref" not in own and "allOf" not in own:
        return own
    parts = [own]
    for part in parts:
        if len(parts) < _MAX_MERGED:
            parts += [follow(string(part["$ref"]), root)] if "$ref" in part else []
            parts += map(mapping, sequence(part.get("allOf")))
    merged = {key: value for part in reversed(parts) for key, value in part.items()}
    merged.pop("$ref", None)
    merged.pop("allOf", None)
    if "properties" in merged:
        merged["properties"] = _properties(parts)
        merged["required"] = [name for part in parts for name in sequence(part.get("required"))]
    return merged


def arguments_of(root: Schema) -> Schema:
    return as_one_object(flatten(root, root), root)


def as_one_object(schema: Schema, root: Schema) -> Schema:
    """`schema` with the fields of its alternatives. A field that only some of them have is optional."""
    choices = [flatten(choice, root) for choice in alternatives(schema)]
    if not choices:
        return schema
    properties = _properties([schema, *choices])
    for name in properties.keys() - mapping(schema.get("properties")).keys():
        offers = [mapping(choice.get("properties")) for choice in choices]
        properties[name] = {"anyOf": [offer[name] for offer in offers if name in offer]}
    always = [name for name in properties if all(name in sequence(c.get("required")) for c in choices)]
    return {**schema, "properties": properties, "required": sequence(schema.get("required")) + always}


def _properties(parts: list[Schema]) -> dict[str, Any]:
    properties: dict[str, Any] = {}
    for part in parts:
        for name, schema in mapping(part.get("properties")).items():
            properties.setdefault(name, schema)
    return properties
