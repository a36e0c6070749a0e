"""On Monty a program gives CPython's value, or an error."""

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

CLASSES = [r"\w+", r"\W", r"\S+$", r"\b.", r".\B", r"[\w-]+", r"[^\w\s]", r"[^\W\d]{2}", r"(?<=\w)\\w|(\s)"]
ODD_TEXTS = ["a\x1cb", "cafe\u0301 m² \u24b6-\u203f\\w", "é", "नमस्ते ½ \u2764\ufe0f\u200d\n", "a b\n"]
# Left to itself, Monty ends each of these well, with another value.
CORRECTED = [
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
    "try: await tools.fail('x')\n"
    "except Exception as e: print(type(e).__name__, e.__class__.__name__, f'{e!r:>20}')",
    "try: await tools.fail('x')\nexcept OSError: print(1)\n"
    "except Exception as e: print(isinstance(e, OSError))",
    "try: raise TimeoutError('x')\nexcept ToolError: print(1)\nexcept OSError as e: print(repr(e))",
    "import decimal\ntype(decimal.InvalidOperation('a')).__name__",
    "hasattr(len, '__call__'), hasattr({}.keys(), '__iter__'), hasattr(str, 'lower'), hasattr(None, 'x')",
    "for bad in (lambda: format([], '5'), lambda: '{} {:{}} {:5}'.format(None, 1, 2, None)):\n"
    "    try: bad()\n    except TypeError as error: print(error)",
    "from datetime import date, datetime\n"
    "for text in ('20240102', '2024-01-02 03',\n"
    "  '2024-01-02T0304-0330', '2024-01-02T03:04:05.1234567Z', '17e8'):\n"
    "    for kind in (date, datetime):\n"
    "        try: print(repr(kind.fromisoformat(text)))\n        except ValueError as error: print(error)",
    "f\"{any(x for x in [1])=} { 'a' = } {1 + 1=:>4} {[1]=!s} \\N{EM DASH}\"",
    "try: raise ToolError\nexcept ToolError as e: print([e], f'{e=}', '%s' % [e], list(map(str, [(e,)])))",
    "class C:\n    def __enter__(self): pass\n"
    "    def __exit__(self, *exc): return not print(exc[0].__name__)\n"
    "with C(): await tools.fail('x')",
    "from collections import Counter\nfor use in (\n"
    "    lambda: sum(print(x) or x for x in [1, None, 2]),\n"
    "    lambda: max(print(x) or x for x in [1, None, 2]),\n"
    "    lambda: dict(print(x) or x for x in ['ab', 'c', 'de']),\n"
    "    lambda: Counter(print(x) or x for x in [[], 2]),\n"
    "):\n    try: use()\n    except (TypeError, ValueError): print('failed')",
    "from dataclasses import dataclass\ndef f():\n    @dataclass(frozen=True)\n    class A:\n        x: int\n"
    "    @dataclass\n    class B:\n        def __repr__(self): return 'b'\n    print([A(1), B()])\nf()",
    "from datetime import datetime as d\n"
    "d.strptime('2024131t1', '%Y%m%dT%H').isoformat(), d.fromisoformat('20240102T03405Z').isoformat()",
    *(f"import re\n[re.findall({pattern!r}, text) for text in {ODD_TEXTS!r}]" for pattern in CLASSES),
]
# What the corrections must leave alone.
UNCHANGED = [
    "sum(y for x in range(3) if (y := x * 2)), y, [z := 1 for _ in 'a'], z",
    "import re\nre.sub(r'\\s*', '', 'a b'), re.sub(r'^\\s*', '>', ' a'), re.split('(?=b)', 'ab')",
    "for bad in (lambda: None.get(1), lambda: 1 < 'a', lambda: nowhere, lambda: 1 / 0):\n"
    "    try: bad()\n    except (KeyError, Exception) as error: print(type(error).__name__)",
    "try: import no_such_package\nexcept: print('missing')",
    "out = [1]\nout.extend(x + 1 for x in [1, 2])\nf'{out=} {sum(x for x in out)=}'",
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
]
# The last line of each is at fault.
REFUSED = {
    "x = 1\nany((hit := v) > 1 for v in range(9))": "`:=`",
    "import re\nre.sub('(a)', r'\\2', 'b')": "invalid group reference 2",
    "import re\nre.sub('(a)', r'\\g<x>', 'a')": "unknown group name 'x'",
    "import re\nre.sub('a', r'\\q', 'a')": "bad escape",
    "import re\nre.findall('a*', 'baac')": "can match nothing",
    "import re\nre.split('(?<=[.!]) *', 'a. b')": "can match nothing",
    "import re\nre.findall(r'\\w', 'é', re.ASCII)": "re.ASCII",
    "import re\nre.findall('(?i)i', '\u0130')": "re.IGNORECASE",
    "x = 1\n[f() for f in (lambda: n for n in 'ab')]": "list comprehension",
    "x = 1\n[*iter((n, (n + m for m in 'ab')) for n in 'ab')]": "list comprehension",
    "'Text.'\nf'{__doc__}'": "__doc__",
    "n: int = 1\n__annotations__": "__annotations__",
    "class A:\n    __slots__ = ()": "__slots__",
    "class A:\n    __bool__ = lambda self: False": "__bool__",
    "class A:\n    def f(self): return self.__n": "private names",
    "class A: pass\nhasattr(A(), '__dict__')": "__dict__",
    "def f(): pass\ngetattr(f, '__name__', '')": "__name__",
    "x = 1\ntype(zip('a')).__name__": "name of this object's type",
    "x = 1\neval('[*(x for x in [1])]')": "eval",
    "import datetime\nf'{datetime.date(2024, 1, 2):<12}'": "use str()",
    "try: {}[1]\nexcept KeyError as error: print(error.args)": "drop `as`",
    "try: (1, None) < (1, 2)\nexcept Exception as error: print(error)": "drop `as`",
    "class A: pass\nprint([A])": "print its __name__",
    "class A: pass\nf'{A()}'": "no __repr__",
    "class A:\n    def __exit__(self, kind, error, tb): return f'{tb}'": "traceback",
    "x = 1\nsorted(locals())": "locals()",
    "import sys\nsys.platform": "sys.platform",
    "import re\ntype(re.I).__name__": "re.I",
    "import os\nprint(os.environ)": "os.environ",
    "import re\nre.search(b'a', b'a')": "decode the text",
    "import re\nre.subn": "module 're' has no attribute",
    "class A:\n    def __iadd__(self, other): pass": "__iadd__",
    "getattr({}, 'get', None)": "no attribute 'get'",
    "import time\nfor _ in (time.time() > x for x in [1]): pass": "call it before",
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


def test_a_dataclass_does_not_lose_the_fields_that_it_inherits():
    source = "from dataclasses import dataclass\n@dataclass\nclass A: x: int\n@dataclass\nclass B(A): pass"
    error = on_monty({"": source})[""].error
    assert error.line == 4 and "inherits fields" in error.message


def test_a_program_cannot_take_a_gap_in_monty_for_its_own_error():
    gaps = ["max({1: 2}, key={}.get)", "callable(1)", "import textwrap", "import re; re.sub('a', str, 'a')"]
    gaps += ["b'a'.decode('latin-1')", "float('\uff11.5')", "import datetime; datetime.timedelta(hours=1.5)"]
    gaps += ["import pathlib; pathlib.Path('a').relative_to('')", "import re; re.compile('a').search('a', 1)"]
    gaps += ["(f := lambda n: n and list(map(f, [n - 1])))(100)"]
    gaps += ["map(str.strip, 'a')"]
    programs = {gap: f"try:\n    {gap}\nexcept Exception:\n    pass" for gap in gaps}
    programs["bare"] = "try:\n    {}.get\nexcept:\n    pass"
    for result in on_monty(programs).values():
        assert result.error and result.error.kind == "uncaught_exception", result.text


DIFFERENT = {
    "language: comprehensions",  # the order of a set
    "language: finalizers run on the last reference",
}


def test_the_whole_corpus():
    programs = corpus.load()
    expected, results = corpus.run_on_cpython(programs), on_monty(programs)
    assert sum(result.ok for result in results.values()) > 60
    for name, result in results.items():
        calls_tools = name.startswith(("tool_calls: ", "asyncio: run ", "asyncio: raises "))
        must_run = calls_tools and not any(each in programs[name] for each in ("return_exceptions", "Event"))
        if must_run or (result.ok and name not in DIFFERENT):
            corpus.assert_same(result, expected[name])


def test_everyday_programs():
    programs = corpus.load(corpus.FOLDER / "everyday")
    expected, results = corpus.run_on_cpython(programs), on_monty(programs)
    refused = [name for name, result in results.items() if not result.ok]
    assert len(refused) <= 13, refused
    for name, result in results.items():
        assert not expected[name]["error"], name
        if name in refused:
            assert result.error.line, result.text
        else:
            corpus.assert_same(result, expected[name])


def test_common_errors_are_worded_as_cpython_words_them():
    """The file has one mistake on each line, of those that every version of CPython words alike."""
    program = (
        "import base64, collections, datetime, decimal, functools, json, math, random, re\n"
        "import statistics, tomllib\n"
        "from datetime import date, datetime as dt\ndef f(a, b=1): pass\nclass A: pass\n"
    )
    for mistake in (corpus.FOLDER / "everyday" / "mistakes").read_text(encoding="utf-8").splitlines():
        program += f"try: {mistake}\nexcept Exception as error: print(type(error).__name__, error)\n"
    expected = corpus.run_on_cpython({"": program})[""]
    expected["output"] = re.sub(r"program.py.*SyntaxWarning.*\n.*\n", "", expected["output"])
    assert expected["output"].count("\n") > 200
    corpus.assert_same(on_monty({"": program})[""], expected)
