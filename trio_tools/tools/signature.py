"""Parameters read from a function's signature and docstring."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, get_args, get_origin

import pydantic
import pydantic_core
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from typing_extensions import NotRequired, TypedDict, get_type_hints

from ..results import Reply
from .arguments import Parameters
from .checker import Problem, summarize, unknown_field
from .dialects import read_schema
from .guarded import GuardedValidator, path_of
from .introspection import innermost, is_injected, layers, read_signature, split_docstring
from .limits import InvalidArguments

_MOST_ERRORS = 2000  # pydantic lists all of its errors or none, at about 2 kB each
_CANNOT_DESCRIBE = (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, TypeError)


class _LeanSchema(GenerateJsonSchema):
    """Leaves out titles, which cost tokens and say nothing, and defaults that are not JSON."""

    ignored_warning_kinds: ClassVar[Any] = {"skipped-choice", "non-serializable-default"}  # type: ignore[misc]

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return self._named(super().decimal_schema(schema), "decimal")

    def complex_schema(self, schema: Any) -> dict[str, Any]:
        return self._named(super().complex_schema(schema), "complex")

    def fraction_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "number"} if self.mode == "serialization" else super().fraction_schema(schema)

    def _named(self, written: dict[str, Any], format: str) -> dict[str, Any]:
        """A program gets the number itself, so its stub must tell it from text."""
        return {**written, "format": format} if self.mode == "serialization" else written

    def encode_default(self, dft: Any) -> Any:
        try:
            return json.loads(json.dumps(super().encode_default(dft), allow_nan=False))
        except ValueError as error:
            raise pydantic_core.PydanticSerializationError(str(error)) from error


class SignatureParameters(Parameters):
    is_typed = True

    def __init__(self, fn: Callable[..., object], tool_name: str) -> None:
        self.description, described = split_docstring(inspect.getdoc(innermost(fn)) or "")
        # What a partial has bound is the host's choice: the model may neither see nor override it.
        self._bound = {
            name for each in layers(fn) if isinstance(each, functools.partial) for name in each.keywords
        }
        try:
            signature = read_signature(fn)
            own = [each for each in signature.parameters.values() if each.name not in self._bound]
            self._injected = [each.name for each in own if is_injected(each.annotation)]
            fields, rest = _fields([each for each in own if each.name not in self._injected], described)
            adapter = _adapter(fields, rest)
            self.schema = read_schema(_schema_of(adapter, "validation"))
        except _CANNOT_DESCRIBE as error:
            raise TypeError(f"cannot describe the parameters of tool {tool_name!r}: {error}") from error
        del self.schema["title"]
        self._returns = signature.return_annotation
        self._positional = [each.name for each in own if each.kind is each.POSITIONAL_ONLY]
        self._validator = GuardedValidator(adapter.core_schema)
        self.wants_context = bool(self._injected)
        self.outer_names = dict(zip(fields, self.schema["properties"], strict=False))

    def output_schema(self) -> Mapping[str, Any] | None:
        if self._returns in (inspect.Signature.empty, Reply):
            return None
        try:
            return _schema_of(pydantic.TypeAdapter(self._returns), "serialization") or None
        except _CANNOT_DESCRIBE:
            return None

    def accept(self, arguments: Any, size: int) -> dict[str, Any] | None:
        try:
            return self._validator.validate(arguments, size)
        except ValueError:
            return None

    def check(self, arguments: dict[str, Any], size: int) -> dict[str, Any]:
        try:
            return self._validator.validate(arguments, size)
        except pydantic.ValidationError as error:
            raise InvalidArguments(self._describe(error)) from None

    def _describe(self, error: pydantic.ValidationError) -> str:
        if error.error_count() > _MOST_ERRORS:
            return f"{error.error_count():,} values are invalid; send a few of them to see why"
        return summarize(map(self._explain, error.errors(include_input=False, include_url=False)))

    def _explain(self, error: Mapping[str, Any]) -> Problem:
        path = path_of(error["loc"])
        if error["type"] != "extra_forbidden":
            return path, str(error["msg"])
        return path, unknown_field(path[0], self.schema) if len(path) == 1 else "unknown field"

    def bind(self, arguments: dict[str, Any], context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        if not (self._injected or self._positional or self._bound):
            return (), arguments
        keywords = {name: value for name, value in arguments.items() if name not in self._bound}
        keywords.update(dict.fromkeys(self._injected, context))
        return [keywords.pop(name) for name in self._positional], keywords


def _fields(
    parameters: Sequence[inspect.Parameter], described: Mapping[str, str]
) -> tuple[dict[str, object], object]:
    """The type of each named argument, and of any others: `None` if there may be none."""
    fields = {}
    rest = None
    for parameter in parameters:
        kind = Any if parameter.annotation is parameter.empty else parameter.annotation
        if parameter.kind is parameter.VAR_POSITIONAL:
            raise TypeError(f"*{parameter.name} has no name that a model could give; take a list instead")
        if parameter.kind is not parameter.VAR_KEYWORD:
            fields[parameter.name] = _field(kind, parameter.default, described.get(parameter.name))
        elif repr(get_origin(kind)).endswith(".Unpack"):  # typing's or typing_extensions'
            fields.update(_unpacked(get_args(kind)[0]))
        else:
            rest = kind
    return fields, rest


def _unpacked(options: Any) -> dict[str, object]:
    return {
        name: kind if name in options.__required_keys__ else NotRequired[kind]
        for name, kind in get_type_hints(options, include_extras=True).items()
    }


def _field(kind: Any, default: object, description: str | None) -> object:
    kind, *extras = get_args(kind) if get_origin(kind) is Annotated else (kind,)
    if get_origin(kind) is Iterable:  # pydantic would check its items only as the tool reads them
        kind = list[get_args(kind)]  # type: ignore[misc]
    if description:
        extras.insert(0, pydantic.Field(description=description))
    if default is not inspect.Parameter.empty:
        extras.append(default if isinstance(default, FieldInfo) else pydantic.Field(default=default))
    return Annotated[(kind, *extras)] if extras else kind


def _adapter(fields: dict[str, object], rest: object) -> pydantic.TypeAdapter[Any]:
    # A TypedDict, unlike a model, reserves no field names and validates straight into keyword arguments.
    make: Any = TypedDict
    arguments = make("Arguments", fields, **({} if rest is None else {"extra_items": rest}))
    arguments.__pydantic_config__ = pydantic.ConfigDict(extra="forbid" if rest is None else "allow")
    return pydantic.TypeAdapter(arguments)


def _schema_of(adapter: pydantic.TypeAdapter[Any], mode: JsonSchemaMode) -> dict[str, Any]:
    return adapter.json_schema(schema_generator=_LeanSchema, mode=mode)
