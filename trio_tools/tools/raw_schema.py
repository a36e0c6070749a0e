"""Parameters given as a JSON Schema."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .arguments import InvalidArguments, Parameters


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
        self._validator = dialect(self._schema, registry=referencing.Registry())
        self._unresolvable = referencing.exceptions.Unresolvable
        self.wants_context = _takes_context(handler, tool_name)

    @property
    def schema(self) -> Mapping[str, Any]:
        return self._schema

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            if self._validator.is_valid(arguments):
                return arguments
            errors = self._validator.iter_errors(arguments)
            raise InvalidArguments.listing((error.absolute_path, error.message) for error in errors)
        except self._unresolvable as error:
            raise InvalidArguments(
                f"the tool's schema refers to {error.ref!r}, which it does not contain and is never fetched"
            ) from None

    def bind(self, arguments: dict[str, Any], context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        return ((arguments, context) if self.wants_context else (arguments,)), {}


def _takes_context(handler: Callable[..., object], tool_name: str) -> bool:
    signature = inspect.signature(handler)
    for arguments in ((None,), (None, None)):
        with suppress(TypeError):
            signature.bind(*arguments)
            return len(arguments) == 2
    raise TypeError(f"the handler of {tool_name!r} must take (arguments) or (arguments, ctx)")
