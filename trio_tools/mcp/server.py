"""The toolset that a host describes a server with."""

from __future__ import annotations

import copy
import logging
import math
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import httpx2
import trio
from typing_extensions import TypedDict, Unpack

from ..processes import check_environment
from ..scopes import open_plain_nursery
from ..settings import check_seconds
from ..tools import ToolList
from .downstream import Downstream
from .http import HttpTransport, check_endpoint
from .login import Login
from .settings import Settings
from .stdio import StdioTransport
from .supervisor import Supervisor
from .transport import Transport

logger = logging.getLogger("trio_tools.mcp")


class ServerOptions(TypedDict, total=False):
    """The options of `McpServer.stdio` and `McpServer.http`. `McpServer` explains each."""

    timeout: float | None
    stall_after: float | None
    startup_timeout: float
    probe_timeout: float
    include: Iterable[str]
    exclude: Iterable[str]


class McpServer:
    """A toolset of one MCP server's tools, each named `name.tool`. Make it with `stdio` or `http`.

    Entering it starts the server. If that fails nothing is raised: `state` and `error` say why, and it
    has no tools until a later attempt succeeds. A server that dies or stops answering is replaced when
    it is next called, and no call is ever run twice. A cancelled call ends at once, and the server is
    told. Leaving the block, cancelled or not, ends the server and waits for that, a few seconds at most.

    Args:
        timeout: The deadline of each of its tools; by default the runtime's.
        stall_after: End a call that reports no progress for this long; by default the runtime's setting.
        startup_timeout: Seconds to start, shake hands and list the tools.
        probe_timeout: Seconds for which it may be silent, with no call to work on, before it is replaced.
        include: The tools to offer, by the server's own names for them or by patterns like `"get_*"`.
        exclude: Tools to leave out, in the same way.
    """

    _wait_on_entry = math.inf  # seconds, after which it goes on starting in the background
    _login: Login | None = None

    def __init__(
        self,
        name: str,
        transports: Sequence[Callable[[], Transport]],
        *,
        timeout: float | None = None,
        stall_after: float | None = None,
        startup_timeout: float = 30,
        probe_timeout: float = 10,
        include: Iterable[str] = ("*",),
        exclude: Iterable[str] = (),
    ) -> None:
        if not (isinstance(name, str) and name.isprintable() and name.strip()):
            raise ValueError(f"an MCP server's name must be printable text, not {name!r}")
        self._settings = Settings(
            name,
            transports,
            check_seconds("timeout", timeout),
            check_seconds("stall_after", stall_after),
            _seconds("startup_timeout", startup_timeout),
            _seconds("probe_timeout", probe_timeout),
            _strings("include", include),
            _strings("exclude", exclude),
        )
        # Sessions may share one description; each gets a server of its own.
        self._blocks: dict[trio.lowlevel.Task, AbstractAsyncContextManager[ToolList]] = {}
        self._supervisors: list[Supervisor] = []

    @classmethod
    def stdio(
        cls,
        name: str,
        command: str | os.PathLike[str],
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        env: Mapping[str, str | None] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        **options: Unpack[ServerOptions],
    ) -> McpServer:
        """A server to run as a process. `env` adds to the few variables it inherits; `None` unsets one."""
        (program,) = _strings("command", [command])
        if not program:
            raise ValueError("command is empty")
        env = dict(env or {})
        check_environment(env)
        transport = partial(StdioTransport, name, [program, *_strings("args", args)], env, cwd)
        return cls(name, [partial(transport, handshake_first=each) for each in (False, True)], **options)

    @classmethod
    def http(
        cls,
        name: str,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        auth: httpx2.Auth | None = None,
        sse: bool = False,
        **options: Unpack[ServerOptions],
    ) -> McpServer:
        """A server at a Streamable HTTP endpoint or, failing that or with `sse=True`, an HTTP+SSE one."""
        headers = dict(headers or {})
        check_endpoint(url, headers)
        transport = partial(HttpTransport, url, headers, auth)
        transports = [partial(transport, sse=each) for each in ([True] if sse else [False, True])]
        server = cls(name, transports, **options)
        if isinstance(auth, Login):
            server._login = auth
        return server

    @property
    def name(self) -> str:
        """The namespace of the server's tools."""
        return self._settings.name

    @property
    def state(self) -> Literal["closed", "starting", "ready", "failed"]:
        """`"closed"` outside its block; `"failed"` from a failure until it is ready again."""
        if self._latest is None:
            return "closed"
        if self._latest.failure is not None:
            return "failed"
        return "ready" if self._latest.current.started else "starting"

    @property
    def error(self) -> str | None:
        """Why `state` is `"failed"`, with the end of the server's stderr or its HTTP status."""
        return self._latest.failure if self._latest else None

    @property
    def instructions(self) -> str | None:
        """The server's advice on using its tools, which a host may add to the model's prompt."""
        return self._latest.current.instructions if self._latest else None

    async def connect(self) -> bool:
        """Try again if it has failed, without waiting for a call or a retry, and say whether it is ready.

        Cancelling stops the wait, not the attempt.
        """
        if not self._supervisors:
            raise RuntimeError(f"MCP server {self.name!r} is not open: pass it to open_runtime() first")
        for supervisor in list(self._supervisors):
            await supervisor.connect()
        return self.state == "ready"

    def _behind_gateway(self, downstream: Downstream, wait: float) -> McpServer:
        """A copy that serves this client. It shares the state of the original."""
        server = copy.copy(self)
        server._settings = replace(self._settings, downstream=downstream)
        server._wait_on_entry = wait
        return server

    @property
    def _latest(self) -> Supervisor | None:
        """Gateways' copies share the list, so each prefers the one that it opened."""
        own = [each for each in self._supervisors if each.settings is self._settings]
        return next(reversed(own or self._supervisors), None)

    @asynccontextmanager
    async def _open(self) -> AsyncIterator[ToolList]:
        async with open_plain_nursery() as nursery:
            supervisor = Supervisor(self._settings, nursery)
            self._supervisors.append(supervisor)
            try:
                with trio.move_on_after(self._wait_on_entry):
                    await supervisor.settle()
                yield supervisor.tools
            finally:
                self._supervisors.remove(supervisor)
                supervisor.close()
                nursery.cancel_scope.cancel()

    async def __aenter__(self) -> ToolList:
        task = trio.lowlevel.current_task()
        if task in self._blocks:
            raise RuntimeError(f"MCP server {self.name!r} is already open in this task")
        block = self._open()
        tools = await block.__aenter__()
        self._blocks[task] = block
        return tools

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._blocks.pop(trio.lowlevel.current_task()).__aexit__(*exc_info)

    def __repr__(self) -> str:
        return f"<McpServer {self.name!r}, {self.state}>"


class MisconfiguredServer(McpServer):
    """Stands for an entry of a settings file that is not understood. It never starts."""

    def __init__(self, name: str, problem: str) -> None:
        self._settings = Settings(name, [], None, None, 0, 0, [], [])
        self._problem = problem
        self._supervisors = []

    @property
    def state(self) -> Literal["failed"]:
        return "failed"

    @property
    def error(self) -> str:
        return self._problem

    async def connect(self) -> bool:
        await trio.lowlevel.checkpoint()
        return False

    async def __aenter__(self) -> ToolList:
        logger.warning("%s", self._problem)
        return ToolList()

    async def __aexit__(self, *exc_info: Any) -> None:
        pass


def _seconds(setting: str, value: float) -> float:
    if value is None:
        raise TypeError(f"{setting} must be a number; 0 means no limit")
    return check_seconds(setting, value)


def _strings(setting: str, values: Iterable[str | os.PathLike[str]]) -> list[str]:
    if isinstance(values, str):
        raise TypeError(f"{setting} must be a list of strings, not one string")
    try:
        return [os.fspath(value) for value in values]
    except TypeError as error:
        raise TypeError(f"{setting}: {error}") from None
