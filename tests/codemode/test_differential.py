"""A program means in code mode what it means on plain CPython."""

import functools
import sys

import pytest
import trio

from tests.codemode.programs import corpus
from tests.codemode.test_packages import NATIVE, PACKAGES
from tests.codemode.test_packages import pytestmark as needs_packages
from trio_tools.codemode import CodeMode

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the default engine needs Linux")

PROGRAMS = {
    "plain": corpus.load(),
    "analysis": corpus.load(corpus.FOLDER / "analysis"),
    "native": corpus.load(corpus.FOLDER / "analysis" / "native"),
}
SLOW = [*needs_packages, pytest.mark.slow]
MARKS = {"plain": [], "analysis": SLOW, "native": SLOW}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Gives the outcomes of one kind of programs: on CPython, and in code mode."""

    @functools.cache
    def both(kind):
        if kind == "plain":
            expected, code_mode = corpus.run_on_cpython(PROGRAMS[kind]), CodeMode()
        else:
            preload = [*PACKAGES, "matplotlib.pyplot", "scipy.stats"]
            expected = corpus.run_on_cpython(PROGRAMS[kind], tmp_path_factory.mktemp("cpython"), preload)
            code_mode = CodeMode(packages=PACKAGES if kind == "analysis" else [*NATIVE, "openpyxl"])
        return expected, trio.run(corpus.run_in_code_mode, PROGRAMS[kind], code_mode)

    return both


@pytest.mark.parametrize(
    ("kind", "at_least"),
    [("plain", 150), pytest.param("analysis", 40, marks=SLOW), pytest.param("native", 30, marks=SLOW)],
)
def test_the_programs_are_many_and_each_shows_something(run, kind, at_least):
    assert len(set(PROGRAMS[kind].values())) >= at_least
    for name, outcome in run(kind)[0].items():
        assert bool(outcome["error"]) == (": raises" in name), (name, outcome)
        assert outcome["output"] or outcome["value"] is not None or outcome["error"], name


@pytest.mark.parametrize(
    ("kind", "name"),
    [pytest.param(kind, name, marks=MARKS[kind]) for kind in PROGRAMS for name in PROGRAMS[kind]],
)
def test_same_as_cpython(run, kind, name):
    on_cpython, in_code_mode = run(kind)
    corpus.assert_same(in_code_mode[name], on_cpython[name])
