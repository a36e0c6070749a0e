"""Parameters given as a JSON Schema."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from .arguments import Checked, Parameters
from .checker import SchemaChecker
from .dialects import read_schema, types_of
from .sizes import Budget


class SchemaParameters(Parameters):
    """The handler takes the arguments as one dict, then optionally the `Context`."""

    converts_scalars = reads_text = False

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

    def check(self, arguments: dict[str, Any], budget: Budget) -> Checked:
        if self._checker.fits(arguments, budget):
            return arguments
        return lambda: self._checker.describe(arguments, budget)

    def bind(self, arguments: dict[str, Any], context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        return ((arguments, context) if self.wants_context else (arguments,)), {}


def _takes_context(handler: Callable[..., object], tool_name: str) -> bool:
    signature = inspect.signature(handler)
    for arguments in ((None,), (None, None)):
        with suppress(TypeError):
            signature.bind(*arguments)
            return len(arguments) == 2
    raise TypeError(f"the handler of {tool_name!r} must take (arguments) or (arguments, ctx)")
