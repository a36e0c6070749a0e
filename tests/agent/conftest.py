import pytest

from tests.agent.rules import FORMATS


@pytest.fixture(params=FORMATS, ids=lambda format: format.NAME)
def format(request):
    return request.param
