"""Asyncio code that the runtime runs: tools, toolsets, hooks and listeners."""

import asyncio
import functools
import inspect
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar, overload

import trio
from typing_extensions import ParamSpec

from ..results import Result
from ..runtime import Context
from ..tools import RunningCall, Tool, ToolList, Toolset, refuse_foreign, tool
from .bridge import Bridge
from .leftovers import current_call, leftover_tasks
from .sessions import Session, open_turns, running_call
from .threads import open_bridge_to_asyncio

P = ParamSpec("P")
T = TypeVar("T")

_log = logging.getLogger("trio_tools")


@overload
def on_asyncio(source: Toolset, /) -> Toolset: ...
@overload
def on_asyncio(source: Callable[P, T], /) -> Tool[P, T]: ...
def on_asyncio(source: Any, /) -> Any:
    """Have a function, a `Tool` or a toolset run on an asyncio loop. Also a decorator.

    All that is marked so in one Trio run shares one loop, in a thread. A toolset is entered and exited there,
    so its clients live on the loop that uses them. A sync tool still runs in a thread of its own.

    A cancellation reaches the tool's own task as `CancelledError`, and no other task. Start those in an
    `asyncio.TaskGroup`. The result of a cancelled call names any that it left running.
    """
    if isinstance(source, AbstractAsyncContextManager) and not isinstance(source, Tool):
        refuse_foreign(source)
        return source if _is_ours(source) else _AsyncioToolset(source)
    made = source if isinstance(source, Tool) else tool(source)
    if made.runner is not None or _is_ours(made.fn):
        return made
    if made.isolation is not None and made.is_async:
        raise TypeError(
            f"tool {made.name!r} cannot run both on the asyncio loop and in another process: "
            "make it a plain def that calls asyncio.run"
        )
    return made.replace(runner=_run_on_loop)


def _is_ours(thing: Any) -> bool:
    """Whether it is this library's own, and so written for Trio. `compare` is a user like any other."""
    if inspect.isasyncgen(generator := getattr(thing, "gen", None)):  # made by asynccontextmanager
        module = generator.ag_frame and generator.ag_frame.f_globals["__name__"]
    elif isinstance(thing, functools.partial):
        return _is_ours(thing.func)
    else:
        module = getattr(getattr(thing, "__aenter__", thing), "__module__", None)
    return str(module).startswith("trio_tools.") and not str(module).startswith("trio_tools.compare.")


async def _run_on_loop(ctx: Context[Any], run: Callable[[Any], Awaitable[T]]) -> T:
    """Await a tool's or a hook's `run(ctx)` in a task of the loop."""

    cancelled = False

    def on_cancel() -> None:
        nonlocal cancelled
        cancelled = True

    async def on_loop() -> T:
        task = asyncio.current_task()
        assert task is not None
        ctx.lingers_at(lambda: bridge.where(task))
        current_call.set(object())
        open_turns.set(())  # the caller's turn does not enclose the tool
        try:
            return await run(_AsyncioContext(ctx, bridge))
        finally:
            if cancelled:
                await _name_leftovers(ctx, bridge)

    # The runtime keeps the loop between calls. A call that lingers keeps it after that.
    with ctx.waiting_for("the asyncio loop"):
        await ctx.runtime_resource(Bridge, open_bridge_to_asyncio)
    async with open_bridge_to_asyncio() as bridge:
        with ctx.busy():
            return await bridge.to_asyncio(
                on_loop,
                name=f"{getattr(ctx.tool, 'name', 'a hook')} ({ctx.call_id})",
                unstarted=lambda: ctx.waiting_for("the asyncio loop"),
                on_cancel=on_cancel,
            )


async def _name_leftovers(ctx: Context[Any], bridge: Bridge) -> None:
    # Some, such as those of a `gather`, were cancelled too and need a moment to end.
    tasks = await leftover_tasks(timeout=min(ctx.grace / 4, 0.25))
    for place in sorted({bridge.where(task) for task in tasks}):
        ctx.left_running(f"an asyncio task, at {place}")


@asynccontextmanager
async def _enter(manager: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
    async with open_bridge_to_asyncio() as bridge, bridge.enter_on_asyncio(manager) as value:
        yield value


class _AsyncioToolset:
    """A class, so that it can be entered as often as the toolset itself can, as a sub-agent's is."""

    def __init__(self, toolset: Toolset) -> None:
        self._toolset = toolset
        self._entered: dict[trio.lowlevel.Task, list[AbstractAsyncContextManager[ToolList]]] = {}

    async def __aenter__(self) -> ToolList:
        manager = self._open()
        tools = await manager.__aenter__()
        self._entered.setdefault(trio.lowlevel.current_task(), []).append(manager)
        return tools

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        task = trio.lowlevel.current_task()
        manager = self._entered[task].pop()
        if not self._entered[task]:
            del self._entered[task]
        return await manager.__aexit__(*exc_info)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[ToolList]:
        tools = ToolList()

        @asynccontextmanager
        async def mirror() -> AsyncIterator[None]:
            async with self._toolset as given:
                theirs = given if isinstance(given, ToolList) else ToolList(given)

                def copy() -> None:
                    bridge.call_in_trio(functools.partial(tools.replace, list(map(on_asyncio, theirs))))

                copy()
                with theirs.watch(copy):
                    yield

        async with open_bridge_to_asyncio() as bridge, bridge.enter_on_asyncio(mirror()):
            yield tools


class _AsyncioContext:
    """A `Context` for asyncio code. Its sync methods, which any thread may use, are the real one's."""

    def __init__(self, target: Context[Any], bridge: Bridge) -> None:
        self._target = target
        self._bridge = bridge

    def __getattr__(self, name: str) -> Any:
        if name == "nursery":
            raise AttributeError("asyncio code has no ctx.nursery: use an asyncio.TaskGroup")
        return getattr(self._target, name)

    @property
    def session(self) -> Session:
        return Session(self._target.session, self._bridge)

    @property
    def tools(self) -> Mapping[str, Tool]:
        return self._bridge.call_in_trio(lambda: self._target.tools)

    async def call(self, name: str | Tool, arguments: Any = None, **options: Any) -> Result:
        name = self._adopt(name)
        return await self._bridge.to_trio(lambda: self._target.call(name, arguments, **options))

    def start(self, name: str | Tool, arguments: Any = None, **options: Any) -> RunningCall:
        name = self._adopt(name)
        options = adopt_callbacks(options, self._bridge)
        started = self._bridge.call_in_trio(lambda: self._target.start(name, arguments, **options))
        return running_call(started, self._bridge)

    @asynccontextmanager
    async def open_session(self, id: str | None = None, **options: Any) -> AsyncIterator[Session]:
        options = adopt_callbacks(options, self._bridge)
        options["tools"] = [self._adopt(source) for source in options.get("tools", ())]
        async with self._bridge.enter_on_trio(lambda: self._target.open_session(id, **options)) as child:
            yield Session(child, self._bridge)

    async def ask(self, content: object) -> Any:
        return await self._bridge.to_trio(lambda: self._target.ask(content))

    async def run_process(self, command: Any, **options: Any) -> Any:
        return await self._bridge.to_trio(lambda: self._target.run_process(command, **options))

    async def session_resource(self, key: Hashable, factory: Callable[[], Any]) -> Any:
        return await self._resource(self._target.session_resource, key, factory)

    async def runtime_resource(self, key: Hashable, factory: Callable[[], Any]) -> Any:
        return await self._resource(self._target.runtime_resource, key, factory)

    def _resource(self, get: Callable[..., Any], key: Hashable, factory: Callable[[], Any]) -> Awaitable[Any]:
        @asynccontextmanager
        async def make() -> AsyncIterator[Any]:  # a client may want the running loop as it is made
            async with factory() as value:
                yield value

        return self._bridge.to_trio(lambda: get(key, lambda: _enter(make())))

    def _adopt(self, source: Any) -> Any:
        """What asyncio code hands over is asyncio code, unless it is a name or one of the session's tools."""
        if isinstance(source, str) or (isinstance(source, Tool) and self.tools.get(source.name) is source):
            return source
        return on_asyncio(source)


def adopt_callbacks(options: Mapping[str, Any], bridge: Bridge) -> dict[str, Any]:
    """Keyword arguments whose hooks and `on_*` callbacks run on the loop. The core refuses bad ones."""

    def adopt(option: str, given: Any) -> Any:
        if isinstance(given, Iterable) and not isinstance(given, str):
            return [adopt(option, each) for each in given]
        if not callable(given) or _is_ours(given):
            return given
        if option in ("before", "after"):
            return _hook(given)
        return given if inspect.iscoroutinefunction(given) else _listener(given, bridge)

    return {
        option: adopt(option, given) if option in ("before", "after") or option.startswith("on_") else given
        for option, given in options.items()
    }


def _hook(hook: Callable[[Any, Any], Awaitable[T]]) -> Callable[[Any, Context[Any]], Awaitable[T]]:
    async def on_loop(subject: object, ctx: Context[Any]) -> T:
        return await _run_on_loop(ctx, functools.partial(hook, subject))

    return on_loop


def _listener(listener: Callable[..., object], bridge: Bridge) -> Callable[..., None]:
    def on_loop(*args: object) -> None:
        current_call.set(None)  # a task that it starts is the host's
        try:
            listener(*args)
        except Exception:
            _log.exception("the callback %r failed", listener)

    return functools.partial(bridge.post_to_asyncio, on_loop)
