"""What a tool takes, and arguments as models really send them."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from types import MappingProxyType
from typing import Any, NamedTuple

from .checker import SchemaChecker
from .dialects import Schema, read_schema, types_of
from .limits import MAX_BYTES, InvalidArguments, check_size, contents, parse_json, weigh
from .slips import forgive

_MOST_ENCODINGS = 3


class Revision(NamedTuple):
    """A call's arguments, after a hook has changed some."""

    raw: dict[str, Any]
    """All of them as a model would send them, to be validated again."""
    kept: dict[str, Any]
    """The validated values that the hook left alone. They stand: a validator may not take its own output."""


class Parameters(ABC):
    """What a tool takes: a JSON Schema, a validator, and how to pass validated arguments."""

    schema: Schema
    """In the form that `read_schema` gives."""
    wants_context: bool
    is_typed = False
    """Whether `check` itself reads `"7"` as an integer."""
    outer_names: Mapping[str, str] = MappingProxyType({})
    """From each parameter's name in Python to its name in the schema, which may be an alias."""

    @abstractmethod
    def accept(self, arguments: Any, size: int) -> dict[str, Any] | None:
        """Validate a dict or JSON text as it is. `None` if it does not fit."""

    @abstractmethod
    def check(self, arguments: dict[str, Any], size: int) -> dict[str, Any]:
        """Like `accept`, but takes the time to say what is wrong, by raising `InvalidArguments`."""

    @abstractmethod
    def bind(self, arguments: dict[str, Any], context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        """The positional and keyword arguments of the tool's function."""

    def validate(self, raw: object, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
        """Validate a mapping, JSON text or nothing, and forgive slips. Raises `InvalidArguments`."""
        try:
            if not isinstance(raw, (str, dict, bytes)):
                raw = _as_object(raw)
            accepted = self.accept(raw, check_size(raw, max_bytes))
            if accepted is not None:
                return accepted
            forgiven = forgive(_as_object(raw), self.schema, convert_scalars=not self.is_typed)
            return self.check(forgiven, weigh(forgiven, max_bytes))  # text that was unwrapped adds depth
        except RecursionError:
            raise InvalidArguments("the arguments are nested too deeply") from None

    def revise(self, raw: object, validated: dict[str, Any], returned: object) -> Revision | None:
        """Compare what a hook `returned` with the `validated` arguments. `None` if it changed nothing."""
        new = _as_object(returned)
        kept = {name: value for name, value in new.items() if name in validated and validated[name] is value}
        if kept.keys() == new.keys() == validated.keys():
            return None
        revised = _as_object(raw)
        for name in validated.keys() - kept.keys():
            revised.pop(self.outer_names.get(name, name), None)
        for name, value in new.items():
            if name not in kept:
                revised[self.outer_names.get(name, name)] = value
        return Revision(revised, kept)


class SchemaParameters(Parameters):
    """Given as a JSON Schema. The handler takes the arguments as one dict, then optionally the `Context`."""

    def __init__(self, handler: Callable[..., object], schema: Mapping[str, Any], tool_name: str) -> None:
        try:
            read = read_schema(schema, strict=True)
        except ValueError as error:
            raise ValueError(f"the input schema of {tool_name!r} is invalid: {error}") from None
        if not isinstance(schema, Mapping) or "object" not in types_of(read):
            raise ValueError(f"the input schema of {tool_name!r} must describe an object, not {schema!r}")
        self.schema = {"type": "object", **{key: value for key, value in read.items() if key != "type"}}
        self._checker = SchemaChecker(self.schema)
        self.wants_context = _takes_context(handler, tool_name)

    def accept(self, arguments: Any, size: int) -> dict[str, Any] | None:
        given = _as_object(arguments)
        # jsonschema-rs takes a decimal for a number, but a handler expects JSON.
        if isinstance(arguments, dict) and _holds_decimal(arguments):
            return None
        return given if self._checker.fits(given, size) else None

    def check(self, arguments: dict[str, Any], size: int) -> dict[str, Any]:
        if not self._checker.fits(arguments, size):
            raise InvalidArguments(self._checker.describe(arguments, size))
        return arguments

    def bind(self, arguments: dict[str, Any], context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        return ((arguments, context) if self.wants_context else (arguments,)), {}


def _holds_decimal(value: object) -> bool:
    kinds = set(map(type, contents(value)))
    return any(issubclass(kind, Decimal) for kind in kinds)


def _takes_context(handler: Callable[..., object], tool_name: str) -> bool:
    signature = inspect.signature(handler)
    for arguments in ((None,), (None, None)):
        with suppress(TypeError):
            signature.bind(*arguments)
            return len(arguments) == 2
    raise TypeError(f"the handler of {tool_name!r} must take (arguments) or (arguments, ctx)")


def _as_object(raw: object) -> dict[str, Any]:
    """A new dict, from a mapping, from nothing, or from JSON text that may be encoded more than once."""
    for _ in range(_MOST_ENCODINGS):
        if not isinstance(raw, (str, bytes)):
            break
        try:
            text = raw.decode() if isinstance(raw, bytes) else raw
            raw = parse_json(text) if text.strip() else None
        except ValueError as error:
            raise InvalidArguments(f"the arguments are not valid JSON ({error})") from None
    if raw is None:
        return {}
    if isinstance(raw, (dict, Mapping)):
        return dict(raw)
    raise InvalidArguments(f"the arguments must be a JSON object, not {type(raw).__name__}")
