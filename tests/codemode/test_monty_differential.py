"""On Monty a program gets CPython's data and takes its branches, or ends in an error."""

import json
import re
import sys

import pytest
import trio

from tests.codemode.programs import corpus
from trio_tools.codemode import CodeMode

pytestmark = [
    pytest.mark.skipif(sys.version_info < (3, 11), reason="Monty needs Python 3.11"),
    pytest.mark.skipif(sys.platform == "win32", reason="the reference forks"),
]

# Left to itself, Monty ends each of these well, with another value.
CORRECTED = [
    "from itertools import zip_longest as zip\nlist(zip([1], [2, 3])), 'a\\40b\\7'",
    "n = 0\nbig = (x for x in range(5) if x > n)\nn = 2\nlist(big), list(big)",
    "def f():\n    g = (x * k for x in range(3))\n    k = 3\n    return g\nlist(f())",
    "any(print(x) or x for x in [0, 1, 2]), all(print(x) for x in 'ab')",
    "g = (\n  print(x, y)\n  for x, *_ in [[1, 2], [3]] if x if x in (1, 3)\n  for y in range(x)\n)\nnext(g)",
    "g = (x if x else -1 for x in await tools.echo([0, 1]))\nnext(g), list(g), list(g)",
    "seen = set()\nout = []\nfor x in (x for x in 'aab' if x not in seen): seen.add(x); out.append(x)\nout",
    "[[list(each), list(each)] for each in (zip('a'), enumerate('a', 1), reversed([1, 2]), reversed('a'))]",
    "rows = [1]\nfor i, x in enumerate(rows):\n    if x < 4: rows.append(x + 1)\nrows",
    "it = iter(range(4))\nfor pair in zip(it, 'ab'): break\nlist(it)",
    "rows = [1]\ntry: return rows\nfinally: rows.append(2)",
    "hasattr({}, 'items'), hasattr('', '__len__'), hasattr([], 'items'), getattr([], 'items', 0)",
    "from re import sub\nsub('(a)', r'\\1_', 'a')",
    "import json, re as regex\nunder = r'\\1_'\nf\"{regex.sub('(a)', under, 'a')}\"",
    "import re\nre.compile('(a)(?P<n>b)').sub(r'\\\\\\g<n>\\2\\g<1>0\\134\\101\\0\\n$1\\&', 'ab')",
    "import re\nre.findall(r'[$]\\$|\\w+$', '$$a\\n'), re.sub('$', '!', 'a\\n'), re.fullmatch('a$', 'a\\n')",
    "import re\nfound = re.finditer('a', 'aa')\nlen(list(found)), len(list(found))",
    "d = {'k': [0, 1, 2]}\nf'{any(print(x) or x for x in d[\"k\"])!r:>6} {{(x for x in y)}} {1:#x}\\''",
    "rf'''é\n\\{1:{next(1 // x\n  for x in [1, 0])}} {f'{all(print(x) for x in range(2))}'}'''",
    "def join(items): return list(items), list(items)\njoin(x for x in 'ab')",
    "import re\nre.compile('a').flags, re.compile('a', re.I).flags",
    "out = []\nout.extend(x for x in 'aa' if x not in out)\nout",
    "d = {0: {}}\nd[0].update((x, len(d[0])) for x in 'ab')\nd",
    "try: any(next(iter([])) for x in [1])\nexcept RuntimeError as error: print(error)",
    "try: await tools.fail('x')\nexcept Exception as e: print(type(e).__name__, e.__class__.__name__)",
    "try: await tools.fail('x')\nexcept OSError: print(1)\n"
    "except Exception as e: print(isinstance(e, OSError))",
    "try: raise TimeoutError('x')\nexcept ToolError: print(1)\nexcept OSError as e: print(repr(e))",
    "import decimal\ntype(decimal.InvalidOperation('a')).__name__",
    "hasattr(len, '__call__'), hasattr({}.keys(), '__iter__'), hasattr(str, 'lower'), hasattr(None, 'x')",
    "from datetime import date, datetime\n"
    "for text in ('20240102', '2024-01-02 03',\n"
    "  '2024-01-02T0304-0330', '2024-01-02T03:04:05.1234567Z', '17e8'):\n"
    "    for kind in (date, datetime):\n"
    "        try: print(repr(kind.fromisoformat(text)))\n        except ValueError as error: print(error)",
    "f\"{any(x for x in [1])=} { 'a' = } {1 + 1=:>4} {[1]=!s} \\N{EM DASH}\"",
    "from datetime import datetime as d\n"
    "d.strptime('2024131t1', '%Y%m%dT%H').isoformat(), d.fromisoformat('20240102T03405Z').isoformat()",
    "from dataclasses import dataclass\n@dataclass\nclass A:\n    x: int\n    y: int = 1\n"
    "@dataclass\nclass B(A):\n    z: int = 2\n    y: int = 3\nB(0), B(0, 1, 5)",
    "try:\n    for x in (next(iter(row)) for row in ['a', '']): print(x)\nexcept RuntimeError: print(0)",
    "next(m for x in [0, 1, None] if (m := x * 2)), [m for x in [3] if (m := x)]",
    "any(print(y) or y for x in [[0], [1, 2], [3]] for y in x), all(y for x in [[1], [0], 5] for y in x)",
    "import time\ng = (time.time() > x for x in [1])\nlist(g), list(g)",
]
# What the corrections must leave alone.
UNCHANGED = [
    "sum(y for x in range(3) if (y := x * 2)), y, [z := 1 for _ in 'a'], z",
    "import re\nre.sub(r'\\s*', '', 'a b'), re.sub(r'^\\s*', '>', ' a'), re.split('(?=b)', 'ab')",
    "for bad in (lambda: None.get(1), lambda: 1 < 'a', lambda: nowhere, lambda: 1 / 0):\n"
    "    try: bad()\n    except (KeyError, Exception) as error: print(type(error).__name__)",
    "try: import no_such_package\nexcept: print('missing')",
    "out = [1]\nout.extend(x + 1 for x in [1, 2])\nf'{out=} {sum(x for x in out)=}'",
    "try: raise TypeError('that is not supported')\nexcept TypeError: print('ours')",
    "zip = hasattr = 1\nzip + hasattr",
    "def f(x: int, *rest: 'Later') -> list[str]:\n    'Text.'\n    __n: int = x\n    return __n\nf(1)",
    "list(iter(max('ab', key=lambda c: c == x) for x in 'ab')), next(sum(y for y in x) for x in [[1]])",
    "class A:\n    def format(self, x): return x\n    def update(self, x): return len(list(x))\n"
    "A().format(None), A().update(x for x in 'ab'), '{}'.format('{}').format(1), eval('1 + 1')",
    "try: {}[1]\nexcept KeyError: print('missing')",
    "def depth(n): return any(depth(n - 1) for _ in range(min(n, 1)))\ndepth(100)",
    "import time\nany(time.time() > x for x in [1]), next((x for x in [1] if time.time()), None)",
    "try: print(max(x for x in [(1, None), (2, 0), (1, 5)]))\nexcept TypeError: pass",
    "default = 'a'\nisinstance(default, str), str(), str(b'a', 'ascii')",
    "'%(a)s' % {'a': [1]}, '%s' % {'a': 1}",
    "g = lambda: g()\ntry: g()\nexcept RecursionError as error: print(type(error).__name__)",
    "a = 1\n'{a}'.format(**locals()), locals().get('b'), 'a' not in locals()",
    "import collections, dataclasses\n@dataclasses.dataclass\nclass A:\n    x: int\n"
    "class B:\n    def __init__(self, x): pass\ndef f(x): pass\n"
    "for make in (A, B, f, collections.namedtuple('P', 'x')):\n"
    "    try: make(**{'x': 1, 'y': 2})\n    except TypeError: print('skipped')",
    "try: assert 0, 'EUR is not supported'\nexcept Exception as error: print(error)",
    "import re\nre.findall('(?m)^.*$', 'a\\n\\nb'), re.findall('^.*\\n?', 'a\\nb', re.M)",
    "import re\nre.findall('^(?:a|b)*', 'abc'), re.findall(r'^[|(]*\\|?', '|(c')",
]
# The last line of each is at fault.
REFUSED = {
    "x = 1\nany((hit := v) > 1 for v in range(9)), hit": "`:=`",
    "import re\nre.sub('(a)', r'\\2', 'b')": "invalid group reference 2",
    "import re\nre.sub('(a)', r'\\g<x>', 'a')": "unknown group name 'x'",
    "import re\nre.sub('a', r'\\q', 'a')": "bad escape",
    "import re\nre.findall('a*', 'baac')": "can match nothing",
    "import re\nre.split('(?<=[.!]) *', 'a. b')": "can match nothing",
    "import re\nre.sub(r'^\\s*', '>', 'a\\n\\nb', flags=re.M)": "can match nothing",
    "import re\nre.sub('(?m)^ *| *$', '-', 'a ')": "can match nothing",
    "import re\nre.sub('^ *| *$', '-', 'a ')": "can match nothing",
    "import re\nre.findall(r'\\w', 'é', re.ASCII)": "re.ASCII",
    "class A:\n    __bool__ = lambda self: False": "__bool__",
    "import re\nre.search(b'a', b'a')": "decode the text",
    "import re\nre.subn": "module 're' has no attribute",
    "getattr({}, 'get', None)": "no attribute 'get'",
    "any(x for x in [0], 1)": "SyntaxError",
    "import os\nlist(os.walk('.'))": "no files",
    "import pathlib\nlist(pathlib.Path().rglob('*'))": "no files",
    "import os\nos.path.exists('a')": "no files",
}


def on_monty(programs):
    return trio.run(corpus.run_in_code_mode, programs, CodeMode(engine="monty"))


def test_corrected_programs_give_cpythons_value():
    programs = {source: f"{source}\n" for source in CORRECTED + UNCHANGED}
    expected = corpus.run_on_cpython(programs)
    for source, result in on_monty(programs).items():
        assert not expected[source]["error"], source
        corpus.assert_same(result, expected[source])


def test_the_rest_are_refused_with_the_line():
    for source, result in on_monty({source: source for source in REFUSED}).items():
        assert REFUSED[source] in result.text and "_trio_tools" not in result.text, result.text
        assert result.error.line == source.count("\n") + 1, result.text


def test_what_monty_only_words_differently_runs():
    programs = {
        "try: {}[1]\nexcept KeyError as e: print(e)": "1",
        "class A: pass\nprint(A(), A)": "A object at 0x",
        "class A:\n    def f(self): return self.__n\n    __n = 5\nprint(A().f())": "5",
        "x = 1\nprint(eval('[*(x for x in [2])]'), 'x' in locals())": "[2] True",
    }
    for source, result in on_monty({source: source for source in programs}).items():
        assert result.ok and programs[source] in result.output, result.text


def test_an_unknown_escape_keeps_its_backslash_and_the_host_is_not_warned():
    source = r"""'\d\\d\n', r'\d\\\'', f'\w{1}\{2}', b'\d', '\N{EM DASH}\x41\101'"""
    assert on_monty({"": source})[""].value == ["\\d\\d\n", r"\d\\\'", r"\w1\2", rb"\d", "\u2014AA"]


def test_a_program_cannot_take_a_gap_in_monty_for_its_own_error():
    gaps = ["max({1: 2}, key={}.get)", "callable(1)", "import textwrap", "import re; re.sub('a', str, 'a')"]
    gaps += ["b'a'.decode('latin-1')", "float('\uff11.5')", "import datetime; datetime.timedelta(hours=1.5)"]
    gaps += ["import pathlib; pathlib.Path('a').relative_to('')", "import re; re.compile('a').search('a', 1)"]
    gaps += ["(f := lambda n: n and list(map(f, [n - 1])))(100)"]
    gaps += ["map(str.strip, 'a')", "import json; json.loads('{}', object_hook=dict)"]
    programs = {gap: f"try:\n    {gap}\nexcept Exception:\n    pass" for gap in gaps}
    programs["bare"] = "try:\n    {}.get\nexcept:\n    pass"
    for result in on_monty(programs).values():
        assert result.error and result.error.kind == "uncaught_exception", result.text


DIFFERENT = {
    "language: comprehensions",  # the order of a set
    "language: finalizers run on the last reference",
    "module_level: a docstring",  # `__doc__` is None
    "module_level: future annotations",  # a class is shown without its module
}


@pytest.mark.slow
def test_the_whole_corpus():
    programs = corpus.load()
    expected, results = corpus.run_on_cpython(programs), on_monty(programs)
    assert sum(result.ok for result in results.values()) > 60
    for name, result in results.items():
        calls_tools = name.startswith(("tool_calls: ", "asyncio: run ", "asyncio: raises "))
        must_run = calls_tools and not any(each in programs[name] for each in ("return_exceptions", "Event"))
        if must_run or (result.ok and name not in DIFFERENT):
            corpus.assert_same(result, expected[name])


# These show an error's message, or the full name of a class.
WORDED_DIFFERENTLY = {
    "around_calls: dirty totals",
    "around_calls: local dataclass printed",
    "programs: dataclass in main",
    "programs: json lines (3.13+)",
    "programs: loads by name",
    "programs: missing id",
}


@pytest.mark.slow
def test_everyday_programs():
    programs = corpus.load(corpus.FOLDER / "everyday")
    expected, results = corpus.run_on_cpython(programs), on_monty(programs)
    refused = [name for name, result in results.items() if not result.ok]
    assert len(refused) <= 10, refused
    for name, result in results.items():
        assert not expected[name]["error"], name
        if name in refused:
            assert result.error.line, result.text
        elif name not in WORDED_DIFFERENTLY:
            on_monty_terms = json.dumps(expected[name]).replace("ToolError(", "OSError(")
            corpus.assert_same(result, json.loads(on_monty_terms))


def test_common_mistakes_raise_what_cpython_raises():
    """The file has one mistake on each line."""
    program = (
        "import base64, collections, datetime, decimal, functools, json, math, random, re\n"
        "import statistics, tomllib\n"
        "from datetime import date, datetime as dt\ndef f(a, b=1): pass\nclass A: pass\n"
    )
    for mistake in (corpus.FOLDER / "everyday" / "mistakes").read_text(encoding="utf-8").splitlines():
        program += f"try: {mistake}\nexcept Exception as error: print(type(error).__name__)\n"
    expected = corpus.run_on_cpython({"": program})[""]
    expected["output"] = re.sub(r"program.py.*SyntaxWarning.*\n.*\n", "", expected["output"])
    assert expected["output"].count("\n") > 200
    corpus.assert_same(on_monty({"": program})[""], expected)
