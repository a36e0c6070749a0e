"""The comparison's scenarios on pydantic-ai and openai-agents: python -m tests.benchmarks.peer_scenarios

Each peer runs its own agent loop, on asyncio, against a scripted model, with its documented per-tool timeout,
approval flow and cancellation. Its answer is what that model is sent next. The scenarios' code, the probe and
the verdicts are those of `trio_tools.compare`; all run on the real clock. Programs are left out, since
neither package runs them by itself.
"""

import asyncio
import dataclasses
import inspect
import math
import os
import signal
import subprocess
import threading
from contextlib import asynccontextmanager, nullcontext, suppress

import agents
import anyio
import pydantic_ai
import trio
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from pydantic_ai.messages import ModelResponse, RetryPromptPart, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from rich.console import Console

from tests.benchmarks.figures import Figure
from trio_tools.compare import (
    SCENARIOS,
    STRATEGIES,
    Answer,
    Env,
    Strategy,
    Verdict,
    Work,
    compare,
    render_details,
    render_table,
)

APPLICABLE = [dataclasses.replace(each, real_time=True) for each in SCENARIOS if not each.has_programs]


class AsyncioEnv(Env):
    """The peers stop a tool by cancelling it, so there is no signal to listen to."""

    def __init__(self, trial):
        super().__init__(trial)
        self._tasks = []

    async def sleep(self, seconds=math.inf, *, shield=False):
        with anyio.CancelScope(shield=shield):
            await asyncio.sleep(seconds)

    def abortable(self):
        return nullcontext()

    def start_task(self, task):
        self._tasks.append(asyncio.create_task(task()))

    async def run_arguments(self, arguments):
        """The rival strategies' runner, for asyncio: on cancellation, TERM and then KILL for the group."""
        process = await asyncio.create_subprocess_exec(
            *arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
        )
        try:
            return (await process.communicate())[0].decode()
        except asyncio.CancelledError:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
                with anyio.move_on_after(self.trial.timing.grace / 2, shield=True) as grace:
                    await process.stdout.read()
                if grace.cancelled_caught:
                    os.killpg(process.pid, signal.SIGKILL)
            raise


@dataclasses.dataclass
class Turn:
    """What a peer is given. `on_interrupt` is set by the peer, and called on its loop."""

    trial: object
    works: list
    answers: dict = dataclasses.field(default_factory=dict)
    on_interrupt: object = None

    def timeout(self, work):
        """Neither peer can restart a timer on progress, so an open-ended tool gets none."""
        return None if work.open_ended else self.trial.limit_of(work)

    async def approval(self, name):
        [work] = [each for each in self.works if each.name == name]
        await asyncio.sleep(work.approval * self.trial.timing.limit)


def function_of(turn, work):
    env = AsyncioEnv(turn.trial)

    async def in_task():
        return await work.body(env)

    async def in_thread_that_can_be_stopped():
        """Neither peer tells a sync tool of its cancellation, so a careful user would write this."""
        try:
            return await asyncio.to_thread(work.body, env)
        except asyncio.CancelledError:
            env.signal.abort("interrupted")
            raise

    if turn.trial.scenario.name.startswith("stoppable"):
        return in_thread_that_can_be_stopped
    return (lambda: work.body(env)) if work.kind == "thread" else in_task


async def pydantic_ai_turn(turn):
    async def respond(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart(work.name, {}, work.name) for work in turn.works])
        for part in (part for message in messages for part in message.parts):
            if isinstance(part, ToolReturnPart | RetryPromptPart):
                turn.answers[part.tool_name] = read_pydantic_ai(part)
        return ModelResponse([TextPart("thanks")])

    tools = [
        pydantic_ai.Tool(
            function_of(turn, work),
            name=work.name,
            timeout=turn.timeout(work),
            requires_approval=bool(work.approval),
        )
        for work in turn.works
    ]
    agent = pydantic_ai.Agent(
        FunctionModel(respond), tools=tools, output_type=[str, pydantic_ai.DeferredToolRequests]
    )
    token = pydantic_ai.CancellationToken()
    turn.on_interrupt = token.cancel
    try:
        result = await agent.run("go", cancellation_token=token)
    except pydantic_ai.exceptions.RunCancelled as cancelled:
        result = await agent.run("go on", message_history=cancelled.all_messages())
    if isinstance(result.output, pydantic_ai.DeferredToolRequests):
        approved = pydantic_ai.DeferredToolResults()
        for call in result.output.approvals:
            await turn.approval(call.tool_name)
            approved.approvals[call.tool_call_id] = True
        await agent.run(message_history=result.all_messages(), deferred_tool_results=approved)


def read_pydantic_ai(part):
    text = str(part.content)
    if text.startswith("Timed out"):
        return Answer("timeout", text=text)
    outcome = getattr(part, "outcome", "failed")
    status = {"success": "ok", "interrupted": "interrupted"}.get(outcome, "failed")
    return Answer(status, part.content, text=text)


async def openai_agents_turn(turn):
    def respond(call):
        outputs = {each["call_id"]: each["output"] for each in call.input if "output" in each}
        for work in turn.works:
            turn.answers[work.name] = read_openai_agents(outputs.get(work.name))
        return [assistant_message("thanks")]

    calls = [function_call(work.name, "{}", call_id=work.name) for work in turn.works]
    model = ScriptedModel([calls, ModelStep.respond(respond)])
    agent = agents.Agent(name="agent", model=model, tools=[openai_agents_tool(turn, w) for w in turn.works])
    config = agents.RunConfig(tracing_disabled=True)
    result = agents.Runner.run_streamed(agent, "go", run_config=config)
    turn.on_interrupt = result.cancel
    async for _ in result.stream_events():
        pass
    if result.interruptions:
        state = result.to_state()
        for request in result.interruptions:
            await turn.approval(request.tool_name)
            state.approve(request)
        await agents.Runner.run(agent, state, run_config=config)
    elif not turn.answers:
        history = [*result.to_input_list(), {"role": "user", "content": "go on"}]
        await agents.Runner.run(agent, history, run_config=config)


def openai_agents_tool(turn, work):
    function = function_of(turn, work)

    async def call():  # it refuses a timeout on a sync function
        return await (function() if inspect.iscoroutinefunction(function) else asyncio.to_thread(function))

    return agents.function_tool(
        call, name_override=work.name, timeout=turn.timeout(work), needs_approval=bool(work.approval)
    )


def read_openai_agents(output):
    if output is None:  # a cancelled run has no output for the call, which amounts to this
        return Answer("interrupted")
    if "timed out after" in output:
        return Answer("timeout", text=output)
    return Answer("failed", text=output) if output.startswith("An error occurred") else Answer("ok", output)


def peer(name, run_turn):
    """The peer's loop has a thread of its own, and runs on after the turn, as a server's would."""

    @asynccontextmanager
    async def setup(trial):
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()

        async def run(turn):
            future = asyncio.run_coroutine_threadsafe(run_turn(turn), loop)
            with trial.interrupt.calling(lambda _: loop.call_soon_threadsafe(turn.on_interrupt)):
                await trio.to_thread.run_sync(future.result)
            return turn.answers

        await run(Turn(trial, [Work("warm_up", lambda env: "done", allowance=60)]))
        yield Batch(lambda: run(Turn(trial, list(trial.works))))

    async def call(trial, work):
        return (await trial.state.answers())[work.name]

    return Strategy(name, call, setup=setup)


class Batch:
    """A scenario's calls are one model turn, which the first of them starts."""

    def __init__(self, run):
        self._run, self._lock, self._answers = run, trio.Lock(), None

    async def answers(self):
        async with self._lock:
            self._answers = self._answers or await self._run()
        return self._answers


PEERS = [peer("pydantic-ai", pydantic_ai_turn), peer("openai-agents", openai_agents_turn)]


def observe():
    os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    comparison = compare(APPLICABLE, [*PEERS, STRATEGIES[-1]])
    for cell in comparison.cells.values():
        assert cell.error is None, f"{cell.scenario}, {cell.strategy}: {cell.error}"
    return comparison


def measure():
    comparison = observe()
    counted = {
        "a true answer on time, with nothing left running": [Verdict.OK],
        "a true answer on time, which names whatever is left": [Verdict.OK, Verdict.LINGERS],
    }
    for name, verdicts in counted.items():
        passed = {
            each.name: sum(comparison.tally(each.name)[verdict] for verdict in verdicts)
            for each in comparison.strategies
        }
        for each in PEERS:
            work = f"Of {len(APPLICABLE)} scenarios, {name}"
            yield Figure(work, passed["trio_tools"], "scenarios", each.name, passed[each.name])


if __name__ == "__main__":
    console, seen = Console(), observe()
    console.print(render_details(seen), render_table(seen, console.width))
