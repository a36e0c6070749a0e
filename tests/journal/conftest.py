import pytest

from tests.journal.forking import open_hosts


@pytest.fixture(scope="module")
def hosts():
    with open_hosts() as hosts:
        yield hosts


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    """Where a new journal can be: a path, then a URL."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return tmp_path / "journal.db"
