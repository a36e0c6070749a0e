"""What a tool takes, and arguments as models really send them."""

import gc
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import MappingProxyType
from typing import Any, TypeAlias

from .checker import SchemaChecker
from .dialects import Schema, read_schema, types_of
from .sizes import MAX_WORK, SHORT_TEXT, Budget, TooLarge, parse_json, weigh, weigh_text
from .slips import forgive

Checked: TypeAlias = dict[str, Any] | Callable[[], str]
"""The validated arguments, or a function that says what is wrong with them."""

_MOST_ENCODINGS = 3
_MORE_FOR_SLIPS = MAX_WORK * 2 // 5


class InvalidArguments(ValueError):
    """The arguments do not fit the tool. The message is for the model."""


class Parameters(ABC):
    """What a tool takes: a JSON Schema, a validator, and how to pass validated arguments."""

    schema: Schema
    """In the form that `read_schema` gives."""
    wants_context: bool
    is_typed = False
    """Whether `check` itself takes JSON text, and reads `"7"` as an integer."""
    outer_names: Mapping[str, str] = MappingProxyType({})
    """What the model calls each validated argument, which may have an alias."""

    @abstractmethod
    def check(self, arguments: Any, budget: Budget) -> Checked:
        """Validate `arguments` as they are. Their size is already charged to `budget`."""

    @abstractmethod
    def bind(self, arguments: dict[str, Any], context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        """The positional and keyword arguments of the tool's function."""

    def validate(self, raw: object) -> dict[str, Any]:
        """Validate a mapping, JSON text or nothing, within a bounded time, and forgive slips."""
        budget, collecting = Budget(), gc.isenabled()
        gc.disable()  # collections amid so many new objects would double the time that the loop is held
        try:
            if not isinstance(raw, str):
                raw = {**raw} if type(raw) is dict else _as_object(raw)
                budget.spent = weigh(raw)
            else:
                if len(raw) > SHORT_TEXT:
                    budget.spend(weigh_text(raw))
                if not self.is_typed:
                    raw = _as_object(raw)
            size = budget.spent
            if callable(checked := self.check(raw, budget)):
                checked = self._check_again(raw, checked, budget, budget.spent - size)
            if callable(checked):
                raise InvalidArguments(checked())
            return checked
        except TooLarge as error:
            raise InvalidArguments(f"too much to check: {error}") from None
        except RecursionError:
            raise InvalidArguments("the arguments are nested too deeply") from None
        finally:
            if collecting:
                gc.enable()

    def _check_again(self, raw: object, failed: Checked, budget: Budget, work: int) -> Checked:
        """With slips forgiven, if the budget has room for the `work` that the `failed` check took."""
        arguments = _as_object(raw)
        if (spent := max(0, budget.spent - _MORE_FOR_SLIPS) + weigh(arguments)) + work > MAX_WORK:
            return failed
        budget.spent = spent
        forgiven = forgive(arguments, self.schema, budget, work, not self.is_typed)
        return failed if forgiven is arguments and not self.is_typed else self.check(forgiven, budget)

    def revise(
        self, raw: object, validated: dict[str, Any], changed: object
    ) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """If a hook changed `validated`: the new raw arguments, and the validated ones that it left alone.

        The latter keep their values, since a validator may not take its own output, nor a default.
        """
        changed = _as_object(changed)
        kept = {name for name, value in changed.items() if name in validated and validated[name] is value}
        if len(kept) == len(changed) == len(validated):
            return None
        outer = {name: self.outer_names.get(name, name) for name in (*validated, *changed)}
        replaced = {outer[name] for name in outer.keys() - kept}
        given = {name: value for name, value in _as_object(raw).items() if name not in replaced}
        given.update({outer[name]: value for name, value in changed.items() if name not in kept})
        return given, {name: validated[name] for name in kept}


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


def _as_object(raw: object) -> dict[str, Any]:
    """Whoever passes a string has weighed it."""
    for encoding in range(_MOST_ENCODINGS):
        if not isinstance(raw, (str, bytes)):
            break
        try:
            text = raw if isinstance(raw, str) else raw.decode()
            if encoding or text is not raw:
                weigh_text(text)
            raw = parse_json(text) if text and not text.isspace() else None
        except ValueError as error:
            raise InvalidArguments(f"the arguments are not valid JSON ({error})") from None
    if raw is None:
        return {}
    if isinstance(raw, (dict, Mapping)):
        return dict(raw)
    raise InvalidArguments(f"the arguments must be a JSON object, not {type(raw).__name__}")
