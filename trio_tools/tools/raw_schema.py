"""Parameters given as a JSON Schema."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import attrs
import trio

from .arguments import InThread, InvalidArguments, Parameters


class SchemaParameters(Parameters):
    """The handler takes the arguments as one dict, then optionally the `Context`."""

    def __init__(self, handler: Callable[..., object], schema: Mapping[str, Any], tool_name: str) -> None:
        # Imported here because jsonschema doubles the time that `import trio_tools` takes.
        import jsonschema
        import referencing

        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise ValueError(f"the input schema of {tool_name!r} must describe an object, not {schema!r}")
        self._schema = {"type": "object", **schema}
        dialect = jsonschema.validators.validator_for(self._schema, default=jsonschema.Draft202012Validator)
        try:
            dialect.check_schema(self._schema)
        except jsonschema.SchemaError as error:
            raise ValueError(
                f"the input schema of {tool_name!r} is invalid at {error.json_path}: {error.message}"
            ) from None
        # An empty registry retrieves nothing, so a remote $ref is an error rather than a request.
        self._validator = _adapt(dialect, False)(self._schema, registry=referencing.Registry())
        self._dialect = dialect
        self._unresolvable = referencing.exceptions.Unresolvable
        self.wants_context = _takes_context(handler, tool_name)

    @property
    def schema(self) -> Mapping[str, Any]:
        return self._schema

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._check_with(self._validator, arguments)

    async def check_bulky(self, arguments: dict[str, Any], in_thread: InThread) -> dict[str, Any]:
        validator = _recast(self._validator, _adapt(self._dialect, True))
        return await in_thread(lambda: self._check_with(validator, arguments))

    def _check_with(self, validator: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            errors = validator.iter_errors(arguments)
            if (first := next(errors, None)) is None:
                return arguments
            raise InvalidArguments.listing(
                (each.absolute_path, each.message) for each in chain([first], errors)
            )
        except self._unresolvable as error:
            raise InvalidArguments(
                f"the tool's schema refers to {error.ref!r}, which it does not contain and is never fetched"
            ) from None

    def bind(self, arguments: dict[str, Any], context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        return ((arguments, context) if self.wants_context else (arguments,)), {}


@functools.cache
def _adapt(dialect: Any, cancellable: bool) -> Any:
    """A validator class like `dialect`. A cancellable one is for Trio's threads."""
    import jsonschema

    def evolve(validator: Any, **changes: object) -> Any:
        # Where a subschema has a "$schema", jsonschema goes back to a class of its own.
        evolved = own_evolve(validator, **changes)
        cls: Any = type(evolved)
        return evolved if cls is adapted else _recast(evolved, _adapt(cls, cancellable))

    keywords = {**dialect.VALIDATORS, "uniqueItems": _unique_items}
    if cancellable:
        keywords = {name: functools.partial(_unless_cancelled, rule) for name, rule in keywords.items()}
    adapted = jsonschema.validators.extend(dialect, keywords)  # type: ignore[no-untyped-call]
    own_evolve, adapted.evolve = adapted.evolve, evolve
    return adapted


def _recast(validator: Any, cls: Any) -> Any:
    return cls(**{each.alias: getattr(validator, each.name) for each in attrs.fields(cls) if each.init})


def _unless_cancelled(rule: Callable[..., object], *args: object) -> object:
    trio.from_thread.check_cancelled()
    return rule(*args)


def _unique_items(validator: Any, wanted: bool, instance: Any, schema: object) -> Iterator[Exception]:
    """jsonschema's own rule compares every pair of objects: seconds for a few thousand."""
    import jsonschema

    if wanted and validator.is_type(instance, "array") and len(set(map(_identity, instance))) < len(instance):
        yield jsonschema.ValidationError(f"{instance!r} has non-unique elements")


def _identity(value: object) -> Hashable:
    """Equal for the values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, Mapping):
        return frozenset((key, _identity(item)) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return tuple(map(_identity, value))
    if isinstance(value, bool):
        return bool, value
    if isinstance(value, (int, float)) and value % 1 == 0:
        return int, hex(int(value))  # integers can be chosen so that their own hashes collide
    return value if isinstance(value, Hashable) else (repr, repr(value))


def _takes_context(handler: Callable[..., object], tool_name: str) -> bool:
    signature = inspect.signature(handler)
    for arguments in ((None,), (None, None)):
        with suppress(TypeError):
            signature.bind(*arguments)
            return len(arguments) == 2
    raise TypeError(f"the handler of {tool_name!r} must take (arguments) or (arguments, ctx)")
