"""`CodeMode`: its options, and putting its parts together."""

import functools
import keyword
import math
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any, Literal

import trio

from ..runtime import Context
from ..settings import check_count, check_seconds
from ..tools import Tool, ToolList, ToolSource, adopt, open_tools, tool
from .callees import SEARCH
from .discovery import Catalog, describe
from .engine import Engine, EngineOptions
from .execute import Executor, Selection
from .limits import LEAST_MEMORY, Options
from .pool import Pool, open_pool
from .workspace import Access, StrPath, WorkspaceOption

_RESERVED_GLOBALS = ("tools", "asyncio", SEARCH, "ToolError", "ToolTimeoutError", "Denied")


class CodeMode:
    """A toolset with one tool, `execute(code)`, that runs a model's Python program in a sandbox.

    Cancelling a call of `execute` kills its worker and cancels the calls that the program has in flight.
    The result keeps the prints and the outcome of each call. Entering the toolset raises `RuntimeError`
    if no sandbox can start, as when a package is missing.

    Args:
        tools: What programs may call: functions, tools and toolsets, which are added to the session's
            tools, and names or patterns (`"github.*"`) of tools registered elsewhere. `None` is every
            tool that the session may call.
        hide: Keep those tools off the model's own list.
        timeout: Seconds for a whole program. `None` inherits a deadline that counts only the time with
            no nested call in flight.
        compute_time: Real seconds that a program may spend running, as opposed to waiting.
        stall_after: Seconds to wait before reporting a stall. A stall is certain, so `None` and `0` report
            it at once. `math.inf` leaves the program to its deadline.
        memory: Bytes that a program may allocate.
        max_calls: Tool calls that a program may make.
        max_workers: Sandboxes that may exist at once. Further programs wait their turn, and one session
            may take three quarters.
        keep_state: Keep each session's variables from one program to the next.
        idle_timeout: Seconds after which an unused sandbox, and the variables that it keeps, are released.
        extensions: Host functions that programs get as globals: a list, or a mapping from names.
        description_tokens: The budget for the description of `execute`, with its stubs.
        packages: Installed packages that programs may import, by their import names, with all that they
            depend on. They are imported once, at opening. This implies a scratch folder.
        workspace: `True` gives each session a private scratch folder as its programs' working directory,
            until it closes. A path gives all sessions that folder, which is made if need be, and kept.
            A function takes a session and names such a folder for it alone; sub-agents share their session's.
        read_only: Other files and folders that programs may read. This implies a scratch folder too.
        engine: `"cpython"` is real Python confined by the Linux kernel. `"monty"` is a subset that runs
            on any system.
    """

    def __init__(
        self,
        tools: Iterable[ToolSource | str] | None = None,
        *,
        hide: bool = True,
        timeout: float | None = None,
        compute_time: float = 30,
        stall_after: float | None = None,
        memory: int = 512 * 2**20,
        max_calls: int = 10_000,
        max_workers: int = 64,
        keep_state: bool = False,
        idle_timeout: float = 3600,
        extensions: Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]] = (),
        description_tokens: int = 2000,
        packages: Iterable[str] = (),
        workspace: WorkspaceOption = False,
        read_only: Iterable[StrPath] = (),
        engine: Literal["cpython", "monty"] = "cpython",
    ) -> None:
        if tools is not None and (isinstance(tools, str) or not isinstance(tools, Iterable)):
            raise TypeError(f"tools must be a list of tools, toolsets and names, not {tools!r}")
        listed = ["*"] if tools is None else list(tools)
        self._patterns = [each for each in listed if isinstance(each, str)]
        self._sources = [each for each in listed if not isinstance(each, str)]
        self._options = options = Options(
            hide=hide,
            timeout=check_seconds("timeout", timeout),
            compute_time=check_seconds("compute_time", 30 if compute_time is None else compute_time),
            stall_after=check_seconds("stall_after", stall_after, zero=0.0),
            memory=check_count("memory (in bytes)", memory, LEAST_MEMORY),
            max_calls=check_count("max_calls", max_calls, 0),
            max_workers=check_count("max_workers", max_workers, 1),
            keep_state=keep_state,
            idle_timeout=check_seconds("idle_timeout", idle_timeout),
            access=Access.from_options(packages, workspace, read_only),
        )
        if options.access.has_files and engine == "monty":
            raise ValueError(
                "Monty has no packages or files: packages, workspace and read_only need engine='cpython'"
            )
        self._engine_class = _engine_class(engine)
        self._extensions = _as_extensions(extensions)
        self._describe = functools.partial(
            describe,
            extensions=list(self._extensions.values()),
            access=options.access.files_in_words,
            limits=list(options.sentences()),
            language_notes=self._engine_class(options).language_notes,
            budget=check_count("description_tokens", description_tokens, 1),
        )
        self._description = self._describe(Catalog(()))
        self._entered: list[tuple[trio.lowlevel.Task, AbstractAsyncContextManager[ToolList]]] = []
        self._pools: list[Pool] = []

    @property
    def sandboxes_in_use(self) -> int:
        """How many run a program or keep a session's variables. Any thread may read it."""
        return sum(pool.size for pool in self._pools)

    async def workspace(self, ctx: Context) -> Path:
        """The folder that programs work in, for the session of the call that `ctx` belongs to.

        A scratch folder is made at first use. Programs choose what is in it, so treat that as untrusted.
        A sync tool calls `trio.from_thread.run(code_mode.workspace, ctx)`.
        """
        folder = await self._options.access.folder_of(ctx)
        if folder is None:
            raise RuntimeError("this CodeMode has no workspace: pass workspace=True")
        return folder.path

    async def __aenter__(self) -> ToolList:
        manager = self._open()
        tools = await manager.__aenter__()
        self._entered.append((trio.lowlevel.current_task(), manager))
        return tools

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        # It may be open several times over: in several runtimes' tasks, or nested in one task.
        entry = [each for each in self._entered if each[0] is trio.lowlevel.current_task()][-1]
        self._entered.remove(entry)
        return await entry[1].__aexit__(*exc_info)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[ToolList]:
        options = self._options
        async with (
            open_pool(self._engine_class(options), options) as pool,
            open_tools(self._sources) as given,
        ):
            extensions = {name: adopt(each) for name, each in self._extensions.items()}
            selection = Selection(given, self._patterns, extensions)
            executor = Executor(pool, selection, options, self._describe)
            execute = tool(
                executor.execute,
                description=self._description,
                timeout=options.timeout,
                stall_after=math.inf,  # the lock step finds stalls exactly
                sequential=options.keep_state,
                kind="program",
                offer=executor.offer,
            ).replace(can_write=options.access.can_write)
            self._pools.append(pool)
            try:
                yield ToolList.merged([given, ToolList([execute])])
            finally:
                self._pools.remove(pool)


def _as_extensions(given: Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]) -> dict[str, Tool]:
    if isinstance(given, Mapping):
        given = [tool(function, name=name) for name, function in given.items()]
    extensions = dict(ToolList(given).by_name)
    for name in extensions:
        if not name.isidentifier() or keyword.iskeyword(name) or name in _RESERVED_GLOBALS:
            raise ValueError(f"an extension cannot be named {name!r}: it needs a free Python identifier")
    return extensions


def _engine_class(name: str) -> Callable[[EngineOptions], Engine]:
    if name == "monty":
        from .monty import MontyEngine

        return MontyEngine
    if name != "cpython":
        raise ValueError(f"engine must be 'cpython' or 'monty', not {name!r}")
    if sys.platform == "linux":
        from .cpython import CPythonEngine

        return CPythonEngine
    else:  # noqa: RET505 (type checkers follow platforms only through branches)
        raise RuntimeError(
            f"The default engine is confined by the Linux kernel, so it cannot run on {sys.platform}. "
            'Install the monty extra and use CodeMode(engine="monty").'
        )
