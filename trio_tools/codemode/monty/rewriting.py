"""Wiring a program to the support code that Monty runs beside it."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ..engine import Program, Remark
from .corrections import RE, Source, correct
from .statements import Edit, Statement, apply, around, lines_of, split

BRIDGE = "_trio_tools"

_FINISH = f"await {BRIDGE}.finish(("
_HOLD = f"await {BRIDGE}.hold(("  # a `finally` may yet change the value that a `return` has named
FINISH_HELD = f"await {BRIDGE}.finish({BRIDGE}.held.pop())"
_EXPRESSION_KEYWORDS = {"await", "not", "lambda", "None", "True", "False"}
_ASSIGNMENT = re.compile(r"(?:[-+*/%@&|^]|//|\*\*|<<|>>)?=|:")
_MAIN_GUARD = re.compile(r"if __name__ == ")
_IMPORT = re.compile(
    r"from tools\b(?P<within>[\w .]*?) import (?P<names>.*)|import (?P<modules>.*\b(?:tools|re)\b.*)"
)


@dataclass(frozen=True)
class Rewritten:
    source: str
    assigned: str | None
    warnings: list[Remark]


def rewrite(program: Program) -> Rewritten:
    """Pass the program's value through `finish`, tell calls their lines, and make `tools` importable.

    Raises `Unsupported`.
    """
    statements = split(lines := lines_of(program.source))
    callees = {*program.functions, *(f"tools.{path}" for path in (*program.tools, *program.functions))}
    last, assigned = _last_statement(statements)
    can_catch = any("except" in each.words or each.function_name == "__exit__" for each in statements)
    whole = Source(lines, {statement.defined_name for statement in statements}, can_catch)
    edits: list[Edit] = []
    for statement in statements:
        inner = [*_mark_calls(statement, callees), *correct(statement, whole)]
        if replacement := _replace_import(statement, program.tools):
            edits.append(replacement)
        elif statement is last:
            edits += around(statement.tokens, f"return {_FINISH}", "))", inner)
        else:
            edits += _hold_return(statement, inner)
    source = f"{apply(edits, program.source)}\n\n{_FINISH}None))"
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


def _hold_return(statement: Statement, inner: list[Edit]) -> list[Edit]:
    words = statement.words
    if "return" not in words or any(header.function_name for header in statement.headers):
        return inner
    start = words.index("return")
    if value := statement.tokens[start + 1 :]:
        return around(value, f" {_HOLD}", "))", inner)
    return around(statement.tokens[start:], "", f" {_HOLD}None))", inner)


def _mark_calls(statement: Statement, callees: Collection[str]) -> list[Edit]:
    edits: list[Edit] = []
    tokens, words = statement.tokens, ["", *statement.words, "", ""]
    for start, token in enumerate(tokens):
        if token.string.isidentifier() and words[start] not in (".", "def", "class", "case"):
            end = start + 1
            while words[end + 1] == ".":
                end += 2
            # Only a tool's whole name: `tools` may be the program's own list, whose methods are not values.
            if words[end + 1] == "(" and "".join(words[start + 1 : end + 1]) in callees:
                edits += around(tokens[start:end], f"{BRIDGE}.at({token.start[0]}, ", ")", [])
    return edits


def _replace_import(statement: Statement, paths: Collection[str]) -> Edit | None:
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
    if name == "re":
        return f"import {RE} as {alias or name}"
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
