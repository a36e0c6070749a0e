"""Wiring a program to the prelude, without moving any of its lines."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from tokenize import TokenInfo

from ..engine import Program, Remark
from .statements import CLOSING, OPENING, Statement, split

BRIDGE = "_trio_tools"

_FINISH = f"await {BRIDGE}.finish(("
_EXPRESSION_KEYWORDS = {"await", "not", "lambda", "None", "True", "False"}
_ASSIGNMENT = re.compile(r"(?:[-+*/%@&|^]|//|\*\*|<<|>>)?=|:")
_MAIN_GUARD = re.compile(r"if __name__ == ")
_IMPORT = re.compile(
    r"from tools\b(?P<within>[\w .]*?) import (?P<names>.*)|import (?P<modules>.*\btools\b.*)"
)

_Position = tuple[int, int]
_Edit = tuple[_Position, _Position, str]


@dataclass(frozen=True)
class Rewritten:
    source: str
    assigned: str | None
    warnings: list[Remark]


def rewrite(program: Program) -> Rewritten:
    """Pass the program's value through `finish`, tell calls their lines, and make `tools` importable."""
    statements = split(program.source)
    callees = {*program.functions, *(f"tools.{path}" for path in (*program.tools, *program.functions))}
    last, assigned = _last_statement(statements)
    edits: list[_Edit] = []
    for statement in statements:
        inner = [*_mark_calls(statement, callees), *_mend_substitutions(statement)]
        if replacement := _replace_import(statement, program.tools):
            edits.append(replacement)
        elif statement is last:
            edits += _around(statement.tokens, f"return {_FINISH}", "))", inner)
        else:
            edits += _finish_return(statement, inner)
    source = f"{_apply(edits, program.source)}\n\n{_FINISH}None))"
    return Rewritten(source, assigned, list(_uncalled(statements)))


def _last_statement(statements: list[Statement]) -> tuple[Statement | None, str | None]:
    """The closing expression, or what the closing assignment assigns to."""
    if not statements:
        return None, None
    last = statements[-1]
    if last.parent and (last.parent.parent or not _MAIN_GUARD.match(" ".join(last.parent.words))):
        return None, None
    first = last.tokens[0].string
    if keyword.iskeyword(first) and first not in _EXPRESSION_KEYWORDS:
        return None, None
    for token in itertools.takewhile(lambda token: token.string != "lambda", last.outer):
        if _ASSIGNMENT.fullmatch(token.string):
            return None, "".join(last.words[: last.tokens.index(token)])[:200]
    return last, None


def _finish_return(statement: Statement, inner: list[_Edit]) -> list[_Edit]:
    words = statement.words
    if "return" not in words or statement.in_function:
        return inner
    start = words.index("return")
    if value := statement.tokens[start + 1 :]:
        return _around(value, f" {_FINISH}", "))", inner)
    return _around(statement.tokens[start:], "", f" {_FINISH}None))", inner)


def _mark_calls(statement: Statement, callees: Collection[str]) -> list[_Edit]:
    edits: list[_Edit] = []
    tokens, words = statement.tokens, ["", *statement.words, "", ""]
    for start, token in enumerate(tokens):
        if token.string.isidentifier() and words[start] not in (".", "def", "class", "case"):
            end = start + 1
            while words[end + 1] == ".":
                end += 2
            # Only a tool's whole name: `tools` may be the program's own list, whose methods are not values.
            if words[end + 1] == "(" and "".join(words[start + 1 : end + 1]) in callees:
                edits += _around(tokens[start:end], f"{BRIDGE}.at({token.start[0]}, ", ")", [])
    return edits


def _mend_substitutions(statement: Statement) -> Iterator[_Edit]:
    """Pass the `x` of each `x.sub(` through `mended`."""
    words = statement.words
    starts = [0]  # where the latest operand starts, within each open bracket
    for index, (before, word) in enumerate(itertools.pairwise(["", *words])):
        follows_operand = before in CLOSING or (before.isidentifier() and not keyword.iskeyword(before))
        if word in CLOSING:
            starts.pop()
        elif "." not in (before, word) and not (word in OPENING and follows_operand):
            starts[-1] = index
        if word in OPENING:
            starts.append(index + 1)
        elif follows_operand and words[index : index + 3] == [".", "sub", "("]:
            yield from _around(statement.tokens[starts[-1] : index], f"({BRIDGE}.mended(", "))", [])


def _replace_import(statement: Statement, paths: Collection[str]) -> _Edit | None:
    match = _IMPORT.fullmatch(" ".join(word for word in statement.words if word not in "()"))
    if not match:
        return None
    if match["modules"]:
        bindings = [_import_module(*_split_alias(item)) for item in match["modules"].split(",")]
    else:
        within = match["within"].replace(" ", "")
        items = _children(within, paths) if match["names"] == "*" else match["names"].split(",")
        names = [_split_alias(item) for item in items if item.strip()]
        bindings = [f"{alias or name} = {BRIDGE}_root{within}.{name}" for name, alias in names]
    start, end = statement.tokens[0].start, statement.tokens[-1].end
    return start, end, "; ".join([*bindings, "(" + "\n" * (end[0] - start[0]) + ")"])


def _import_module(name: str, alias: str) -> str:
    if name.partition(".")[0] != "tools":
        return f"import {name} as {alias}" if alias else f"import {name}"
    return f"{alias} = {BRIDGE}_root{name.removeprefix('tools')}" if alias else f"tools = {BRIDGE}_root"


def _split_alias(item: str) -> tuple[str, str]:
    name, _, alias = item.partition(" as ")
    return name.replace(" ", ""), alias.strip()


def _children(within: str, paths: Collection[str]) -> list[str]:
    prefix = f"{within}.".removeprefix(".")
    return sorted({path.removeprefix(prefix).partition(".")[0] for path in paths if path.startswith(prefix)})


def _uncalled(statements: list[Statement]) -> Iterator[Remark]:
    top_level = [statement for statement in statements if not statement.parent]
    defined = {statement.function_name: statement for statement in top_level}
    for name, statement in defined.items():
        if name and (name == "main" or statement is top_level[-1]):
            mentions = sum(other.words.count(name) for other in statements)
            if mentions == 1:
                line = statement.tokens[0].start[0]
                yield Remark(line, f"{name}() was defined but never called, so it did not run.")


def _around(tokens: list[TokenInfo], before: str, after: str, inner: list[_Edit]) -> list[_Edit]:
    return [(tokens[0].start, tokens[0].start, before), *inner, (tokens[-1].end, tokens[-1].end, after)]


def _apply(edits: list[_Edit], source: str) -> str:
    line_starts = [0, 0, *itertools.accumulate(len(line) + 1 for line in source.split("\n"))]
    pieces, done = [], 0
    for start, end, text in sorted(edits, key=lambda edit: edit[0]):
        pieces += [source[done : line_starts[start[0]] + start[1]], text]
        done = line_starts[end[0]] + end[1]
    return "".join([*pieces, source[done:]])
