import pytest

from tests.soak.harness import soak
from tests.support.processes import CAN_CONFINE

pytestmark = pytest.mark.slow


async def short_soak(url=None):
    (first, *_, last), counts = await soak(seconds=15, sessions=200, rounds=3, url=url)
    assert {"ok", "failed", "timeout", "interrupted"} <= counts.keys()
    if CAN_CONFINE:
        assert {"questions", "parkings", "reopenings", "refunds"} <= counts.keys()
    # Pools of idle workers may still be filling; threads, processes and descriptors are checked at the exit.
    assert last.objects < first.objects * 1.1


async def test_with_sqlite():
    await short_soak()


async def test_with_postgres(postgres_url):
    await short_soak(postgres_url)
