"""Running a test as an asyncio host would run it."""

import asyncio
import functools
import inspect
import threading
from contextlib import asynccontextmanager

import psutil
import pytest

from tests.support.waiting import until
from trio_tools import Timeouts, aio

HANG = "echo $$ > starting; mv starting pid; exec sleep 600"


@asynccontextmanager
async def session_of(*tools, grace=10, **options):
    async with (
        aio.open_runtime(tools, timeouts=Timeouts(grace=grace), **options) as runtime,
        runtime.open_session() as session,
    ):
        yield session


def on_each_loop(test):
    """Run an async test on asyncio's loop and on uvloop. It must leave nothing, and the loop log nothing."""

    async def main(arguments):
        problems, host = [], psutil.Process()
        threads, children = set(threading.enumerate()), set(host.children(recursive=True))
        asyncio.get_running_loop().set_exception_handler(lambda loop, problem: problems.append(problem))
        await asyncio.wait_for(test(**arguments), 100)
        assert problems == []
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert set(host.children(recursive=True)) <= children
        assert [each for each in set(threading.enumerate()) - threads if "trio_tools" in each.name] == []

    def wrapper(library, **arguments):
        pytest.importorskip(library).run(main(arguments))

    functools.update_wrapper(wrapper, test)
    del wrapper.__wrapped__  # or pytest-trio would take the test for its own
    wrapper.__signature__ = inspect.Signature(
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        for name in ["library", *inspect.signature(test).parameters]
    )
    libraries = ["asyncio", pytest.param("uvloop", marks=pytest.mark.slow)]
    return pytest.mark.parametrize("library", libraries)(wrapper)


class Sleeper:
    """The process of the command `HANG`, run in `folder`."""

    def __init__(self, folder):
        self.file = folder / "pid"

    async def started(self):
        await until(self.file.exists)

    def is_gone(self):
        return not psutil.pid_exists(int(self.file.read_text()))
