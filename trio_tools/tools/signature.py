"""Parameters read from a function's signature and docstring."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin

import docstring_parser
import pydantic
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode
from typing_extensions import TypedDict

from ..results import Reply
from .arguments import MAX_ARGUMENT_LENGTH, InvalidArguments, Parameters


class Injected:
    """Base of `Context`: a parameter of such a type is filled by the runtime, never by the model."""

    __slots__ = ()


class _LeanSchema(GenerateJsonSchema):
    """Leaves out what costs tokens and says nothing, and keeps the signature's order."""

    ignored_warning_kinds: ClassVar[Any] = {"skipped-choice", "non-serializable-default"}  # type: ignore[misc]

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class SignatureParameters(Parameters):
    def __init__(self, fn: Callable[..., object], tool_name: str) -> None:
        signature = _read_signature(fn, tool_name)
        # The parser dedents again, which without the blank line would flatten a leading "Args:" section.
        docstring = docstring_parser.parse(f"\n{inspect.getdoc(_innermost(fn)) or ''}")
        self.description = (docstring.description or "").strip()
        self._returns = signature.return_annotation
        # What a partial has bound is the host's choice: the model may not override it.
        self._bound = frozenset(fn.keywords if isinstance(fn, functools.partial) else ())
        own = [each for each in signature.parameters.values() if each.name not in self._bound]
        self._injected = [each.name for each in own if _is_injected(each.annotation)]
        self._positional = [each.name for each in own if each.kind is each.POSITIONAL_ONLY]
        self.wants_context = bool(self._injected)
        described = {each.arg_name: each.description for each in docstring.params}
        asked = [each for each in own if each.name not in self._injected]
        self._open_ended = any(each.kind is each.VAR_KEYWORD for each in asked)
        try:
            adapter = _adapter(asked, described, _innermost(fn).__module__, self._open_ended)
            self._schema = _schema_of(adapter, "validation")
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation, TypeError) as error:
            raise TypeError(f"cannot describe the parameters of tool {tool_name!r}: {error}") from error
        self._validator = adapter.validator
        del self._schema["title"]

    @property
    def schema(self) -> Mapping[str, Any]:
        return self._schema

    def output_schema(self) -> Mapping[str, Any] | None:
        if self._returns in (inspect.Signature.empty, Reply):
            return None
        try:
            return _schema_of(pydantic.TypeAdapter(self._returns), "serialization") or None
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation):
            return None

    def validate(self, raw: object) -> dict[str, Any]:
        arguments: dict[str, Any]
        if type(raw) is str and len(raw) <= MAX_ARGUMENT_LENGTH:
            try:
                arguments = self._validator.validate_json(raw)
            except pydantic.ValidationError:
                pass
            else:
                return arguments
        return super().validate(raw)

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            checked: dict[str, Any] = self._validator.validate_python(arguments)
        except pydantic.ValidationError as error:
            raise InvalidArguments.listing(
                (problem["loc"], self._explain(problem)) for problem in error.errors(include_input=False)
            ) from None
        return checked

    def _explain(self, problem: Mapping[str, Any]) -> str:
        if problem["type"] != "extra_forbidden":
            return str(problem["msg"])
        return self.unknown_field(problem["loc"][0]) if len(problem["loc"]) == 1 else "unknown field"

    def bind(self, arguments: dict[str, Any], context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        if not (self._injected or self._positional or self._open_ended):
            return (), arguments
        keywords = {name: value for name, value in arguments.items() if name not in self._bound}
        keywords.update(dict.fromkeys(self._injected, context))
        return [keywords.pop(name) for name in self._positional], keywords


def _innermost(fn: Callable[..., object]) -> Callable[..., object]:
    return _innermost(fn.func) if isinstance(fn, functools.partial) else fn


def _read_signature(fn: Callable[..., object], tool_name: str) -> inspect.Signature:
    try:
        return inspect.signature(fn, eval_str=True)
    except NameError as error:
        raise TypeError(
            f"cannot read the annotations of tool {tool_name!r}: {error}. "
            "The types in its signature must be importable from its module at run time."
        ) from error


def _is_injected(annotation: object) -> bool:
    origin = get_origin(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return any(map(_is_injected, get_args(annotation)))
    kind = origin or annotation
    return isinstance(kind, type) and issubclass(kind, Injected)


def _adapter(
    parameters: Sequence[inspect.Parameter],
    described: Mapping[str, str | None],
    module: str,
    open_ended: bool,
) -> pydantic.TypeAdapter[Any]:
    fields = {}
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            raise TypeError(f"*{parameter.name} has no name that a model could give; take a list instead")
        if parameter.kind is not parameter.VAR_KEYWORD:
            fields[parameter.name] = _field(parameter, described.get(parameter.name))
    # A TypedDict, unlike a model, reserves no field names and validates straight into keyword arguments.
    arguments: Any = TypedDict("Arguments", fields)  # type: ignore[misc]
    arguments.__module__ = module
    arguments.__pydantic_config__ = pydantic.ConfigDict(extra="allow" if open_ended else "forbid")
    return pydantic.TypeAdapter(arguments)


def _field(parameter: inspect.Parameter, description: str | None) -> object:
    kind = Any if parameter.annotation is parameter.empty else parameter.annotation
    kind, *extras = get_args(kind) if get_origin(kind) is Annotated else (kind,)
    if description:
        extras.insert(0, pydantic.Field(description=description))
    if isinstance(parameter.default, FieldInfo):
        extras.append(parameter.default)
    elif parameter.default is not parameter.empty:
        extras.append(pydantic.Field(default=parameter.default))
    return Annotated[(kind, *extras)] if extras else kind


def _schema_of(adapter: pydantic.TypeAdapter[Any], mode: JsonSchemaMode) -> dict[str, Any]:
    return adapter.json_schema(schema_generator=_LeanSchema, mode=mode)
