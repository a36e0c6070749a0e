import pytest

from tests.mcp.servers import Unruly


@pytest.fixture
def unruly(tmp_path):
    return Unruly(tmp_path)
