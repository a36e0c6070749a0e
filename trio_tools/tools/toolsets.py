"""Live lists of tools, and the toolsets that they come from."""

import logging
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from types import MappingProxyType
from typing import Any, Literal, TypeAlias, TypeVar, cast

import trio

from ..scopes import open_plain_nursery
from .hosting import Hosted, close_all
from .tool import Tool, ToolOptions, refuse_foreign, tool

Toolset: TypeAlias = AbstractAsyncContextManager[Iterable[Callable[..., Any]]]
"""An async context manager that yields tools: a `ToolList` if they may change."""
ToolSource: TypeAlias = Callable[..., Any] | Toolset

T = TypeVar("T")

_log = logging.getLogger("trio_tools")

adopter = trio.lowlevel.RunVar[Callable[[Any, str], Any]]("adopter", default=lambda given, kind: given)
"""Implements `adopt`. It is set in a run that serves a host on another event loop."""


def adopt(given: T, kind: Literal["tool", "hook", "model"] = "tool") -> T:
    """The host's own code, as this run must call it: itself, or a stand-in that runs it on its loop."""
    return given if given is None else cast(T, adopter.get()(given, kind))


class ToolList:
    """Tools with distinct names. A toolset yields one, and calls `replace` when its tools change."""

    def __init__(self, tools: Iterable[Callable[..., Any]] = ()) -> None:
        self._sources: Sequence[ToolList] = ()
        self._keep: Callable[[Tool], bool] | None = None
        self._later_wins = False
        # Not a WeakSet: its callbacks run inside whatever code the collector interrupts, and swallow Ctrl-C.
        self._dependents: list[weakref.ref[ToolList]] = []
        self._prune_at = 0
        self._watchers: list[Callable[[], object]] = []
        self.replace(tools)

    @classmethod
    def merged(
        cls,
        sources: Iterable["ToolList"],
        keep: Callable[[Tool], bool] | None = None,
        *,
        later_wins: bool = False,
    ) -> "ToolList":
        """A list that follows `sources`, holding those of their tools that pass `keep`."""
        merged = cls()
        merged._sources = list(sources)
        merged._keep = keep
        merged._later_wins = later_wins
        merged._by_name = merged._gather(strict=True)
        for source in merged._sources:
            source._add_dependent(merged)
        return merged

    def replace(self, tools: Iterable[Callable[..., Any]]) -> None:
        """Swap the tools. Calls in flight go on with the old ones."""
        by_name = _index((each if isinstance(each, Tool) else tool(each) for each in tools), strict=True)
        self._by_name: Mapping[str, Tool] | None = by_name
        self._changed()

    @property
    def by_name(self) -> Mapping[str, Tool]:
        """A snapshot, which stays the same object until the tools change."""
        if self._by_name is None:
            self._by_name = self._gather(strict=False)
        return self._by_name

    @property
    def offered(self) -> Sequence[Tool]:
        """What a model is shown: the tools, after each one's `offer` has rewritten the list."""
        if self._offered is None:
            offered: Sequence[Tool] = tuple(self)
            for each in self:
                if each.offer is not None:
                    offered = tuple(each.offer(each, offered, self.by_name))
            self._offered: Sequence[Tool] | None = offered
        return self._offered

    @contextmanager
    def watch(self, callback: Callable[[], object]) -> Iterator[None]:
        """During the block, call `callback` after each change, in the thread that made it."""
        self._watchers.append(callback)
        try:
            yield
        finally:
            self._watchers.remove(callback)

    def __iter__(self) -> Iterator[Tool]:
        return iter(self.by_name.values())

    def __len__(self) -> int:
        return len(self.by_name)

    def _gather(self, *, strict: bool) -> Mapping[str, Tool]:
        tools = filter(self._keep, (each for source in self._sources for each in source))
        if self._later_wins:
            return MappingProxyType({each.name: each for each in tools})
        return _index(tools, strict=strict)

    def _add_dependent(self, dependent: "ToolList") -> None:
        self._dependents.append(weakref.ref(dependent))
        if len(self._dependents) > self._prune_at:
            self._dependents = [each for each in self._dependents if each() is not None]
            self._prune_at = 2 * len(self._dependents)

    def _changed(self) -> None:
        self._offered = None
        for reference in self._dependents:
            dependent = reference()
            if dependent is not None:
                dependent._by_name = None
                dependent._changed()
        for callback in self._watchers:
            callback()


def _index(tools: Iterable[Tool], *, strict: bool) -> Mapping[str, Tool]:
    by_name: dict[str, Tool] = {}
    for each in tools:
        first = by_name.setdefault(each.name, each)
        if first is not each and _definition(first) != _definition(each):
            if strict:
                raise ValueError(f"two tools are named {each.name!r}; rename one with tool(fn, name=...)")
            _log.warning("two tools are now named %r; the one listed first is used", each.name)
    return MappingProxyType(by_name)


def _definition(each: Tool) -> list[object]:
    """Equal for two tools made alike from one function, as a function that is listed twice gives."""
    return [each.fn, each.input_schema, *(getattr(each, option) for option in ToolOptions.__annotations__)]


class Toolsets:
    """The toolsets of one owner, who must call `aclose` whether or not `open` succeeded."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._hosted: list[Hosted[Any]] = []

    async def open(self, sources: Iterable[ToolSource]) -> ToolList:
        """Enter the toolsets among `sources` side by side; give all the tools, in the order of `sources`."""
        if isinstance(sources, str) or not isinstance(sources, Iterable):
            raise TypeError(f"tools must be a list of tools and toolsets, not {sources!r}")
        parts = [self._begin(source) for source in sources]
        async with open_plain_nursery() as nursery:  # so that the first failure ends the wait
            for hosted in self._hosted:
                nursery.start_soon(hosted.value)
        lists = [await part.value() if isinstance(part, Hosted) else part for part in parts]
        return ToolList.merged(each if isinstance(each, ToolList) else ToolList(each) for each in lists)

    def _begin(self, source: ToolSource) -> Hosted[Any] | ToolList:
        refuse_foreign(source)
        if isinstance(source, type) and issubclass(source, AbstractAsyncContextManager):
            raise TypeError(f"{source.__name__} is a class: pass an instance, {source.__name__}()")
        source = adopt(source)
        if isinstance(source, AbstractAsyncContextManager):
            self._hosted.append(Hosted(self._nursery, source))
            return self._hosted[-1]
        if not callable(source):
            raise TypeError(f"{source!r} is not a tool, a function or a toolset")
        return ToolList([source])

    async def aclose(self) -> None:
        await close_all(self._hosted)


@asynccontextmanager
async def open_tools(sources: Iterable[ToolSource]) -> AsyncIterator[ToolList]:
    """Enter tools and toolsets as one toolset, for a toolset that wraps others."""
    async with open_plain_nursery() as nursery:
        toolsets = Toolsets(nursery)
        try:
            yield await toolsets.open(sources)
        finally:
            await toolsets.aclose()
