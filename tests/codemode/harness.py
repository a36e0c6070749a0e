"""Mock tools, and a session whose programs run in the real sandbox."""

import textwrap
from contextlib import asynccontextmanager
from typing import Any

import psutil
import trio

from tests.support.processes import is_alive, needs_landlock  # noqa: F401
from tests.support.waiting import until  # noqa: F401
from trio_tools.codemode import CodeMode
from trio_tools.results import ToolError
from trio_tools.testing import open_test_session


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def echo(value: Any = None) -> Any:
    return value


async def slow(seconds: float = 60) -> str:
    await trio.sleep(seconds)
    return f"slept {seconds:g}"


async def fail(message: str = "no luck") -> None:
    raise ToolError(message)


async def run_in(session, code, **options):
    return await session.call("execute", {"code": textwrap.dedent(code).lstrip("\n")}, **options)


@asynccontextmanager
async def open_programs(*tools, session_options=None, **options):
    """Yields `run(code)`; `run.session` is its session."""
    tools = (add, echo, slow, fail, *tools, CodeMode(**options))
    async with open_test_session(*tools, **session_options or {}) as session:

        async def run(code, **call_options):
            return await run_in(session, code, **call_options)

        run.session = session
        yield run


async def run_once(code, *tools, **options):
    async with open_programs(*tools, **options) as run:
        return await run(code)


def value_of(result):
    assert (result.status, result.warnings) == ("ok", ()), result.text
    return result.value


def ending_of(result):
    return result.status, result.error.kind, result.error.line


def outcomes(result):
    return [(call.name, call.status) for call in result.calls]


async def worker_of(run):
    """The worker that keeps the session's state, which is checked to descend from this process."""
    worker = psutil.Process(value_of(await run("import os; os.getpid()")))
    assert psutil.Process() in worker.parents()
    return worker
