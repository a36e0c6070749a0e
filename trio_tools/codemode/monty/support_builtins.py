"""Built-ins that act as CPython's do. Monty runs this file, so it keeps to Monty's subset."""

import datetime
import decimal
import itertools
import re
from typing import Any

from _trio_tools import STAND_INS, failures, remember, stood_in, type_name  # type: ignore[import-not-found]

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
# Monty gives these for some work that CPython does, such as `timedelta(hours=1.5)`, or reading wide digits.
_DOUBTFUL = (
    r"(invalid literal for int|could not convert string).*: '[-+.\d ]*[^\D0-9][.\d ]*'$"
    r"|'float' object cannot be interpreted|.*'datetime.timedelta' and 'float'|.*'PosixPath' and 'PosixPath'"
    r"|can't convert type 'decimal|Python int too large|pow\(\) 2nd|Object of type (?!Decimal)[A-Z]"
    r"|Error compiling regex|no such group|(search|match|fullmatch|findall|finditer)\(\) takes"
    r"|unknown encoding"
)
# Where Monty's text is known not to be CPython's. It keeps any key as a string, so '1' may have been 1.
_OWN_WORDING = (
    r"KeyError: (-?[\d.]+|None|True|False|\(.*\)|.popitem.*)$|JSONDecodeError: [a-z]"
    r"|TypeError: (expected str$|.* after \*\* |a number is|strptime:|argument must be int|.*('map'|starmap)"
    r"|.*: '(tuple|bytes)' and|.* '(list|tuple|datetime.datetime)' and '\5')"
)
_NEEDS_CORRECTING = r"\b(for|import|except|format|type|loads|strptime|fromisoformat)\b|__|\b[fF]['\"]"
_OS_ERRORS = {"OSError", "PermissionError", "ToolError", "ToolTimeoutError", "Denied"}
_BASES = {
    "ToolError": [],
    "Denied": ["ToolError"],
    "ToolTimeoutError": ["ToolError", "TimeoutError", "OSError"],
}
_STRING = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# Strings are matched too, so that what they hold is passed over.
_IN_REPR = rf"(<class '[\w.]+'>|<[\w.]+ object at 0x|\b(?:OS|Timeout|Permission)Error\({_STRING}?|{_STRING})"
_MODULES = {
    "Counter": "collections",
    "Pattern": "re",
    "PosixPath": "pathlib",
    "JSONDecodeError": "json.decoder",
}
_MODULES.update(ToolError="tools", ToolTimeoutError="tools", Denied="tools")
_STAND_FOR_SEVERAL = ("map", "starmap", "namedtuple", "list_iterator")
_PLAIN_AS_TEXT = (str, int, float, BaseException)
_READERS: Any = {
    "sum": sum,
    "min": min,
    "max": max,
    "dict": dict,
    "set": set,
    "frozenset": set,
    "Counter": set,
}
_patterns: dict[str, Any] = {}
_own: set[Any] = set()
"""The classes, and the hashes of the messages, of the errors that programs have made."""


def compiled(pattern: str) -> Any:
    """Monty keeps no cache, and takes up to a millisecond over a pattern."""
    if pattern not in _patterns:
        _patterns[pattern] = re.compile(pattern)
    return _patterns[pattern]


def generate(element: Any, items: Any, *clauses: Any) -> Any:
    """A generator expression, from the functions that `rewriting` makes of its parts. Monty's is a list."""
    return itertools.starmap(element, _rows((), items, *clauses))


def _rows(row: Any, items: Any, bind: Any, *clauses: Any) -> Any:
    """Each row holds the values of the loop variables so far."""
    rows = itertools.chain.from_iterable(map(lambda item: bind(item, *row), items))  # noqa: C417
    if not clauses:
        return rows
    return itertools.chain.from_iterable(map(lambda each: _rows(each, clauses[0](*each), *clauses[1:]), rows))  # noqa: C417


def read_for(reader: str, element: Any, items: Any, *clauses: Any) -> Any:
    """The items that the built-in `reader` would take from a generator expression.

    Inside `generate`, Monty cannot call the host, and can recurse only a few levels.
    """
    taken: list[Any] = []

    def is_last(row: Any) -> bool:
        item = element(*row)
        taken.append(item)
        if reader not in _READERS:
            return reader == "next" or bool(item) == (reader == "any")
        try:
            _READERS[reader]([taken[0], item])
        except Exception:
            _READERS[reader](taken)  # to fail here, as it would on CPython
        return False

    _read(is_last, (), items, *clauses)
    return iter(taken)


def _read(is_last: Any, row: Any, items: Any, bind: Any, *clauses: Any) -> bool:
    for item in items:
        for each in bind(item, *row):
            if _read(is_last, each, clauses[0](*each), *clauses[1:]) if clauses else is_last(each):
                return True
    return False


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


def next_in_generator(*arguments: Any) -> Any:
    """A StopIteration would quietly end the `map` that stands for the generator."""
    try:
        return next(*arguments)
    except StopIteration:
        raise RuntimeError("generator raised StopIteration") from None


def plain_source(source: Any, *namespaces: Any) -> Any:
    """The arguments of `eval` or `exec`, whose source nothing corrects."""
    if compiled(_NEEDS_CORRECTING).search(source):
        raise NotImplementedError("eval and exec are not supported on this source; write it in the program")
    return source, *namespaces


def has_attribute(owner: Any, name: str) -> bool:
    """To Monty, a method of a built-in type is no attribute."""
    if hasattr(owner, name):
        return True
    kind = owner.__name__ if isinstance(owner, type) else type_name(owner)
    if kind not in MEMBERS and name.startswith("__"):
        raise NotImplementedError(f"looking for {name} is not supported on this object")
    return _cpython_has(kind, name)


def get_attribute(owner: Any, name: str, *default: Any) -> Any:
    if name in ("__doc__", "__annotations__"):
        raise NotImplementedError(f"{name} is not supported")
    return getattr(owner, name) if has_attribute(owner, name) else getattr(owner, name, *default)


def _cpython_has(owner: str, name: str) -> bool:
    return f" {name} " in MEMBERS.get(owner.rpartition(".")[2], "")


def well_named(value: Any) -> Any:
    """An object whose class has the name that CPython gives to that of `value`."""
    return _named(type_name(value))()


def type_argument(value: Any) -> Any:
    return [well_named(value)]


def well_named_class(owner: Any) -> Any:
    name = _class_name(owner.__name__) if isinstance(owner, type) else None
    return _named(name) if name and name != owner.__name__ else owner


def _named(name: str) -> Any:
    if name in _STAND_FOR_SEVERAL:
        raise NotImplementedError("the name of this object's type is not supported")
    return type(name, (), {})


def _class_name(name: str) -> str:
    name = name.rpartition(".")[2]
    if name in _STAND_FOR_SEVERAL or (name in STAND_INS and (name in stood_in) == (name in _own)):
        raise NotImplementedError("the name of this object's type is not supported here")
    return STAND_INS[name] if name in stood_in else name


def show(value: Any) -> str:
    return repr(value) if isinstance(value, str) else _reword(repr(value))


def text_of(value: Any) -> str:
    return str(value) if isinstance(value, _PLAIN_AS_TEXT) else _reword(str(value))


def corrected_str(callee: Any) -> Any:
    return _str if callee is str else callee


def _str(*arguments: Any, **options: Any) -> Any:
    return text_of(arguments[0]) if len(arguments) == 1 and not options else str(*arguments, **options)


def corrected_print(*values: Any, **options: Any) -> None:
    print(*[text_of(value) for value in values], **options)


def _reword(text: str) -> str:
    """Give the classes in a `repr` their names on CPython."""
    if "<class '" not in text and " object at 0x" not in text and not (failures and "Error(" in text):
        return text
    parts = compiled(_IN_REPR).split(text)
    for index in range(1, len(parts), 2):
        part = parts[index]
        name, _, message = part.partition("(")
        if part.startswith("<class "):
            parts[index] = f"<class '{_full_name(part[8:-2])}'>"
        elif part.startswith("<"):
            raise NotImplementedError(
                "printing an object with no __repr__ is not supported; print what it holds"
            )
        elif name in STAND_INS and hash(message or "''") in failures:
            parts[index] = f"{STAND_INS[name]}({message}"
    return "".join(parts)


def _full_name(given: str) -> str:
    name = _class_name(given)
    if name in _MODULES:
        return f"{_MODULES[name]}.{name}"
    if "." not in given and name not in MEMBERS and not _cpython_has("name", name):
        raise NotImplementedError("printing this class is not supported; print its __name__")
    return given


def corrected_dataclass(prefix: str, decorator: Any) -> Any:
    """Monty drops inherited fields, and its `repr` lacks the `prefix` of a local class's name."""

    def decorate(cls: Any) -> Any:
        if hasattr(cls, "__dataclass_fields__"):
            raise NotImplementedError("a dataclass that inherits fields is not supported; repeat them")
        own = getattr(cls, "__repr__", None)
        cls = decorator(cls)
        made: Any = getattr(cls, "__repr__", None)
        if prefix and made is not own:
            cls.__repr__ = lambda self: prefix + made(self)
        return cls

    return decorate


def formattable(value: Any, has_directives: bool) -> Any:
    """`value`, if it takes a format. Monty would pad any object's `str`."""
    if isinstance(value, (str, int, float, complex, decimal.Decimal)):
        return value
    if not isinstance(value, (datetime.date, datetime.time)):
        raise TypeError(f"unsupported format string passed to {str(type(value))[8:-2]}.__format__")
    if not has_directives:
        raise NotImplementedError("padding a date or time is not supported; use str() on it first")
    return value


def checked_format(value: Any, spec: str = "") -> str:
    return format(formattable(value, "%" in spec) if spec else text_of(value), spec)


def own_error(name: str, *arguments: Any) -> Any:
    """The arguments of an error that the program makes, which is no gap in Monty whatever it says."""
    message = str(arguments[0]) if arguments else ""
    _own.add(hash(message))
    for stand_in, real in STAND_INS.items():
        if name == real:
            remember(stand_in, message)
    _own.add(name)
    return arguments


def _only_stands_in(error: Any, words: Any) -> bool:
    """Whether the classes in `words` would take `error` only because an OSError stands for a ToolError."""
    if not isinstance(error, OSError) or not _OS_ERRORS.intersection(words):
        return False
    name = type_name(error)
    return not {name, *_BASES.get(name, ["OSError"]), "Exception", "BaseException"}.intersection(words)


def instance_check(words: Any, value: Any, classes: Any) -> Any:
    """The arguments of `isinstance`."""
    return value, () if _only_stands_in(value, words) else classes


def _is_gap(error: Any) -> Any:
    text = str(error)
    if isinstance(error, (AttributeError, NameError, ImportError, TypeError, NotImplementedError)):
        lacks = [compiled(pattern).match(text) for pattern in _LACKS]
        if compiled(_LIMITS).search(text) or any(each and _cpython_has(each[1], each[2]) for each in lacks):
            return True
    return not isinstance(error, OSError) and compiled(_DOUBTFUL).match(text)


def catchable(classes: Any, words: Any = ()) -> Any:
    """What the `except` clause of these `words` catches just now: nothing, if Monty made the error up."""
    try:
        raise
    except BaseException as caught:
        error = caught
    if not isinstance(error, classes) or _only_stands_in(error, words):
        return ()
    if error.args and hash(error.args[0]) in _own:
        return classes
    if isinstance(error, RecursionError) and "RecursionError" not in words:  # Monty's limit can be lower
        return ()
    # Whoever names ImportError has another way to go on.
    if _is_gap(error) and not (
        isinstance(error, ImportError) and {"ImportError", "ModuleNotFoundError"}.intersection(words)
    ):
        return ()
    if "as" in words and error.args and compiled(_OWN_WORDING).match(f"{type_name(error)}: {error.args[0]}"):
        raise NotImplementedError(f"`as` is not supported for {show(error)}; prevent it, or drop `as`")
    return classes
