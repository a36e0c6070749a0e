"""What the description says of Monty's subset is true of the Monty that is installed."""

import sys

import pytest

from trio_tools.codemode import CodeMode
from trio_tools.testing import open_test_session

engine = pytest.importorskip("trio_tools.codemode.monty.engine")

LACKING = {
    "`yield`": "def f(): yield",
    "`del`": "x = 1\ndel x",
    "`async with`": "async def f():\n    async with x: pass",
    "`async for`": "async def f():\n    async for _ in x: pass",
    "`except*`": "try: pass\nexcept* ValueError: pass",
    "`@property`": "class A:\n    @property\n    def x(self): pass",
    "subclasses of exceptions": "class E(Exception): pass",
    "of built-in types": "class L(list): pass",
    "`__lt__`": "class A:\n    def __lt__(self, other): return True\nA() < A()",
    "`re.sub` takes no function": "import re\nre.sub('a', lambda match: 'b', 'a')",
    "cannot be cancelled": "asyncio.create_task(asyncio.sleep(1)).cancel()",
    "`return_exceptions`": "await asyncio.gather(return_exceptions=True)",
    "`key=d.get`": "max({1: 2}, key={1: 2}.get)",
    "`str.lower`": "sorted('a', key=str.lower)",
    "exception takes one string": "ValueError(404)",
    "`__bool__`": "class A:\n    def __bool__(self): return False",
    "`__len__`": "class A:\n    def __len__(self): return 0",
    "`__getattr__`": "class A:\n    def __getattr__(self, name): return 0",
    **{name: f"x = {name}" for name in engine.MISSING_BUILTINS.split()},
    **{name: f"import {name.partition('.')[0]}\nx = {name}" for name in engine.MISSING_MEMBERS.split()},
}


async def test_what_is_said_to_be_missing_is_missing():
    async with open_test_session(CodeMode(engine="monty")) as session:
        [execute] = session.tools
        for claim, code in LACKING.items():
            assert claim in execute.description
            assert not (await session.call("execute", {"code": code})).ok, claim


async def test_a_method_used_as_a_value_gets_a_hint_that_works():
    async with open_test_session(CodeMode(engine="monty")) as session:
        failed = await session.call("execute", {"code": "d = {1: 2}\nmax(d, key=d.get)"})
        assert "`lambda x: d.get(x)`" in failed.text
        assert (
            await session.call("execute", {"code": "d = {1: 2}\nmax(d, key=lambda x: d.get(x))"})
        ).value == 1


async def test_the_modules_and_asyncio_are_as_listed():
    async with open_test_session(CodeMode(engine="monty")) as session:

        async def value_of(code):
            return (await session.call("execute", {"code": code})).unwrap()

        names = sorted(sys.stdlib_module_names | {"tomllib"})
        attempts = [
            f"try:\n import {name}\n found.append({name!r})\nexcept ImportError: pass" for name in names
        ]
        found = await value_of("\n".join(["found = []", *attempts, "found"]))
        assert set(found) - {"annotationlib", "posixpath", "stat"} == set(
            engine.MODULES.replace(".path", "").split()
        )
        usual = "wait_for timeout Event Lock Semaphore Queue TaskGroup as_completed ensure_future Future"
        names = f"{engine.ASYNCIO} {usual}".split()
        assert await value_of(f"[n for n in {names} if hasattr(asyncio, n)]") == engine.ASYNCIO.split()
        assert await value_of("[*{2, 1}]") == [2, 1]
