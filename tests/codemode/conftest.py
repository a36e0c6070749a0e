from contextlib import ExitStack

import pytest
from anyio.from_thread import start_blocking_portal

from tests.codemode.harness import add, echo, fail, run_in, slow
from trio_tools import CodeMode, open_runtime


@pytest.fixture(scope="module")
def run_shared():
    """A blocking `run_once`. A module's tests share one fork server for each set of options."""

    async def run_in_new_session(runtime, code):
        async with runtime.open_session() as session:
            return await run_in(session, code)

    def run(code, **options):
        if repr(options) not in runtimes:
            opening = open_runtime([add, echo, slow, fail, CodeMode(**options)])
            runtimes[repr(options)] = exits.enter_context(portal.wrap_async_context_manager(opening))
        return portal.call(run_in_new_session, runtimes[repr(options)], code)

    runtimes = {}
    with start_blocking_portal("trio") as portal, ExitStack() as exits:
        yield run
