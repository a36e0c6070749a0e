"""Requests that are not about tools: finding the server for each, and joining the servers' lists."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from mcp import MCPError, types

from ..runtime import Context, Session
from ..scopes import open_plain_nursery
from ..tools import Tool
from .connection import MAX_PAGES
from .content import safe_name
from .downstream import Downstream, Request
from .server import McpServer
from .transport import Json

logger = logging.getLogger("trio_tools.mcp")

WAIT_FOR_SERVERS = 8.0  # a client that hears nothing for 10 s may give up on all of them
_MAX_LINKS = 10_000
# For each method, the key of its list, and the field that tells the items apart.
_LISTS = {
    "prompts/list": ("prompts", "name"),
    "resources/list": ("resources", "uri"),
    "resources/templates/list": ("resourceTemplates", "uriTemplate"),
}


def request_tool(server: McpServer) -> Tool:
    """A relayed request is a call of this, and so has a call's deadline, cancellation and questions."""

    async def send(arguments: Json, ctx: Context[Any]) -> None:
        assert server._latest is not None
        await server._latest.request(arguments["method"], arguments["params"], ctx)

    return Tool.from_schema(
        send,
        name=f"{server.name}/request",
        input_schema={"type": "object"},
        metadata={"server": server.name},
        timeout=server._settings.timeout,
        stall_after=server._settings.stall_after,
    )


class Relay:
    def __init__(self, servers: Sequence[McpServer], session: Session, downstream: Downstream) -> None:
        """`session` has the `request_tool` of each server."""
        self._servers = servers
        self._session = session
        self._downstream = downstream
        self._prompts: dict[str, tuple[McpServer, str]] = {}
        self._listed: dict[str, dict[str, McpServer]] = {}  # for each list, the server of each item
        self._links: dict[str, str] = {}  # the name of the server that last linked each URI

    async def handle(self, request: Request) -> Json:
        method = request.method
        params = {key: value for key, value in request.params.items() if key != "_meta"}
        match method, params:
            case _ if method in _LISTS:
                return await self._join_lists(method, request)
            case "prompts/get", {"name": alias}:
                server, name = await self._find_prompt(alias)
                return await self._send(server, method, {**params, "name": name}, request)
            case "completion/complete", {"ref": {"type": "ref/prompt", "name": alias} as ref}:
                server, name = await self._find_prompt(alias)
                return await self._send(server, method, {**params, "ref": {**ref, "name": name}}, request)
            case "logging/setLevel", _:
                await self._send_to_all(self._having("logging"), method, params, request)
                return {}
            case (_, {"uri": str(uri)}) | (_, {"ref": {"uri": str(uri)}}):
                return await self._send_to_first(await self._find_resource(uri), method, params, request)
        return await self._send_to_first(self._having(None), method, params, request)

    async def subscribe(self, uris: Iterable[str]) -> None:
        """For a newer client, which has no request of its own for that."""
        for uri in uris:
            with suppress(MCPError):
                await self.handle(Request("resources/subscribe", {"uri": uri}))

    async def notify(self, method: str, params: Json) -> None:
        for server in self._servers:
            if server._latest is not None:
                await server._latest.current.notify(method, params)

    def note_links(self, server_name: str, blocks: Iterable[object]) -> None:
        """A result may link a resource that is in no list."""
        for block in blocks:
            match block:
                case {"type": "resource_link", "uri": str(uri)} | {"resource": {"uri": str(uri)}}:
                    self._links.pop(uri, None)
                    self._links[uri] = server_name
                    if len(self._links) > _MAX_LINKS:
                        del self._links[next(iter(self._links))]

    def _having(self, capability: str | None) -> list[McpServer]:
        started = [
            (each, each._latest) for each in self._servers if each._latest and each._latest.has_started
        ]
        return [
            each for each, latest in started if not capability or getattr(latest.capabilities, capability)
        ]

    async def _find_prompt(self, alias: str) -> tuple[McpServer, str]:
        if alias not in self._prompts:
            await self._join_lists("prompts/list", Request("prompts/list", {}))
        if alias not in self._prompts:
            raise MCPError(types.INVALID_PARAMS, f"There is no prompt named {alias[:200]!r}.")
        return self._prompts[alias]

    async def _find_resource(self, uri: str) -> list[McpServer]:
        """The servers that may have it. URIs are not changed, so that links in results still work."""
        servers = self._having("resources")
        if len(servers) < 2:
            return servers
        for method in ("resources/list", "resources/templates/list"):
            if method not in self._listed:
                await self._join_lists(method, Request(method, {}))
        if linkers := [each for each in servers if each.name == self._links.get(uri)]:
            return linkers
        if owner := self._listed["resources/list"].get(uri):
            return [owner]
        templates = self._listed["resources/templates/list"].items()
        likely = [server for template, server in templates if uri.startswith(template.partition("{")[0])]
        return list(dict.fromkeys(likely)) or servers

    async def _join_lists(self, method: str, request: Request) -> Json:
        key, field = _LISTS[method]
        lists = await self._send_to_all(self._having(method.partition("/")[0]), method, {}, request)
        owners: dict[str, McpServer] = {}
        items = []
        for server, pages in lists.items():
            for item in (item for page in pages for item in page[key]):
                name = f"{safe_name(server.name)}_{item['name']}" if key == "prompts" else item[field]
                if owners.setdefault(name, server) is not server:
                    logger.warning("%s of %r is hidden by that of %r", name, server.name, owners[name].name)
                    continue
                if key == "prompts":
                    self._prompts[name] = server, item["name"]
                items.append({**item, field: name})
        self._listed[method] = owners
        return {key: items}

    async def _send_to_all(
        self, servers: Sequence[McpServer], method: str, params: Json, request: Request
    ) -> dict[McpServer, list[Json]]:
        """The pages of each one's result. A server that fails or is slow does not hold up the rest."""
        pages: dict[McpServer, list[Json]] = {server: [] for server in servers}

        async def read(server: McpServer) -> None:
            send = partial(self._send, server, method, request=request, timeout=WAIT_FOR_SERVERS)
            try:
                pages[server].append(await send(params))
                while (cursor := pages[server][-1].get("nextCursor")) and len(pages[server]) < MAX_PAGES:
                    pages[server].append(await send({"cursor": cursor}))
            except MCPError as error:
                if error.code != types.METHOD_NOT_FOUND:
                    logger.warning("MCP server %r failed at %s: %s", server.name, method, error)

        async with open_plain_nursery() as nursery:
            for server in servers:
                nursery.start_soon(read, server)
        return pages

    async def _send_to_first(
        self, servers: Sequence[McpServer], method: str, params: Json, request: Request
    ) -> Json:
        """Try each in turn, until one knows the method and, for a resource, has it."""
        refusal = MCPError(types.METHOD_NOT_FOUND, "Method not found", method)
        for server in servers:
            try:
                return await self._send(server, method, params, request)
            except MCPError as error:
                if error.code != types.METHOD_NOT_FOUND:
                    refusal = error
                    if not method.startswith(("resources/", "completion/")):
                        break
        raise refusal

    async def _send(
        self, server: McpServer, method: str, params: Json, request: Request, timeout: float | None = None
    ) -> Json:
        arguments = {"method": method, "params": params}
        name = f"{server.name}/request"
        result, reply = await self._downstream.call(self._session, name, arguments, request, timeout)
        if isinstance(reply, dict):
            return reply
        raise reply or MCPError(types.INTERNAL_ERROR, result.text)
