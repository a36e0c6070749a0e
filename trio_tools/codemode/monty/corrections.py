"""Edits for the places where Monty would give another value than CPython, with no error."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from tokenize import TokenInfo

from .statements import CLOSING, OPENING, Edit, Statement, around, fields, replace

BUILTINS, RE = "_trio_tools_builtins", "_trio_tools_re"

# These read all of a generator expression at once, so Monty's list will do, and is faster.
_READ_WHOLE = {"sum", "min", "max", "sorted", "list", "tuple", "set", "frozenset", "dict"}
_CATCH_GAPS = {"BaseException", "Exception", "AttributeError", "NameError", "TypeError", "RuntimeError"}
_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_NEVER_CALLED = {
    f"__{name}__"
    for name in [
        *("bool", "len", "ne", "format", "getattr", "getattribute", "setattr", "get", "set", "set_name"),
        *(f"i{operator}" for operator in _OPERATORS.split()),
    ]
}


class Unsupported(Exception):
    """The program cannot be made to mean what it does on CPython."""

    def __init__(self, token: TokenInfo, reason: str) -> None:
        super().__init__(reason)
        self.line = token.start[0]


def correct(statement: Statement, lines: list[str]) -> Iterator[Edit]:
    tokens = statement.tokens
    if statement.function_name in _NEVER_CALLED and statement.parent and statement.parent.words[0] == "class":
        raise Unsupported(tokens[0], f"{statement.function_name} is not supported; use a plain method")
    match statement.words:
        case ["from", "re", "import", *_]:
            yield replace(tokens[1:2], RE)
        case ["except", ":"]:
            yield replace(tokens[:1], f"except {BUILTINS}.catchable(BaseException)")
        case ["except", *words, ":"] if words[0] != "*" and _CATCH_GAPS.intersection(words):
            classes = tokens[1 : -3 if "as" in words else -1]
            yield from around(classes, f" {BUILTINS}.catchable((", "))", []) if classes else ()
    # Before Python 3.12, an f-string that reuses its quotes gives some of its tokens twice.
    yield from dict.fromkeys(_correct_generators(tokens, lines))


def _correct_generators(tokens: list[TokenInfo], lines: list[str]) -> Iterator[Edit]:
    # For each open bracket: its position, and those of the keywords and commas directly inside it.
    groups: list[list[int]] = [[]]
    for index, token in enumerate(tokens):
        if token.string in OPENING:
            groups.append([index])
        elif token.string in CLOSING and groups[-1]:
            yield from _make_lazy(tokens, [*groups.pop(), index])
        elif token.string in ("for", "in", "if", "async", ",") and groups[-1]:
            in_target = tokens[groups[-1][-1]].string == "for"
            groups[-1] += [] if token.string == "," and in_target else [index]
        for field in fields(token, lines):
            edits = list(_correct_generators(field, lines))
            if edits and field[-1].string == "=":  # it would print our edits
                raise Unsupported(field[0], "`=` is not supported after a generator expression")
            yield from edits


def _make_lazy(tokens: list[TokenInfo], marks: list[int]) -> Iterator[Edit]:
    """If the brackets hold a generator expression, turn each of its parts into a function, where it stands.

    `(e for x in xs if c)` becomes `(generate(lambda x: (e), (xs), lambda _: [(x,) for x in [_] if c]))`.
    """
    opening, closing = marks[0], marks[-1]
    keywords = [tokens[index].string for index in marks]
    if (keywords[0], keywords[-1]) != ("(", ")") or "for" not in keywords or {"async", ","} & {*keywords}:
        return
    receiver, dot, callee = ["", "", "", *(each.string for each in tokens[max(0, opening - 3) : opening])][
        -3:
    ]
    if callee in ("Counter", "*") or (callee == "join" if dot == "." else callee in _READ_WHOLE):
        return
    # Each clause is `for`, `in`, and the `if`, `for` or bracket that ends its iterable.
    clauses = []
    for place, keyword in enumerate(keywords):
        if keyword == "for":
            if keywords[place + 1] != "in":
                return  # Monty reports the error
            end = next(index for index in marks[place + 2 :] if tokens[index].string != "in")
            clauses.append((marks[place], marks[place + 1], end))
    for token in (*tokens[opening : clauses[0][1]], *tokens[clauses[0][2] : closing]):
        if token.string in (":=", "await"):
            raise Unsupported(
                token, f"`{token.string}` is not supported in this generator expression; use a loop"
            )
        # Monty reads all the items before it adds the first.
        if callee in ("extend", "update") and token.string == receiver and receiver.isidentifier():
            raise Unsupported(token, f"{receiver}.{callee}() cannot read {receiver} as it goes; use a loop")

    targets = [[token.string for token in tokens[start + 1 : middle]] for start, middle, _ in clauses]
    bound = [dict.fromkeys(filter(str.isidentifier, words)) for words in itertools.accumulate(targets)]
    names = ["", *("".join(f"{name}, " for name in each) for each in bound)]
    yield replace([tokens[opening]], f"({BUILTINS}.generate(lambda {names[-1]}: (")
    pending = ")"
    for number, (start, middle, end) in enumerate(clauses):
        iterable = f"lambda {names[number]}: (" if number else "("
        yield replace(tokens[start : middle + 1], f"{pending}, {iterable}")
        target = " ".join(targets[number])
        bind = f"), lambda _item_, {names[number]}: [({names[number + 1]}) for {target} in [_item_]"
        if tokens[end].string == "if":
            yield replace([tokens[end]], f"{bind} if")
        pending = "]" if tokens[end].string == "if" else f"{bind}]"
    yield replace([tokens[closing]], f"{pending}))")
