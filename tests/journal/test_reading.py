"""What comes back, and at what cost."""

import tracemalloc
import types

import trio

from tests.journal.helpers import journalled, stored_calls
from trio_tools import Context
from trio_tools.journal import read_journal
from trio_tools.results import TextLimit


async def test_the_last_calls_are_read_without_the_rest(place):
    async def fetch(n: int, ctx: Context) -> str:
        await ctx.call("add", {"a": n, "b": 0})
        return "x" * 200_000

    async with journalled(place, fetch) as session:
        for n in range(50):
            await session.call("fetch", {"n": n})
    with read_journal(place) as view:
        tracemalloc.start()
        try:
            calls = view.calls("s", last=2)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert (view.calls("s", last=0), len(view.calls("s", last=99))) == ([], 50)
    assert [[each.result.value for each in call.calls] for call in calls] == [[48], [49]]
    assert peak < 4_000_000


async def test_arguments_may_be_any_mapping(place):
    async with journalled(place) as session:
        await session.call("add", types.MappingProxyType({"a": 1, "b": 2}))
    assert stored_calls(place)[0].arguments == {"a": 1, "b": 2}


async def test_recovered_text_keeps_to_the_runtimes_limit(tmp_path):
    async def talk(crash: bool, ctx: Context) -> None:
        ctx.write("word " * 30_000)
        if crash:
            await ctx.session.log.flush()
            for suffix in ("", "-wal"):  # What a crash at this moment would leave.
                (tmp_path / f"copy{suffix}").write_bytes(await read_elsewhere(f"{tmp_path}/j{suffix}"))

    async def read_elsewhere(name: str) -> bytes:
        return (await trio.run_process(["cat", name], capture_stdout=True)).stdout

    async with journalled(tmp_path / "j", talk, text_limit=TextLimit(bytes=200_000)) as session:
        finished = await session.call("talk", {"crash": False})
        await session.call("talk", {"crash": True})
    assert stored_calls(tmp_path / "j")[0].result.text == finished.text
    async with journalled(tmp_path / "copy", text_limit=TextLimit(bytes=2000)) as session:
        results = list(session.log.recovered)
    assert [result.status for result in results] == ["ok", "interrupted"]
    assert all(1000 < len(result.text) <= 2000 for result in results)


async def test_a_journal_does_not_change_what_a_nested_call_gives(place):
    async def query() -> dict:
        return {"rows": (n for n in range(3))}

    async def report(ctx: Context) -> list:
        return list((await ctx.call("query")).value["rows"])

    async with journalled(place, query, report) as session:
        assert (await session.call("report")).value == [0, 1, 2]
    assert stored_calls(place)[0].calls[0].result.value == {"rows": [0, 1, 2]}


async def test_a_child_session_in_which_nothing_happened_is_not_kept(place):
    async def delegate(ctx: Context) -> None:
        async with ctx.open_session("unused"), ctx.open_session("called") as called:
            await called.call("add", {"a": 1, "b": 2})
        async with ctx.open_session("spoke") as spoke:
            spoke.log.add_message({})

    async with journalled(place, delegate) as session:
        assert (await session.call("delegate")).ok
    with read_journal(place) as view:
        assert [each.id for each in view.sessions()] == ["s", "called", "spoke"]
