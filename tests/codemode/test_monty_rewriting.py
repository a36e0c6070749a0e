"""Editing a program for Monty moves no line, and never fails: bad source is for Monty to report."""

import ast
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.codemode.programs import corpus
from trio_tools.codemode.engine import Program

rewriting = pytest.importorskip("trio_tools.codemode.monty.rewriting")
corrections = pytest.importorskip("trio_tools.codemode.monty.corrections")

WORDS = (
    "tools . ( ) [ ] { } : ; , = * # \\ ' ''' f'{ if def return from import as lambda main __name__ == é 1"
)
PIECES = [*WORDS.split(), " ", " ", "\n", "\n", "\n  ", "\t", "\f", "\0", "from tools import ", "tools.a("]
PIECES += ["tools.b.sub(", "(x for x in ", " for ", " in ", " if ", "except ", "Exception", "import re"]
PIECES += [
    ".format(",
    ".extend(",
    "type(",
    ".__name__",
    ".__class__",
    "isinstance(",
    "OSError",
    "eval(",
    "!r",
]


def rewritten(source):
    return rewriting.rewrite(Program(source, ["a", "b.sub"], ["search_tools"], print)).source


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_keeps_its_lines(source):
    with suppress(corrections.Unsupported):
        assert rewritten(source).count("\n") == source.count("\n") + 2


def test_real_programs_stay_valid_with_each_name_on_its_line():
    def names(source):
        nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
        return {(node.id, node.lineno) for node in nodes if isinstance(node.ctx, ast.Load)}

    for name, source in corpus.load().items():
        with suppress(corrections.Unsupported):
            assert names(source) <= names(rewritten(source)), name
