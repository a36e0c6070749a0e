"""What a tool takes, and arguments as models really send them."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

from .dialects import Schema
from .sizes import MAX_WORK, SHORT_TEXT, Budget, TooLarge, parse_json, weigh, weigh_text
from .slips import forgive

Checked: TypeAlias = dict[str, Any] | Callable[[], str]
"""The validated arguments, or a function that says what is wrong with them."""

_MOST_ENCODINGS = 3


class InvalidArguments(ValueError):
    """The arguments do not fit the tool. The message is for the model."""


class Parameters(ABC):
    """What a tool takes: a JSON Schema, a validator, and how to pass validated arguments."""

    schema: Schema
    """In the form that `read_schema` gives."""
    wants_context: bool
    converts_scalars: bool
    """Whether the validator itself reads `"7"` as an integer."""
    reads_text: bool
    """Whether `check` takes JSON text as well as a dict."""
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
                if not self.reads_text:
                    raw = _as_object(raw)
            if callable(checked := self.check(raw, budget)) and budget.spent <= MAX_WORK // 2:
                forgiven = forgive(_as_object(raw), self.schema, budget, not self.converts_scalars)
                checked = self.check(forgiven, budget)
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
