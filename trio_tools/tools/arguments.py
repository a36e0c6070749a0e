"""What a tool takes, and arguments as models really send them."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from .dialects import Schema
from .sizes import MAX_VALUES_IN_TEXT, TooLarge, count_in_text, count_values, parse_json
from .slips import forgive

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
    """Whether `accept` takes JSON text as well as a dict."""
    outer_names: Mapping[str, str] = MappingProxyType({})
    """What the model calls each validated argument, which may have an alias."""

    @abstractmethod
    def accept(self, raw: dict[str, Any] | str) -> dict[str, Any] | None:
        """The validated arguments, if they need no forgiveness. `raw` is within the limits of size."""

    @abstractmethod
    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The validated arguments, or raise `InvalidArguments`."""

    @abstractmethod
    def bind(self, arguments: dict[str, Any], context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        """The positional and keyword arguments of the tool's function."""

    def validate(self, raw: object) -> dict[str, Any]:
        """Validate a mapping, JSON text or nothing, in time proportional to its size, and forgive slips."""
        collecting = gc.isenabled()
        gc.disable()  # collections amid so many new objects would double the time that the loop is held
        try:
            if not isinstance(raw, str):
                count_values(raw := _as_object(raw))
            elif not self.reads_text:
                raw = _as_object(raw)
            elif len(raw) > MAX_VALUES_IN_TEXT:
                count_in_text(raw)
            if (accepted := self.accept(raw)) is not None:
                return accepted
            return self.check(
                forgive(_as_object(raw), self.schema, convert_scalars=not self.converts_scalars)
            )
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
    for _ in range(_MOST_ENCODINGS):
        if not isinstance(raw, (str, bytes)):
            break
        try:
            if len(text := raw if isinstance(raw, str) else raw.decode()) > MAX_VALUES_IN_TEXT:
                count_in_text(text)
            raw = parse_json(text) if text and not text.isspace() else None
        except ValueError as error:
            raise InvalidArguments(f"the arguments are not valid JSON ({error})") from None
    if raw is None:
        return {}
    if isinstance(raw, (dict, Mapping)):
        return dict(raw)
    raise InvalidArguments(f"the arguments must be a JSON object, not {type(raw).__name__}")
