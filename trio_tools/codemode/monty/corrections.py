"""Edits for the places where Monty would give another value than CPython, with no error."""

from __future__ import annotations

import builtins
import dataclasses
import itertools
import keyword
import re
from collections.abc import Iterator
from tokenize import TokenInfo

from .statements import CLOSING, OPENING, Edit, Statement, around, fields, replace

BUILTINS, METHODS, RE = "_trio_tools_builtins", "_trio_tools_methods", "_trio_tools_re"

# These read all of a generator expression at once, so Monty's list will do, and is faster.
_READ_WHOLE = {"sorted", "list", "tuple"}
# These may fail before they have read it all, which matters only to a program that can go on.
_READ_IN_TURN = {"sum", "min", "max", "set", "frozenset", "dict", "Counter"}
_GUARDED = ("try", "with", "def", "async")  # the blocks whose errors may be caught
_READ_IN_PART = {"any", "all", "next"}
_CORRECTED_METHODS = {"format", "loads", "strptime", "fromisoformat"}
_ERRORS = {"ToolError", "ToolTimeoutError", "Denied", *(name for name in dir(builtins) if "Error" in name)}
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_IGNORED_IN_CLASS = {
    f"__{name}__"
    for name in [
        *("bool", "len", "ne", "format", "getattr", "getattribute", "setattr", "get", "set", "set_name"),
        *("slots", "getstate", "setstate", "reduce", "reduce_ex"),
        *(f"i{operator}" for operator in _OPERATORS.split()),
    ]
}
_INTROSPECTION = {"__doc__", "__annotations__", "__file__"}
_PRIVATE = re.compile(r"__\w*(?<!__)")
# These three match words with a space between each.
_UNSUPPORTED = re.compile(
    r"sys \. platform\b|from sys import [\w (,]*\bplatform\b"
    r"|(type|print|repr|str) \( (os \. environ|re \. [A-Z]+) \)"
)
_LOOKUP_IN_LOCALS = re.compile(r"""\*\* locals|['"](\w+)['"] (?:not )?in locals|locals \( \) (?:\[|\. get)""")
_TRACEBACK = re.compile(r"def __exit__ \( \w+ , (?:[^,]+, [^,]+, |\* )(\w+)")
_AFTER_FIELD = re.compile(r"\s*(?:!(?P<conversion>\w)|(?P<spec>:[^}]+))?")


class Unsupported(Exception):
    """The program cannot be made to mean what it does on CPython."""

    def __init__(self, token: TokenInfo, reason: str) -> None:
        super().__init__(reason)
        self.line = token.start[0]


@dataclasses.dataclass(frozen=True)
class Source:
    """What the edits of one statement depend on, in the rest of the program."""

    lines: list[str]
    defined: set[str | None]
    """The names of its functions and classes, which may hide built-ins."""
    can_catch: bool


def correct(statement: Statement, source: Source) -> Iterator[Edit]:
    tokens = statement.tokens
    _check(statement, source.lines)
    if "lambda" not in statement.words and not any(
        each.tokens[0].string in _GUARDED for each in statement.headers
    ):
        source = dataclasses.replace(source, can_catch=False)
    start = 0
    if tokens[0].string == "case" and statement.parent and statement.parent.words[0] == "match":
        # What looks like a call in a pattern is none.
        start = next((tokens.index(token) for token in statement.outer if token.string in ("if", ":")), 0)
    # Before Python 3.12, an f-string that reuses its quotes gives some of its tokens twice.
    edits = list(dict.fromkeys(_correct_expressions(tokens[start:], source)))
    match statement.words:
        case ["from", "re", "import", *_]:
            yield replace(tokens[1:2], RE)
        case ["except", ":"]:
            yield replace(tokens[:1], f"except {BUILTINS}.catchable(BaseException)")
        case ["except", *words, ":"] if words[0] not in ("*", "as") and words[-1] != "as":
            classes = tokens[1 : -3 if "as" in words else -1]
            if "as" in words and not _mentions(statement.body, words[-1], source.lines):
                words = words[:-2]  # its wording does not matter
            edits = around(classes, f" {BUILTINS}.catchable((", f"), {words!r})", edits) if classes else []
        case ["raise", name] if name in _ERRORS:
            edits = around(tokens, "", f"(*{BUILTINS}.own_error({name!r}))", edits)
        case ["@", *words] if "dataclass" in words:
            edits = around(
                tokens[1:], f"{BUILTINS}.corrected_dataclass({_qualifier(statement)!r}, ", ")", edits
            )
    yield from edits


def _mentions(body: list[Statement], name: str, lines: list[str]) -> bool:
    return any(
        any(token.string == name for token in _with_fields(each.tokens, lines))
        or _mentions(each.body, name, lines)
        for each in body
    )


def _qualifier(statement: Statement) -> str:
    """What `__qualname__` has before the name of a class that is defined here."""
    scopes = [header for header in statement.headers if header.defined_name]
    return "".join(
        f"{each.defined_name}.{'<locals>.' if each.function_name else ''}" for each in scopes[::-1]
    )


def _check(statement: Statement, lines: list[str]) -> None:
    """Refuse what has no correction."""
    tokens, headers = list(_with_fields(statement.tokens, lines)), list(statement.headers)
    words = [token.string for token in tokens]
    defined = statement.function_name or words[0]
    if defined in _IGNORED_IN_CLASS and headers and headers[0].tokens[0].string == "class":
        raise Unsupported(tokens[0], f"{defined} is not supported in a class; do without it")
    in_class = any(header.tokens[0].string == "class" for header in headers)
    function = next((header for header in headers if header.function_name), None)
    traceback = in_class and function and _TRACEBACK.match(" ".join(function.words))
    for index, (token, word) in enumerate(zip(tokens, words, strict=True)):
        if word in _INTROSPECTION:
            raise Unsupported(token, f"{word} is not supported")
        if in_class and _PRIVATE.fullmatch(word):
            raise Unsupported(token, f"private names such as {word} are not supported; use one underscore")
        if found := _UNSUPPORTED.match(" ".join(words[index : index + 8])):
            raise Unsupported(token, f"`{found[0].replace(' . ', '.')}` is not supported")
        if (
            traceback
            and word == traceback[1]
            and words[index + 1 : index + 3] not in (["[", "0"], ["[", "1"])
        ):
            raise Unsupported(token, "the traceback is not supported in __exit__; use the error or its type")
        if words[index : index + 3] == ["locals", "(", ")"] and not function:  # it holds names of ours too
            found = _LOOKUP_IN_LOCALS.search(" ".join(words[max(index - 3, 0) : index + 5]))
            if not found or hasattr(builtins, found[1] or ""):
                raise Unsupported(token, "locals() is not supported here; keep the values in a dict")


def _with_fields(tokens: list[TokenInfo], lines: list[str]) -> Iterator[TokenInfo]:
    for token in tokens:
        yield token
        for field in fields(token, lines):
            yield from _with_fields(field, lines)


def _correct_expressions(tokens: list[TokenInfo], source: Source) -> Iterator[Edit]:
    words = [*(token.string for token in tokens), "", "", ""]  # blanks, for looking past either end
    # For each open bracket: its position, and those of the keywords and commas directly inside it.
    groups: list[list[int]] = [[]]
    openings: dict[int, int] = {}
    operands: dict[int, tuple[int, str]] = {}  # by its start, each one's end and the function it goes through
    for index, token in enumerate(tokens):
        word, through, end = token.string, "", index
        if word in OPENING:
            groups.append([index])
        elif word in CLOSING and groups[-1]:
            marks = [*groups.pop(), index]
            openings[index] = opening = marks[0]
            edits = _correct_generator(tokens, words, marks, openings, source)
            yield from edits or _correct_call(tokens, words, opening, index, source)
            methods = ("extend", "update") if edits else _CORRECTED_METHODS
            if words[opening - 2] == "." and words[opening - 1] in methods:
                through, end = f"{METHODS}.corrected", opening - 2
        elif word in ("for", "in", "if", "async", ",") and groups[-1]:
            in_target = words[groups[-1][-1]] == "for"
            groups[-1] += [] if word == "," and in_target else [index]
        elif word == "%" and "%" in words[index - 1] and not words[index + 1].endswith(("'", '"')):
            through = f"{METHODS}.corrected"
        elif words[index : index + 4] == [".", "__class__", ".", "__name__"]:
            through = f"{BUILTINS}.well_named"
        elif words[index : index + 2] == [".", "__name__"] and words[index - 1] not in ("__class__", ")"):
            through = f"{BUILTINS}.well_named_class"
        elif word == "str" and _is_applied(words, index):
            yield replace([token], f"{BUILTINS}.corrected_str(str)")
        if through and end > 0:
            operands[_start_of_operand(words, end - 1, openings)] = end, through
        for field in fields(token, source.lines):
            yield from _correct_field(field, source)
    for start, (end, through) in operands.items():
        yield from around(tokens[start:end], f"({through}(", "))", [])


def _is_applied(words: list[str], index: int) -> bool:
    """Whether the name at `index` is called, here or by `map` or `json.dumps`."""
    if words[index + 1] == "(":
        return words[index - 1] not in (".", "def", "class")
    return words[index + 1] in (",", ")") and words[index - 2 : index] in (["map", "("], ["default", "="])


def _start_of_operand(words: list[str], index: int, openings: dict[int, int]) -> int:
    """Where the names, strings, calls and subscripts that end at `index` begin."""
    while (start := openings.get(index, index)) > 0:
        word, before = words[start], words[start - 1]
        is_name = before.isidentifier() and not keyword.iskeyword(before)
        if before == "." and start > 1:
            index = start - 2
        elif before.endswith(("'", '"')) or (word in OPENING and (is_name or before in CLOSING)):
            index = start - 1
        else:
            break
    return start


def _correct_call(
    tokens: list[TokenInfo], words: list[str], opening: int, closing: int, source: Source
) -> list[Edit]:
    """Pass the arguments of some built-ins through a function of ours."""
    callee = words[opening - 1]
    is_method = words[opening - 2] == "." and not (callee in _ERRORS and words[opening - 3] == "tools")
    if words[opening] != "(" or is_method or callee in source.defined:
        return []
    match callee:
        case "type" if words[closing + 1 : closing + 3] == [".", "__name__"]:
            check = "type_argument("
        case "isinstance" if any(word.endswith(("Error", "Denied")) for word in words[opening:closing]):
            check = f"instance_check({[word for word in words[opening:closing] if word[:1].isupper()]!r}, "
        case "eval" | "exec":
            check = "plain_source("
        case _ if callee in _ERRORS:
            check = f"own_error({callee!r}, "
        case _:
            return []
    return [replace([tokens[opening]], f"(*{BUILTINS}.{check}"), replace([tokens[closing]], "))")]


def _correct_field(field: list[TokenInfo], source: Source) -> list[Edit]:
    """`field` is an expression in an f-string."""
    row, column = field[-1].end
    line = source.lines[row - 1]
    after = _AFTER_FIELD.match(line, column)
    assert after
    conversion, spec, label = after["conversion"], after["spec"], []
    if field[-1].string == "=":  # it would print our edits, so its label is written out
        brace = line.rfind("{", 0, field[0].start[1])
        if field[0].start[0] != row or brace < 0 or len(field) < 2:
            raise Unsupported(field[0], "`=` is not supported here; write its label out")
        text = line[brace + 1 : column] + after[0].removesuffix(after[0].lstrip())
        text = re.sub(r"""[{}'"\\\n]""", lambda odd: f"{{{ord(odd[0])}:c}}", text)
        label = [((row, brace), (row, brace), text), replace(field[-1:], "")]
        field, conversion = field[:-1], conversion or (None if spec else "r")
    edits = list(_correct_expressions(field, source))
    if spec:
        edits = around(field, f"{BUILTINS}.formattable((", f"), {'%' in spec or ':{' in spec})", edits)
    elif conversion != "a":
        edits = around(field, f"{BUILTINS}.{'show' if conversion == 'r' else 'text_of'}((", "))", edits)
    if after["conversion"] == "r":
        edits.append(((row, after.end() - 1), (row, after.end()), "s"))
    return [*label, *edits]


def _correct_generator(
    tokens: list[TokenInfo], words: list[str], marks: list[int], openings: dict[int, int], source: Source
) -> list[Edit]:
    """If the brackets hold a generator expression, make it lazy unless a list would do."""
    keywords = [words[index] for index in marks]
    if (keywords[0], keywords[-1]) != ("(", ")") or "for" not in keywords or {"async", ","} & {*keywords}:
        return []
    call = marks[0] - (words[marks[0] - 2 : marks[0]] == ["next", "("] and words[marks[-1] + 1] in ",)")
    callee, is_method = words[call - 1], words[call - 2] == "."
    reader = callee if callee == "Counter" or not (is_method or callee in source.defined) else None
    if callee == "*" or (is_method and callee == "join") or reader in _READ_WHOLE:
        return []
    if reader in _READ_IN_TURN and not source.can_catch:
        return []
    maker = f"read_for({reader!r}, " if reader in _READ_IN_TURN | _READ_IN_PART else "generate("
    try:
        return list(_take_apart(maker, tokens, words, marks, openings))
    except Unsupported:
        if reader in _READ_IN_TURN:
            return []
        raise


def _take_apart(
    maker: str, tokens: list[TokenInfo], words: list[str], marks: list[int], openings: dict[int, int]
) -> Iterator[Edit]:
    """Turn each part of a generator expression into a function, where it stands.

    `(e for x in xs if c)` becomes `(generate(lambda x: (e), (xs), lambda _: [(x,) for x in [_] if c]))`.
    """
    opening, closing = marks[0], marks[-1]
    keywords = [words[index] for index in marks]
    # Each clause is `for`, `in`, and the `if`, `for` or bracket that ends its iterable.
    clauses = []
    for place, word in enumerate(keywords):
        if word == "for":
            if keywords[place + 1] != "in":
                return  # Monty reports the error
            end = next(index for index in marks[place + 2 :] if words[index] != "in")
            clauses.append((marks[place], marks[place + 1], end))
    targets = [words[start + 1 : middle] for start, middle, _ in clauses]
    bound = [dict.fromkeys(filter(str.isidentifier, each)) for each in itertools.accumulate(targets)]

    for index in (*range(opening, clauses[0][1]), *range(clauses[0][2], closing)):
        if words[index] in (":=", "await"):
            reason = f"`{words[index]}` is not supported in this generator expression; use a loop"
            raise Unsupported(tokens[index], reason)
        if words[index : index + 2] == ["next", "("] and words[index - 1] != ".":
            yield replace([tokens[index]], f"{BUILTINS}.next_in_generator")
        # Each turn has its own loop variables here. What is run after its turn would see CPython's last ones.
        is_item = index < clauses[0][0] and words[opening - 1] != "from_iterable"
        if is_item and bound[-1].keys() & _deferred(words, index, clauses[0][0], openings):
            reason = "a lambda or generator is not supported as a generator's item; use a list comprehension"
            raise Unsupported(tokens[index], reason)

    names = ["", *("".join(f"{name}, " for name in each) for each in bound)]
    yield replace([tokens[opening]], f"({BUILTINS}.{maker}lambda {names[-1]}: (")
    pending = ")"
    for number, (start, middle, end) in enumerate(clauses):
        iterable = f"lambda {names[number]}: (" if number else "("
        yield replace(tokens[start : middle + 1], f"{pending}, {iterable}")
        target = " ".join(targets[number])
        bind = f"), lambda _item_, {names[number]}: [({names[number + 1]}) for {target} in [_item_]"
        if words[end] == "if":
            yield replace([tokens[end]], f"{bind} if")
        pending = "]" if words[end] == "if" else f"{bind}]"
    yield replace([tokens[closing]], f"{pending}))")


def _deferred(words: list[str], index: int, end: int, openings: dict[int, int]) -> list[str]:
    """The words of a `lambda` that starts at `index`, or of a bare generator expression that ends there."""
    if words[index] == "lambda" and words[index - 2] != "key":
        return words[index:end]
    if words[index] == ")" and index in openings and not words[openings[index] - 1].isidentifier():
        inside = words[openings[index] : index]
        return inside if "for" in inside else []
    return []
