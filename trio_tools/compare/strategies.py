"""The six strategies, each with the same limit, grace and facts about a tool. Ours follows its manual."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from .. import Call, CodeMode, Context, Session, Timeouts, Tool, open_runtime, tool
from ..aio import on_asyncio
from .env import Env
from .rivals import abort_signal, bare_scope, no_limit, race, watchdog
from .scenario import Work
from .strategy import Answer, Strategy, Trial


class _CallEnv(Env):
    def __init__(self, trial: Trial, ctx: Context[Any]) -> None:
        super().__init__(trial, nursery=ctx.nursery, on_progress=ctx.progress)
        self._ctx = ctx

    async def run_arguments(self, arguments: list[str]) -> str:
        return (await self._ctx.run_process(arguments, check=False)).stdout


@asynccontextmanager
async def _set_up_runtime(trial: Trial) -> AsyncIterator[Session]:
    tools: list[Any] = [_as_tool(trial, work) for work in trial.works if work.kind != "program"]
    if trial.scenario.has_programs:
        tools.append(CodeMode(hide=False))

    async def approve(call: Call, ctx: Context[Any]) -> None:
        for work in trial.works:
            if work.approval and call.name == work.name:
                with ctx.paused():
                    await trial.approval_of(work)

    timeouts = Timeouts(tool=trial.timing.limit, grace=trial.timing.grace)
    async with (
        open_runtime([*tools, _start_helpers], timeouts=timeouts, before=approve) as runtime,
        runtime.open_session() as session,
    ):
        # Start-up is not what is compared, and on a busy machine it could use up a short limit.
        if trial.scenario.real_time:
            (await session.call(_start_helpers.name)).unwrap()
        if trial.scenario.has_programs:
            (await session.call("execute", {"code": "0"}, timeout=math.inf)).unwrap()
        with trial.interrupt.calling(lambda reason: session.interrupt()):
            yield session


async def _call_in_session(trial: Trial, work: Work) -> Answer:
    session: Session = trial.state
    if work.kind == "program":
        result = await session.call("execute", {"code": work.body}, timeout=_own_limit(trial, work))
    else:
        result = await session.call(work.name)
    return Answer(result.status, result.value, still_running=result.still_running, text=result.text)


def _as_tool(trial: Trial, work: Work) -> Tool:
    body = work.body
    assert callable(body)

    async def in_task(ctx: Context[Any]) -> object:
        return await body(_CallEnv(trial, ctx))

    async def in_asyncio(ctx: Context[Any]) -> object:
        return await body(Env(trial, on_progress=ctx.progress))

    def in_thread(ctx: Context[Any]) -> object:
        env = Env(trial, on_progress=ctx.progress)
        with ctx.on_cancel(lambda: env.signal.abort("interrupted")):
            return body(env)

    made = tool(
        {"task": in_task, "asyncio": in_asyncio, "thread": in_thread}[work.kind],
        name=work.name,
        timeout=_own_limit(trial, work),
        stall_after=trial.limit_of(work) if work.open_ended else None,
    )
    return on_asyncio(made) if work.asyncio else made


def _own_limit(trial: Trial, work: Work) -> float | None:
    if work.open_ended:
        return math.inf
    return None if work.allowance == 1 else trial.limit_of(work)


@tool(timeout=math.inf)
async def _start_helpers(ctx: Context[Any]) -> None:
    await ctx.run_process(["true"])


STRATEGIES = (
    Strategy("no limit", no_limit, about="Waits. The user's interrupt fires the tool's abort signal."),
    Strategy(
        "abort signal",
        abort_signal,
        about="A timer or the user fires a signal; the answer waits at most the grace.",
    ),
    Strategy("race", race, about="A timer and the user race against the call. The loser is abandoned."),
    Strategy(
        "watchdog",
        watchdog,
        about="Samples the call's steps and its calls in flight, and cancels it after an idle window.",
    ),
    Strategy("move_on_after", bare_scope, about="trio.move_on_after and a nursery, in the caller's task."),
    Strategy("trio_tools", _call_in_session, setup=_set_up_runtime, about="This runtime."),
)
