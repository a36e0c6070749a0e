"""The package without the modules that some systems lack, or without Monty."""

import subprocess
import sys

import pytest

from trio_tools.codemode import CodeMode

# Trio and the standard library need some of these on this system, so only our own code sees Windows.
REFUSE_IMPORTS = """
import builtins, sys, types

sys.modules["pyseccomp"] = None
real_import = builtins.__import__

class SysOnWindows(types.ModuleType):
    platform = "win32"

    def __getattr__(self, name):
        return getattr(sys, name)

def guarded(name, globals=None, locals=None, fromlist=(), level=0):
    ours = (globals or {}).get("__name__", "").startswith("trio_tools")
    if ours and not level and name in ("resource", "fcntl", "termios", "pty", "pwd", "grp"):
        raise ModuleNotFoundError(name, name=name)
    if ours and name == "sys":
        return SysOnWindows("sys")
    return real_import(name, globals, locals, fromlist, level)

builtins.__import__ = guarded
"""

USE_TOOLS_AND_MONTY = """
import trio
from trio_tools import open_runtime
from trio_tools.codemode import CodeMode

def double(n: int) -> int:
    return 2 * n

async def main():
    async with open_runtime([double, CodeMode(engine="monty")]) as runtime, runtime.open_session() as session:
        print((await session.call("double", {"n": 2})).text)
        print((await session.call("execute", {"code": "await tools.double(21)"})).text)

trio.run(main)
print([name for name in sys.modules if name.startswith("trio_tools.codemode.cpython")])
"""


def run_python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Monty needs Python 3.11")
def test_function_tools_and_monty_need_no_linux_module():
    finished = run_python(REFUSE_IMPORTS + USE_TOOLS_AND_MONTY)
    assert finished.stdout.split() == ["4", "42", "[]"], finished.stderr


DEMO = "from trio_tools.cli import main\nraise SystemExit(main(['demo', '--engine', 'monty']))"
ENDINGS = {"execute ok", "fetch timeout", "execute stalled", "shell interrupted"}


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="Monty needs Python 3.11")
@pytest.mark.parametrize(
    ("prelude", "skipped"),
    [
        ("", set()),
        (REFUSE_IMPORTS, {"shell interrupted"}),
        ("import sys\nsys.modules['pydantic_monty'] = None\n", {"execute ok", "execute stalled"}),
    ],
    ids=["here", "as on Windows", "without Monty"],
)
def test_the_demo_shows_what_can_run_and_names_the_rest(prelude, skipped):
    finished = run_python(prelude + DEMO)
    assert (finished.returncode, finished.stderr) == (0, ""), finished.stdout
    assert {ending for ending in ENDINGS if ending in finished.stdout} == ENDINGS - skipped
    assert finished.stdout.count("Skipped: ") == len(skipped)


def test_elsewhere_the_default_engine_names_monty(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(RuntimeError, match='engine="monty"'):
        CodeMode()


def test_without_monty_the_error_names_the_cause(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    monkeypatch.delitem(sys.modules, "trio_tools.codemode.monty", raising=False)
    cause = "monty extra" if sys.version_info >= (3, 11) else "Python 3.11"
    with pytest.raises(ModuleNotFoundError, match=cause):
        CodeMode(engine="monty")
