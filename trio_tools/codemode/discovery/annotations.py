"""JSON Schemas as Python annotations, with a `TypedDict` for each kind of object."""

import itertools
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...tools import flatten
from .names import is_identifier, to_class_name
from .prose import one_line

Schema = Mapping[str, Any]
"""In the form that `read_schema` gives."""

_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_TYPING_NAMES = {"Any", "Literal", "NotRequired", "TypedDict", "Decimal"}
# JSON has these as strings, but a Python function's result reaches a program with them intact.
_NUMBERS = {"decimal": "Decimal", "complex": "complex", "duration": "timedelta", "fraction": "float | str"}
_BOUNDS = {
    "format": "{}",
    "minimum": ">= {}",
    "exclusiveMinimum": "> {}",
    "maximum": "<= {}",
    "exclusiveMaximum": "< {}",
    "minLength": "length >= {}",
    "maxLength": "length <= {}",
    "minItems": "length >= {}",
    "maxItems": "length <= {}",
    "pattern": "matches {}",
}
_MAX_DEPTH = 24
_MAX_NODES = 2000

_Shape = tuple[Schema, set[str]]  # properties, required
_Field = tuple[str, str, str]  # key, annotation, comment


@dataclass(frozen=True)
class Detail:
    """How much a stub says. Whatever is past a limit gets a wider type, never a wrong one."""

    classes: int
    fields: int
    choices: int
    remarks: bool


FULL = Detail(classes=40, fields=200, choices=100, remarks=True)
TYPED = Detail(classes=40, fields=200, choices=100, remarks=False)
BRIEF = Detail(classes=4, fields=24, choices=12, remarks=False)


def as_one_object(schema: Schema, root: Schema) -> Schema:
    """A flat schema with every field that it or an alternative names. One that only some need is optional."""
    choices = [flatten(choice, root) for choice in _alternatives(schema)]
    properties = dict(schema.get("properties", {}))
    offers: dict[str, list[object]] = {}
    for choice in choices:
        for name, field in choice.get("properties", {}).items():
            offers.setdefault(name, []).append(field)
    for name, fields in offers.items():
        properties.setdefault(name, {"anyOf": fields})
    for part in (schema, *choices):
        for name in part.get("required", ()):
            properties.setdefault(name, schema.get("additionalProperties", True))
    required = set(schema.get("required", ()))
    if choices:
        required |= set.intersection(*(set(choice.get("required", ())) for choice in choices))
    return {**schema, "properties": properties, "required": required}


def _alternatives(schema: Schema) -> list[Any]:
    """Those that some value can match: Zod writes an absent value as `{"not": {}}`."""
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    return [{} if choice is True else choice for choice in choices if choice not in (False, {"not": {}})]


def remark(schema: object, root: Schema) -> str:
    """What an annotation cannot say of a field: its description, format and bounds."""
    own = flatten(schema, root)
    choices = [flatten(choice, root) for choice in _alternatives(own)]
    either = " or ".join(dict.fromkeys(filter(None, map(_bounds, choices))))
    bounds = one_line(", ".join(filter(None, [_bounds(own), either])), 200)
    # A field that may be null is often described in its other alternative.
    not_null = [choice for choice in choices if choice.get("type") != "null"]
    described = not_null[0] if len(not_null) == 1 and "description" not in own else own
    suffix = f"({bounds})" if bounds else ""
    return f"{one_line(described.get('description', ''), 400)} {suffix}".strip()


def _bounds(schema: Schema) -> str:
    said = (template.format(schema[key]) for key, template in _BOUNDS.items() if key in schema)
    return ", ".join(each for each in said if each != "binary")  # which `bytes` says


class Annotator:
    """Annotates the schemas of one tool, collecting in `classes` the definitions that they mention."""

    def __init__(self, detail: Detail, *, owner: str, taken: Container[str]) -> None:
        self.classes: dict[str, str] = {}
        self._detail = detail
        self._owner = owner
        self._taken = taken
        self._seen: list[tuple[_Shape, Schema, str]] = []
        self._references: list[str] = []  # of each schema that is being annotated; "" if it has none
        self._nodes = 0
        self._formats = {"binary": "bytes"}

    def keep_numbers(self) -> None:
        """From here on, annotate what a Python function returns."""
        self._formats |= _NUMBERS

    def annotate(self, schema: object, root: Schema, hint: str) -> str:
        """The annotation for `schema`. `hint` names a class that the schema does not name itself."""
        return _union(self._members(schema, root, hint))

    def _members(self, schema: object, root: Schema, hint: str) -> list[str]:
        reference = schema.get("$ref", "") if isinstance(schema, dict) else ""
        flat = flatten(schema, root)
        self._nodes += 1
        loops = reference and reference in self._references and not flat.get("properties")
        if loops or len(self._references) >= _MAX_DEPTH or self._nodes > _MAX_NODES:
            return ["Any"]
        self._references.append(reference)
        members = self._flat_members(flat, root, reference.rpartition("/")[2].lstrip("#") or hint)
        self._references.pop()
        return members

    def _flat_members(self, schema: Schema, root: Schema, hint: str) -> list[str]:
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values:
            return self._literals(values)
        if (choices := _alternatives(schema)) and not schema.get("properties"):
            inherited = {"type": schema["type"]} if "type" in schema else {}
            choices = [{**inherited, **choice} for choice in choices]
            return [member for choice in choices for member in self._members(choice, root, hint)]
        return [self._of_type(kind, schema, root, hint) for kind in _types(schema)]

    def _literals(self, values: list[object]) -> list[str]:
        exact = [value for value in values if isinstance(value, str | int)]
        if len(exact) > self._detail.choices or any(len(str(value)) > 200 for value in exact):
            return [_type_of(value) for value in values]
        others = [_type_of(value) for value in values if not isinstance(value, str | int)]
        return [f"Literal[{value!r}]" for value in exact] + others

    def _of_type(self, kind: str, schema: Schema, root: Schema, hint: str) -> str:
        if kind == "array":
            return self._array(schema, root, hint)
        if kind == "object":
            return self._object(as_one_object(schema, root), root, hint)
        if kind == "string":
            return self._formats.get(schema.get("format", ""), "str")
        return _SCALARS.get(kind, "Any")

    def _array(self, schema: Schema, root: Schema, hint: str) -> str:
        fixed = schema.get("prefixItems", ())
        rest = schema.get("items", True)
        if fixed and rest in (True, False, {}):
            return f"tuple[{', '.join(self.annotate(item, root, hint) for item in fixed)}]"
        return f"list[{self.annotate({'anyOf': [*fixed, rest]}, root, f'{hint} item')}]"

    def _object(self, schema: Schema, root: Schema, hint: str) -> str:
        properties = schema["properties"]
        if not properties:
            values = [*schema.get("patternProperties", {}).values()]
            values += filter(None, [schema.get("additionalProperties")])
            return f"dict[str, {self.annotate({'anyOf': values}, root, f'{hint} value')}]"
        shape = (properties, schema["required"])
        for known, known_root, name in self._seen:
            if known_root is root and known == shape:
                return name
        names = {name for _, _, name in self._seen}
        if len(names) >= self._detail.classes or len(properties) > self._detail.fields:
            return "dict[str, Any]"
        return self._define(self._free_name(schema.get("title") or hint, names | _TYPING_NAMES), shape, root)

    def _free_name(self, hint: str, used: set[str]) -> str:
        qualified = to_class_name(f"{self._owner} {hint}")
        numbered = (f"{qualified}{n}" for n in itertools.count(2))
        candidates = itertools.chain([to_class_name(hint), qualified], numbered)
        return next(name for name in candidates if name not in used and name not in self._taken)

    def _define(self, name: str, shape: _Shape, root: Schema) -> str:
        # The name is claimed first, because the fields may lead back to it.
        position = len(self._seen)
        self._seen.append((shape, root, name))
        properties, required = shape
        fields = [self._field(key, properties[key], key in required, root) for key in properties]
        # A type that the input and the output share is found once in each.
        for twin, text in self.classes.items():
            if name.endswith(twin) and text == _typed_dict(twin, fields):
                self._seen[position] = (shape, root, twin)
                return twin
        self.classes[name] = _typed_dict(name, fields)
        return name

    def _field(self, key: str, schema: object, required: bool, root: Schema) -> _Field:
        annotation = self.annotate(schema, root, key)
        if not required:
            annotation = f"NotRequired[{annotation}]"
        comment = remark(schema, root) if self._detail.remarks else ""
        return key, annotation, comment and f"  # {comment}"


def _typed_dict(name: str, fields: list[_Field]) -> str:
    if all(is_identifier(key) for key, _, _ in fields):
        lines = [f"    {key}: {annotation}{comment}" for key, annotation, comment in fields]
        return "\n".join([f"class {name}(TypedDict):", *lines])
    lines = [f"    {key!r}: {annotation},{comment}" for key, annotation, comment in fields]
    return "\n".join([f"{name} = TypedDict({name!r}, {{", *lines, "})"])


def _types(schema: Schema) -> list[str]:
    if declared := schema.get("type"):
        return [declared] if isinstance(declared, str) else declared
    if "properties" in schema or "additionalProperties" in schema:
        return ["object"]
    return ["array" if "items" in schema or "prefixItems" in schema else "any"]


def _type_of(value: object) -> str:
    if value is None:
        return "None"
    return type(value).__name__ if type(value) in (str, int, bool, float, list, dict) else "Any"


def _union(members: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(members))
    if "Any" in distinct:
        return "Any"
    literals = [member[len("Literal[") : -1] for member in distinct if member.startswith("Literal[")]
    others = sorted((m for m in distinct if not m.startswith("Literal[")), key="None".__eq__)
    return " | ".join([f"Literal[{', '.join(literals)}]", *others] if literals else others)
