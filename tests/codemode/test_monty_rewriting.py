"""Monty is given other text than the program's, and each place in it leads back to its line."""

import ast
from contextlib import suppress

import pytest

from tests.codemode.programs import corpus
from trio_tools.codemode.engine import Program

rewriting = pytest.importorskip("trio_tools.codemode.monty.rewriting")
corrections = pytest.importorskip("trio_tools.codemode.monty.corrections")


@pytest.mark.parametrize("stride", [10, pytest.param(1, marks=pytest.mark.slow)])
def test_each_call_of_a_real_program_is_traced_to_its_line(stride):
    checked = 0
    programs = corpus.load() | corpus.load(corpus.FOLDER / "everyday")
    for name, source in list(programs.items())[::stride]:
        with suppress(corrections.Unsupported):
            rewritten = rewriting.Rewritten(Program(source, ["echo"], ["search_tools"], print))
            found = {rewritten.line_at(node.lineno, node.col_offset) for node in prints(rewritten.source)}
            assert found == {node.lineno for node in prints(source)}, name
            checked += len(found)
    assert checked > 100 / stride


def prints(source):
    return [node for node in ast.walk(ast.parse(source)) if getattr(node, "id", None) == "print"]
