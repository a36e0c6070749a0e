"""A session's options, and how they add to what it inherits."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from typing_extensions import TypedDict

from ..tools import Tool, ToolList, ToolSource, is_pattern, name_matches
from .call import After, Before
from .events import Listener
from .gates import check_limit
from .state import Policy

F = TypeVar("F", bound=Callable[..., Any])


class SessionOptions(TypedDict, total=False):
    """The keyword arguments of `open_session` and `start_session`."""

    agent: str | None
    """Selects the override in `Timeouts.agents`."""
    tools: Iterable[ToolSource]
    """Its own tools and toolsets, beside the runtime's."""
    allow: Iterable[str] | Callable[[Tool], bool] | None
    """What it may call, in programs and sub-agents too: names, patterns like `"git.*"`, or a predicate."""
    deps: Any
    before: Before | Iterable[Before] | None
    """Run after the runtime's `before` hooks."""
    after: After | Iterable[After] | None
    """Run before the runtime's `after` hooks."""
    on_event: Listener | Iterable[Listener] | None
    max_concurrency: float
    """How many of its calls run at once; 64 by default."""


def callbacks(option: str, given: F | Iterable[F] | None) -> tuple[F, ...]:
    listed = () if given is None else tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(map(callable, listed)):
        raise TypeError(f"{option} must be a function or a list of functions, not {given!r}")
    return listed


def extend(
    inherited: Policy, own_tools: ToolList | None, options: SessionOptions, *, child: bool = False
) -> Policy:
    """A `child` session's own tools shadow inherited ones; elsewhere a clash of names is an error."""
    if unknown := options.keys() - SessionOptions.__annotations__.keys():
        raise TypeError(f"unknown session option {min(unknown)!r}")
    listeners = callbacks("on_event", options.get("on_event"))
    if any(map(inspect.iscoroutinefunction, listeners)):
        raise TypeError("on_event must be a sync function; to do async work, have it send to a channel")
    tools, sources, allow = inherited.tools, inherited.sources, inherited.allow
    if own_tools is not None:
        sources = (*sources, own_tools)
    if (narrower := options.get("allow")) is not None:
        allow = (*allow, narrower if callable(narrower) else _matching(narrower))
    if sources is not inherited.sources or allow is not inherited.allow:
        tools = ToolList.merged(
            sources, keep=lambda tool: all(allows(tool) for allows in allow), later_wins=child
        )
    return Policy(
        tools,
        sources,
        allow,
        before=(*inherited.before, *callbacks("before", options.get("before"))),
        after=(*callbacks("after", options.get("after")), *inherited.after),
        listeners=(*inherited.listeners, *listeners),
        deps=options.get("deps", inherited.deps),
        max_concurrency=check_limit(options.get("max_concurrency", inherited.max_concurrency)),
    )


def _matching(patterns: Iterable[str]) -> Callable[[Tool], bool]:
    names = {patterns} if isinstance(patterns, str) else set(patterns)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"allow must hold tool names or patterns, not {patterns!r}")
    globs = [name for name in names if is_pattern(name)]
    return lambda tool: tool.name in names or any(name_matches(tool.name, glob) for glob in globs)
