import pytest

from trio_tools.journal import Journal


@pytest.fixture(params=["memory", "sqlite"])
def journal(request, tmp_path):
    return Journal(tmp_path / "journal.db") if request.param == "sqlite" else None
