"""Built-ins that act as CPython's do. Monty runs this file, so it keeps to Monty's subset."""

import functools
import itertools
import re
from typing import Any

from _trio_tools import defined, failures, type_name  # type: ignore[import-not-found]

MEMBERS: dict[str, str] = {}
"""What CPython has, between spaces: under each built-in type, under "name", and under "module"."""

# Monty raises ordinary errors for what it lacks, so only their text tells them from a program's mistakes.
# The first kind names an owner and a member, and is a gap if CPython has that member.
_LACKS = (
    r"(?:type object )?'([\w.]+)' (?:object )?has no attribute '(\w+)'",
    r"(name) '(\w+)' is not defined",
    r"No (module) named '(\w+)",
)
_GAPS = (
    r"^[^']*not (yet )?support(ed)?\b(?! between| item)|^module '\w+' has no attribute|^cannot import name"
    r"|unexpected keyword argument|\(\) takes (no|exactly)|cannot suspend|^unknown encoding"
    r"|^(invalid literal for int|could not convert string).*: '[-+.\d ]*[^\D0-9][.\d ]*'$"  # wide digits
    r"|^'float' object cannot be interpreted|'datetime.timedelta' and 'float'|'PosixPath' and 'PosixPath'"
    r"|^Error compiling regex|^no such group|^(search|match|fullmatch|findall|finditer)\(\) takes"
)
_CONFUSABLE = {"OSError", "PermissionError", "ToolError", "ToolTimeoutError", "Denied"}
_BASES = {
    "ToolError": [],
    "Denied": ["ToolError"],
    "ToolTimeoutError": ["ToolError", "TimeoutError", "OSError"],
}
_compile = functools.cache(re.compile)  # each pattern takes up to a millisecond
_own: set[int] = set()
"""The hashes of the messages of the errors that programs have raised."""

once = iter
flatten = itertools.chain.from_iterable


def generate(step: Any, items: Any) -> Any:
    """A generator expression. `step` gives its results for one item."""
    return flatten(map(step, items))


def without_stop(step: Any) -> Any:
    """A StopIteration would quietly end the `map` that stands for the generator."""

    def guarded(item: Any) -> Any:
        try:
            return step(item)
        except StopIteration:
            raise RuntimeError("generator raised StopIteration") from None

    return guarded


def decisive(step: Any, items: Any, reader: str) -> Any:
    """A generator expression for `any`, `all` or `next`, cut down to the result at which that stops.

    Inside `generate`, Monty cannot call the host, and can recurse only a few levels.
    """
    for item in items:
        for result in step(item):
            if reader == "next" or bool(result) == (reader == "any"):
                return iter([result])
    return iter([])


def extend(owner: Any, items: Any) -> Any:
    """Monty would read all the items before it adds the first."""
    if not isinstance(owner, list):
        return owner.extend(items)
    for item in items:
        owner.append(item)
    return None


def update(owner: Any, items: Any) -> Any:
    if not isinstance(owner, (dict, set)):
        return owner.update(items)
    for item in items:
        owner.update([item])
    return None


def corrected_zip(*iterables: Any, strict: bool = False) -> Any:
    if strict or not iterables:
        return iter(zip(*iterables, strict=strict))
    return map(lambda *items: items, *iterables)


def corrected_enumerate(iterable: Any, start: int = 0) -> Any:
    return map(lambda item, index: (index, item), iterable, itertools.count(start))


def corrected_reversed(sequence: Any) -> Any:
    return iter(reversed(sequence))


def corrected_hasattr(owner: Any, name: str) -> bool:
    """To Monty, a method of a built-in type is no attribute."""
    kind = owner.__name__ if isinstance(owner, type) else type_name(owner)
    return hasattr(owner, name) or _cpython_has(kind, name)


def corrected_getattr(owner: Any, name: str, *default: Any) -> Any:
    return getattr(owner, name) if corrected_hasattr(owner, name) else getattr(owner, name, *default)


def _cpython_has(owner: str, name: str) -> bool:
    return f" {name} " in MEMBERS.get(owner.rpartition(".")[2], "")


def formattable(value: Any) -> Any:
    """Monty would pad a missing value, or raise another class of error for it."""
    if value is None or isinstance(value, (list, tuple, dict, set)):
        raise TypeError(f"unsupported format string passed to {type_name(value)}.__format__")
    return value


def own_error(error: Any, is_failure: bool) -> Any:
    """What the program raises is no gap in Monty, whatever it says."""
    message = str(error) if isinstance(error, BaseException) else ""
    _own.add(hash(message))
    if is_failure:
        failures.add(hash(message))
    return error


def is_instance(value: Any, classes: Any, names: str) -> bool:
    """`isinstance`, which needs the classes' `names` to tell a `ToolError` from its stand-in."""
    if not isinstance(value, classes):
        return False
    if not isinstance(value, OSError) or not _CONFUSABLE.intersection(names.split()):
        return True
    name = type_name(value)
    lineage = {name, *_BASES.get(name, ["OSError"]), "Exception", "BaseException"}
    return bool(lineage.intersection(names.split()))


def catchable(classes: Any, names: str) -> Any:
    """What an `except` clause catches just now. A gap in Monty must not pass for bad data."""
    try:
        raise
    except BaseException as caught:
        error = caught
    if not is_instance(error, classes, names):
        return ()
    if isinstance(error, OSError) or hash(str(error)) in _own:
        return classes
    # Whoever names one of these has another way to go on.
    if isinstance(error, ImportError) and ("ImportError" in names or "ModuleNotFoundError" in names):
        return classes
    if isinstance(error, RecursionError):  # Monty's limit can be lower
        return classes if "RecursionError" in names else ()
    return () if _is_gap(error) else classes


def _is_gap(error: Any) -> bool:
    if isinstance(error, (KeyError, AssertionError)):  # the message is the program's own
        return False
    callee, unexpected, _ = str(error).partition("() got an unexpected keyword")
    if unexpected:  # `Record(**row)` is refused on CPython too; `__new__` is a named tuple's
        return callee.removesuffix(".__init__") not in defined and not callee.endswith("__new__")
    for pattern in _LACKS:
        found = _compile(pattern).match(str(error))
        if found and _cpython_has(found[1], found[2]):
            return True
    return bool(_compile(_GAPS).search(str(error)))
