"""The `execute` tool of an open `CodeMode`."""

import functools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

import pydantic
import trio

from ..results import Reply, ToolError
from ..runtime import Context
from ..tools import Tool, ToolList, is_pattern, name_matches, nearest
from . import diagnostics
from .callees import Callees
from .discovery import Catalog
from .engine import Raised, Stalled, WorkerError, unavailable
from .limits import Options
from .pool import Pool
from .run import Run
from .watch import Watch
from .workspace import Folder

_CACHED_SELECTIONS = 8
_MAX_SOURCE = 2**20
_FENCE = re.compile(r"(`{3,}|~{3,})[ \t]*[\w+-]*")
_log = logging.getLogger("trio_tools")


class Selection:
    """Which of a session's tools its programs may call: those given, and those named."""

    def __init__(self, given: ToolList, patterns: Sequence[str], extensions: Mapping[str, Tool]) -> None:
        self._given = given
        self._patterns = patterns
        self._unchecked = [each for each in patterns if not is_pattern(each)]
        self._latest: tuple[Mapping[str, Tool], Callees] | None = None
        # Sessions with the same tools share one catalog, which is costly to build for thousands.
        self._callees = functools.lru_cache(_CACHED_SELECTIONS)(lambda tools: Callees(tools, extensions))

    def callees(self, session_tools: Mapping[str, Tool]) -> Callees:
        if self._latest is None or self._latest[0] is not session_tools:
            self._check_names(session_tools)
            self._latest = session_tools, self._callees(tuple(filter(self._includes, session_tools.values())))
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
        if tool.name in self._given.by_name:
            return True
        return any(name_matches(tool.name, each) for each in self._patterns)


class Executor:
    def __init__(
        self, pool: Pool, selection: Selection, options: Options, describe: Callable[[Catalog], str]
    ) -> None:
        self._pool = pool
        self._selection = selection
        self._options = options
        self._describe = functools.lru_cache(_CACHED_SELECTIONS)(describe)

    def offer(self, own: Tool, offered: Sequence[Tool], session_tools: Mapping[str, Tool]) -> Sequence[Tool]:
        catalog = self._selection.callees(session_tools).catalog
        hidden = {tool.name for tool in catalog.paths.values()} if self._options.hide else set()
        described = own.replace(description=self._describe(catalog))
        return [described if tool.name == own.name else tool for tool in offered if tool.name not in hidden]

    async def execute(
        self, code: Annotated[str, pydantic.Field(description="The Python program.")], ctx: Context
    ) -> Reply:
        source = _clean_source(code)
        try:
            async with self._pool.slots.hold(ctx):
                return await self._run(source, ctx)
        except WorkerError as error:
            _log.error("%s", error)
            if ctx.parked_state is not None:
                return diagnostics.not_resumed(str(error))
            return diagnostics.worker_lost(error, self._options)

    async def _folder(self, ctx: Context) -> Folder | None:
        try:
            return await self._options.access.folder_of(ctx)
        except (OSError, ValueError) as error:
            raise unavailable(str(error)) from error

    async def _run(self, source: str, ctx: Context) -> Reply:
        pool = self._pool
        callees = self._selection.callees(ctx.tools)
        with ctx.waiting_for("a sandbox"):
            folder = await self._folder(ctx)
            state = await ctx.session_resource(pool, pool.open_state) if self._options.keep_state else None
            worker = await pool.take(folder, state)
        if state is not None and state.lost_because is not None:
            ctx.note(f"The variables of earlier programs were reset before this one: {state.lost_because}.")
            state.lost_because = None
        watch = None if folder is None else Watch(ctx, folder)
        run = Run(ctx, worker, callees, self._options, watch)
        reply = None
        try:
            reply = await run.execute(source)
        finally:
            if state is not None and _left_worker_sound(run):
                pool.keep(state, worker)
            else:
                if state is not None:
                    ctx.note("The sandbox was stopped, so all variables were reset.")
                await pool.discard(worker)
            if watch is not None:
                await watch.report(cancelled=reply is None)
        if watch is not None and watch.exceeded and run.ending is not None:
            return diagnostics.passed_limit("workspace_limit", self._options)
        if isinstance(run.ending, Stalled) and self._options.stall_after:
            await trio.sleep(self._options.stall_after)  # only now, since no limit holds a worker any longer
        return reply


def _left_worker_sound(run: Run) -> bool:
    # After running out of memory, the variables that filled it would fail every later program too.
    return run.ending is not None and not (
        isinstance(run.ending, Raised) and run.ending.kind == "memory_limit"
    )


def _clean_source(text: str) -> str:
    """Remove a Markdown fence and a common indentation. Every line keeps its number."""
    if len(text) > _MAX_SOURCE:
        raise ToolError(
            f"The program is {len(text):,} characters long, and the limit is {_MAX_SOURCE:,}. "
            "Fetch large data with a tool instead of writing it into the program.",
            kind="source_limit",
        )
    lines = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))
    _blank_fence(lines)
    indent = _indentation(lines)
    return "\n".join([line.removeprefix(indent) for line in lines])


def _blank_fence(lines: list[str]) -> None:
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if not filled:
        return
    opening = _FENCE.fullmatch(lines[filled[0]].strip())
    if opening:
        lines[filled[0]] = ""
        lines[filled[-1]] = lines[filled[-1]].rstrip().removesuffix(opening[1])


def _indentation(lines: list[str]) -> str:
    # The first statement decides: the lines of a string further down may be indented any way.
    for line in lines:
        code = line.lstrip(" \t")
        if code and not code.startswith("#"):
            return line.removesuffix(code)
    return ""
