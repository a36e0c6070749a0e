from tests.soak.harness import soak


async def test_a_short_soak(tmp_path):
    (first, *_, last), outcomes = await soak(tmp_path, seconds=15, sessions=200, rounds=3)
    assert {"ok", "failed", "timeout", "interrupted"} <= outcomes.keys()
    # Pools of idle workers may still be filling; threads, processes and descriptors are checked at the exit.
    assert last.objects < first.objects * 1.1
