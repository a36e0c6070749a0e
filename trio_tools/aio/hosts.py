"""The runtime and the agent loop, for a host that runs on asyncio."""

import contextvars
import dataclasses
import functools
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import trio
from typing_extensions import Unpack

from .. import agent, runtime
from ..agent import AgentResult, Model, ModelRequest, Step
from ..results import Question, Statistics
from ..runtime import SessionOptions
from ..tools import ToolSource, adopter
from .bridge import Bridge
from .sessions import Session
from .threads import open_bridge_to_trio
from .tools import adopt_callbacks, on_asyncio


class Runtime:
    """A `trio_tools.Runtime` for asyncio: the value of `open_runtime`."""

    def __init__(self, target: runtime.Runtime, bridge: Bridge) -> None:
        self._target = target
        self._bridge = bridge

    @asynccontextmanager
    async def open_session(
        self, id: str | None = None, **options: Unpack[SessionOptions]
    ) -> AsyncIterator[Session]:
        """A session that is closed when the block ends. `SessionOptions` lists the options."""
        async with await self.start_session(id, **options) as session:
            yield session

    async def start_session(self, id: str | None = None, **options: Unpack[SessionOptions]) -> Session:
        """A session that outlives this task: it stays open until its `aclose`, or the runtime's end."""
        adopted = adopt_callbacks(options, self._bridge)
        starting = self._bridge.to_trio(lambda: self._target.start_session(id, **adopted))
        try:
            return Session(await starting, self._bridge, self._target)
        except BaseException:
            if starting.done() and not starting.cancelled() and starting.exception() is None:
                await Session(starting.result(), self._bridge).aclose()  # cancelled just as it opened
            raise

    def statistics(self) -> Statistics:
        """A snapshot of the calls that are running, queued and lingering."""
        return self._bridge.call_in_trio(self._target.statistics)

    async def questions(self) -> list[Question]:
        """The questions that wait for an answer, oldest first."""
        return await self._bridge.to_trio(self._target.questions)

    async def answer(self, id: str, value: object) -> None:
        """Answer a question with any JSON value, or raise `AnswerError`."""
        await self._bridge.to_trio(lambda: self._target.answer(id, value))


@asynccontextmanager
async def open_runtime(tools: Iterable[ToolSource] = (), **options: Any) -> AsyncIterator[Runtime]:
    """`trio_tools.open_runtime` for asyncio, with the same options.

    Your async tools, toolsets, hooks, listeners and models run on the current loop. The runtime and this
    library's toolsets run on Trio, in a thread, so deadlines hold even while your loop is busy.

    However the block ends, calls are cancelled and have their grace, and then toolsets close.
    """
    if trio.lowlevel.in_trio_task():
        raise RuntimeError("this is asyncio's open_runtime; under Trio, use trio_tools.open_runtime")
    async with open_bridge_to_trio() as bridge:

        def open_on_trio() -> AbstractAsyncContextManager[runtime.Runtime]:
            adopter.set(functools.partial(_adopt, bridge))
            return runtime.open_runtime(tools, **adopt_callbacks(options, bridge))

        async with bridge.enter_on_trio(open_on_trio) as target:
            yield Runtime(target, bridge)


async def run_agent(
    session: Session, model: Model, prompt: str | Sequence[Mapping[str, Any]] | None = None, **options: Any
) -> AgentResult:
    """`trio_tools.run_agent` for asyncio, with the same options. `model` and callbacks run on this loop.

    If this task is cancelled, every call is answered in the conversation before `CancelledError` comes.
    """
    if not isinstance(session, Session):
        raise TypeError(f"session must come from trio_tools.aio.open_runtime, not {session!r}")
    bridge = session._bridge
    adopted = adopt_callbacks(options, bridge)
    return await bridge.to_trio(lambda: agent.run_agent(session._target, model, prompt, **adopted))


def _adopt(bridge: Bridge, given: Any, kind: str) -> Any:
    """Every tool, toolset and model in the run passes here, those inside `CodeMode` and `Agent` too."""

    async def respond(request: ModelRequest) -> object:
        in_context = contextvars.copy_context().run
        callbacks: Any = {
            name: functools.partial(bridge.post_to_trio, in_context, callback)
            for name, callback in vars(request).items()
            if name.startswith("on_")
        }
        request = dataclasses.replace(request, **callbacks)
        return await bridge.to_asyncio(lambda: given.respond(request), name="the model request")

    async def between_steps(step: Step) -> object:
        seen = _Overlay(step, session=Session(step.session, bridge))
        return await bridge.to_asyncio(lambda: given(seen), name="between_steps")

    if kind == "model":
        return _Overlay(given, respond=respond)
    return between_steps if kind == "hook" else on_asyncio(given)


class _Overlay:
    """`target`, but for a few members."""

    def __init__(self, target: object, **members: object) -> None:
        vars(self).update(members, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)
