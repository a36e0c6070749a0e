"""The `execute` tool of an open `CodeMode`."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

import pydantic

from ..results import Reply
from ..runtime import Context
from ..tools import Tool, ToolList, is_pattern, name_matches, nearest
from . import diagnostics
from .discovery import Catalog
from .engine import Raised, WorkerError
from .limits import Limits
from .pool import Pool, Seat
from .reach import Reach
from .run import Run
from .source import clean_source

_CACHED_SELECTIONS = 8
_log = logging.getLogger("trio_tools")


class Selection:
    """Which of a session's tools its programs may call: all, or those given and those named."""

    def __init__(
        self, given: ToolList, patterns: Sequence[str] | None, extensions: Mapping[str, Tool]
    ) -> None:
        self._given = given
        self._patterns = patterns
        self._unchecked = [each for each in patterns or () if not is_pattern(each)]
        self._latest: tuple[Mapping[str, Tool], Reach] | None = None
        # Sessions with the same tools share one catalog, which is costly to build for thousands.
        self._reach = functools.lru_cache(_CACHED_SELECTIONS)(lambda tools: Reach(tools, extensions))

    def reach(self, session_tools: Mapping[str, Tool]) -> Reach:
        if self._latest is None or self._latest[0] is not session_tools:
            self._check_names(session_tools)
            self._latest = session_tools, self._reach(tuple(filter(self._includes, session_tools.values())))
        return self._latest[1]

    def _check_names(self, session_tools: Mapping[str, Tool]) -> None:
        # Only a warning, and only once: another session may have the tool, or a server may list it later.
        names, self._unchecked = self._unchecked, []
        for name in names:
            if name not in session_tools:
                meant = nearest(name, session_tools)
                advice = f" Did you mean {meant!r}?" if meant else ""
                _log.warning(
                    "CodeMode(tools=...) names %r, but the session has no such tool.%s", name, advice
                )

    def _includes(self, tool: Tool) -> bool:
        if tool.kind == "program":
            return False
        if self._patterns is None or tool.name in self._given.by_name:
            return True
        return any(name_matches(tool.name, each) for each in self._patterns)


class Executor:
    def __init__(
        self, pool: Pool, selection: Selection, limits: Limits, describe: Callable[[Catalog], str], hide: bool
    ) -> None:
        self._pool = pool
        self._selection = selection
        self._limits = limits
        self._describe = functools.lru_cache(_CACHED_SELECTIONS)(describe)
        self._hide = hide

    def offer(self, own: Tool, offered: Sequence[Tool], session_tools: Mapping[str, Tool]) -> Sequence[Tool]:
        catalog = self._selection.reach(session_tools).catalog
        hidden = {tool.name for tool in catalog.paths.values()} if self._hide else set()
        described = own.replace(description=self._describe(catalog))
        return [described if tool.name == own.name else tool for tool in offered if tool.name not in hidden]

    async def execute(
        self, code: Annotated[str, pydantic.Field(description="The Python program.")], ctx: Context
    ) -> Reply:
        source, pool, keep_state = clean_source(code), self._pool, self._limits.keep_state
        reach = self._selection.reach(ctx.tools)
        seat = await ctx.session_resource(pool, pool.open_seat) if keep_state else Seat()
        try:
            worker = await pool.take(seat)
        except WorkerError as error:
            _log.error("%s", error)
            return diagnostics.worker_lost(error, self._limits)
        if seat.lost_state is not None:
            ctx.note(f"The variables of earlier programs were reset before this one: {seat.lost_state}.")
            seat.lost_state = None
        run = Run(ctx, worker, reach, self._limits, pool.alarms)
        try:
            return await run.execute(source)
        finally:
            if keep_state and _left_worker_sound(run):
                pool.keep(seat, worker)
            else:
                if keep_state:
                    ctx.note("The sandbox was stopped, so all variables were reset.")
                await pool.discard(worker)


def _left_worker_sound(run: Run) -> bool:
    # After running out of memory, the variables that filled it would fail every later program too.
    return run.ending is not None and not (
        isinstance(run.ending, Raised) and run.ending.kind == "memory_limit"
    )
