"""The `task` tool: a named agent in a child session, under the calling scope."""

from __future__ import annotations

import re
import secrets
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import trio

from ..results import ErrorInfo, Reply, Status, ToolError
from ..runtime import Context, Session
from ..settings import check_count
from ..tools import Call, Tool
from .conversation import read_conversation
from .loop import AgentResult, check_settings, run_agent
from .model import Model, Usage
from .steps import BetweenSteps

_NAME = r"[A-Za-z0-9_-]{1,40}"
_RESUMED = "[This task was resumed. If you had started any background job, it has ended.]\n\n"
_DESCRIPTION = """\
Hand a piece of work to another agent, and get its answer. It sees only your prompt, so say everything \
it needs. Several calls in one reply run side by side.

Agents:
"""


@dataclass(frozen=True)
class Agent:
    """One kind of sub-agent. `Timeouts.agents[name]` sets the timeout of the calls that it makes."""

    name: str
    model: Model
    _: KW_ONLY
    description: str = ""
    """Tells the parent's model when to choose this agent."""
    system: str | None = None
    allow: Sequence[str] | None = None
    """Narrows what it may call, as a session's `allow` does. It never gets more than its parent may call."""
    tools: Sequence[Any] = ()
    """Tools and toolsets of its own, entered for each task. Its `allow` and its parent's apply to them."""
    between_steps: BetweenSteps | None = None
    """This and the limits below are as for `run_agent`. A parent's hook is not inherited."""
    max_steps: int = 100
    max_repeats: int | None = 10
    request_timeout: float = 600

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(_NAME, self.name)):
            raise ValueError(
                f"an agent's name must be 1 to 40 letters, digits, '_' or '-', not {self.name!r}"
            )
        if isinstance(self.allow, str):
            raise TypeError(f"allow of agent {self.name!r} must be a list of names, not one string")
        check_settings(self.model, self.between_steps, self.max_steps, self.max_repeats, self.request_timeout)


@dataclass
class _Tasks:
    """A session's own tasks."""

    running: dict[str, trio.Event] = field(default_factory=dict)
    states: dict[str, dict[object, Any]] = field(default_factory=dict)
    """What each child session keeps between runs when there is no journal."""


class Subagents:
    """A toolset with one tool, `task(agent, prompt, task_id=None)`.

    The child's calls are nested calls of `task`, so its timeout or an interrupt cancels the whole tree.
    The result then holds the child's partial work and a `task_id` with which the same session can resume it.

    Args:
        max_depth: How deep agents may nest. At 1, a sub-agent cannot start another.
        timeout: Seconds for a whole task. `None` inherits, from `Timeouts.task` if that is set.
    """

    def __init__(
        self, agents: Iterable[Agent], *, max_depth: int = 2, timeout: float | None = None, name: str = "task"
    ) -> None:
        check_count("max_depth", max_depth, 1)
        self._max_depth = max_depth
        self._agents: dict[str, Agent] = {}
        for agent in agents:
            if not isinstance(agent, Agent):
                raise TypeError(f"Subagents takes Agent objects, not {agent!r}")
            if self._agents.setdefault(agent.name, agent) is not agent:
                raise ValueError(f"two agents are named {agent.name!r}")
        if not self._agents:
            raise ValueError("Subagents needs at least one agent")
        menu = "\n".join(f"- {a.name}: {a.description}".removesuffix(": ") for a in self._agents.values())
        self._tool = Tool.from_schema(
            self._task,
            name=name,
            description=_DESCRIPTION + menu,
            input_schema=_schema(list(self._agents)),
            timeout=timeout,
            kind="task",
        )

    async def __aenter__(self) -> list[Tool]:
        return [self._tool]

    async def __aexit__(self, *exc_info: object) -> None:
        pass

    async def _task(self, arguments: dict[str, Any], ctx: Context[Any]) -> Reply:
        agent = self._agents[arguments["agent"]]
        parked = ctx.parked_state
        resumed = parked["task_id"] if parked else arguments.get("task_id")
        if ctx.session.depth >= self._max_depth:
            raise ToolError(
                f"Agents may nest only {self._max_depth} deep. Do this work yourself.", kind="depth"
            )
        if resumed and not re.fullmatch(f"{agent.name}-[0-9a-f]{{12}}", resumed):
            raise _unknown_task(agent, resumed)
        task_id = resumed or f"{agent.name}-{secrets.token_hex(6)}"
        tasks: _Tasks = ctx.session.state.setdefault(Subagents, _Tasks())
        # The child's id extends its parent's, so no other session can name it.
        child_id = f"{ctx.session_id}/{task_id}"
        async with (
            _claim(tasks, task_id, ctx.grace),
            ctx.open_session(child_id, agent=agent.name, tools=agent.tools, allow=agent.allow) as child,
        ):
            child.state.update(tasks.states.get(task_id, {}))
            history = read_conversation(child) if resumed else []
            if resumed and not history:
                raise _unknown_task(agent, task_id)
            if child.parked and not parked:
                raise ToolError(f"Task {task_id} is waiting for an answer.", kind="task_running")
            if child.log is None:
                tasks.states[task_id] = child.state
            ctx.metadata["task_id"] = task_id
            ctx.note(f'To continue this task, call {self._tool.name} with task_id="{task_id}".')
            reminder = _RESUMED if agent.model.format.calls_in(history, ()) else ""
            result = await _run(agent, child, None if parked else reminder + arguments["prompt"], ctx)
        return _reply(agent, result)


def _schema(agent_names: list[str]) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": {
            "agent": {"type": "string", "enum": agent_names},
            # Under `not`, because llama.cpp refuses most patterns that it has to obey.
            "prompt": {"type": "string", "not": {"pattern": r"^\s*$"}, "description": "The work to do."},
            "task_id": {
                "type": ["string", "null"],
                "description": "From an earlier result, to continue that agent with all that it has seen.",
            },
        },
        "required": ["agent", "prompt"],
        "additionalProperties": False,
    }


def _unknown_task(agent: Agent, task_id: str) -> ToolError:
    message = (
        f"You have no task {task_id[:80]!r} of agent {agent.name!r}. Leave task_id out to start a new one."
    )
    return ToolError(message, kind="unknown_task")


@asynccontextmanager
async def _claim(tasks: _Tasks, task_id: str, grace: float) -> AsyncIterator[None]:
    if task_id in tasks.running:
        # A task that was cancelled can have its result a moment before its session has closed.
        with trio.move_on_after(grace):
            await tasks.running[task_id].wait()
    if task_id in tasks.running:
        raise ToolError(f"Task {task_id} is still running. Resume it once it has ended.", kind="task_running")
    tasks.running[task_id] = trio.Event()
    try:
        yield
    finally:
        tasks.running.pop(task_id).set()


async def _run(agent: Agent, child: Session, prompt: str | None, ctx: Context[Any]) -> AgentResult:
    """Run the child, writing its words and usage as they come so that they outlive a timeout or a crash."""
    said: list[str] = []

    def write(text: str) -> None:
        said.append(text)
        ctx.write(text)

    def end_line(text: str, calls: Sequence[Call]) -> None:
        if text:
            write("\n")

    def add_usage(usage: Usage) -> None:
        ctx.metadata["usage"] = vars(Usage(**ctx.metadata.get("usage", {})) + usage)

    def save() -> dict[str, Any]:
        return {"task_id": ctx.metadata["task_id"], "said": "".join(said), "usage": ctx.metadata["usage"]}

    add_usage(Usage())
    if ctx.parked_state:
        add_usage(Usage(**ctx.parked_state["usage"]))
        write(ctx.parked_state["said"])
    with ctx.parkable(save):
        return await run_agent(
            child,
            agent.model,
            prompt,
            system=agent.system,
            between_steps=agent.between_steps,
            max_steps=agent.max_steps,
            max_repeats=agent.max_repeats,
            request_timeout=agent.request_timeout,
            on_text=write,
            on_retry=lambda error: write("\n[The reply broke off and was asked for again.]\n"),
            on_reply=end_line,
            on_usage=add_usage,
        )


def _reply(agent: Agent, result: AgentResult) -> Reply:
    if result.ok:
        return Reply(result.text, show_output=False)
    status = Status(result.status) if result.status in ("timeout", "interrupted") else Status.FAILED
    return Reply(
        status=status, error=ErrorInfo(result.status, f"Agent {agent.name} did not finish. {result.error}")
    )
