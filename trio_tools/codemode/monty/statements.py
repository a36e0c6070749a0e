"""Splitting a program into statements, and editing it without moving any of its lines.

This works on tokens. `ast.parse` would hold the GIL for all of a model's source, and print its warnings.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, field
from tokenize import TokenInfo

OPENING = ("(", "[", "{")
CLOSING = (")", "]", "}")

_COMPOUND = re.compile("if|elif|else|for|while|try|except|finally|with|def|class|async")
_F_STRING = re.compile(r"(?i)(?:fr?|rf)('''|\"\"\"|'|\")")
_IGNORED = (tokenize.COMMENT, tokenize.NL, tokenize.ENDMARKER)

Edit = tuple[tuple[int, int], tuple[int, int], str]
"""Where the old text starts and ends, and the new text."""


@dataclass(eq=False)
class Statement:
    """A simple statement, or the header of a block."""

    parent: Statement | None
    tokens: list[TokenInfo] = field(default_factory=list)
    outer: list[TokenInfo] = field(default_factory=list)
    """The tokens outside any brackets."""
    body: list[Statement] = field(default_factory=list)

    @property
    def words(self) -> list[str]:
        return [token.string for token in self.tokens]

    @property
    def function_name(self) -> str | None:
        match [token.string for token in self.tokens[:3]]:
            case ["def", name, _] | ["async", "def", name]:
                return name
        return None

    @property
    def defined_name(self) -> str | None:
        """That of its function or class."""
        match [token.string for token in self.tokens[:2]]:
            case ["class", name]:
                return name
        return self.function_name

    @property
    def headers(self) -> Iterator[Statement]:
        """Those of the blocks that hold it."""
        header = self.parent
        while header:
            yield header
            header = header.parent


def lines_of(source: str) -> list[str]:
    """As `tokenize` takes them. Monty accepts a NUL in a string, and it does not."""
    return io.StringIO(source.replace("\0", " ")).readlines()


def split(lines: list[str]) -> list[Statement]:
    statements: list[Statement] = []
    blocks: list[Statement | None] = [None]
    current: Statement | None = None
    inline_header: Statement | None = None
    for token, depth in _tokens(iter(lines)):
        if token.type == tokenize.INDENT:
            blocks.append(statements[-1] if statements else None)
        elif token.type == tokenize.DEDENT:
            blocks.pop()
        elif token.type == tokenize.NEWLINE:
            current = inline_header = None
        elif token.string == ";" and not depth:
            current = None
        else:
            if current is None:
                statements.append(current := Statement(inline_header or blocks[-1]))
                if current.parent:
                    current.parent.body.append(current)
            current.tokens.append(token)
            current.outer += [] if depth else [token]
            if token.string == ":" and not depth and _COMPOUND.fullmatch(current.tokens[0].string):
                current, inline_header = None, current
    return statements


def _tokens(lines: Iterator[str]) -> Iterator[tuple[TokenInfo, int]]:
    """Each token and how many brackets hold it, up to any error, which is for Monty to report."""
    depth = in_strings = 0
    # Python 3.13.0 turns some errors after a dedent into SystemError.
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError, SystemError):
        for token in tokenize.generate_tokens(lambda: next(lines, "")):
            kind = tokenize.tok_name[token.type]
            in_strings -= kind.endswith("STRING_END")
            if not in_strings and token.type not in _IGNORED:
                depth -= token.string in CLOSING
                if depth < 0:
                    return
                yield token, depth
                depth += token.string in OPENING
            in_strings += kind.endswith("STRING_START")


def fields(token: TokenInfo, lines: list[str]) -> Iterator[list[TokenInfo]]:
    """If `token` starts an f-string, the tokens of each expression in it.

    They are read from the source's `lines`, since before Python 3.12 an f-string is one token.
    """
    if not (opening := _F_STRING.match(token.string)):
        return
    special = re.compile(rf"\{{\{{|\\N\{{|\\[^{{]|\{{|{opening[1]}")
    row, column = token.start[0], token.start[1] + opening.end()
    while row <= len(lines):
        if not (found := special.search(lines[row - 1], column)):
            row, column = row + 1, 0
        elif found[0] == opening[1]:
            return
        elif found[0] == "{" and (field := list(_field(lines, row, found.start()))):
            yield field
            row, column = field[-1].end
        else:
            column = found.end()


def _field(lines: list[str], row: int, column: int) -> Iterator[TokenInfo]:
    """The tokens after the brace at that place, up to its conversion, format or end."""

    def in_source(place: tuple[int, int]) -> tuple[int, int]:
        return row + place[0] - 1, place[1] + (column if place[0] == 1 else 0)

    rest = itertools.chain([lines[row - 1][column:]], map(lines.__getitem__, range(row, len(lines))))
    for token, depth in itertools.islice(_tokens(rest), 1, None):
        if not depth or (depth == 1 and token.string in (":", ":=", "!")):
            return
        yield token._replace(start=in_source(token.start), end=in_source(token.end))


def replace(tokens: list[TokenInfo], text: str) -> Edit:
    """`text` must end inside brackets if `tokens` span several lines."""
    start, end = tokens[0].start, tokens[-1].end
    return start, end, text + "\n" * (end[0] - start[0])


def around(tokens: list[TokenInfo], before: str, after: str, inner: list[Edit]) -> list[Edit]:
    return [(tokens[0].start, tokens[0].start, before), *inner, (tokens[-1].end, tokens[-1].end, after)]


def apply(edits: list[Edit], source: str) -> str:
    line_starts = [0, 0, *itertools.accumulate(len(line) + 1 for line in source.split("\n"))]
    pieces, done = [], 0
    for start, end, text in sorted(edits, key=lambda edit: edit[:2]):
        pieces += [source[done : line_starts[start[0]] + start[1]], text]
        done = line_starts[end[0]] + end[1]
    return "".join([*pieces, source[done:]])
