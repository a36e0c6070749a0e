"""Loads the programs in this folder, and runs them on plain CPython and through code mode.

A line `### name` starts a program. `(3.11+)` after the name says what it needs; a name that starts with
"raises" says that it ends in an exception.
"""

import functools
import json
import re
import subprocess
import sys
from pathlib import Path

import trio

from tests.codemode.programs.host import FUNCTIONS, Refusal
from trio_tools import Result, ToolError, open_runtime, tool
from trio_tools.codemode import CodeMode

FOLDER = Path(__file__).parent


def load(folder: Path = FOLDER) -> dict[str, str]:
    """The programs that this version of Python can run, by topic and name."""
    programs = {}
    for file in sorted(folder.glob("*.txt")):
        for section in re.split(r"^### ", file.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]:
            name, _, source = section.partition("\n")
            needs = re.search(r"\(3\.(\d+)\+\)$", name)
            if not needs or sys.version_info >= (3, int(needs[1])):
                assert f"{file.stem}: {name}" not in programs
                programs[f"{file.stem}: {name}"] = source.rstrip() + "\n"
    return programs


def run_on_cpython(programs: dict[str, str], cwd: Path | None = None, preload=()) -> dict[str, dict]:
    finished = subprocess.run(
        [sys.executable, FOLDER / "reference.py", *preload],
        input=json.dumps(list(programs.values())).encode(),
        env={
            "TZ": "UTC",
            "PYTHONDONTWRITEBYTECODE": "1",
            **({"HOME": str(cwd), "OPENBLAS_NUM_THREADS": "1"} if cwd else {}),
        },
        cwd=cwd,
        stdout=subprocess.PIPE,
        check=True,
    )
    return dict(zip(programs, map(json.loads, finished.stdout.splitlines()), strict=True))


def _as_tool(name, function):
    @functools.wraps(function)
    async def call(*args, **kwargs):
        try:
            return function(*args, **kwargs)
        except Refusal as refusal:
            raise ToolError(str(refusal)) from None

    return tool(call, name=name)


async def hang() -> None:
    await trio.sleep_forever()


async def run_in_code_mode(programs: dict[str, str], code_mode: CodeMode) -> dict[str, Result]:
    tools = [_as_tool(name, function) for name, function in FUNCTIONS.items()]
    async with open_runtime([*tools, hang, code_mode]) as runtime, runtime.open_session() as session:
        return {name: await session.call("execute", {"code": code}) for name, code in programs.items()}


def assert_same(result: Result, expected: dict) -> None:
    if error := expected["error"]:
        assert result.error is not None, result.text
        assert f"{error['type']}: {error['message']}" in result.error.message, result.text
        assert result.error.line == error["line"], result.text
    else:
        assert result.ok, result.text
        # As text, so that 1, 1.0 and True differ, and so does the order of keys.
        assert json.dumps(result.value) == json.dumps(expected["value"]), (result.value, expected["value"])
    assert result.output == expected["output"], (result.output, expected["output"])
