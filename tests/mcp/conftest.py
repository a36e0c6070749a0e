import socket

import pytest

from tests.mcp.servers import Site, Unruly


@pytest.fixture
def unruly(tmp_path):
    return Unruly(tmp_path)


@pytest.fixture(scope="module")
def site():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site = Site(listener)
        yield site
        site.stop()
