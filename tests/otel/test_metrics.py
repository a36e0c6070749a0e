"""Metrics, as the real SDK collects them."""

import asyncio

import pytest
import trio
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from tests.support.processes import linux_only
from tests.support.waiting import until
from trio_tools import Call, CodeMode, Timeouts, aio, open_runtime, tool
from trio_tools.journal import Journal
from trio_tools.otel import Metrics


@pytest.fixture
def reader():
    return InMemoryMetricReader()


@pytest.fixture
def metrics(reader):
    return Metrics(MeterProvider([reader], shutdown_on_exit=False))


def points(reader):
    data = reader.get_metrics_data()
    collected = data.resource_metrics[0].scope_metrics[0].metrics if data else ()
    return {each.name.removeprefix("trio_tools."): each.data.data_points for each in collected}


def gauges(reader):
    return {name: each[0].value for name, each in points(reader).items() if name != "call.duration"}


async def nap(seconds: float) -> None:
    await trio.sleep(seconds)


def refund() -> None: ...


async def approve(call, ctx):
    if call.name == "refund":
        await ctx.ask("May I?")


async def test_calls_are_counted_and_timed_by_tool_and_status(metrics, reader, autojump_clock):
    naps = [Call(f"c{seconds}", "nap", {"seconds": seconds}, timeout=10) for seconds in (1, 2, 60)]
    async with open_runtime([nap], on_event=metrics) as runtime, runtime.open_session() as session:
        await session.run([*naps, Call("a", "made_up"), Call("b", "also_made_up")])
    durations = points(reader)["call.duration"]
    seen = {
        (each.attributes["gen_ai.tool.name"], each.attributes["trio_tools.status"]): each
        for each in durations
    }
    assert {key: (each.count, each.sum) for key, each in seen.items()} == {
        ("nap", "ok"): (2, 3),
        ("nap", "timeout"): (1, 10),
        ("_OTHER", "failed"): (2, 0),
    }
    assert max(seen["nap", "ok"].bucket_counts) == 1


async def test_the_gauges_follow_the_runtime(metrics, reader, autojump_clock):
    @tool(shield=True, timeout=1)
    async def stubborn() -> None:
        await trio.sleep(25)

    async with (
        open_runtime([nap, stubborn, refund], before=approve, timeouts=Timeouts(grace=1)) as runtime,
        runtime.open_session(max_concurrency=2) as session,
        runtime.open_session(wait=False) as other,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(metrics.watch, runtime)
        await session.call("stubborn")
        [question] = (await other.call("refund")).questions
        nursery.start_soon(session.run, [Call(f"c{n}", "nap", {"seconds": 15}) for n in range(5)])
        await trio.sleep(9)
        assert gauges(reader) == {
            "calls.running": 2,
            "calls.queued": 3,
            "calls.lingering": 1,
            "calls.waiting": 1,
        }
        await runtime.answer(question.id, True)
        await trio.sleep(60)
        assert gauges(reader) == {
            "calls.running": 0,
            "calls.queued": 0,
            "calls.lingering": 0,
            "calls.waiting": 0,
        }
        nursery.cancel_scope.cancel()
    assert gauges(reader) == {}


@linux_only
def test_on_asyncio_it_counts_sandboxes_and_the_questions_of_an_earlier_runtime(metrics, reader, tmp_path):
    async def main():
        release = asyncio.Event()

        async def hold() -> None:
            await release.wait()

        async with (
            aio.open_runtime([refund], before=approve, journal=Journal(tmp_path / "db")) as runtime,
            runtime.open_session(wait=False) as session,
        ):
            await session.call("refund")
        code_mode = CodeMode([hold])
        async with (
            aio.open_runtime([code_mode], journal=Journal(tmp_path / "db")) as runtime,
            runtime.open_session() as session,
        ):
            watching = asyncio.create_task(metrics.watch(runtime, code_mode, interval=0.01))
            program = asyncio.create_task(session.call("execute", {"code": "await tools.hold()"}))
            await until(lambda: gauges(reader).get("sandboxes.in_use") == 1)
            assert gauges(reader)["calls.waiting"] == 1
            release.set()
            (await program).unwrap()
            await until(lambda: gauges(reader)["sandboxes.in_use"] == 0)
            watching.cancel()
            await asyncio.wait([watching])

    asyncio.run(main())


async def test_an_interval_that_would_spin_is_refused(metrics):
    async with open_runtime() as runtime:
        with pytest.raises(ValueError, match="interval"):
            await metrics.watch(runtime, interval=0)
