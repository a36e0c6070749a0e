"""Reading a JSON Schema of any dialect into one form."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote, urljoin

import pydantic_core

from .patterns import read_pattern

Schema: TypeAlias = dict[str, Any]

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_ONE_SCHEMA = {
    *("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames"),
    *("unevaluatedProperties", "not", "if", "then", "else", "contentSchema"),
}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ADDRESSING = {
    *("$schema", "$vocabulary", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor"),
    *("$defs", "definitions", "components"),
}
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated")
_MOST_MERGED = 32
_BASE = "https://schema.invalid/root"  # stands in for a missing `$id`, so that relative ones can be joined


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(
        (end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")),
        lambda value: _is_number(value) and value % 1 == 0 and 0 <= value < 2**63,
    ),
    **dict.fromkeys(
        ("title", "description", "format", "contentEncoding", "contentMediaType", "$comment"),
        lambda value: isinstance(value, str),
    ),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), lambda v: isinstance(v, bool)),
    **dict.fromkeys(("enum", "examples"), lambda value: isinstance(value, list)),
    "multipleOf": lambda value: _is_number(value) and value > 0,
}


def read_schema(schema: object, *, strict: bool = False) -> Schema:
    """A well-formed copy of `schema` in draft 2020-12, from draft 4 or later, or from OpenAPI.

    In the copy, every `$ref` is `#` or `#/$defs/NAME` and resolves, and only the root has `$defs`. No `$id`,
    `$schema`, `definitions`, `nullable`, list of `items` or boolean `exclusiveMinimum` is left. A subschema
    may be `true` or `false`.

    A malformed keyword is left out, and a `$ref` to something that `schema` does not contain allows any
    value: nothing is ever fetched. With `strict`, the first raises `ValueError` and the second allows none.
    """
    try:
        # Through JSON, so that nothing is left that a provider or jsonschema-rs could not encode.
        text = json.dumps(schema, default=_as_json, ensure_ascii=False).encode(errors="replace")
        return _Reader(json.loads(text, parse_constant=lambda _: None), strict).read_root()
    except (ValueError, TypeError, RecursionError) as error:
        if strict:
            raise ValueError(str(error)) from None
        return {}


def _as_json(value: Any) -> object:
    return dict(value) if hasattr(value, "keys") else pydantic_core.to_jsonable_python(value, fallback=str)


def resolve(reference: str, root: Mapping[str, Any]) -> Any:
    """What a `$ref` points at, in a schema that `read_schema` gave."""
    return root if reference == "#" else root["$defs"][reference.removeprefix("#/$defs/")]


class _Reader:
    def __init__(self, root: Any, strict: bool) -> None:
        self._root = root
        self._strict = strict
        dialect = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._reference_hides_siblings = bool(re.search(r"draft-0[3-7]", dialect))
        self._addressed: dict[str, Any] = {_BASE: root}
        self._bases: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self._definitions: Schema = {}
        self._unread: list[tuple[str, object]] = []
        self._losses = 0
        self._index(root, _BASE)

    def read_root(self) -> Schema:
        root = self._read(self._root, "$")
        for name, target in self._unread:  # which grows meanwhile
            self._definitions[name] = self._read(target, f"$.$defs.{name}")
        if isinstance(root, bool):
            return {} if root else {"not": {}}
        return {**root, "$defs": self._definitions} if self._definitions else root

    def _index(self, node: object, base: str) -> None:
        """Note what each `$id` and anchor names, and the address that each `$ref` is relative to."""
        if isinstance(node, dict):
            own = node.get("$id", node.get("id"))
            if isinstance(own, str):
                self._addressed.setdefault(_join(base, own).rstrip("#"), node)
                base = _join(base, own).partition("#")[0]
            for keyword in node.keys() & {"$anchor", "$dynamicAnchor"}:
                self._addressed[f"{base}#{node[keyword]}"] = node
            self._bases[id(node)] = base
            node = [value for key, value in node.items() if key not in ("const", "enum", "examples")]
        for child in node if isinstance(node, list) else ():
            if isinstance(child, (dict, list)):
                self._index(child, base)

    def _lose(self, path: str, value: object) -> None:
        if self._strict:
            raise ValueError(f"{path} cannot be {value!r:.200}")
        self._losses += 1

    def _read(self, node: object, path: str) -> Schema | bool:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            if node not in (None, []):  # PHP writes an empty object as `[]`
                self._lose(path, node)
            return {}
        given = _modernize(node)
        if self._reference_hides_siblings and "$ref" in given and node is not self._root:
            given = {key: given[key] for key in ("$ref", *_ANNOTATIONS) if key in given}
        schema: Schema = {}
        widened = set()
        for keyword, value in given.items():
            losses = self._losses
            if keyword in _REFERENCES:
                schema.update(self._refer(str(value), self._bases.get(id(node), _BASE)))
            elif keyword in ("const", "default"):
                schema[keyword] = value
            elif (read := self._read_keyword(keyword, value, f"{path}.{keyword}")) is not None:
                schema[keyword] = read
            if self._losses > losses:
                widened.add(keyword)
        _never_narrow(schema, widened)
        return _or_null(schema) if node.get("nullable") is True else schema

    def _read_keyword(self, keyword: str, value: Any, path: str) -> object:
        """Its value in the one form, or `None` to leave it out."""
        if keyword in _ONE_SCHEMA:
            return self._read(value, path)
        if keyword in _SCHEMA_LISTS:
            if isinstance(value, list):
                return [self._read(each, f"{path}[{index}]") for index, each in enumerate(value)] or None
        elif keyword in _SCHEMA_MAPS:
            if isinstance(value, dict) or value == []:
                members = {name: self._read(each, f"{path}.{name}") for name, each in dict(value).items()}
                if keyword == "patternProperties":
                    patterns = {name: self._read_keyword("pattern", name, path) for name in members}
                    return {read: members[name] for name, read in patterns.items() if read is not None}
                return members
        elif keyword == "pattern":
            if isinstance(value, str) and (pattern := read_pattern(value)) is not None:
                return pattern
        elif keyword == "type":
            names = [str(name).lower() for name in (value if isinstance(value, list) else [value])]
            if names and all(name in _TYPES for name in names):
                return list(dict.fromkeys(names)) if isinstance(value, list) else names[0]
        elif keyword == "required":
            if _is_names(value):
                return list(dict.fromkeys(value))
        elif keyword == "dependentRequired":
            if isinstance(value, dict) and all(map(_is_names, value.values())):
                return {name: list(dict.fromkeys(needs)) for name, needs in value.items()}
        elif keyword not in _WELL_FORMED or _WELL_FORMED[keyword](value):
            return value
        self._lose(path, value)
        return None

    def _refer(self, reference: str, base: str) -> Schema:
        target = self._find(_join(base, reference))
        if target is self._root:
            return {"$ref": "#"}
        if not isinstance(target, (dict, bool)):
            if self._strict and "//json-schema.org/" not in reference:
                why = f"the schema refers to {reference!r}, which it does not contain and is never fetched"
                return {"not": {"$comment": why}}
            self._losses += 1
            return {}
        if id(target) not in self._names:
            name = self._unused_name(reference)
            self._names[id(target)] = name
            self._definitions[name] = True  # until it is read
            self._unread.append((name, target))
        return {"$ref": f"#/$defs/{self._names[id(target)]}"}

    def _unused_name(self, reference: str) -> str:
        """A name in `$defs`, from the last step of `reference`."""
        last_step = re.split("[/#]", unquote(reference))[-1]
        name = re.sub(r"[^\w.-]", "_", last_step, flags=re.A) or "_"
        if name in self._definitions:
            name += str(len(self._definitions))
        while name in self._definitions:
            name += "_"
        return name

    def _find(self, address: str) -> object:
        resource, _, pointer = address.partition("#")
        if not pointer.startswith("/"):
            return self._addressed.get(address.rstrip("#"))
        node = self._addressed.get(resource)
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(node, list):
                node = {str(index): item for index, item in enumerate(node)}
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node


def _join(base: str, reference: str) -> str:
    if reference.startswith("#"):  # which `urljoin` would not add to a URN
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference


def _modernize(node: Schema) -> Schema:
    """One level of a schema, with the keywords of older drafts in their present spelling."""
    schema = {
        keyword: value
        for keyword, value in node.items()
        if keyword not in _ADDRESSING and (value is not None or keyword in ("const", "default"))
    }
    schema.pop("nullable", None)
    rest = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if rest is not None:
            schema["items"] = rest
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    dependencies = schema.pop("dependencies", None)
    if isinstance(dependencies, dict):
        for name, needs in dependencies.items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            known = schema.get(keyword, {})
            if isinstance(known, dict):
                schema[keyword] = {**known, name: needs}
    # Draft 3 marked each required property by itself, and people still write that.
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    fields = schema.get("properties")
    if isinstance(fields, dict) and _is_names(schema.get("required", [])):
        marked = [
            name for name, each in fields.items() if type(each) is dict and each.get("required") is True
        ]
        if marked:
            schema["required"] = [*schema.get("required", ()), *marked]
    return schema


def _never_narrow(schema: Schema, widened: set[str]) -> None:
    """Under these keywords, a subschema that lost a rule would make the whole refuse valid values."""
    for keyword, affected in (
        ("not", ("not",)),
        ("if", ("if", "then", "else")),
        ("contains", ("maxContains",)),
        ("patternProperties", ("additionalProperties",)),
    ):
        if keyword in widened:
            for each in affected:
                schema.pop(each, None)
    if widened:
        schema.pop("unevaluatedProperties", None)
        schema.pop("unevaluatedItems", None)
    if "oneOf" in widened and "oneOf" in schema:
        schema.setdefault("anyOf", schema.pop("oneOf"))


def _or_null(schema: Schema) -> Schema:
    if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "not", "const"}:
        said = {keyword: schema.pop(keyword) for keyword in _ANNOTATIONS if keyword in schema}
        return {"anyOf": [schema, {"type": "null"}], **said}
    if "type" in schema and "null" not in types_of(schema):
        schema["type"] = [*types_of(schema), "null"]
    if None not in schema.get("enum", [None]):
        schema["enum"] = [*schema["enum"], None]
    return schema


def types_of(schema: Schema) -> list[str]:
    """The names in its `type`, or all of them if it has none."""
    declared = schema.get("type", _TYPES)
    return [declared] if isinstance(declared, str) else list(declared)


def item_schema(schema: Schema, index: int) -> Any:
    """The part of an array's schema that one item must fit."""
    prefix = schema.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else schema.get("items", True)


def flatten(schema: object, root: Mapping[str, Any]) -> Schema:
    """A part of `root`, which `read_schema` gave, merged with its `$ref` and `allOf`. Its own words win.

    The result describes the part, for a stub or a hint. It may allow more than the part does.
    """
    if not isinstance(schema, dict):
        return {}
    if "$ref" not in schema and "allOf" not in schema:
        return schema
    parts = [schema]
    for part in parts:
        if len(parts) < _MOST_MERGED:
            referred = [resolve(part["$ref"], root)] if "$ref" in part else []
            parts += [each for each in (*referred, *part.get("allOf", ())) if isinstance(each, dict)]
    merged: Schema = {}
    for part in parts:
        for keyword, value in part.items():
            if keyword == "properties":
                fields = merged.setdefault(keyword, {})
                fields.update({name: field for name, field in value.items() if name not in fields})
            elif keyword == "required":
                merged[keyword] = [*merged.get(keyword, ()), *value]
            elif keyword not in ("$ref", "allOf"):
                merged.setdefault(keyword, value)
    return merged


def tags_of(flat: Schema, root: Schema) -> dict[str, list[object]]:
    """The fields that may hold only certain values, with those values. They tell alternatives apart."""
    fields = {name: flatten(part, root) for name, part in flat.get("properties", {}).items()}
    tags = {name: [each["const"]] if "const" in each else each.get("enum") for name, each in fields.items()}
    return {name: allowed for name, allowed in tags.items() if allowed}
