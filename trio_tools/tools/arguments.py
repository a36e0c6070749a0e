"""Arguments as models really send them."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from types import MappingProxyType
from typing import Any, TypeAlias

import pydantic_core

from .names import nearest

MAX_ARGUMENT_LENGTH = 32 * 1024 * 1024
_MOST_PROBLEMS = 10
_LONGEST_PROBLEM = 400
_MOST_ENCODINGS = 3
_MOST_ITEMS_AT_ONCE = 1000  # a few milliseconds of validating in Python
_TOO_DEEP = "the arguments are nested too deeply"

InThread: TypeAlias = Callable[[Callable[[], dict[str, Any]]], Awaitable[dict[str, Any]]]


class InvalidArguments(ValueError):
    """The arguments do not fit the tool. The message is for the model."""

    @classmethod
    def listing(cls, problems: Iterable[tuple[Sequence[object], str]]) -> "InvalidArguments":
        """From pairs of a path into the arguments and what is wrong there."""
        lines = [
            f"{'.'.join(map(str, path))}: {problem}" if path else problem
            for path, problem in islice(problems, _MOST_PROBLEMS)
        ]
        half = _LONGEST_PROBLEM // 2
        return cls("; ".join(x if len(x) <= _LONGEST_PROBLEM else f"{x[:half]}...{x[-half:]}" for x in lines))


class BulkyArguments(Exception):
    """Validating these at once would hold up the event loop: pass them to `validate_bulky`."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


class Parameters(ABC):
    """What a tool takes: a JSON Schema, a validator, and how to pass validated arguments."""

    wants_context: bool
    outer_names: Mapping[str, str] = MappingProxyType({})
    """What the model calls each validated argument, which may have an alias."""

    @property
    @abstractmethod
    def schema(self) -> Mapping[str, Any]: ...

    @abstractmethod
    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Validate `arguments` as they are, or raise `InvalidArguments`."""

    @abstractmethod
    async def check_bulky(self, arguments: dict[str, Any], in_thread: InThread) -> dict[str, Any]:
        """Like `check`, giving way to other tasks as far as it can."""

    @abstractmethod
    def bind(self, arguments: dict[str, Any], context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        """The positional and keyword arguments of the tool's function."""

    def validate(self, raw: object) -> dict[str, Any]:
        """Validate a mapping, JSON text or nothing, forgiving JSON text where a container belongs."""
        arguments = _as_object(raw)
        _refuse_bulk(arguments, count_in_text=False)
        try:
            try:
                return self.check(arguments)
            except InvalidArguments:
                _refuse_bulk(arguments, count_in_text=True)
                return self.check(self._forgive(arguments))
        except RecursionError:
            raise InvalidArguments(_TOO_DEEP) from None

    async def validate_bulky(self, arguments: dict[str, Any], in_thread: InThread) -> dict[str, Any]:
        try:
            try:
                return await self.check_bulky(arguments, in_thread)
            except InvalidArguments:
                return await self.check_bulky(await in_thread(lambda: self._forgive(arguments)), in_thread)
        except RecursionError:
            raise InvalidArguments(_TOO_DEEP) from None

    def _forgive(self, arguments: dict[str, Any]) -> dict[str, Any]:
        forgiven: dict[str, Any] = _unwrap(arguments, [self.schema], self.schema)
        return forgiven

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

    def unknown_field(self, name: object) -> str:
        known = list(self.schema.get("properties", ()))
        if meant := nearest(str(name), known):
            return f"unknown field; did you mean {meant!r}?"
        return f"unknown field; the fields are: {', '.join(known) or 'none'}"


def _as_object(raw: object) -> dict[str, Any]:
    for _ in range(_MOST_ENCODINGS):
        if not isinstance(raw, (str, bytes)):
            break
        if len(raw) > MAX_ARGUMENT_LENGTH:
            raise InvalidArguments(f"the arguments are longer than {MAX_ARGUMENT_LENGTH:,} characters")
        try:
            raw = pydantic_core.from_json(raw) if raw.strip() else None
        except (ValueError, TypeError) as error:
            raise InvalidArguments(f"the arguments are not valid JSON ({error})") from None
    if raw is None:
        return {}
    if isinstance(raw, (dict, Mapping)):
        return dict(raw)
    raise InvalidArguments(f"the arguments must be a JSON object, not {type(raw).__name__}")


def _refuse_bulk(arguments: dict[str, Any], *, count_in_text: bool) -> None:
    count, pending = 0, list[object]([arguments])
    while pending:
        value = pending.pop()
        if isinstance(value, (dict, list)):
            count += len(value)
            pending += islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS_AT_ONCE)
        elif count_in_text and isinstance(value, str):
            count += value.count(",")
        if count > _MOST_ITEMS_AT_ONCE:
            raise BulkyArguments(arguments)


def _unwrap(value: Any, schemas: Iterable[object], root: Mapping[str, Any]) -> Any:
    """`value`, with JSON text parsed wherever `schemas` want an object or array and take no string."""
    if not isinstance(value, (str, dict, list)):
        return value
    # Each once: in a recursive union they would multiply at every level.
    options = {id(option): option for schema in schemas for option in _options(schema, root)}.values()
    types = {name for option in options for name in _types(option)}
    if not types & {"object", "array"}:
        return value
    if isinstance(value, str) and "string" not in types:
        try:
            parsed = pydantic_core.from_json(value)
        except (ValueError, TypeError):
            return value
        value = parsed if isinstance(parsed, (dict, list)) else value
    if isinstance(value, dict):
        return {
            key: _unwrap(item, [_field_schema(option, key) for option in options], root)
            for key, item in value.items()
        }
    if isinstance(value, list):
        item_schemas = [option.get("items") for option in options]
        return [_unwrap(item, item_schemas, root) for item in value]
    return value


def _field_schema(schema: Mapping[str, Any], key: str) -> object:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def _types(schema: Mapping[str, Any]) -> Sequence[str]:
    declared = schema.get("type", "object" if "properties" in schema else ())
    return [declared] if isinstance(declared, str) else declared


def _options(schema: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if not isinstance(schema, Mapping):
        return
    yield schema
    if str(schema.get("$ref")).startswith("#"):
        target: object = root
        for key in schema["$ref"].split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        yield from _options(target, root)
    for keyword in ("anyOf", "oneOf", "allOf"):
        for member in schema.get(keyword, ()):
            yield from _options(member, root)
