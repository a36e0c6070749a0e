"""Which tools a session may call, and under which hooks."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..results import Listener, Reply, Status, failure
from ..settings import check_concurrency
from ..tools import Tool, ToolList, is_pattern, name_matches, nearest

Hook: TypeAlias = Callable[..., Awaitable[object]]


@dataclass(frozen=True)
class Policy:
    """What a session inherits from its runtime or its parent session, and adds to."""

    tools: ToolList
    """What may be called."""
    sources: Sequence[ToolList]
    """Every tool that exists, allowed or not."""
    allow: Sequence[Callable[[Tool], bool]] = ()
    before: Sequence[Hook] = ()
    after: Sequence[Hook] = ()
    listeners: Sequence[Listener] = ()
    deps: Any = None
    max_concurrency: float = 64

    def extend(
        self, own_tools: ToolList | None, options: Mapping[str, Any], *, child: bool = False
    ) -> "Policy":
        """A `child` session's own tools shadow inherited ones; elsewhere a clash of names is an error."""
        listeners = _callbacks("on_event", options)
        if any(map(inspect.iscoroutinefunction, listeners)):
            raise TypeError("on_event must be a sync function; to do async work, have it send to a channel")
        tools = self.tools
        sources = self.sources
        if own_tools is not None:
            sources = (*sources, own_tools)
        allow = self.allow
        if options.get("allow") is not None:
            allow = (*allow, _predicate(options["allow"]))
        if sources is not self.sources or allow is not self.allow:
            tools = ToolList.merged(
                sources, keep=lambda tool: all(allows(tool) for allows in allow), later_wins=child
            )
        return Policy(
            tools,
            sources,
            allow,
            before=(*self.before, *_callbacks("before", options)),
            after=(*_callbacks("after", options), *self.after),
            listeners=(*self.listeners, *listeners),
            deps=options.get("deps", self.deps),
            max_concurrency=check_concurrency(options.get("max_concurrency", self.max_concurrency)),
        )

    def refuse(self, name: str) -> Reply:
        """Why no tool called `name` can be called."""
        if any(name in source.by_name for source in self.sources):
            return failure("not_allowed", f"{name} is not allowed in this session.", Status.DENIED)
        meant = nearest(name, [each.name for each in self.tools.offered])
        hint = f"Did you mean {meant!r}?" if meant else "Use one of the tools that you were offered."
        return failure("unknown_tool", f"There is no tool named {name[:200]!r}. {hint}")


def _callbacks(option: str, options: Mapping[str, Any]) -> tuple[Callable[..., Any], ...]:
    given = options.get(option)
    if given is None:
        return ()
    listed = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(map(callable, listed)):
        raise TypeError(f"{option} must be a function or a list of functions, not {given!r}")
    return listed


def _predicate(patterns: Iterable[str] | Callable[[Tool], bool]) -> Callable[[Tool], bool]:
    if callable(patterns):
        return patterns
    names = {patterns} if isinstance(patterns, str) else set(patterns)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"allow must hold tool names or patterns, not {patterns!r}")
    globs = list(filter(is_pattern, names))
    return lambda tool: tool.name in names or any(name_matches(tool.name, glob) for glob in globs)
