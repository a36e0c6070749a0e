from contextlib import asynccontextmanager

import pytest

from tests.support.processes import CAN_CONFINE, running_in
from trio_tools import Shell
from trio_tools.testing import assert_no_leaks, open_test_session


@pytest.fixture
def open_shell(tmp_path):
    """Opens a session whose shell runs in `tmp_path`, and checks that it leaves nothing behind."""

    @asynccontextmanager
    async def open_session(shell=None, tools=(), **options):
        toolset = Shell(**{"cwd": tmp_path, "confine": CAN_CONFINE, **(shell or {})})
        async with assert_no_leaks(), open_test_session(toolset, *tools, **options) as session:
            yield session
        assert running_in(tmp_path) == []

    return open_session
