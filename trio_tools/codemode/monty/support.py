"""The program's side of the bridge to the host. Monty runs this file, so it keeps to Monty's subset.

Data crosses as JSON text, because Monty would send whatever it cannot convert as a `repr`.
"""

import base64
import datetime
import decimal
import json
import pathlib
from typing import Any

_MAX_JSON = 15 * 2**20
_LISTS = ("deque", "range", "dict_keys", "dict_values", "dict_items")
_AWAITABLES = ("coroutine", "Task")
_STAND_INS = {"OSError": "ToolError", "TimeoutError": "ToolTimeoutError", "PermissionError": "Denied"}
_SCALARS = (str, int, float, bool, type(None))
_READERS: Any = {
    "bytes": base64.b64decode,
    "decimal": decimal.Decimal,
    "complex": complex,
    "timedelta": lambda microseconds: datetime.timedelta(microseconds=int(microseconds)),
}

_send: Any = None
_unstarted: dict[int, tuple[str, int | None]] = {}
_made = 0
held: list[Any] = []
failures: set[int] = set()
"""Their messages, hashed. It tells failed calls from other errors of the classes that stand in."""
defined: set[str] = set()
"""The names of the programs' own functions and classes."""


class Callee:
    """A tool, a namespace of tools, or both. Its own names are dunders, which no tool's name is."""

    def __init__(self, path: str, line: int | None = None) -> None:
        self.__callee__ = path, line

    def __call__(*arguments: Any, **kwargs: Any) -> Any:  # a tool may have a parameter named `self`
        global _made
        _made += 1
        _unstarted[_made] = arguments[0].__callee__
        return _call(_made, arguments[1:], kwargs)

    def __repr__(self) -> str:
        return f"<{self.__callee__[0]}>"


def connect(send: Any, paths: list[str], definitions: list[str]) -> Any:
    """Get ready for a program, and return its `tools`."""
    global _send
    _send = send
    _unstarted.clear()
    defined.update(definitions)
    namespaces = {"": _namespace("tools")}
    for path in paths:
        _attach(path, Callee(f"tools.{path}"), namespaces)
    return namespaces[""]


def _namespace(path: str) -> Any:
    # Monty has no `__getattr__`; with a class of this name, its AttributeError spells out the unknown tool.
    return type(path, (Callee,), {})(path)


def _attach(path: str, callee: Any, namespaces: dict[str, Any]) -> None:
    parent, _, name = path.rpartition(".")
    if parent not in namespaces:
        namespaces[parent] = _namespace(f"tools.{parent}")
        _attach(parent, namespaces[parent], namespaces)
    setattr(namespaces[parent], name, namespaces.get(path, callee))


def at(line: int, callee: Any) -> Any:
    return Callee(callee.__callee__[0], line) if isinstance(callee, Callee) else callee


async def _call(number: int, args: Any, kwargs: Any) -> Any:
    name, line = _unstarted.pop(number)
    try:
        text = await _send(_encode([name, args, kwargs, line], f"An argument of {name}"))
    except OSError as error:
        failures.add(hash(str(error)))
        raise
    return _restore_bytes(json.loads(text)) if '$bytes"' in text else json.loads(text)


def type_name(value: Any) -> str:
    name = type(value).__name__.rpartition(".")[2]
    return _STAND_INS[name] if name in _STAND_INS and hash(str(value)) in failures else name


async def _settle(value: Any) -> Any:
    while type(value).__name__ in _AWAITABLES:
        value = await value
    return value


async def hold(value: Any) -> None:
    held[:] = [await _settle(value)]


async def finish(value: Any) -> Any:
    """The value as JSON or the reason that it is unusable, and the calls that were never awaited."""
    value = await _settle(value)
    unawaited = list(_unstarted.values())
    try:
        return _encode(value, "The program's value"), None, unawaited
    except TypeError as error:
        return "null", str(error), unawaited


def _encode(value: Any, what: str) -> str:
    try:
        text = json.dumps(_plain(value), ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise TypeError(f"{what} cannot leave the sandbox: it holds itself, or is nested too deep") from None
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} cannot leave the sandbox: {error}") from None
    if len(text.encode()) > _MAX_JSON:
        raise TypeError(f"{what} cannot leave the sandbox: the limit is {_MAX_JSON // 2**20} MiB of JSON")
    return text


def _plain(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, dict):
        return _plain_dict(value)
    if isinstance(value, (list, tuple)) or type(value).__name__ in _LISTS:
        return [_plain(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return [_plain(item) for item in _in_stable_order(value)]
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
        return {name: _plain(getattr(value, name)) for name in value.__dataclass_fields__}
    return _scalar(value)


def _plain_dict(value: Any) -> dict[str, Any]:
    plain = {_plain_key(key): _plain(item) for key, item in value.items()}
    if len(plain) < len(value):
        raise TypeError("two keys of a dict would be the same string; make the keys strings")
    return plain


def _plain_key(key: Any) -> str:
    if isinstance(key, str):
        return "$" + key if _is_like_bytes(key) else key
    if isinstance(key, decimal.Decimal):
        return str(key)
    plain = key.decode() if isinstance(key, bytes) else _plain(key)
    if not isinstance(plain, _SCALARS):
        raise TypeError(f"it has a dict key of type {type(key).__name__}; make the keys strings")
    return plain if isinstance(plain, str) else json.dumps(plain)


def _is_like_bytes(key: str) -> bool:
    return key.endswith("$bytes") and key.lstrip("$") == "bytes"


def _restore_bytes(parsed: Any) -> Any:
    if isinstance(parsed, list):
        return [_restore_bytes(item) for item in parsed]
    if not isinstance(parsed, dict):
        return parsed
    if "$bytes" in parsed:
        return _READERS[parsed.get("as", "bytes")](parsed["$bytes"])
    return {key[1:] if _is_like_bytes(key) else key: _restore_bytes(item) for key, item in parsed.items()}


def _in_stable_order(items: Any) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)


def _scalar(value: Any) -> Any:
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, pathlib.Path):
        return str(value)
    if isinstance(value, (decimal.Decimal, complex)):
        return {"$bytes": str(value), "as": type_name(value).lower()}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, BaseException):
        return f"{type_name(value)}: {value}"
    if type(value).__name__ in _AWAITABLES:
        raise TypeError(f"it holds a {type(value).__name__} instead of its result; `await` it first")
    if type_name(value) in ("map", "chain", "filter", "list_iterator"):
        raise TypeError("it holds an iterator; make a list of it first")
    raise TypeError(f"an object of type {type(value).__name__} is not data")
