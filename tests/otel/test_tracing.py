"""Spans, as the real SDK exports them."""

import json

import pytest
import trio
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from trio_tools import Call, Context, open_runtime
from trio_tools.otel import Tracing
from trio_tools.results import ToolError


@pytest.fixture
def exporter():
    return InMemorySpanExporter()


@pytest.fixture
def provider(exporter):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider


async def echo(text: str) -> str:
    return text


async def refuse(text: str) -> None:
    raise ToolError(text, kind="quota")


async def crash(text: str) -> None:
    raise KeyError(text)


async def hang() -> None:
    await trio.sleep_forever()


async def run(calls, tools, listener, **options):
    async with (
        open_runtime(tools, on_event=listener) as runtime,
        runtime.open_session("s", **options) as session,
    ):
        return await session.run(calls)


def paths(exporter):
    """Each span's name, behind those of its ancestors."""
    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}

    def path(span):
        name = span.name.removeprefix("execute_tool ")
        return f"{path(spans[span.parent.span_id])}/{name}" if span.parent else name

    return sorted(map(path, spans.values()))


async def test_a_span_follows_the_conventions(provider, exporter):
    await run([Call("c1", "echo", {"text": "hi"})], [echo], Tracing(provider), agent="build")
    (span,) = exporter.get_finished_spans()
    assert (span.name, span.kind) == ("execute_tool echo", trace.SpanKind.INTERNAL)
    assert span.status.status_code is trace.StatusCode.UNSET
    assert [event.name for event in span.events] == ["trio_tools.started"]
    assert dict(span.attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "echo",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": "c1",
        "gen_ai.conversation.id": "s",
        "gen_ai.agent.name": "build",
        "trio_tools.status": "ok",
        "trio_tools.started": True,
        "trio_tools.still_running": False,
    }


async def test_spans_nest_as_the_calls_do(provider, exporter):
    tracer = provider.get_tracer("host")

    def threaded() -> None:
        tracer.start_span("query").end()

    async def delegate(ctx: Context) -> None:
        tracer.start_span("own").end()
        async with ctx.open_session() as child:
            await child.call("threaded")

    async def outer(ctx: Context) -> None:
        await ctx.call("delegate")
        await ctx.call("echo", {"text": "x"})

    with tracer.start_as_current_span("request"):
        calls = [Call("same", "outer", {}), Call("same", "echo", {"text": "x"})]
        await run(calls, [outer, delegate, threaded, echo], Tracing(provider), max_concurrency=1)
        tracer.start_span("later").end()
    assert paths(exporter) == [
        "request",
        "request/echo",
        "request/later",
        "request/outer",
        "request/outer/delegate",
        "request/outer/delegate/own",
        "request/outer/delegate/threaded",
        "request/outer/delegate/threaded/query",
        "request/outer/echo",
    ]


async def test_every_ending_closes_its_span(provider, exporter, autojump_clock):
    calls = [Call(name, name, {"text": "x"}) for name in ("refuse", "crash", "missing")]
    calls += [Call("late", "hang", {}, timeout=1), Call("cancelled", "hang", {})]
    with trio.move_on_after(2):
        await run(calls, [refuse, crash, hang], Tracing(provider))
    spans = exporter.get_finished_spans()
    assert {span.attributes["gen_ai.tool.call.id"]: span.attributes["error.type"] for span in spans} == {
        "refuse": "quota",
        "crash": "KeyError",
        "missing": "unknown_tool",
        "late": "timeout",
        "cancelled": "interrupted",
    }
    assert {span.status.status_code for span in spans} == {trace.StatusCode.ERROR}


SECRET_CALLS = [Call(name, name, {"text": "hunter2"}) for name in ("echo", "refuse", "crash", "hang")]


async def test_nothing_that_a_call_was_given_or_gave_is_exported(provider, exporter):
    await run(SECRET_CALLS, [echo, refuse, crash, hang], Tracing(provider))
    exported = [span.to_json() for span in exporter.get_finished_spans()]
    assert len(exported) == 4
    assert "hunter2" not in "".join(exported)


@pytest.mark.parametrize("arguments", [False, True])
async def test_arguments_and_results_are_asked_for_separately(provider, exporter, arguments):
    listener = Tracing(provider, capture_arguments=arguments, capture_results=not arguments)
    await run(SECRET_CALLS[:2], [echo, refuse], listener)
    ok, failed = sorted(exporter.get_finished_spans(), key=lambda span: span.name)
    given = json.loads(ok.attributes.get("gen_ai.tool.call.arguments", "null"))
    assert given == ({"text": "hunter2"} if arguments else None)
    assert ok.attributes.get("gen_ai.tool.call.result") == (None if arguments else "hunter2")
    assert failed.status.description == (None if arguments else "hunter2")
    assert "gen_ai.tool.call.result" not in failed.attributes


async def test_what_a_model_made_up_is_bounded_and_can_be_exported(provider, exporter):
    junk = "\ud800" + "x" * 1_000_000
    await run([Call(junk, junk, junk)], [echo], Tracing(provider, capture_arguments=True))
    (span,) = exporter.get_finished_spans()
    assert len("".join(map(str, [span.name, *span.attributes.values()])).encode()) < 60_000


async def test_one_listener_serves_two_runtimes(provider, exporter, autojump_clock):
    async def outer(ctx: Context) -> None:
        await trio.sleep(1)
        await ctx.call("echo", {"text": "x"})

    listener = Tracing(provider)
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(run, [Call("c", "outer", {})], [outer, echo], listener)
    assert paths(exporter) == ["outer", "outer", "outer/echo", "outer/echo"]


async def test_it_is_harmless_with_no_sdk_set_up(caplog):
    (result,) = await run([Call("c", "echo", {"text": "hi"})], [echo], Tracing())
    assert (result.value, caplog.records) == ("hi", [])


async def test_a_parked_call_ends_its_span_and_gets_another(provider, exporter):
    async def approve(call, ctx):
        await ctx.ask("a secret")

    async with (
        open_runtime([echo], before=approve, on_event=Tracing(provider)) as runtime,
        runtime.open_session(wait=False) as session,
    ):
        [question] = (await session.call("echo", {"text": "hi"}, id="c1")).questions
        [parked] = exporter.get_finished_spans()
        await runtime.answer(question.id, True)
        await session.resume()
    assert [(event.name, dict(event.attributes)) for event in parked.events] == [
        ("trio_tools.asked", {"trio_tools.question.id": question.id}),
        ("trio_tools.parked", {}),
    ]
    assert parked.status.status_code is trace.StatusCode.UNSET
    spans = [span.attributes for span in exporter.get_finished_spans()]
    assert [(each["gen_ai.tool.call.id"], each["trio_tools.status"]) for each in spans] == [
        ("c1", "waiting"),
        ("c1", "ok"),
    ]
