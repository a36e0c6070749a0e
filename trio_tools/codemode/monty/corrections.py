"""Edits for the places where Monty would give another value than CPython, with no error."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Iterator
from tokenize import TokenInfo

from .statements import CLOSING, OPENING, Edit, Statement, around, fields, replace

BUILTINS, METHODS, RE = "_trio_tools_builtins", "_trio_tools_methods", "_trio_tools_re"

# These read all of a generator expression at once, so Monty's list will do, and is faster.
_READ_WHOLE = {"sum", "min", "max", "sorted", "list", "tuple", "set", "frozenset", "dict"}
_CORRECTED_METHODS = {"format", "loads", "strptime", "fromisoformat"}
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
_AFTER_FIELD = re.compile(r"\s*(?:!(?P<repr>r)|:[^}]+)")


class Unsupported(Exception):
    """The program cannot be made to mean what it does on CPython."""

    def __init__(self, token: TokenInfo, reason: str) -> None:
        super().__init__(reason)
        self.line = token.start[0]


def correct(statement: Statement, lines: list[str]) -> Iterator[Edit]:
    tokens = statement.tokens
    defined = statement.function_name or tokens[0].string
    if defined in _IGNORED_IN_CLASS and statement.parent and statement.parent.words[0] == "class":
        raise Unsupported(tokens[0], f"{defined} is not supported in a class; do without it")
    in_class = any(header.tokens[0].string == "class" for header in statement.headers)
    # Before Python 3.12, an f-string that reuses its quotes gives some of its tokens twice.
    edits = list(dict.fromkeys(_correct_expressions(tokens, lines, in_class)))
    match statement.words:
        case ["from", "re", "import", *_]:
            yield replace(tokens[1:2], RE)
        case ["except", ":"]:
            yield replace(tokens[:1], f"except {BUILTINS}.catchable(BaseException)")
        case ["except", *words, ":"] if words[0] not in ("*", "as") and words[-1] != "as":
            classes = tokens[1 : -3 if "as" in words else -1]
            edits = around(classes, f" {BUILTINS}.catchable((", f"), {words!r})", edits) if classes else []
    yield from edits


def _correct_expressions(tokens: list[TokenInfo], lines: list[str], in_class: bool) -> Iterator[Edit]:
    words = [*(token.string for token in tokens), "", "", ""]  # blanks, for looking past either end
    # For each open bracket: its position, and those of the keywords and commas directly inside it.
    groups: list[list[int]] = [[]]
    openings: dict[int, int] = {}
    receivers: dict[int, int] = {}
    for index, token in enumerate(tokens):
        word = token.string
        if word in _INTROSPECTION:
            raise Unsupported(token, f"{word} is not supported")
        if in_class and _PRIVATE.fullmatch(word):
            raise Unsupported(token, f"private names such as {word} are not supported; use one underscore")
        if word in OPENING:
            groups.append([index])
        elif word in CLOSING and groups[-1]:
            marks = [*groups.pop(), index]
            openings[index] = opening = marks[0]
            edits = list(_correct_generator(tokens, words, marks, openings))
            yield from edits or _correct_call(tokens, words, opening, index)
            methods = ("extend", "update") if edits else _CORRECTED_METHODS
            if words[opening - 2] == "." and words[opening - 1] in methods and opening > 2:
                receivers[_start_of_operand(words, opening - 3, openings)] = opening - 2
        elif word in ("for", "in", "if", "async", ",") and groups[-1]:
            in_target = words[groups[-1][-1]] == "for"
            groups[-1] += [] if word == "," and in_target else [index]
        elif words[index + 1 : index + 5] == [".", "__class__", ".", "__name__"] and words[index - 1] != ".":
            yield from around([token], f"{BUILTINS}.well_named(", ")[0]", []) if word.isidentifier() else ()
        for field in fields(token, lines):
            yield from _correct_field(field, lines, list(_correct_expressions(field, lines, in_class)))
    for start, dot in receivers.items():
        yield from around(tokens[start:dot], f"({METHODS}.corrected(", "))", [])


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


def _correct_call(tokens: list[TokenInfo], words: list[str], opening: int, closing: int) -> list[Edit]:
    """Pass the arguments of some built-ins through a function of ours."""
    if words[opening] != "(" or words[opening - 2] in (".", "def", "class", "case"):
        return []
    match words[opening - 1]:
        case "type" if words[closing + 1 : closing + 3] == [".", "__name__"]:
            check = "well_named("
        case "isinstance" if any(word.endswith(("Error", "Denied")) for word in words[opening:closing]):
            check = f"instance_check({[word for word in words[opening:closing] if word[:1].isupper()]!r}, "
        case "eval" | "exec":
            check = "plain_source("
        case "ToolError" | "ToolTimeoutError" | "Denied":
            check = "as_failure("
        case _:
            return []
    return [replace([tokens[opening]], f"(*{BUILTINS}.{check}"), replace([tokens[closing]], "))")]


def _correct_field(field: list[TokenInfo], lines: list[str], edits: list[Edit]) -> list[Edit]:
    """`field` is an expression in an f-string, and `edits` are those inside it."""
    if field[-1].string == "=":
        if edits:  # it would print them
            raise Unsupported(field[0], "`=` is not supported after this expression; write its label out")
        return []
    row, column = field[-1].end
    if not (after := _AFTER_FIELD.match(lines[row - 1], column)):
        return edits
    if after["repr"]:
        return [
            *around(field, f"{BUILTINS}.show((", "))", edits),
            ((row, after.end() - 1), (row, after.end()), "s"),
        ]
    return around(field, f"{BUILTINS}.formattable((", f"), {'%' in after[0] or ':{' in after[0]})", edits)


def _correct_generator(
    tokens: list[TokenInfo], words: list[str], marks: list[int], openings: dict[int, int]
) -> Iterator[Edit]:
    """If the brackets hold a generator expression, turn each of its parts into a function, where it stands.

    `(e for x in xs if c)` becomes `(generate(lambda x: (e), (xs), lambda _: [(x,) for x in [_] if c]))`.
    """
    opening, closing = marks[0], marks[-1]
    keywords = [words[index] for index in marks]
    if (keywords[0], keywords[-1]) != ("(", ")") or "for" not in keywords or {"async", ","} & {*keywords}:
        return
    if _is_read_whole(words, opening):
        return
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
    yield replace([tokens[opening]], f"({BUILTINS}.generate(lambda {names[-1]}: (")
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


def _is_read_whole(words: list[str], opening: int) -> bool:
    callee = words[opening - 1]
    return callee in ("Counter", "*") or (
        callee == "join" if words[opening - 2] == "." else callee in _READ_WHOLE
    )


def _deferred(words: list[str], index: int, end: int, openings: dict[int, int]) -> list[str]:
    """The words of a `lambda` that starts at `index`, or of a bare generator expression that ends there."""
    if words[index] == "lambda" and words[index - 2] != "key":
        return words[index:end]
    if words[index] == ")" and index in openings and not words[openings[index] - 1].isidentifier():
        inside = words[openings[index] : index]
        return inside if "for" in inside else []
    return []
