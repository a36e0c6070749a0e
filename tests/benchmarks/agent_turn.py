"""Whole runs beside other agent loops: 200 sessions at once, and one reply with 1,000 calls.

Every model is scripted. Each side validates JSON arguments, applies a 60 s timeout to each call, and hands
the results back to its model. Agents and runtimes are built outside the timing; conversations are inside it.
"""

import asyncio
import gc
import os
import statistics
import tempfile
import time
from functools import partial

import trio

from tests.benchmarks.figures import Figure
from trio_tools import Call, open_runtime, tool
from trio_tools.agent import anthropic_messages, openai_chat, openai_responses, run_agent
from trio_tools.journal import Journal
from trio_tools.testing import ScriptedModel

CALLS, ROUNDS, TIMEOUT = 1000, 3, 60.0
SESSIONS, STEPS, PAGE = 200, 5, "A line of a page, forty characters long\n" * 125
ran = 0


def arguments(index):
    return f'{{"a": {index}, "b": "x"}}'


async def noop(a: int, b: str) -> str:
    """Do nothing."""
    global ran
    ran += 1
    return "ok"


async def timed(run, calls):
    """Milliseconds of CPU for `run(calls)`, which returns the results that its model was shown."""
    await run(5)
    gc.collect()
    before, start = ran, time.process_time()
    shown = await run(calls)
    elapsed = time.process_time() - start
    assert ran - before == calls
    assert shown == ["ok"] * calls
    return elapsed * 1000


def results_in(messages, format):
    if format is anthropic_messages:
        return [block["content"] for m in messages[2::2] for block in m["content"]]
    return [m.get("output") or m["content"] for m in messages if "output" in m or m.get("role") == "tool"]


async def ours(format, steps=1, calls=CALLS, **options):
    async def run(count):
        batch = [Call(f"c{index}", "noop", arguments(index)) for index in range(count)]
        size = max(count // steps, 1)
        replies = [batch[start : start + size] for start in range(0, count, size)]
        script = iter([*replies, "done"])

        def respond(request):
            # No provider's client keeps them, and every step's history together is quadratic in size.
            del model.requests[:-1]
            return next(script)

        model = ScriptedModel(respond, format=format)
        async with runtime.open_session() as session:
            (await run_agent(session, model, "go", max_steps=len(replies) + 1, **options)).unwrap()
        return results_in(model.requests[-1].messages, format)

    async with open_runtime([tool(noop, timeout=TIMEOUT)]) as runtime:
        return await timed(run, calls)


async def steer(step):
    step.add("Go on.")


async def pydantic_ai():
    os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    from pydantic_ai import Agent, Tool
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    shown = []

    async def respond(messages, info):
        if len(messages) > 1:
            shown[:] = [part.content for part in messages[-1].parts]
            return ModelResponse([TextPart("done")])
        count = int(messages[0].parts[-1].content)
        return ModelResponse([ToolCallPart("noop", arguments(index), f"c{index}") for index in range(count)])

    async def run(count):
        await agent.run(str(count))
        return shown

    agent = Agent(FunctionModel(respond), tools=[Tool(noop, timeout=TIMEOUT)])
    return await timed(run, CALLS)


async def openai_agents():
    import agents
    from agents.testing import assistant_message, function_call

    agents.set_tracing_disabled(True)
    agents.set_trace_processors([])
    shown = []

    class Scripted(agents.Model):
        async def get_response(self, system_instructions, input, *args, **kwargs):
            if len(input) > 1:
                shown[:] = [item["output"] for item in input if "output" in item]
                output = [assistant_message("done")]
            else:
                output = [
                    function_call("noop", arguments(i), call_id=f"c{i}")
                    for i in range(int(input[0]["content"]))
                ]
            return agents.ModelResponse(output=output, usage=agents.Usage(), response_id=None)

        def stream_response(self, *args, **kwargs):
            raise NotImplementedError

    async def run(count):
        await agents.Runner.run(agent, str(count))
        return shown

    agent = agents.Agent(name="agent", model=Scripted(), tools=[agents.function_tool(noop, timeout=TIMEOUT)])
    return await timed(run, CALLS)


async def per_call(run_sessions):
    """CPU and wall microseconds for each call. A session takes `STEPS` steps of one call, then answers."""
    await run_sessions(2)
    gc.collect()
    cpu, wall = time.process_time(), time.perf_counter()
    answers = await run_sessions(SESSIONS)
    spent = time.process_time() - cpu, time.perf_counter() - wall
    assert answers == [PAGE] * SESSIONS
    return [seconds * 1e6 / (SESSIONS * STEPS) for seconds in spent]


async def our_sessions(with_journal):
    async def fetch(a: int, b: str) -> str:
        await trio.sleep(0.005)
        return PAGE

    async def converse(answers):
        calls = [Call(f"c{step}", "fetch", arguments(step)) for step in range(STEPS)]
        model = ScriptedModel([*calls, lambda request: request.messages[-1]["content"]])
        async with runtime.open_session() as session:
            answers.append((await run_agent(session, model, "go")).unwrap())

    async def run_sessions(count):
        answers = []
        async with trio.open_nursery() as nursery:
            for _ in range(count):
                nursery.start_soon(converse, answers)
        return answers

    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(f"{folder}/journal.db") if with_journal else None
        async with open_runtime([tool(fetch, timeout=TIMEOUT)], journal=journal) as runtime:
            return await per_call(run_sessions)


async def pydantic_ai_sessions():
    os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    from pydantic_ai import Agent, Tool
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai.usage import RequestUsage

    async def fetch(a: int, b: str) -> str:
        await asyncio.sleep(0.005)
        return PAGE

    async def respond(messages, info):
        step = len(messages) // 2
        part = ToolCallPart("fetch", arguments(step), f"c{step}")
        if step == STEPS:
            part = TextPart(messages[-1].parts[0].content)
        # With no usage given, it would spend its time estimating one.
        return ModelResponse([part], usage=RequestUsage(input_tokens=1, output_tokens=1))

    async def run_sessions(count):
        return [each.output for each in await asyncio.gather(*(agent.run("go") for _ in range(count)))]

    agent = Agent(FunctionModel(respond), tools=[Tool(fetch, timeout=TIMEOUT)])
    return await per_call(run_sessions)


def many_sessions():
    rounds = [
        (trio.run(our_sessions, False), trio.run(our_sessions, True), asyncio.run(pydantic_ai_sessions()))
        for _ in range(ROUNDS)
    ]
    plain, journalled, peer = (sorted(each)[ROUNDS // 2] for each in zip(*rounds, strict=True))
    for name, (cpu, wall) in (("", plain), (", with a journal", journalled)):
        name = f"A call in a loop of {SESSIONS} sessions{name}"
        yield Figure(f"{name}: CPU", cpu, "µs", "pydantic-ai", peer[0])
        yield Figure(f"{name}: wall", wall, "µs", "pydantic-ai", peer[1])


def medians(contenders, rounds):
    times = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in contenders}


def long_runs():
    for name, hook in (("", None), (", each with a message from the hook", steer)):
        run = partial(ours, openai_chat, between_steps=hook)
        sizes = medians({n: partial(trio.run, run, n, 10 * n) for n in (100, 1000)}, ROUNDS)
        yield Figure(
            f"A run of 1,000 steps of 10 calls{name}: CPU", sizes[1000], "ms", "100 steps", sizes[100]
        )


def measure():
    # Before the peers are imported: only a long run sets off a full collection, which would walk their heap.
    yield from long_runs()
    yield from many_sessions()
    formats = {
        f.NAME: lambda f=f: trio.run(ours, f) for f in (anthropic_messages, openai_chat, openai_responses)
    }
    peers = {
        "pydantic-ai": lambda: asyncio.run(pydantic_ai()),
        "openai-agents": lambda: asyncio.run(openai_agents()),
    }
    times = medians(formats | peers, ROUNDS)
    slowest = max(times[name] for name in formats)
    for peer in peers:
        yield Figure("A 1,000-call turn, in our slowest format: CPU", slowest, "ms", peer, times[peer])
