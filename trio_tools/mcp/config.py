"""Reading the settings files of MCP clients: the `mcpServers` file that most share, and opencode's."""

from __future__ import annotations

import logging
import math
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..settings import Timeouts
from .entries import (
    URL_KEYS,
    Environment,
    Local,
    OAuth,
    Remote,
    Switch,
    Timeout,
    explain,
    read_timeout,
    stated,
)
from .jsonc import read_object
from .login import CAN_LOG_IN, Login
from .permissions import read_permissions
from .server import McpServer, MisconfiguredServer, ServerOptions
from .variables import Variables

logger = logging.getLogger("trio_tools.mcp")

_ANCESTRY = "TRIO_TOOLS_MCP_FILES"  # the files whose servers this process descends from


def load_servers(
    path: str | os.PathLike[str],
    *,
    inputs: Mapping[str, str] | None = None,
    timeout: float | None = None,
    host_asks: bool = False,
) -> list[McpServer]:
    """Return the enabled servers of an `mcpServers` file or an `opencode.json`, not yet started.

    An entry that is not understood fails alone: its server's `state` is `"failed"` from the start, and its
    `error` names the key. An entry that would serve this same file, as a gateway's does, is left out,
    and so are the tools that opencode's `tools` or `permission` deny.

    Args:
        inputs: The values of VS Code's `${input:ID}`, by ID.
        timeout: The deadline of each call, in place of any that the file gives.
        host_asks: A `before` hook of yours asks about each tool that has `metadata["ask"]`, which opencode's
            "ask" rules and a server's own mark set. Otherwise each call of one is a `Context.ask`.

    Raises:
        OSError: The file cannot be read.
        ValueError: The file as a whole is not understood.
    """
    try:
        # Numbers stay as they were typed: they end up in arguments and variables, where 3.10 is not 3.1.
        document = read_object(Path(path), number=str)
        entries, shared_timeout = _find_entries(document)
        permission = read_permissions(_opencodes(document) or {"permission": document.get("permission")})
        if os.path.realpath(path) in os.environ.get(_ANCESTRY, "").split(os.pathsep):
            raise ValueError("one of its own servers is loading it, and would do so for ever")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    path = Path(path).absolute()
    variables = Variables(path.parent, {**_default_inputs(document), **(inputs or {})})
    file = _File(path, variables, shared_timeout, timeout, permission, host_asks)
    servers = [file.load(name, entry) for name, entry in entries.items()]
    return [server for server in servers if server is not None]


def load_timeouts(path: str | os.PathLike[str]) -> Timeouts:
    """The `Timeouts.from_config` of an `opencode.json`; the defaults for an `mcpServers` file."""
    try:
        return Timeouts.from_config(_opencodes(read_object(Path(path))))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _opencodes(document: dict[str, Any]) -> dict[str, Any]:
    """Other clients use the same top-level keys for other things."""
    return document if document.keys().isdisjoint({"mcpServers", "servers"}) else {}


def _find_entries(document: dict[str, Any]) -> tuple[dict[str, Any], Timeout]:
    """The servers' entries by name, and the timeout that opencode's settings give to all."""
    match document:
        case {"mcpServers": _, "servers": _}:
            pass
        case {"mcpServers": dict(entries)} | {"servers": dict(entries)}:
            return entries, Timeout()
        case {"mcpServers": _} | {"servers": _}:
            pass
        # opencode 2 and VS Code's settings.json, unless it is a server that is named "servers".
        case {"mcp": {"servers": dict(entries)} as mcp} if not isinstance(entries.get("type"), str):
            return entries, read_timeout("mcp.timeout", mcp.get("timeout"))
        case {"mcp": dict(entries), "experimental": {"mcp_timeout": shared}}:
            return entries, read_timeout("experimental.mcp_timeout", shared)
        case {"mcp": dict(entries)}:
            return entries, Timeout()
    raise ValueError('expected one object "mcpServers" (or "servers", or "mcp") of servers by name')


def _default_inputs(document: dict[str, Any]) -> dict[str, str]:
    match document:
        case {"inputs": list(declared)} | {"mcp": {"inputs": list(declared)}}:
            usable = [each for each in declared if isinstance(each, dict) and each.get("default")]
            return {str(each.get("id")): str(each["default"]) for each in usable}
    return {}


@dataclass(frozen=True)
class _File:
    path: Path
    variables: Variables
    shared_timeout: Timeout
    callers_timeout: float | None
    permission: Callable[[str], str]
    host_asks: bool

    def load(self, name: str, entry: object) -> McpServer | None:
        try:
            if not isinstance(entry, dict):
                raise ValueError("expected an object")
            switch = Switch.model_validate(entry)
            server = self._build(name, stated(entry)) if switch.enabled and not switch.disabled else None
        except ValueError as error:
            return MisconfiguredServer(name, f"{self.path}: server {name!r}: {explain(error)}")
        if server is not None:
            server._settings = replace(
                server._settings,
                permission=self.permission,
                host_asks=self.host_asks,
                always_load=switch.always_load,
            )
        return server

    def _build(self, name: str, entry: dict[str, Any]) -> McpServer | None:
        is_opencode = isinstance(entry.get("command"), list) or entry.get("type") == "remote"
        may_log_in = entry.get("oauth") is not False
        if not may_log_in:
            del entry["oauth"]
        own_timeout = entry.pop("timeout", None)
        if own_timeout is not None and not is_opencode:
            logger.warning("MCP server %r: 'timeout' is ignored, as clients disagree on its unit", name)
            own_timeout = None
        options = self._timeouts(read_timeout("timeout", own_timeout))
        env: dict[str, str | None] = {}
        expand = self.variables.expand_opencode if is_opencode else partial(self.variables.expand, env)

        if "command" not in entry:
            if entry.keys().isdisjoint(URL_KEYS):
                raise ValueError(
                    f'needs "command" or "url" with a value, but has values only for {list(entry)}'
                )
            remote = Remote.model_validate(entry, context=expand)
            path = urlsplit(remote.url).path.rstrip("/")
            sse = remote.type == "sse" if remote.type else path.endswith("/sse")
            login = self._login(remote, is_opencode) if may_log_in else None
            options.update({"include": remote.include, "exclude": remote.exclude})
            return McpServer.http(name, remote.url, headers=remote.headers, auth=login, sse=sse, **options)

        environment = Environment.model_validate(entry, context=expand)
        if environment.env_file:
            env |= self.variables.read_env_file(environment.env_file)
        # From here on `expand` knows these: `mcp-remote --header` has its users name them in arguments.
        env |= environment.env
        local = Local.model_validate(environment.model_extra, context=expand)
        command, *args = *local.command, *local.args
        cwd = local.cwd and os.path.expanduser(local.cwd)
        if self.path.parent.name == ".vscode":
            cwd = str(self.variables.workspace / (cwd or ""))
        if self._is_served_by(args, cwd):
            return None
        # For a gateway that a script hides from the check above.
        env[_ANCESTRY] = os.pathsep.join([os.path.realpath(self.path), os.environ.get(_ANCESTRY, "")])
        options.update({"include": local.include, "exclude": local.exclude})
        return McpServer.stdio(name, os.path.expanduser(command), args, env=env, cwd=cwd, **options)

    def _timeouts(self, own: Timeout) -> ServerOptions:
        options = ServerOptions(timeout=self.callers_timeout)
        call = own.call or self.shared_timeout.call
        if call and self.callers_timeout is None:  # in opencode, progress resets it without end
            options = ServerOptions(timeout=math.inf, stall_after=call / 1000)
        if startup := own.startup or self.shared_timeout.startup:
            options["startup_timeout"] = startup / 1000
        return options

    def _login(self, remote: Remote, is_opencode: bool) -> Login | None:
        has_key = "authorization" in map(str.lower, remote.headers) or "@" in urlsplit(remote.url).netloc
        if remote.oauth is None and (has_key or not CAN_LOG_IN):
            return None
        if not CAN_LOG_IN:
            raise ValueError("oauth: logins need Python 3.11 or later")
        client = remote.oauth or OAuth()
        # A client that is registered already has the address that its own application listens on.
        if client.redirect_uri is None and (client.callback_port or client.client_id):
            if is_opencode:
                client.redirect_uri = f"http://127.0.0.1:{client.callback_port or 19876}/mcp/oauth/callback"
            else:
                client.redirect_uri = f"http://localhost:{client.callback_port or 0}/callback"
        command = shlex.join(["trio-tools", "serve", "--check", "--mcp", str(self.path)])
        return Login(remote.url, command, client)

    def _is_served_by(self, args: list[str], cwd: str | None) -> bool:
        words = [word for arg in args for word in arg.split("=", 1)]
        files = [Path(cwd or "", after) for word, after in pairwise(words) if word == "--mcp"]
        return os.path.realpath(self.path) in map(os.path.realpath, files)
