"""Built-ins that act as CPython's do. Monty runs this file, so it keeps to Monty's subset."""

import itertools
import re
from typing import Any

MEMBERS: dict[str, str] = {}
"""What CPython has, between spaces: under each built-in type, under "name", and under "module"."""

# Messages that name an owner and what it lacks, and those that only Monty's own limits give.
_LACKS = (
    r"(?:type object )?'([\w.]+)' (?:object )?has no attribute '(\w+)'",
    r"(name) '(\w+)' is not defined",
    r"No (module) named '(\w+)",
)
_LIMITS = (
    r"not (yet )?support(ed)?\b(?! between| item)|^module '\w+' has no attribute|^cannot import name"
    r"|unexpected keyword argument|\(\) takes (no|exactly)|cannot suspend"
)


def generate(element: Any, items: Any, *clauses: Any) -> Any:
    """A generator expression, from the functions that `rewriting` makes of its parts. Monty's is a list."""
    return itertools.starmap(element, _rows((), items, *clauses))


def _rows(row: Any, items: Any, bind: Any, *clauses: Any) -> Any:
    """Each row holds the values of the loop variables so far."""
    rows = itertools.chain.from_iterable(map(lambda item: bind(item, *row), items))  # noqa: C417
    if not clauses:
        return rows
    return itertools.chain.from_iterable(map(lambda each: _rows(each, clauses[0](*each), *clauses[1:]), rows))  # noqa: C417


def lazy_zip(*iterables: Any, strict: bool = False) -> Any:
    if strict or not iterables:
        return iter(zip(*iterables, strict=strict))
    return map(lambda *items: items, *iterables)


def lazy_enumerate(iterable: Any, start: int = 0) -> Any:
    return map(lambda item, index: (index, item), iterable, itertools.count(start))


def lazy_reversed(sequence: Any) -> Any:
    if not isinstance(sequence, list):
        return iter(reversed(sequence))
    indices = itertools.takewhile(lambda index: index < len(sequence), range(len(sequence) - 1, -1, -1))
    return map(lambda index: sequence[index], indices)  # noqa: C417


def has_attribute(owner: Any, name: str) -> bool:
    """To Monty, a method of a built-in type is no attribute."""
    return hasattr(owner, name) or _cpython_has(type(owner).__name__, name)


def get_attribute(owner: Any, name: str, *default: Any) -> Any:
    return getattr(owner, name) if has_attribute(owner, name) else getattr(owner, name, *default)


def _cpython_has(owner: str, name: str) -> bool:
    return f" {name} " in MEMBERS.get(owner.rpartition(".")[2], "")


def catchable(classes: Any) -> Any:
    """What an `except` clause catches just now: nothing, if the error is only a gap in Monty."""
    try:
        raise
    except (AttributeError, NameError, ImportError, TypeError, NotImplementedError) as error:
        lacks = [re.match(pattern, str(error)) for pattern in _LACKS]
        if re.search(_LIMITS, str(error)) or any(each and _cpython_has(each[1], each[2]) for each in lacks):
            return ()
    except BaseException:
        pass
    return classes
