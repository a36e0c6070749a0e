"""A program means in code mode what it means on plain CPython."""

import sys

import pytest
import trio

from tests.codemode.programs import corpus
from trio_tools.codemode import CodeMode

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the default engine needs Linux")

PROGRAMS = corpus.load()


@pytest.fixture(scope="module")
def on_cpython():
    return corpus.run_on_cpython(PROGRAMS)


@pytest.fixture(scope="module")
def in_code_mode():
    return trio.run(corpus.run_in_code_mode, PROGRAMS, CodeMode())


def test_the_programs_are_many_and_each_shows_something(on_cpython):
    assert len(set(PROGRAMS.values())) >= 150
    for name, outcome in on_cpython.items():
        assert bool(outcome["error"]) == (": raises" in name), (name, outcome)
        assert outcome["output"] or outcome["value"] is not None or outcome["error"], name


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_as_cpython(name, on_cpython, in_code_mode):
    corpus.assert_same(in_code_mode[name], on_cpython[name])
