"""Programs for the rival strategies: the same sandbox as this runtime's, with all of its limits off."""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

from .. import CodeMode, Context, Runtime, Timeouts, Tool, ToolError, open_runtime, tool
from .scenario import Work
from .strategy import Trial

if TYPE_CHECKING:
    from .env import Env


@asynccontextmanager
async def open_sandbox(trial: Trial) -> AsyncIterator[Runtime | None]:
    """A program's calls go back through the trial's strategy."""
    if not trial.scenario.has_programs:
        yield None
        return
    unlimited = CodeMode(timeout=math.inf, compute_time=math.inf, stall_after=math.inf)
    tools = [_bridge(trial, work) for work in trial.works]
    async with open_runtime([*tools, unlimited], timeouts=Timeouts(tool=math.inf)) as runtime:
        async with runtime.open_session() as session:
            (await session.call("execute", {"code": "0"})).unwrap()  # start-up is not what is compared
        yield runtime


async def run_program(env: "Env", source: str) -> object:
    async with env.trial.state.open_session(deps=env) as session:
        result = await session.call("execute", {"code": source})
    return result.unwrap()


def _bridge(trial: Trial, work: Work) -> Tool:
    async def call(ctx: Context[Any]) -> object:
        ctx.deps.calls_in_flight += 1
        try:
            answer = await trial.strategy.call(trial, work)
        finally:
            ctx.deps.calls_in_flight -= 1
        if answer.status != "ok":
            raise ToolError(f"{work.name}: {answer.status}")
        return answer.value

    return tool(call, name=work.name)
